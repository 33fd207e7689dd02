"""Label maps as 3D Slicer, nibabel, MONAI and TotalSegmentator save them."""

import struct

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import to_sitk
from beam3r.io.label_maps import mask_layers, mask_on_grid, read_label_map

GRID = Grid((4, 5, 6), (2.0, 2.0, 3.0), (-5.0, -4.0, 7.0))
BODY, TARGET, CORD = np.zeros((3, *GRID.shape_zyx), np.uint8)
BODY[:, 1:, 1:5], TARGET[1:3, 2:4, 2], CORD[:, 4, 4] = 1, 1, 1


def save(path, values):
    sitk.WriteImage(to_sitk(Image(GRID, values)), path)
    return path


def save_slicer(path, layers, segments, space="left-posterior-superior", signs=(1, 1)):
    x, y = signs
    stacked = len(layers) > 1
    header = [
        *("NRRD0004", "type: unsigned char", f"dimension: {3 + stacked}", f"space: {space}", "encoding: raw"),
        f"sizes: {f'{len(layers)} ' * stacked}6 5 4",
        f"space directions: {'none ' * stacked}({2 * x},0,0) (0,{2 * y},0) (0,0,3)",
        f"kinds: {'list ' * stacked}domain domain domain",
        f"space origin: ({-5 * x},{-4 * y},7)",
        *(f"Segment{n}_{key}:={value}" for n, segment in enumerate(segments) for key, value in segment.items()),
    ]
    path.write_bytes("\n".join([*header, "", ""]).encode() + np.stack(layers, -1).tobytes())
    return path


def segment(name, layer, label):
    return {"Name": name, "Layer": layer, "LabelValue": label}


def assert_holds(path, expected):
    structures = read_label_map(path).structures
    assert [(each.label, each.name) for each in structures] == list(expected)
    for structure, mask in zip(structures, expected.values(), strict=True):
        assert structure.grid == GRID and structure.voxels.tolist() == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("space", [(), ("right-anterior-superior", (-1, -1))])
def test_slicers_layers_overlap_and_are_numbered_in_order(tmp_path, space):
    segments = [segment("body", 0, 1), segment("empty", 0, 2), segment("PTV", 1, 1), segment("moelle é", 1, 2)]
    path = save_slicer(tmp_path / "a.seg.nrrd", [BODY, TARGET + 2 * CORD], segments, *space)
    assert_holds(path, {(1, "body"): BODY, (3, "PTV"): TARGET, (4, "moelle é"): CORD})
    labels = read_label_map(path)
    assert labels.target("ptv") is labels.target(3)
    with pytest.raises(InputError, match="no structure has the name 'GTV'; there are 1 body, 3 PTV, 4 moelle"):
        labels.target("GTV")


def test_slicers_one_layer_keeps_its_labels_and_its_older_files_have_none(tmp_path):
    flat = save_slicer(tmp_path / "a.seg.nrrd", [7 * TARGET + 2 * CORD], [segment("PTV", 0, 7), segment("cord", 0, 2)])
    assert_holds(flat, {(7, "PTV"): TARGET, (2, "cord"): CORD})
    older = save_slicer(tmp_path / "b.seg.nrrd", [BODY, TARGET], [{"Name": "body"}, {"Name": "PTV"}])
    assert_holds(older, {(1, "body"): BODY, (2, "PTV"): TARGET})
    with pytest.raises(InputError, match=r"c\.seg\.nrrd: Segment0_Layer: expected a layer from 0 to 1"):
        read_label_map(save_slicer(tmp_path / "c.seg.nrrd", [BODY, TARGET], [segment("body", 2, 1)]))


@pytest.mark.parametrize("name", ["a.nii.gz", "a.mha", "a.nrrd"])
@pytest.mark.parametrize("join", [sitk.Compose, sitk.JoinSeries])
def test_a_stack_of_masks_has_a_structure_for_each(tmp_path, name, join):
    def stack(*masks):
        sitk.WriteImage(join([to_sitk(Image(GRID, mask)) for mask in masks]), tmp_path / name)
        return tmp_path / name

    assert_holds(stack(BODY, 0 * BODY, TARGET), {(1, ""): BODY, (3, ""): TARGET})
    assert_holds(stack(1 - TARGET - CORD, TARGET, CORD), {(1, ""): TARGET, (2, ""): CORD})
    assert np.array_equal(sum(mask_on_grid(layer, GRID) for layer in mask_layers(tmp_path / name)), TARGET + CORD)


def test_a_folder_of_masks_is_named_by_its_files(tmp_path):
    for name, mask in ("body.nii.gz", 255 * BODY), ("brain.nii.gz", 0 * BODY), ("ptv.1.mha", TARGET):
        save(tmp_path / name, mask)
    (tmp_path / "statistics.json").write_text("{}")
    (tmp_path / "._body.nii.gz").write_text("as macOS leaves them")
    assert_holds(tmp_path, {(1, "body"): BODY, (3, "ptv.1"): TARGET})


@pytest.mark.parametrize(("dtype", "highest"), [("u1", 3), ("u1", 7), ("u1", 117), ("i2", 7), ("i2", 117)])
def test_labels_stored_with_a_scale_are_whole_again(tmp_path, dtype, highest):
    """nibabel spreads floating-point labels over the whole of an integer type."""
    labels, limits = TARGET + highest * CORD, np.iinfo(dtype)
    slope = np.float32(highest / (limits.max - limits.min))
    intercept = np.float32(-limits.min * highest / (limits.max - limits.min))
    path = save(tmp_path / "a.nii", np.rint((labels - intercept) / slope).astype(dtype))
    stored = path.read_bytes()
    path.write_bytes(stored[:112] + struct.pack("<ff", slope, intercept) + stored[120:])
    assert_holds(path, {(1, ""): TARGET, (highest, ""): CORD})
    assert np.array_equal(mask_on_grid(*mask_layers(path), GRID), TARGET + CORD)


@pytest.mark.parametrize("values", [0.9 * TARGET, 100 * CORD + 0.1 * TARGET, -1.0 * TARGET])
def test_probabilities_and_interpolated_labels_are_refused(tmp_path, values):
    with pytest.raises(InputError, match=r"a\.mha: voxels: a label map holds whole numbers"):
        read_label_map(save(tmp_path / "a.mha", values))


def test_a_mask_may_hold_any_values():
    assert np.array_equal(mask_on_grid(Image(GRID, 1e-5 * TARGET), GRID), TARGET)


def test_a_mask_on_another_grid_marks_the_voxels_whose_centres_it_holds():
    turned = sitk.DICOMOrient(
        sitk.Expand(to_sitk(Image(GRID, TARGET))[1:4, 1:, :3], [2] * 3, sitk.sitkNearestNeighbor), "SRA"
    )
    grid = Grid(turned.GetSize()[::-1], turned.GetSpacing(), turned.GetOrigin(), turned.GetDirection())
    assert np.array_equal(mask_on_grid(Image(grid, sitk.GetArrayFromImage(turned)), GRID), TARGET)
