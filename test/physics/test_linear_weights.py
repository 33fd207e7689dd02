"""Physical invariants of the shipped weights that are linear in fluence."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import beam3r
from beam3r.engine import DoseEngine
from beam3r.engine.adjoint import Delivery
from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine

NO_FIELD = replace(challenge_machine("photon"), field_z_tesla=0, upstream_air=False)
LINES = {2.0: (0.04942, 0.02608), 6.0: (0.02770, 0.01806)}  # MeV: water's attenuation and absorption in cm2/g, by NIST


def line(energy_mev):
    return replace(NO_FIELD, spectrum_edges_mev=(0.99 * energy_mev, 1.01 * energy_mev), spectrum_weights=(1,))


def centred(hu):
    return Image(Grid(hu.shape, (2.0, 2.0, 2.0), tuple(1.0 - count for count in hu.shape[::-1])), hu)


def dose(image, beams, machine=NO_FIELD, network=True):
    engine = DoseEngine.load("photon", device="cpu", machine=machine)
    engine.model.corrects = network
    return engine.summed(engine.prepare(image), beams, [1] * len(beams)).values_zyx


@pytest.fixture(scope="module")
def chest():
    hu = np.zeros((64, 56, 64), np.int16)
    hu[:, 12:46, 6:58], hu[28:36, 26:34, 30:38], hu[::12, 6:10] = -750, 30, 700
    return centred(np.pad(hu, [(0, 0), (8, 8), (8, 8)], constant_values=-1024))


def gap_to_strips(compute, aim, gantry_deg, collimator_deg):
    """The largest difference between a field and the sum of its strips, along either axis, over the peak."""

    def field(**leaves):
        return replace(aim("photon", gantry_deg, **leaves), collimator_deg=collimator_deg)

    across = [field(tips_mm=(left, left + 5)) for left in range(-15, 15, 5)]
    along = [field(pairs=[pair]) for pair in range(37, 43)]
    whole = compute([field()])
    return max(float(abs(compute(strips) - whole).max() / whole.max()) for strips in (across, along))


@pytest.mark.parametrize("angles_deg, machine", [((0, 0), NO_FIELD), ((25, 30), line(6.0))])
def test_the_transport_of_a_field_through_lung_is_the_sum_of_its_strips(chest, aim, angles_deg, machine):
    engine = DoseEngine.load("photon", device="cpu", machine=machine)
    engine.model.corrects, patient = False, engine.prepare(chest)

    def unclamped(beams):
        return Delivery(engine, patient, beams).summed(torch.ones(len(beams)))

    assert gap_to_strips(unclamped, aim, *angles_deg) < 0.005


@pytest.mark.parametrize("angles_deg, machine, limit", [((0, 0), NO_FIELD, 0.008), ((25, 30), line(6.0), 0.03)])
def test_the_network_and_the_clamp_at_zero_keep_it_near_that_sum(chest, aim, angles_deg, machine, limit):
    """The limits are a little above what the shipped weights give."""
    assert gap_to_strips(lambda beams: dose(chest, beams, machine), aim, *angles_deg) < limit


def test_a_distant_pinhole_adds_only_its_own_dose(chest, aim):
    field, pinhole = aim("photon", 0), aim("photon", 0, tips_mm=(49, 50), pairs=[50])
    left_mm, right_mm = np.add(field.left_mm, pinhole.left_mm), np.add(field.right_mm, pinhole.right_mm)
    both = replace(field, left_mm=left_mm, right_mm=right_mm)
    whole, parts = (dose(chest, beams) for beams in ([both], [field, pinhole]))
    assert abs(whole - parts).max() < 0.005 * parts.max()


def test_without_a_field_the_transport_is_its_own_mirror_image(aim):
    """But for the tips' filter and the scatter's weights, which are fitted freely."""
    found = dose(centred(np.zeros((40, 40, 40), np.int16)), [aim("photon", 0)], network=False)
    for axis in 0, 2:
        assert abs(found - np.flip(found, axis)).max() < 0.01 * found.max()


@pytest.mark.parametrize("energy_mev", LINES)
def test_a_pencil_leaves_the_energy_that_nists_coefficients_say(aim, energy_mev):
    """Between collision kerma, if no scatter is absorbed, and all the energy that interacts."""
    attenuation, absorption = LINES[energy_mev]
    found = dose(
        centred(np.zeros((60, 75, 60), np.int16)), [aim("photon", 0, tips_mm=(-5, 5), pairs=[39, 40])], line(energy_mev)
    )
    interacting_j = 1e7 * energy_mev * 1.602e-13 * -np.expm1(-15 * attenuation)
    share = found.sum() * 8e-6 / interacting_j
    assert 0.9 * absorption / attenuation < share < 1.25 * absorption / attenuation


@pytest.mark.parametrize("machine, simulated_mm", [(NO_FIELD, 5.6), (line(6.0), 17.4)])
def test_the_build_up_reaches_90_per_cent_where_monte_carlo_does(aim, machine, simulated_mm):
    found = dose(centred(np.zeros((40, 50, 40), np.int16)), [aim("photon", 0)], machine)[16:24, :, 16:24].mean((0, 2))
    rising = found[: found.argmax() + 1] / found.max()
    assert 1 + 2 * np.interp(0.9, rising, np.arange(len(rising))) == pytest.approx(simulated_mm, abs=1)


def test_a_quarter_turn_of_the_collimator_swaps_the_sides(chest, aim):
    turned = replace(aim("photon", 10, tips_mm=(-10, 10), pairs=range(36, 44)), collimator_deg=90)
    expected = dose(chest, [aim("photon", 10, tips_mm=(-20, 20), pairs=range(38, 42))])
    np.testing.assert_allclose(dose(chest, [turned]), expected, rtol=0, atol=1e-4 * expected.max())


@pytest.mark.parametrize("energy_mev", [0.2, 19.0])
def test_a_spectrum_beyond_the_labels_is_refused(chest, aim, energy_mev):
    with pytest.raises(beam3r.InputError, match="spectrum_weights: the weights were trained for mean energies of"):
        dose(chest, [aim("photon", 0)], line(energy_mev))
