import math

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from beam3r.errors import InputError
from beam3r.evaluation.depth_dose import depth_dose
from beam3r.evaluation.map_metrics import beam_mae, score_map
from beam3r.geometry.grid import Grid
from beam3r.plan.beams import Beamlet, ControlPoint

GRID = Grid((24, 41, 50), (2.0, 2.0, 3.0))
PROTON = Beamlet((-1000.0, 0.0, 0.0), (0.0, 0.0, 0.0), 100.0)
PHOTON = ControlPoint(35.0, (0.0, 0.0, 0.0), 1000.0, (0.0,), (1.0,))
EVERYWHERE = np.ones(GRID.shape_zyx, bool)


def blob(centre_zyx=(12, 18, 27), sigma=3.0):
    distance = np.linalg.norm(np.moveaxis(np.indices(GRID.shape_zyx), 0, -1) - centre_zyx, axis=-1)
    return np.where(distance < 4 * sigma, np.exp(-0.5 * (distance / sigma) ** 2), 0).astype(np.float32)


def test_beam_mae_counts_voxels_from_a_tenth_of_the_peak():
    assert beam_mae(np.array([10, 5, 1, 0.9]), np.array([9, 5.5, 1.3, 50])) == pytest.approx((1 + 0.5 + 0.3) / 3 / 10)


def up_to_the_edges(seed=0):
    return np.random.default_rng(seed).uniform(1, 2, GRID.shape_zyx)


@pytest.mark.parametrize("make", [blob, up_to_the_edges])
@pytest.mark.parametrize("gantry_deg", [0, 35, 90, 180, 200, 270])
@pytest.mark.parametrize("spacing", [(2.0, 2.0), (1.0, 2.5)])
def test_depth_dose_equals_a_resampling_by_itk(make, gantry_deg, spacing):
    dose, (sx, sy) = make(), spacing
    dx, dy = -math.sin(math.radians(gantry_deg)), math.cos(math.radians(gantry_deg))
    plane = sitk.GetImageFromArray(dose.sum(0, dtype=float))
    plane.SetSpacing(spacing)
    step = max(spacing)
    n = math.ceil(math.hypot(50 * sx, 41 * sy) / step) + 1
    axes = np.array([[dx, -dy], [dy, dx]])
    origin = np.array([49 * sx, 40 * sy]) / 2 - axes.sum(1) * step * (n - 1) / 2
    turned = sitk.Resample(plane, (n, n), sitk.Transform(), sitk.sitkLinear, origin, (step, step), axes.ravel())
    curve = depth_dose(dose, Grid(dose.shape, (sx, sy, 3.0)), (dx, dy, 0))
    np.testing.assert_allclose(curve, sitk.GetArrayFromImage(turned).sum(0), atol=1e-9)


def test_idd_sees_errors_along_the_beam_and_not_across_it():
    reference = np.zeros(GRID.shape_zyx)
    reference[12, 20, 25] = 1
    # The curve has 66 samples, which fall on the voxel centres along x. Two of them differ by the whole peak.
    assert score_map(reference, np.roll(reference, 3, 2), GRID, PROTON)["idd"] == pytest.approx(math.sqrt(2 / 66))
    assert score_map(reference, np.roll(reference, 3, (0, 1)), GRID, PROTON)["idd"] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("beam", [PHOTON, ControlPoint(0.0, (0.0, 0.0, 0.0), 1000.0, (0.0,), (1.0,)), PROTON])
def test_storage_order_does_not_change_the_scores(beam):
    reference, predicted = up_to_the_edges(0), up_to_the_edges(1)
    # Index x runs along world z, index y against world x, and index z along world y.
    turned = Grid((41, 50, 24), (3.0, 2.0, 2.0), direction=(0, -1, 0, 0, 0, 1, 1, 0, 0))
    stored = [dose.transpose(1, 2, 0)[:, ::-1] for dose in (reference, predicted)]
    assert score_map(*stored, turned, beam) == pytest.approx(score_map(reference, predicted, GRID, beam))


@pytest.mark.parametrize("direction", [(0, 0, 1), (0.6, 0, -0.8), (2 / 7, -3 / 7, 6 / 7), (0.8, 0.6, 0.001)])
@pytest.mark.parametrize("axes", [(1, 0, 0, 0, 1, 0, 0, 0, 1), (1, 0, 0, 0, 0.96, -0.28, 0, 0.28, 0.96)])
def test_depth_dose_across_the_slices_is_a_gaussians_own_integral(direction, axes):
    grid, sigma_mm = Grid(GRID.shape_zyx, GRID.spacing_xyz_mm, direction=axes), 7.0
    offset_mm = np.array([6.0, -3.0, 2.0])  # from the grid's middle
    points_mm = grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)) - grid.corners_mm.mean(0) - offset_mm
    curve = depth_dose(np.exp(-0.5 * (points_mm**2).sum(-1) / sigma_mm**2), grid, direction) * 2 * 3
    depth_mm = 2 * (np.arange(len(curve)) - (len(curve) - 1) / 2) - offset_mm @ direction
    expected = 2 * np.pi * sigma_mm**2 * np.exp(-0.5 * (depth_mm / sigma_mm) ** 2)
    assert abs(curve - expected).max() < 0.04 * expected.max()  # steps of 3 mm, sampled at 2 mm
    assert curve.sum() == pytest.approx(expected.sum(), rel=1e-4)
    assert curve @ depth_mm / curve.sum() == pytest.approx(0, abs=0.01)


def test_idd_follows_a_turned_couch():
    vertex, reference = ControlPoint(90.0, (0.0, 0.0, 0.0), 1000.0, (0.0,), (1.0,), couch_deg=90), blob(sigma=2)
    assert score_map(reference, np.roll(reference, 3, (1, 2)), GRID, vertex)["idd"] == pytest.approx(0, abs=1e-9)
    assert score_map(reference, np.roll(reference, 3, 0), GRID, vertex)["idd"] > 0.1


def test_net_rms_finds_an_error_smaller_than_the_noise():
    truth = np.ones(GRID.shape_zyx)
    noise, sample = np.random.default_rng(0).normal(0, 0.02, (2, *GRID.shape_zyx))
    scores = score_map(truth + noise, 1.01 * truth, GRID, PHOTON, EVERYWHERE, sample, share_of_histories=0.1)
    # The smoothed peak keeps some noise, and is about 2 % high.
    assert scores["net_rms"] == pytest.approx(0.01, rel=0.06)
    assert scores["noise_floor"] == pytest.approx(0.02 * math.sqrt(2 / math.pi), rel=0.04)
    assert scores["total"] == pytest.approx(1.01, abs=1e-3)
    assert scores["projected_mae"] < scores["tissue_mae"]


@pytest.mark.parametrize(("beam", "sigma"), [(PROTON, (0, 0.8, 0.8)), (PHOTON, 1)])
def test_cropping_does_not_change_the_noise_corrected_error(beam, sigma):
    rng = np.random.default_rng(1)
    tissue = rng.random(GRID.shape_zyx) > 0.2
    reference, predicted = blob((2, 18, 27)).astype(float), blob((2, 18, 28))
    reference[20, 35, 5], tissue[20, 35, 5] = 3, True  # a lone hot voxel, far from the smoothed peak
    weight = ndimage.gaussian_filter(tissue * 1.0, sigma).clip(1e-6)
    smooth = tissue * ndimage.gaussian_filter(reference * tissue, sigma) / weight
    residual = (predicted - reference)[smooth >= 0.1 * smooth.max()] / smooth.max()
    scores = score_map(reference, predicted, GRID, beam, tissue, np.zeros(GRID.shape_zyx))
    assert scores["net_rms"] == pytest.approx(np.sqrt(np.mean(residual**2)), rel=1e-9)


def test_air_counts_only_in_the_challenge_scores():
    tissue = EVERYWHERE.copy()
    tissue[12] = False
    scores = score_map(blob(), blob() * tissue, GRID, PROTON, tissue, np.zeros(GRID.shape_zyx))
    assert min(scores["beam_mae"], scores["idd"]) > 0.01
    assert (scores["net_rms"], scores["tissue_idd"], scores["total"]) == (0, 0, 1)


def test_a_reference_without_dose_has_no_scores():
    zero = np.zeros(GRID.shape_zyx, np.float32)
    scores = score_map(zero, blob(), GRID, PROTON, EVERYWHERE, zero, 0.1)
    assert len(scores) == 8
    assert all(map(math.isnan, scores.values()))


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(InputError, match="predicted: expected shape"):
        score_map(blob(), blob()[1:], GRID, PROTON)
    with pytest.raises(InputError, match="tissue"):
        score_map(blob(), blob(), GRID, PROTON, noise_zyx=blob())
    with pytest.raises(InputError, match="no direction"):
        score_map(blob(), blob(), GRID, Beamlet((0.0, 0.0, 0.0), (0.0, 0.0, 0.0), 100.0))
