import math

import numpy as np
import pytest

from beam3r.errors import InputError
from beam3r.evaluation.gamma import GammaCriteria, gamma_pass_percent
from beam3r.evaluation.plan_metrics import Structures, default_prescription_gy, dvh_score, score_plan, stratified_mae
from beam3r.geometry.grid import Grid, Image
from beam3r.io.label_maps import LabelMap


def test_each_dose_band_weighs_the_same():
    reference = np.array([0.5, 1, 2, 2.5, 3, 8, 12])
    error = np.array([9, 0.1, -0.2, 0.3, 0.5, 1, -2])
    assert stratified_mae(reference, reference + error, 10) == pytest.approx((0.2 + 0.5 + 1.5) / 3 / 10)
    assert stratified_mae(reference[5:], (reference + error)[5:], 10) == pytest.approx(0.15)


def test_negative_plan_dose_is_clipped():
    grid = Grid((1, 1, 1), (1.0, 1.0, 1.0))
    assert score_plan(np.full((1, 1, 1), 2.0), np.full((1, 1, 1), -5.0), grid, 4) == {"plan_mae": 0.5}


def image(values):
    return Image(Grid(values.shape, (1.0, 1.0, 1.0)), values)


def around(labels, target):
    return Structures.around(LabelMap.of(image(labels)), target, image(labels).grid)


def test_dvh_score_uses_the_target_and_its_three_nearest_organs():
    labels = np.repeat([9, 2, 5, 3, 4], 4).reshape(5, 2, 2)
    labels = np.concatenate([labels[:1], np.zeros((2, 2, 2), int), labels[1:]])
    structures = around(labels, 5)
    reference = np.where(labels == 5, 10.0, 2.0)
    predicted = reference + np.select([labels == 2, labels == 3, labels == 9], [0.3, -0.6, 7.0])
    predicted[4, 0] = 9  # half of the target falls below 95 %
    doses = image(reference), image(predicted)
    assert [organ.label for organ in structures.organs] == [2, 3, 4]
    assert dvh_score(*doses, 10, structures) == pytest.approx(((10 + 50) / 2 + (3 + 6 + 0) / 3) / 2)
    assert dvh_score(*doses, 10, around(labels == 5, 1)) == pytest.approx(30)


def test_default_prescription():
    dose = np.arange(101.0).reshape(1, 1, -1)
    assert default_prescription_gy(image(dose), dose < 90, None) == 89
    assert default_prescription_gy(image(dose), dose < 90, around(dose >= 0, 1)) == pytest.approx(5 / 0.95)


def test_unusable_label_maps_are_refused():
    with pytest.raises(InputError, match="label 7"):
        around(np.ones((2, 2, 2)), 7)
    with pytest.raises(InputError, match="whole numbers"):
        around(np.full((2, 2, 2), 1.5), 1)


@pytest.mark.parametrize("slices", [1, 3])
def test_gamma_counts_every_voxel_above_the_cutoff(slices):
    reference = np.broadcast_to(np.repeat([0.05, 0.2, 1.0], 4), (slices, 3, 12))
    grid = Grid(reference.shape, (50.0, 50.0, 50.0))  # so coarse that distance hardly helps
    predicted = reference + np.repeat([0.01, 0.015, -0.005], 4)
    assert gamma_pass_percent(reference, predicted, grid, 1, GammaCriteria(1, 0.1)) == 50
    assert gamma_pass_percent(reference, predicted, grid, 1, GammaCriteria(2, 0.1, local=False)) == 100
    assert gamma_pass_percent(reference, 100 * reference, grid, 1, GammaCriteria()) == 0
    assert math.isnan(gamma_pass_percent(reference, predicted, grid, 11, GammaCriteria()))


@pytest.mark.parametrize("criteria", [GammaCriteria(), GammaCriteria(2, 2, local=False)])
def test_gamma_equals_the_challenges_call_on_the_whole_grid(pymedphys, criteria):
    grid = Grid((9, 21, 23), (1.0, 1.5, 3.0), direction=(-1, 0, 0, 0, 1, 0, 0, 0, -1))
    axes = tuple((np.arange(n) - n // 2) * step for n, step in zip(grid.shape_zyx, (3.0, 1.5, 1.0), strict=True))
    z, y, x = np.meshgrid(*axes, indexing="ij")
    shift_mm = 1.2 * criteria.distance_mm
    reference, predicted = (np.exp(-((x - shift) ** 2 + y**2 + z**2) / 12) for shift in (0, shift_mm))
    gamma = pymedphys.gamma(
        axes,
        reference,
        axes,
        predicted,
        criteria.dose_percent,
        criteria.distance_mm,
        lower_percent_dose_cutoff=10,
        interp_fraction=10,
        max_gamma=2,
        local_gamma=criteria.local,
    )
    expected = 100 * np.mean(gamma[~np.isnan(gamma)] <= 1)
    assert 10 < expected < 95
    assert gamma_pass_percent(reference, predicted, grid, 1, criteria) == pytest.approx(expected)
