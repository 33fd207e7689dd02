import resource
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import sparse

import beam3r
from beam3r import DoseCalculator, InputError, PlannedBeam
from beam3r.engine import DoseEngine
from beam3r.io import influence
from beam3r.paths import SHIPPED_WEIGHTS

values = sitk.GetArrayFromImage
PARTICLES = ["photon", "proton"]


def phantom(outside_hu=-1024, dtype="i2", metal_hu=900):
    hu = np.full((15, 41, 45), outside_hu, dtype)
    hu[:, 4:-4, 4:-4] = 0
    hu[3:9, 10:16, 20:30] = -700
    hu[7:9, 20:22, 24:27] = metal_hu
    image = sitk.GetImageFromArray(hu)
    image.SetSpacing((2, 2, 3))
    image.SetOrigin((-44, -40, -21))
    return image


@pytest.fixture(scope="module")
def calculator():
    return DoseCalculator(phantom())


@pytest.fixture
def plan(aim, particle):
    """Two beams that hit, and between them one that misses."""
    beams = aim(particle, 20, energy_mev=65), aim(particle, 0, (0.0, 0.0, 400.0)), aim(particle, 250, energy_mev=80)
    return [
        PlannedBeam(f"map{i}", beam, weight) for i, (beam, weight) in enumerate(zip(beams, (2, 1, 0.5), strict=True))
    ]


def assert_same_dose(found, expected):
    assert expected.max() > 0
    assert abs(found - expected).max() < 1e-4 * expected.max()  # float32, in another order of summation


@pytest.mark.parametrize("particle", PARTICLES)
def test_the_sum_the_maps_and_the_matrix_are_one_dose(calculator, plan):
    images, matrix = list(calculator.maps(plan)), calculator.influence(plan)
    maps = np.array([values(image) for image in images])
    assert isinstance(matrix, sparse.csc_array) and matrix.dtype == np.float32 and matrix.has_canonical_format
    assert (matrix != sparse.csc_array(maps.reshape(3, -1).T)).nnz == 0
    assert matrix.nnz == np.count_nonzero(maps) and not maps[1].any()
    assert_same_dose(values(dose := calculator.dose(plan)), 2 * maps[0] + 0.5 * maps[2])
    assert_same_dose(values(calculator.dose(plan, [0, 0, 3])), 3 * maps[2])
    assert all(image.IsSameImageGeometryAs(phantom()) for image in (dose, *images))
    for whole, cropped in zip(images, calculator.maps(plan, cropped=True), strict=True):
        assert np.array_equal(
            values(sitk.Resample(cropped, whole, interpolator=sitk.sitkNearestNeighbor)), values(whole)
        )


@pytest.mark.parametrize("particle", ["proton"])
@pytest.mark.parametrize("per_map", [None, "maps"])
def test_a_cutoff_and_a_mask_thin_the_matrix_and_not_the_sum(calculator, plan, tmp_path, per_map):
    maps, mask = np.array([values(image) for image in calculator.maps(plan)]), phantom() == 0
    options = {"per_map": per_map and tmp_path / per_map, "cutoff_percent": 5, "mask": mask}
    calculator.write(plan, tmp_path / "dose.nii", influence=tmp_path / "matrix.npz", **options)
    expected = maps * (maps > 0.05 * maps.max((1, 2, 3), keepdims=True)) * values(mask)
    assert np.array_equal(sparse.load_npz(tmp_path / "matrix.npz").toarray(), expected.reshape(3, -1).T)
    assert_same_dose(values(sitk.ReadImage(tmp_path / "dose.nii")), 2 * maps[0] + 0.5 * maps[2])


@pytest.mark.parametrize("particle", ["proton"])
def test_a_mask_is_the_union_of_structures_on_their_own_grids(calculator, plan, tmp_path):
    lung, metal = phantom() == -700, phantom() == 900
    sitk.WriteImage(sitk.DICOMOrient(lung[18:32, 8:18], "SRA"), tmp_path / "lung.nii.gz")
    sitk.WriteImage(sitk.Compose(metal, lung * 0), tmp_path / "metal.nrrd")
    expected = calculator.influence(plan[:1]).toarray() * values(lung | metal).reshape(-1, 1)
    assert expected.any() and np.array_equal(calculator.influence(plan[:1], mask=tmp_path).toarray(), expected)


@pytest.mark.parametrize("particle", PARTICLES)
def test_ordinary_storage_gives_the_same_dose(calculator, plan, tmp_path):
    expected = values(calculator.dose(plan[:1]))
    stored = {
        "flipped.nii.gz": sitk.DICOMOrient(phantom(), "RAI"),
        "permuted é.nrrd": sitk.DICOMOrient(phantom(-32768), "SLA"),
        "float.mha": phantom(-3024, "f8"),
        "padded.nii": phantom(-2000, "i4"),
    }
    for name, image in stored.items():
        sitk.WriteImage(image, tmp_path / name)
        dose = DoseCalculator(beam3r.load_image(tmp_path / name)).dose(plan[:1])
        assert dose.IsSameImageGeometryAs(image)
        assert_same_dose(values(sitk.DICOMOrient(dose, "LPS")), expected)


def test_metal_is_capped_and_unsigned_water_is_water(aim):
    def dose(image):
        return values(DoseCalculator(image).dose([aim("proton", 20, energy_mev=70)]))

    assert_same_dose(dose(phantom(metal_hu=30000)), dose(phantom(metal_hu=4000)))
    assert_same_dose(dose(sitk.Cast(phantom() * 0, sitk.sitkUInt16)), dose(phantom() * 0))


def test_weights_are_loaded_once_and_again_when_they_change(aim, tmp_path, monkeypatch):
    loads, load = [], DoseEngine.load
    monkeypatch.setattr(DoseEngine, "load", lambda *arguments: loads.append(arguments) or load(*arguments))
    shutil.copy(SHIPPED_WEIGHTS / "proton.safetensors", tmp_path)
    for _ in range(2):
        DoseCalculator(phantom(), weights=tmp_path).dose([aim("proton", 0)])
    assert len(loads) == 1
    (tmp_path / "proton.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="not a whole BEAM3R weight bundle"):
        DoseCalculator(phantom(), weights=tmp_path).dose([aim("proton", 0)])


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (np.zeros((3, 3, 3)), {}, "image: expected a SimpleITK image or a path, got ndarray"),
        (phantom()[:, :, 0], {}, "image: size: expected a 3D image"),
        (sitk.Compose(phantom(), phantom()), {}, "image: pixel type"),
        (sitk.Image(9, 9, 9, sitk.sitkComplexFloat32), {}, "image: pixel type"),
        (phantom(dtype="f4", metal_hu=np.nan), {}, "image: voxels: the image holds NaN"),
        (phantom() + 1024, {}, "image: voxels: not Hounsfield units"),
        (phantom(), {"modality": "pet"}, "modality"),
        (phantom(), {"region": "thorax"}, "region"),
    ],
)
def test_a_bad_image_is_refused(image, options, cause):
    with pytest.raises(InputError, match=f"^{cause}"):
        DoseCalculator(image, **options)


def test_a_bad_plan_is_refused_by_the_call_itself(calculator, aim):
    good = aim("proton", 0)
    for call, cause in [
        (lambda: calculator.maps([]), "no control points or beamlets"),
        (lambda: calculator.maps(good), "plan: expected a path or a list"),
        (lambda: calculator.maps({"beams": []}), "plan: entry 0: expected a PlannedBeam"),
        (lambda: calculator.maps([good, aim("photon", 0)]), "plan: mixes"),
        (lambda: calculator.maps([good, replace(good, energy_mev=250)]), "plan: entry 1: energy"),
        (lambda: calculator.dose([good], [1, 2]), "beam_weights: expected 1 numbers"),
        (lambda: calculator.dose([good, good], [1, -1]), "entry 1: weight"),
        (lambda: calculator.dose([PlannedBeam("a", good, np.nan)]), r"entry 0 \(a\): weight"),
        (lambda: calculator.influence([good], cutoff_percent=100), "cutoff"),
        (lambda: calculator.influence([good], mask=phantom() * 0), "mask: every voxel is 0"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_a_matrix_far_over_the_limit_is_refused_early(calculator, aim, monkeypatch):
    beam = aim("proton", 0, energy_mev=35)
    entries = calculator.influence([beam]).nnz
    monkeypatch.setattr(influence, "MAX_ENTRIES", 3 * entries)
    monkeypatch.setattr(influence, "FORECAST_MAPS", 2)
    assert calculator.influence([beam] * 3).nnz == 3 * entries
    for count in 4, 5000:
        with pytest.raises(InputError, match=f"about {count * entries:,} entries"):
            calculator.influence([beam] * count)


def test_a_full_disk_leaves_none_of_the_outputs(calculator, aim, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"matrix\.npz"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, limits[1]))  # room for the dose alone
        try:
            calculator.write([aim("proton", 0)] * 4, tmp_path / "dose.mha", influence=tmp_path / "matrix.npz")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())


def test_the_package_imports_its_names_only_when_used():
    script = "import sys, beam3r; print(sorted({'numpy', 'torch', 'SimpleITK'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert [getattr(beam3r, name).__name__ for name in beam3r.__all__] == beam3r.__all__
    assert not hasattr(beam3r, "nothing")
