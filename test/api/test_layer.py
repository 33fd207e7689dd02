"""The PyTorch layer, against the calculator and against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import beam3r
from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine

NO_FIELD = replace(challenge_machine("photon"), field_z_tesla=0)


@pytest.fixture(scope="module")
def ct():
    """Lung and bone in a block, stored flipped and transposed."""
    hu = np.zeros((24, 32, 28), np.int16)
    hu[:, 10:22, 6:], hu[8:, 24:27] = -750, 900
    return Image(Grid(hu.shape, (2.0, 2.0, 2.0), (31.0, -27.0, -23.0), (0, -1, 0, 1, 0, 0, 0, 0, 1)), hu)


def objective(dose_gy):
    """Smooth, and different in every voxel."""
    z, y, x = torch.meshgrid(*(torch.arange(float(n), device=dose_gy.device) for n in dose_gy.shape), indexing="ij")
    return (1e4 * dose_gy.double() * (1.5 + torch.sin(0.3 * x + 0.2 * y + 0.25 * z))).square().sum()


def assert_gradient(function, values, step):
    """Along a seeded direction, within 1 % of the central difference."""
    direction = 0.5 + torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad(objective(function(values.requires_grad_())), values)
    with torch.no_grad():
        up, down = (objective(function(values + sign * step * direction)) for sign in (1, -1))
    assert float((gradient * direction).sum()) == pytest.approx(float(up - down) / (2 * step), rel=0.01)


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_it_gives_the_calculators_dose_and_the_weights_gradient(ct, aim, particle, device):
    calculator, beams = (
        beam3r.DoseCalculator(ct, device=str(device)),
        [aim(particle, g, energy_mev=60) for g in (0, 70)],
    )
    layer, expected = calculator.layer(beams), sitk.GetArrayFromImage(calculator.dose(beams, [1, 2]))
    np.testing.assert_allclose(layer(torch.tensor([1.0, 2.0])).cpu(), expected, atol=5e-3 * expected.max())
    assert_gradient(layer, torch.tensor([1.0, 2.0]), 0.1)


@pytest.mark.parametrize("machine, collimator_deg", [(NO_FIELD, 0), (NO_FIELD, 90), (NO_FIELD, 35), (None, 35)])
def test_leaves_and_jaws_have_their_gradients(ct, aim, machine, collimator_deg, device):
    """None of these steps changes the size of the 0.35 T model's lattice, which makes its dose jump."""
    beam = replace(aim("photon", 20, tips_mm=(-10.2, 8.7)), collimator_deg=collimator_deg)
    layer = beam3r.DoseCalculator(ct, machine=machine, device=str(device)).layer([beam])
    is_open = layer.right_mm > layer.left_mm
    assert_gradient(lambda mm: layer(left_mm=mm.where(is_open, 0)), layer.left_mm.clone(), 0.15)
    assert_gradient(lambda mm: layer(right_mm=mm.where(is_open, 0)), layer.right_mm.clone(), 0.15)
    assert_gradient(lambda mm: layer(jaws_mm=mm), torch.tensor([[-7.3, 50.0, -50.0, 11.3]]), 0.15)


@pytest.mark.parametrize("turn", [{}, {"collimator_deg": 35, "couch_deg": 20}])
def test_a_raster_is_linear_and_has_its_gradient(ct, aim, turn, device):
    beam = replace(aim("photon", 20, tips_mm=(-10, 5), pairs=range(40, 42)), **turn)
    layer = beam3r.DoseCalculator(ct, machine=NO_FIELD, device=str(device)).layer([beam])
    raster = torch.zeros(1, 6, 8)
    raster[0, 3:5, 2:5] = 40
    expected = 40 * layer()
    torch.testing.assert_close(layer(fluence=raster), expected, rtol=0, atol=5e-3 * float(expected.max()))
    assert_gradient(lambda values: layer(fluence=values), raster, 1.0)  # dark pixels too


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"weights": [1.0]}, "weights: expected a tensor, got list"),
        ({"left_mm": torch.zeros(80)}, r"left_mm: expected shape \(1, 80\)"),
        ({"jaws_mm": torch.full((1, 4), torch.nan)}, "jaws_mm: the values are not all finite"),
        ({"fluence": torch.ones(1, 2, 2), "left_mm": torch.zeros(1, 80)}, "give one or the other"),
    ],
)
def test_bad_arguments_are_refused(ct, aim, arguments, cause):
    with pytest.raises(beam3r.InputError, match=cause):
        beam3r.DoseCalculator(ct).layer([aim("photon", 0)])(**arguments)
