import gzip
import io
import os
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import read_ct, read_image, read_layers, write_image

OBLIQUE = sitk.Euler3DTransform((0, 0, 0), 0.1, -0.2, 0.3).GetMatrix()
GRID = Grid((12, 30, 31), (0.75, 1.25, 3.0), (-20.5, 7.0, 100.25), OBLIQUE)
STORAGE = [(".mha", True), (".mha", False), (".nii", False), (".nii.gz", True), (".nrrd", True), (".nrrd", False)]


def scan_hu():
    """A noisy block of water in air."""
    hu = np.full(GRID.shape_zyx, -1000.0)
    hu[:, 6:24, 6:24] = 0
    return np.maximum(hu + np.random.default_rng(0).normal(0, 20, hu.shape), -1024).round()


def save(path, values, compressed=True):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(GRID.spacing_xyz_mm)
    image.SetOrigin(GRID.origin_xyz_mm)
    image.SetDirection(GRID.direction)
    sitk.WriteImage(image, path, compressed)
    return path


def by_hand(path, body, **fields):
    fields = {
        "ObjectType": "Image",
        "NDims": 3,
        "DimSize": "4 3 2",
        "ElementType": "MET_SHORT",
        "ElementSpacing": "1 1 1",
    } | fields
    lines = [
        f"{key} = {value}\r\n" for key, value in {**fields, "ElementDataFile": "LOCAL"}.items() if value is not None
    ]
    path.write_bytes("".join(lines).encode() + body)
    return path


def refusal(path, capfd, reader=read_image):
    with pytest.raises(InputError) as caught:
        reader(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    assert capfd.readouterr() == ("", "")
    return message.removeprefix(f"{path}: ")


@pytest.mark.parametrize(("suffix", "compressed"), [*STORAGE, (".mhd", True), (".mhd", False)])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "i8", "f4", "f8"])
def test_reads_what_simpleitk_wrote(tmp_path, suffix, compressed, dtype):
    values = np.abs(scan_hu() / 8).astype(dtype)
    image = read_image(save(tmp_path / f"côté gauche{suffix}", values, compressed))
    assert image.values_zyx.dtype == dtype
    assert np.array_equal(image.values_zyx, values)
    np.testing.assert_allclose(image.grid.to_mm((30, 29, 11)), GRID.to_mm((30, 29, 11)), atol=1e-4)  # NIfTI is float32


@pytest.mark.parametrize("suffix", [".mha", ".nii", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("dtype", ["i2", "f4", "?"])
def test_simpleitk_reads_what_was_written(tmp_path, suffix, dtype):
    values = scan_hu().astype(dtype)[:, ::-1]
    write_image(path := tmp_path / f"new folder/dosé{suffix}", Image(GRID, values))
    image = sitk.ReadImage(path)
    assert np.array_equal(sitk.GetArrayFromImage(image), values)
    np.testing.assert_allclose(image.TransformIndexToPhysicalPoint((30, 29, 11)), GRID.to_mm((30, 29, 11)), atol=1e-4)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".mha", ".nii", ".nii.gz", ".nrrd"])
def test_a_write_that_runs_out_of_room_keeps_the_old_file(tmp_path, suffix):
    (path := tmp_path / f"dose{suffix}").write_text("old")
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=path.name):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            write_image(path, Image(GRID, scan_hu()))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_an_unknown_output_format_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"dose\.png: unknown image format"):
        write_image(tmp_path / "dose.png", Image(GRID, scan_hu()))


@pytest.mark.parametrize(
    ("fields", "encode"),
    [
        ({"BinaryDataByteOrderMSB": True}, lambda values: values.astype(">i2").tobytes()),
        ({"ElementByteOrderMSB": True}, lambda values: values.astype(">i2").tobytes()),
        ({"CompressedData": True}, lambda values: zlib.compress(values)),  # ITK misreads it without a size
        ({"CompressedData": True}, lambda values: gzip.compress(values.tobytes())),
        ({"HeaderSize": -1}, lambda values: b"skipped" + values.tobytes()),
    ],
)
def test_other_writers_metaimages(tmp_path, fields, encode):
    values = np.arange(-12, 12, dtype="<i2").reshape(2, 3, 4)
    image = read_image(by_hand(tmp_path / "CT.MHA", encode(values), **fields))
    assert np.array_equal(image.values_zyx, values)
    assert image.values_zyx.dtype.isnative


def patched_nifti(path, *fields):
    """Each field is a struct code, its offset in nifti1.h's header, and a value."""
    data = bytearray(save(path, scan_hu().astype("i2"), compressed=False).read_bytes())
    for code, offset, value in fields:
        struct.pack_into("<" + code, data, offset, value)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("field", [("h", 252, 0), ("h", 254, 0), ("h", 254, 2), ("B", 123, 0), ("h", 40, 4)])
def test_other_writers_niftis(tmp_path, field):
    image = read_image(patched_nifti(tmp_path / "ct.nii", field, ("f", 112, 2), ("f", 116, -5)))
    assert np.array_equal(image.values_zyx, 2 * scan_hu() - 5)
    np.testing.assert_allclose(image.grid.to_mm((30, 29, 11)), GRID.to_mm((30, 29, 11)), atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [([("f", 304, 1.5)], "sform: the axes are not perpendicular"), ([("f", 292, 30.5), ("h", 254, 2)], "10 mm from")],
)
def test_a_nifti_whose_sform_itk_would_ignore_is_refused(tmp_path, capfd, fields, cause):
    assert cause in refusal(patched_nifti(tmp_path / "ct.nii", *fields), capfd)


@pytest.mark.parametrize("suffix", [".mha", ".nii", ".nrrd"])
def test_any_grid_survives_writing_and_reading(tmp_path, suffix):
    rng, corner = np.random.default_rng(0), (599, 1, 2)
    for tilt in np.logspace(-6, 0.5, 20):  # most are near the LPS axes, which in NIfTI is half a turn
        axes = Rotation.from_rotvec(rng.normal(0, tilt, 3)).as_matrix() * rng.choice([-1, 1], 3)
        grid = Grid((3, 2, 600), tuple(rng.uniform(0.3, 3, 3)), tuple(rng.uniform(-900, 900, 3)), tuple(axes.ravel()))
        write_image(path := tmp_path / f"ct{suffix}", Image(grid, np.zeros(grid.shape_zyx, "i2")))
        np.testing.assert_allclose(read_image(path).grid.to_mm(corner), grid.to_mm(corner), atol=1e-3)


@pytest.mark.parametrize(("named", "other"), [("ct.nii.gz", "ct.nii"), ("ct.nii", "ct.nii.gz")])
def test_a_nifti_is_not_confused_with_its_namesake(tmp_path, named, other):
    before = save(tmp_path / other, scan_hu() + 700).read_bytes()
    assert np.array_equal(read_image(save(tmp_path / named, scan_hu())).values_zyx, scan_hu())
    write_image(tmp_path / named, Image(GRID, -scan_hu()))
    assert np.array_equal(read_image(tmp_path / named).values_zyx, -scan_hu())
    assert (tmp_path / other).read_bytes() == before


def test_an_sform_that_is_square_but_for_rounding_is_read(tmp_path):
    lean = ("f", 288, -3.0 * (OBLIQUE[2] + 3e-4))  # the slice axis, towards x
    grid = read_image(patched_nifti(tmp_path / "ct.nii", ("h", 252, 0), ("h", 254, 2), lean)).grid
    np.testing.assert_allclose(grid.axes.T @ grid.axes, np.eye(3), atol=1e-9)
    np.testing.assert_allclose(grid.to_mm((30, 29, 11)), GRID.to_mm((30, 29, 11)), atol=0.01)  # 33 mm x 0.0003


@pytest.mark.parametrize(("code", "unit_mm"), [(1, 1000), (2 + 8, 1), (3, 0.001)])
@pytest.mark.parametrize("unused_form_at", [252, 254])
def test_a_niftis_unit_of_length_counts(tmp_path, code, unit_mm, unused_form_at):
    grid = read_image(patched_nifti(tmp_path / "ct.nii", ("B", 123, code), ("h", unused_form_at, 0))).grid
    np.testing.assert_allclose(grid.to_mm((30, 29, 11)) / unit_mm, GRID.to_mm((30, 29, 11)), atol=1e-4)


@pytest.mark.parametrize(
    "fields", [[("h", 254, 0), ("f", 88, 0)], [("i", 252, 0), ("f", 80, np.nan)], [("48s", 280, b"")]]
)
def test_a_nifti_without_spacing_is_refused(tmp_path, capfd, fields):
    assert "states no usable spacing" in refusal(patched_nifti(tmp_path / "ct.nii", *fields), capfd)


def test_a_big_endian_nifti_is_read(tmp_path):
    data = bytearray(400)
    for code, offset, values in [
        ("i", 0, [348]),
        ("4h", 40, [3, 4, 3, 2]),
        ("2h", 70, [4, 16]),
        ("f", 108, [400]),
        ("h12x12x12f", 254, [1, -1, 0, 0, -10, 0, -2, 0, -20, 0, 0, 3, 30]),
        ("4s", 344, [b"n+1"]),
    ]:
        struct.pack_into(">" + code, data, offset, *values)
    (path := tmp_path / "ct.nii").write_bytes(data + np.arange(24, dtype=">i2").tobytes())
    image = read_image(path)
    assert image.values_zyx.ravel().tolist() == list(range(24))
    assert image.grid.to_mm((1, 1, 1)).tolist() == [11, 22, 33]


@pytest.mark.parametrize("seed", range(8))
def test_a_written_qform_places_the_image_as_the_sform_does(tmp_path, seed):
    axes = Rotation.random(random_state=seed).as_matrix() * [1, 1, (-1) ** seed]
    grid = replace(GRID, direction=tuple(axes.ravel()))
    write_image(path := tmp_path / "ct.nii", Image(grid, scan_hu()))
    path.write_bytes(path.read_bytes()[:254] + bytes(2) + path.read_bytes()[256:])
    for found_mm in (
        sitk.ReadImage(path).TransformIndexToPhysicalPoint((30, 29, 11)),
        read_image(path).grid.to_mm((30, 29, 11)),
    ):
        np.testing.assert_allclose(found_mm, grid.to_mm((30, 29, 11)), atol=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"ElementSpacing": "0.1 0.2 0.3", "Offset": "1 2 3", "DistanceUnits": "cm"},
        {"ElementSpacing": "1000 2000 3000", "Origin": "1e4 2e4 3e4", "DistanceUnits": "um"},
        {"ElementSpacing": None, "ElementSize": "1 2 3", "Position": "10 20 30", "DistanceUnits": "?"},
        {"ElementSpacing": "1 2 3", "ElementSize": "5 5 5", "Offset": "10 20 30", "AnatomicalOrientation": "RAI"},
    ],
)
def test_a_metaimage_lies_where_its_header_says(tmp_path, fields):
    grid = read_image(by_hand(tmp_path / "ct.mha", bytes(48), **fields)).grid
    np.testing.assert_allclose(grid.to_mm((1, 1, 1)), [11, 22, 33])


def test_a_metaimages_own_rescaling_counts(tmp_path):
    scale = {"ElementToIntensityFunctionSlope": 2, "ElementToIntensityFunctionOffset": -1024}
    path = by_hand(tmp_path / "ct.mha", np.full(24, 512, "<i2").tobytes(), **scale)
    assert not read_image(path).values_zyx.any()


COUNTED = np.arange(24, dtype="<i2")


def nrrd_by_hand(path, body=None, **fields):
    fields = {"type": "signed short", "dimension": 3, "sizes": "4 3 2", "endian": "little", "encoding": "raw"} | fields
    lines = [f"{key.replace('_', ' ')}: {value}\r\n" for key, value in fields.items() if value is not None]
    path.write_bytes("".join(["NRRD0005\r\n# by hand\r\n", *lines, "\r\n"]).encode() + (body or COUNTED.tobytes()))
    return path


def placed(space, x, y, z, units=None):
    """One unit of x, y and z in the space, for a grid of 1 x 2 x 3 mm at (10, 20, 30)."""
    directions, origin = f"({x},0,0) (0, {2 * y}, 0) (0,0,{3 * z})", f"({10 * x},{20 * y},{30 * z})"
    return {"space": space, "space_directions": directions, "space_origin": origin, "space_units": units}


@pytest.mark.parametrize(
    "fields",
    [
        placed("LPS", 1, 1, 1),
        placed("right-anterior-superior", -1, -1, 1),
        placed("RAS", -0.1, -0.1, 0.1, '"cm" "cm" "cm"'),
        placed("left-anterior-superior", 1, -1, 1, '"mm" "mm" "millimeters"'),
        placed("scanner-xyz", 0.001, 1000, 1000, '"m" "\N{MICRO SIGN}m" "microns"'),
        placed(None, 1, 1, 1) | {"space_dimension": 3},
        {"spacings": "0.1 0.2 0.3", "units": '"cm" "cm" "cm"', "axis_mins": "0.95 1.9 2.85"},
        {"spacings": "1 2 3", "axismins": "10 20 30", "centers": "node node node"},
    ],
)
def test_a_nrrd_lies_where_its_header_says(tmp_path, fields):
    image = read_image(nrrd_by_hand(tmp_path / "ct.nrrd", **fields))
    np.testing.assert_allclose(image.grid.to_mm([(0, 0, 0), (1, 1, 1)]), [(10, 20, 30), (11, 22, 33)])
    assert np.array_equal(image.values_zyx.ravel(), COUNTED)


@pytest.mark.parametrize(
    ("fields", "body"),
    [
        ({"endian": "big"}, COUNTED.astype(">i2").tobytes()),
        ({"encoding": "ASCII", "endian": None}, " ".join(map(str, COUNTED)).encode()),
        ({"encoding": "gz", "byte_skip": 3}, gzip.compress(b"abc" + COUNTED.tobytes(), mtime=0)),
        ({"byte_skip": -1}, b"skipped" + COUNTED.tobytes()),
        ({"data_file": "côté.raw", "line_skip": 1}, b" "),
        ({"dimension": 4, "sizes": "1 4 3 2", "spacings": "nan 1 1 1"}, None),
    ],
    ids=range(6),
)
def test_other_writers_nrrds(tmp_path, fields, body):
    (tmp_path / "côté.raw").write_bytes(b"title\n" + COUNTED.tobytes())
    image = read_image(nrrd_by_hand(tmp_path / "ct.nrrd", body, **{"spacings": "1 1 1"} | fields))
    assert np.array_equal(image.values_zyx, COUNTED.reshape(2, 3, 4))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"spacings": None}, "states no spacing"),
        ({"spacings": "1 1 nan"}, "states no spacing"),
        ({"space_directions": "(1,0,0) (0,1,0) none"}, "states no spacing"),
        ({"space_directions": "(1,0,0) (0,1,0) (0,0,0)"}, "spacing: expected positive"),
        ({"space_directions": "(1,0,0) (0,1,0) (0,1,3)"}, "not perpendicular"),
        ({"spacings": "1,5 1,5 3"}, "spacings: expected 3 numbers"),
        (placed("3D-left-handed", 1, 1, 1), "space: expected LPS"),
        (placed("LPS", 1, 1, 1, '"in" "in" "in"'), "space units: expected mm"),
        ({"dimension": 4, "sizes": "2 2 3 2", "spacings": "nan 1 1 1"}, "one value a voxel"),
        ({"sizes": "4 3 1"}, "more data"),
        ({"endian": None}, "endian: missing"),
        ({"encoding": "bzip2"}, "encoding"),
    ],
)
def test_an_unusable_nrrd_is_refused(tmp_path, capfd, fields, cause):
    assert cause in refusal(nrrd_by_hand(tmp_path / "ct.nrrd", **{"spacings": "1 1 1"} | fields), capfd)


@pytest.mark.parametrize("suffix", [".mha", ".nii", ".nii.gz", ".nrrd"])
def test_no_file_is_open_when_it_is_replaced(tmp_path, monkeypatch, suffix):
    """Windows would refuse. Python opens every file, so that any name works there too."""
    opened, real_open, real_replace = [], io.open, os.replace

    def replace_if_closed(*paths, **options):
        assert opened and all(file.closed for file in opened)
        real_replace(*paths, **options)

    monkeypatch.setattr(io, "open", lambda *args, **options: opened.append(real_open(*args, **options)) or opened[-1])
    monkeypatch.setattr(os, "replace", replace_if_closed)
    for name in "ImageFileReader", "ReadImage", "WriteImage":
        monkeypatch.delattr(sitk, name)
    write_image(path := tmp_path / f"患者 é{suffix}", Image(GRID, scan_hu()))
    write_image(path, read_image(path))
    assert np.array_equal(read_image(path).values_zyx, scan_hu())


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("join", [sitk.Compose, sitk.JoinSeries], ids=["channels", "4D"])
def test_layers_are_read_only_where_they_are_asked_for(tmp_path, capfd, suffix, join):
    path, expected = tmp_path / f"labels{suffix}", [(scan_hu() > level).astype("u1") for level in (-500, 0)]
    sitk.WriteImage(join([sitk.ReadImage(save(path, layer)) for layer in expected]), path)
    layers, _ = read_layers(path)
    assert np.array_equal([layer.values_zyx for layer in layers], expected)
    np.testing.assert_allclose(layers[1].grid.to_mm((30, 29, 11)), GRID.to_mm((30, 29, 11)), atol=1e-4)
    assert "expected" in refusal(path, capfd)


def test_a_negative_spacing_is_a_flip(tmp_path):
    path = by_hand(tmp_path / "ct.mha", bytes(48), ElementSpacing="1 2 -3", Offset="10 20 30")
    assert read_image(path).grid.to_mm((1, 1, 1)).tolist() == [11, 22, 27]


@pytest.mark.parametrize(("suffix", "compressed"), STORAGE)
@pytest.mark.parametrize("kept", [0, 100, 2000, -1])
def test_a_truncated_file_is_refused(tmp_path, capfd, suffix, compressed, kept):
    path = save(tmp_path / f"ct{suffix}", scan_hu().astype("i2"), compressed)
    path.write_bytes(path.read_bytes()[:kept])
    assert "truncated" in refusal(path, capfd)


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("position", [3000, -300, -3])
def test_a_flipped_bit_in_compressed_data_is_refused(tmp_path, capfd, suffix, position):
    path = save(tmp_path / f"ct{suffix}", scan_hu().astype("i2"))
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)
    assert "corrupt" in refusal(path, capfd)


@pytest.mark.parametrize(("suffix", "compressed"), STORAGE)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_voxel_that_is_not_finite_is_refused(tmp_path, capfd, suffix, compressed, value):
    values = scan_hu().astype("f4")
    values[5, 6, 7] = value
    assert "NaN or infinite" in refusal(save(tmp_path / f"ct{suffix}", values, compressed), capfd)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"NDims": 2, "DimSize": "6 4"}, "expected a 3D image, got 2D"),
        ({"NDims": 4, "DimSize": "2 2 3 2", "ElementSpacing": "1 1 1 1"}, "expected a 3D image, got 4D"),
        ({"DimSize": "2 3 2", "ElementNumberOfChannels": 2}, "one value a voxel"),
        ({"DimSize": "9000 9000 9000"}, "limit of 268,435,456 voxels"),
        ({"DimSize": "4 3 1"}, "more data"),
        ({"DimSize": "4 3 0"}, "size: expected three positive"),
        ({"DimSize": "4 3"}, "DimSize"),
        ({"NDims": "three"}, "NDims"),
        ({"ElementSpacing": "1 0 1"}, "spacing"),
        ({"ElementSpacing": "1,5 1,5 3"}, "ElementSpacing"),
        ({"Offset": "0 nan 0"}, "Offset"),
        ({"TransformMatrix": "1 0 0 0.5 1 0 0 0 1"}, "direction"),
        ({"ElementType": "MET_STRING"}, "ElementType"),
        ({"BinaryData": False}, "text"),
        ({"ElementSpacing": None}, "states no spacing"),
        ({"DistanceUnits": "inch"}, "DistanceUnits"),
        ({"AnatomicalOrientation": "RAS"}, "ambiguous without a TransformMatrix"),
        ({"Offset": "0 0 0", "Position": "0 0 5"}, "Offset and Position"),
    ],
)
def test_an_unusable_header_is_refused(tmp_path, capfd, fields, cause):
    assert cause in refusal(by_hand(tmp_path / "ct.mha", bytes(48), **fields), capfd)


def test_missing_and_foreign_files_are_refused(tmp_path, capfd):
    assert refusal(tmp_path / "ct.mha", capfd) == "no such file"
    assert "folder" in refusal(tmp_path, capfd)
    (tmp_path / "ct.png").touch()
    assert "unknown image format" in refusal(tmp_path / "ct.png", capfd)
    save(tmp_path / "ct.mhd", scan_hu(), compressed=False)
    (tmp_path / "ct.raw").unlink()
    assert "ct.raw" in refusal(tmp_path / "ct.mhd", capfd)


def with_block(values, value, rows):
    values = values.copy()
    values[:, :rows] = value
    return values


@pytest.mark.parametrize(
    "values",
    [
        scan_hu(),
        *(with_block(scan_hu(), padding, 6) for padding in (-2000, -3024, -32768)),
        with_block(scan_hu(), 30000, 2),
        np.zeros(GRID.shape_zyx),
        np.full(GRID.shape_zyx, -1000),
        np.full(GRID.shape_zyx, -3024),
        with_block(np.zeros(GRID.shape_zyx), 1000, 3),
        with_block(np.full(GRID.shape_zyx, -1000), 1000, 20),
    ],
)
def test_hounsfield_units_pass_unchanged(tmp_path, values):
    assert np.array_equal(read_ct(save(tmp_path / "ct.mha", values.astype("i2"))).values_zyx, values)


@pytest.mark.parametrize(
    "values",
    [
        (scan_hu() + 1024).astype("u2"),
        scan_hu().astype("i2").astype("u2"),
        with_block(scan_hu() + 1024, -2000, 6),
        with_block(scan_hu() + 1024, -1024, 6),
        (scan_hu() > -500) * 1000.0,
        np.abs(scan_hu() + 1000) / 3,
        (scan_hu() - scan_hu().mean()) / scan_hu().std(),
    ],
    ids=["offset", "wrapped", "offset-padded", "offset-masked", "offset-phantom", "mr", "standardised"],
)
def test_other_units_are_refused_as_ct(tmp_path, capfd, values):
    assert "not Hounsfield units" in refusal(save(tmp_path / "ct.mha", values), capfd, read_ct)
