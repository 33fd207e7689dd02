"""The drawn phantoms hold what training needs from them."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from beam3r.io.images import check_hounsfield
from beam3r.machine import challenge_machine
from beam3r.simulation.anatomy import outline, phantom
from beam3r.simulation.plans import draw_beams

HEAD, LIMBS, GAPS, HIPS = range(2, 6)


@cache
def drawn(variant):
    return phantom("photon", np.random.default_rng(variant), variant)


def runs(mask):
    return ndimage.label(mask)[1]


def test_the_blocks_come_first_and_again_after_the_drawn_kinds():
    assert not drawn(0).values_zyx.any() and not drawn(6).values_zyx.any()
    assert 1 < len(np.unique(drawn(1).values_zyx)) <= 9


@pytest.mark.parametrize("variant", [HEAD, LIMBS, GAPS, HIPS])
def test_a_drawn_body_reads_as_a_ct_with_bone_and_takes_beams(variant):
    ct = drawn(variant)
    check_hounsfield(ct.values_zyx)
    tissue_hu = ct.values_zyx[outline(ct.values_zyx)]
    assert -110 < np.median(tissue_hu) < 70 and 0.005 < np.mean(tissue_hu > 400) < 0.25
    assert len(draw_beams(ct, challenge_machine("photon"), 3, "small", np.random.default_rng(0))) == 3


def test_a_head_has_cavities_and_a_skull_around_its_brain():
    hu = drawn(HEAD).values_zyx
    assert 10 < np.sum(outline(hu) & (hu < -900)) * 0.008 < 200  # cm3
    enclosed = [np.sum(ndimage.binary_fill_holes(plane > 250) & (abs(plane) < 100)) * 0.04 for plane in hu]
    assert 120 < max(enclosed) < 260  # cm2


def test_a_ray_meets_air_between_bolus_and_skin_and_between_arm_and_chest():
    hu = drawn(GAPS).values_zyx
    plane = hu[len(hu) // 2]
    assert runs(plane[: len(plane) // 2, plane.shape[1] // 2] > -500) == 2
    assert runs(ndimage.binary_opening(plane > -500, iterations=6)) >= 3
    assert hu.min() == -1000  # not masked, so that the gaps keep their dose


def test_hips_hold_a_prosthesis():
    assert 30 < np.sum(drawn(HIPS).values_zyx > 2900) * 0.008 < 300  # cm3
