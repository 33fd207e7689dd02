"""What must hold whatever the weights: conventions, invariance to storage, and the edges of the image."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from beam3r.engine import DoseEngine
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image

SPACING_MM = {"photon": (2.0, 2.0, 2.0), "proton": (1.0, 1.0, 3.0)}
SIZE_MM = np.array([132, 132, 72])
both = pytest.mark.parametrize("particle", SPACING_MM)


def phantom(spacing_mm, mixed=True):
    """A cylinder about the origin; `mixed` adds a ball of lung and a rod of bone."""
    count = np.rint(SIZE_MM / spacing_mm).astype(int)
    grid = Grid(tuple(count[::-1].tolist()), spacing_mm, tuple(-(count - 1) / 2 * spacing_mm))
    x, y, z = np.moveaxis(centres_mm(grid), -1, 0)

    def inside(distance_mm, radius_mm):  # soft edges, so that every spacing samples one object
        return 1 / (1 + np.exp((distance_mm - radius_mm).clip(-30, 30)))

    hu = 1024 * inside(np.hypot(x, y), 55) - 1024
    if mixed:
        hu += 700 * inside(np.hypot(x - 20, y + 30), 7) - 750 * inside(np.sqrt((x - 8) ** 2 + y**2 + (z - 5) ** 2), 16)
    return Image(grid, np.rint(hu).astype(np.int16))


def centres_mm(grid):
    return grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1))


def dose(engine, ct, beam, cutoffs_gy=None):
    (patch,) = engine.maps(engine.prepare(ct), [beam], cutoffs_gy)
    assert patch.values_zyx.dtype == np.float32 and patch.values_zyx.flags.c_contiguous
    return patch.expand(ct.grid)


def centroid_mm(values, grid):
    return np.tensordot(values, centres_mm(grid), 3) / values.sum(dtype=float)


def to_itk(values, grid):
    image = sitk.GetImageFromArray(values)
    image.SetSpacing(grid.spacing_xyz_mm)
    image.SetOrigin(grid.origin_xyz_mm)
    image.SetDirection(grid.direction)
    return image


def from_itk(image):
    grid = Grid(image.GetSize()[::-1], image.GetSpacing(), image.GetOrigin(), image.GetDirection())
    return Image(grid, sitk.GetArrayFromImage(image))


def rms_error(found, expected, tissue):
    high = tissue & (expected > 0.1 * expected.max())
    return np.sqrt(np.mean((found - expected)[high] ** 2)) / expected.max()


@both
@pytest.mark.parametrize("gantry_deg, source_side", [(0, (0, -1)), (90, (1, 0)), (180, (0, 1)), (-90, (-1, 0))])
def test_dose_lies_on_the_source_side(shipped, aim, particle, gantry_deg, source_side):
    ct = phantom(SPACING_MM[particle], mixed=False)
    values, towards_mm = dose(shipped[particle], ct, aim(particle, gantry_deg, energy_mev=70)), np.r_[source_side, 0]
    near, far, beside = (
        values[np.linalg.norm(centres_mm(ct.grid) - 30 * place, axis=-1) < 4].mean()
        for place in (towards_mm, -towards_mm, np.cross(towards_mm, [0, 0, 1]))
    )
    assert near > 1.25 * far and near > 10 * beside


def test_leaves_travel_along_x_at_gantry_zero_and_pair_zero_is_lowest(shipped, aim):
    ct = phantom(SPACING_MM["photon"], mixed=False)
    values = dose(shipped["photon"], ct, aim("photon", 0, tips_mm=(10, 30), pairs=range(35, 39)))
    x, _, z = centroid_mm(values > 0.5 * values.max(), ct.grid)
    assert (x, z) == pytest.approx((20, -15), abs=1.5)


def test_the_field_turns_electrons_to_minus_x_and_its_reverse_mirrors_the_dose(shipped, aim):
    ct, model = phantom(SPACING_MM["photon"], mixed=False), shipped["photon"].model
    values = dose(shipped["photon"], ct, aim("photon", 0, tips_mm=(-15, 15)))
    assert -1.5 < centroid_mm(values, ct.grid)[0] < -0.2  # the force -e v x B, with v along +y and B along +z

    reverse = replace(model.config.beam_model, field_z_tesla=-0.35)
    found = dose(DoseEngine(model, torch.device("cpu"), machine=reverse), ct, aim("photon", 0, tips_mm=(-5, 25)))
    expected = dose(shipped["photon"], ct, aim("photon", 0, tips_mm=(-25, 5)))[..., ::-1]
    assert abs(found - expected).max() < 2e-3 * expected.max()  # the far field's blocks are not symmetric


def test_material_upstream_shortens_the_range_by_its_thickness(shipped, in_vacuum, aim):
    ct, model = phantom(SPACING_MM["proton"], mixed=False), shipped["proton"].model
    shifted = replace(model.config.beam_model, upstream_wet_mm=5.0)
    engines = in_vacuum["proton"], DoseEngine(model, torch.device("cpu"), machine=shifted)
    plain, degraded = (dose(engine, ct, aim("proton", 0)).sum((0, 2)).argmax() for engine in engines)
    assert plain - degraded == pytest.approx(5, abs=1)


@both
@pytest.mark.parametrize("orientation", ["RAI", "SLP", "PIR"])
def test_flipped_and_permuted_storage_gives_the_same_dose(shipped, aim, particle, orientation):
    ct, beam = phantom(SPACING_MM[particle]), aim(particle, 33, (4.0, -3.0, 5.0))
    stored = from_itk(sitk.DICOMOrient(to_itk(ct.values_zyx, ct.grid), orientation))
    found = from_itk(sitk.DICOMOrient(to_itk(dose(shipped[particle], stored, beam), stored.grid), "LPS")).values_zyx
    expected = dose(shipped[particle], ct, beam)
    assert abs(found - expected).max() < 1e-4 * expected.max()


@both
@pytest.mark.parametrize("spacing_mm, tilt", [((0.8, 0.8, 1.5), 0), ((1.5, 1.5, 2.4), 0), ((1.0, 1.0, 1.0), 0.2)])
def test_other_spacings_and_oblique_storage_give_the_same_dose(shipped, aim, particle, spacing_mm, tilt):
    ct, beam, other = phantom(SPACING_MM[particle]), aim(particle, 33, (4.0, -3.0, 5.0)), phantom(spacing_mm)
    if tilt:
        turn = sitk.Euler3DTransform((0, 0, 0), tilt, 0, 2 * tilt)
        place = turn.TransformPoint(other.grid.origin_xyz_mm), spacing_mm, turn.GetMatrix()
        source = to_itk(other.values_zyx, other.grid)
        other = from_itk(sitk.Resample(source, source.GetSize(), sitk.Transform(), sitk.sitkLinear, *place, -1024))
    found = sitk.Resample(to_itk(dose(shipped[particle], other, beam), other.grid), to_itk(ct.values_zyx, ct.grid))
    # Each grid blurs sharp edges in its own way, so compare at 4 mm resolution.
    found, expected = (
        ndimage.gaussian_filter(values * (ct.values_zyx > -200), np.divide(4, ct.grid.spacing_xyz_mm[::-1]))
        for values in (from_itk(found).values_zyx, dose(shipped[particle], ct, beam))
    )
    assert rms_error(found, expected, ct.values_zyx > -200) < 0.012
    np.testing.assert_allclose(centroid_mm(found, ct.grid), centroid_mm(expected, ct.grid), atol=0.3)


@both
@pytest.mark.parametrize("padding_hu, dtype", [(-2000, np.int16), (-32768, np.int16), (-3024, np.float64)])
def test_padding_values_and_pixel_types_change_nothing(shipped, aim, particle, padding_hu, dtype):
    ct, beam = phantom(SPACING_MM[particle]), aim(particle, 200)
    padded = Image(ct.grid, np.where(ct.values_zyx == -1024, padding_hu, ct.values_zyx).astype(dtype))
    np.testing.assert_array_equal(dose(shipped[particle], padded, beam), dose(shipped[particle], ct, beam))


@both
def test_metal_beyond_the_table_counts_as_its_densest_entry(shipped, aim, particle):
    ct = phantom(SPACING_MM[particle])
    capped, beyond = (Image(ct.grid, np.where(ct.values_zyx > 500, hu, ct.values_zyx)) for hu in (4000, 30000))
    beam = aim(particle, 33)
    np.testing.assert_array_equal(dose(shipped[particle], beyond, beam), dose(shipped[particle], capped, beam))


@both
def test_gas_inside_the_body_keeps_its_dose_and_the_outside_has_none(shipped, aim, particle):
    ct = phantom(SPACING_MM[particle], mixed=False)
    gas = np.linalg.norm(centres_mm(ct.grid) - [0, -20, 0], axis=-1) < 4
    values = dose(shipped[particle], Image(ct.grid, np.where(gas, -1024, ct.values_zyx)), aim(particle, 0))
    assert not values[ct.values_zyx == -1024].any()
    assert 0.7 < values[gas].mean() / values[ndimage.binary_dilation(gas) & ~gas].mean() < 1.2


@both
@pytest.mark.parametrize("gantry_deg", [0, 90, 45])
@pytest.mark.parametrize("target_mm", [(400.0, 400.0, 0.0), (0.0, 0.0, 300.0), (0.0, 0.0, -1e7)])
def test_a_beam_that_misses_gives_zeros(shipped, aim, particle, gantry_deg, target_mm):
    assert not dose(shipped[particle], phantom(SPACING_MM[particle]), aim(particle, gantry_deg, target_mm)).any()


@pytest.mark.parametrize("tips_mm", [(0, 0), (10, -10)])
def test_closed_and_crossed_leaves_give_zeros(shipped, aim, tips_mm):
    assert not dose(shipped["photon"], phantom(SPACING_MM["photon"]), aim("photon", 10, tips_mm=tips_mm)).any()


@both
def test_an_empty_image_gives_zeros(shipped, aim, particle):
    grid = phantom(SPACING_MM[particle]).grid
    assert not dose(shipped[particle], Image(grid, np.full(grid.shape_zyx, -1024)), aim(particle, 0)).any()


@both
def test_random_beams_at_the_edges_of_thin_images_give_bounded_dose(shipped, aim, particle):
    rng, engine, whole = np.random.default_rng(0), shipped[particle], phantom(SPACING_MM[particle])
    ceiling_gy = 2.5 * dose(engine, whole, aim(particle, 0)).max()
    for slices in 1, 2, 5, 24:
        grid = whole.grid.crop((0, 0, 0), (slices, *whole.grid.shape_zyx[1:]))
        patient = engine.prepare(Image(grid, whole.values_zyx[:slices]))
        targets_mm = rng.uniform([-85, -85, -70], [85, 85, 10], (8, 3))
        beams = [aim(particle, rng.uniform(-720, 720), tuple(mm), rng.uniform(32, 200)) for mm in targets_mm]
        for patch in engine.maps(patient, beams):
            assert ((patch.values_zyx >= 0) & (patch.values_zyx < ceiling_gy)).all()


@both
def test_a_cutoff_keeps_exactly_the_values_above_it_as_float64(shipped, aim, particle):
    ct, beam = phantom(SPACING_MM[particle]), aim(particle, 33)
    whole = dose(shipped[particle], ct, beam).astype(float)
    held_gy = np.sort(whole[whole > 0.02 * whole.max()])[0]
    for cutoff_gy in held_gy, np.nextafter(held_gy, 0), 0.002 * whole.max(), 1.0:
        found = dose(shipped[particle], ct, beam, [cutoff_gy]).astype(float)
        assert (found[found > 0] > cutoff_gy).all()
        clear = abs(whole - cutoff_gy) > 1e-4 * cutoff_gy  # another box rounds its sums differently
        np.testing.assert_allclose(found[clear], (whole * (whole > cutoff_gy))[clear], rtol=1e-4)


@both
def test_the_sum_is_the_weighted_sum_of_the_maps_in_any_company(shipped, aim, particle):
    ct, engine, weights = phantom(SPACING_MM[particle]), shipped[particle], [2.0, 0.0, 0.5, 1.0, 3.0]
    beams = [aim(particle, 70 * index) for index in range(len(weights))]
    expected = sum(weight * dose(engine, ct, beam) for weight, beam in zip(weights, beams, strict=True))
    np.testing.assert_allclose(engine.summed(engine.prepare(ct), beams, weights).values_zyx, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "particle, change, cause",
    [
        ("photon", {"sad_mm": 800.0}, "SAD"),
        ("photon", {"left_mm": (0.0,) * 60}, "80 leaf pairs, got 60"),
        ("photon", {"left_mm": (-200.0,) * 80, "right_mm": (200.0,) * 80}, "1600 cm2"),
        ("photon", {"gantry_deg": np.nan}, "finite"),
        ("photon", {"isocenter_mm": (0.0, -1e5, 0.0)}, "iso_center"),
        ("proton", {"energy_mev": 230.0}, "energy"),
        ("proton", {"energy_mev": np.nan}, "energy"),
        ("photon", {"couch_deg": 10}, "couch_angle: .* in a magnetic field"),
        ("proton", {"sigma_spot_mm": 0.5}, "sigma_spot_mm"),
        ("proton", {"source_mm": (0.0, -20.0, 0.0)}, "inside the image"),
    ],
)
def test_beams_that_the_model_cannot_represent_are_refused_by_name(shipped, aim, particle, change, cause):
    with pytest.raises(InputError, match=cause):
        dose(shipped[particle], phantom(SPACING_MM[particle]), replace(aim(particle, 0), **change))


@pytest.mark.parametrize("spacing_mm, cause", [((0.002,) * 3, "millimetres"), ((200.0,) * 3, "limit")])
def test_an_image_of_impossible_size_is_refused(shipped, spacing_mm, cause):
    with pytest.raises(InputError, match=cause):
        shipped["photon"].prepare(Image(Grid((20, 20, 20), spacing_mm), np.zeros((20, 20, 20))))


def test_the_other_particle_and_unknown_devices_are_refused(shipped, aim):
    with pytest.raises(InputError, match="photon weights"):
        shipped["photon"].check(aim("proton", 0))
    with pytest.raises(InputError, match="device"):
        DoseEngine.load("photon", device="cuda:99")


def test_a_field_longer_than_the_image_is_attenuated_along_its_own_rays(shipped, aim, monkeypatch):
    monkeypatch.setattr(shipped["photon"].model, "corrects", False)
    hu = np.zeros((30, 150, 30), np.int16)
    hu[25:, 10:40] = 1500  # in the last slices and upstream, so that rays through it leave the image early
    ct = Image(Grid(hu.shape, (2.0, 2.0, 2.0), (-29.0, -149.0, 30.0)), hu)
    longer = Image(ct.grid.crop((0, 0, 0), (60, 150, 30)), np.pad(hu, [(0, 30), (0, 0), (0, 0)], constant_values=-1023))
    beam = aim("photon", 0, pairs=range(40, 66))
    found, expected = (dose(shipped["photon"], image, beam)[:30] for image in (ct, longer))
    assert abs(found - expected).max() < 0.01 * expected.max()
