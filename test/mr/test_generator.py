"""The shipped generator, on an MR simulated by a recipe that it was not trained on."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from beam3r.errors import InputError
from beam3r.evaluation.map_metrics import beam_mae
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import check_hounsfield, grid_of, to_sitk
from beam3r.mr import require_mr
from beam3r.physics.tissue import body_mask


def from_sitk(image):
    return Image(grid_of(image), sitk.GetArrayFromImage(image))


def resampled(image, grid, fill=0):
    reference = to_sitk(Image(grid, np.zeros(grid.shape_zyx, np.float32)))
    return from_sitk(sitk.Resample(to_sitk(image), reference, defaultPixelValue=fill, outputPixelType=sitk.sitkFloat32))


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture(scope="module")
def synthetic(generator, pair):
    return generator(pair[0])


def test_tissues_are_where_they_belong(synthetic, pair):
    hu, truth = synthetic.values_zyx, pair[1].values_zyx
    body = body_mask(truth)
    assert (synthetic.grid, hu.dtype) == (pair[0].grid, np.int16)
    assert (hu[~body] == -1024).mean() > 0.995
    assert min(dice(plane > -1024, expected) for plane, expected in zip(hu, body, strict=True)) > 0.99
    assert np.abs(hu - truth)[body].mean() < 0.2 * np.abs(truth[body]).mean()
    # Lung and cortical bone are equally dark in the MR.
    assert np.median(hu[body & (truth < -800)]) < -800
    assert (hu[truth > 600] > -200).mean() > 0.9
    assert -130 < np.median(hu[(truth > -130) & (truth < -70)]) < -70


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_dose_through_lung_has_a_third_of_an_all_water_bodys_error(synthetic, pair, shipped, aim, particle):
    engine, ct = shipped[particle], pair[1]
    target_mm, water = (
        tuple(ct.grid.to_mm([90, 115, 5.5])),
        Image(ct.grid, np.where(body_mask(ct.values_zyx), 0, -1024)),
    )
    beams = [aim(particle, gantry_deg, target_mm, pairs=range(39, 41)) for gantry_deg in (150, 215)]
    truth, ours, bulk = (
        [patch.expand(ct.grid) for patch in engine.maps(engine.prepare(each), beams)] for each in (ct, synthetic, water)
    )
    assert np.mean(list(map(beam_mae, truth, ours))) < np.mean(list(map(beam_mae, truth, bulk))) / 3


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (3e4, 0), (0.05, -0.7), (1, 500)])
def test_the_intensity_scale_does_not_matter(generator, synthetic, pair, scale, offset):
    hu = generator(Image(pair[0].grid, pair[0].values_zyx * scale + offset)).values_zyx
    assert (np.abs(hu - synthetic.values_zyx) > 1).mean() < 1e-4


@pytest.mark.parametrize("orientation", ["RAS", "LIP", "ASR"])
def test_the_stored_orientation_does_not_matter(generator, synthetic, pair, orientation):
    turned = generator(from_sitk(sitk.DICOMOrient(to_sitk(pair[0]), orientation)))
    np.testing.assert_array_equal(from_sitk(sitk.DICOMOrient(to_sitk(turned), "LPS")).values_zyx, synthetic.values_zyx)


@pytest.mark.parametrize(
    ("shape_zyx", "spacing_xyz_mm", "turn_deg"),
    [((8, 360, 360), (1, 1, 3), 0), ((4, 240, 240), (1.5, 1.5, 6), 0), ((12, 250, 250), (2, 2, 2), 35)],
)
def test_another_grid_gives_the_same_patient(generator, synthetic, pair, shape_zyx, spacing_xyz_mm, turn_deg):
    axes = Rotation.from_euler("z", turn_deg, degrees=True).as_matrix()
    grid = Grid(shape_zyx, spacing_xyz_mm, direction=tuple(axes.ravel()))
    middles_mm = (each.to_mm(np.subtract(each.shape_zyx[::-1], 1) / 2) for each in (pair[0].grid, grid))
    grid = replace(grid, origin_xyz_mm=tuple(np.subtract(*middles_mm)))
    hu, expected = generator(resampled(pair[0], grid)).values_zyx, resampled(synthetic, grid, -1024).values_zyx
    body = body_mask(np.where(expected > -500, 0, -1024))
    assert min(dice(plane > -1024, inside) for plane, inside in zip(hu, body, strict=True)) > 0.985
    assert abs((hu - expected)[body].mean()) < 20  # 2 % of water
    assert np.abs(hu - expected)[body].mean() < 45  # interpolation blurs every edge


def test_a_noisy_background_is_air_and_an_arm_is_kept(generator, pair):
    mr, body = (
        np.pad(values, ((0, 0), (0, 0), (0, 50))) for values in (pair[0].values_zyx, body_mask(pair[1].values_zyx))
    )
    y, x = np.ogrid[: mr.shape[1], : mr.shape[2]]
    radius = np.hypot(y - 90, x - 208)
    mr[:, radius < 19] = np.where(radius[radius < 19] > 15, 48, 15)  # fat around muscle
    noise = np.random.default_rng(0).normal(0, 3, (2, *mr.shape))
    hu = generator(Image(replace(pair[0].grid, shape_zyx=mr.shape), np.hypot(mr + noise[0], noise[1]))).values_zyx
    assert (abs(hu[:, radius < 17]) < 200).mean() > 0.98
    assert dice(hu > -1024, body | (radius < 19)) > 0.985
    assert (hu[~ndimage.binary_dilation(body | (radius < 19), iterations=3)] == -1024).all()


@pytest.mark.parametrize("pixel_mm", [1.0, 1.5, 2.0])
def test_drawing_the_skin_keeps_the_bodys_mass(generator, monkeypatch, pixel_mm):
    """The network is replaced by the exact answer: a cylinder of water whose edge voxels are partly full."""

    def share(count, size_mm):
        y_mm, x_mm = (np.indices((count, count)) - (count - 1) / 2) * size_mm
        return np.tile((0.5 + (40 - np.hypot(y_mm, x_mm)) / 3).clip(0, 1), (4, 1, 1))

    exact_hu = torch.from_numpy(1024 * share(60, 2.0) - 1024).float()
    monkeypatch.setattr(generator.models[0], "translate", lambda signal, body, box: exact_hu[box])
    signal = share(round(120 / pixel_mm), pixel_mm)
    signal += np.random.default_rng(0).uniform(0.005, 0.02, signal.shape)
    hu = generator(Image(Grid(signal.shape, (pixel_mm, pixel_mm, 2.5)), signal)).values_zyx
    area_mm2 = (hu[1] + 1024).sum() / 1024 * pixel_mm**2
    assert np.sqrt(area_mm2 / np.pi) == pytest.approx(40, abs=0.2)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_slices_are_enough(generator, pair, count):
    mr, truth = (each.values_zyx[4 : 4 + count] for each in pair)
    hu = generator(Image(replace(pair[0].grid, shape_zyx=mr.shape), mr)).values_zyx
    assert np.abs(hu - truth)[body_mask(truth)].mean() < 0.25 * np.abs(truth[body_mask(truth)]).mean()


@pytest.mark.parametrize("empty", [1, 2])
def test_the_slices_where_a_mask_ends_keep_their_tissue(generator, synthetic, pair, empty):
    mr = np.pad(pair[0].values_zyx, [(empty, empty), (0, 0), (0, 0)])
    hu = generator(Image(replace(pair[0].grid, shape_zyx=mr.shape), mr)).values_zyx[[empty, -1 - empty]]
    expected = synthetic.values_zyx[[0, -1]]
    assert abs(np.median((hu - expected)[expected > -150])) < 40


def test_a_masked_image_keeps_its_mask_exactly(synthetic, pair):
    np.testing.assert_array_equal(synthetic.values_zyx > -1024, body_mask(pair[1].values_zyx))


@pytest.mark.parametrize("noise", [0, 1])
def test_the_patient_goes_on_past_a_ragged_end_only_if_air_has_noise(generator, pair, noise):
    mr = pair[0].values_zyx + np.random.default_rng(0).rayleigh(noise, pair[0].grid.shape_zyx)
    mr[9:, :, 90:] = 0
    body = generator(Image(pair[0].grid, mr)).values_zyx[9:, :, 92:] > -1024
    assert dice(body, body_mask(pair[1].values_zyx)[9:, :, 92:]) > 0.97 if noise else not body.any()


def test_lungs_cut_open_by_the_side_faces_stay_in_the_body(generator, pair):
    grid = pair[0].grid.crop((0, 70, 0), (12, 50, 180))
    hu, body = generator(Image(grid, pair[0].values_zyx[:, 70:120])).values_zyx, body_mask(pair[1].values_zyx)
    assert dice(hu > -1024, body[:, 70:120]) > 0.985


@pytest.mark.parametrize(("offset", "cause"), [(0, "in Hounsfield units"), (1024, "never rescaled")])
def test_a_ct_is_refused(generator, pair, offset, cause):
    with pytest.raises(InputError, match=f"not an MR image.*{cause}"):
        generator(Image(pair[1].grid, pair[1].values_zyx + offset))


@pytest.mark.parametrize("scale", np.geomspace(5, 120, 12))
def test_an_mr_is_never_taken_for_a_ct(pair, scale):
    require_mr(Image(pair[0].grid, values := pair[0].values_zyx * scale))
    with pytest.raises(InputError, match="MR image"):
        check_hounsfield(values)


@pytest.mark.parametrize(
    ("value", "spacing_mm", "cause"), [(0, 2, "no patient"), (np.nan, 2, "not all finite"), (1, 0.002, "millimetres")]
)
def test_an_image_without_a_patient_is_refused(generator, value, spacing_mm, cause):
    with pytest.raises(InputError, match=cause):
        generator(Image(Grid((4, 9, 9), (spacing_mm,) * 3), np.full((4, 9, 9), value, np.float32)))
