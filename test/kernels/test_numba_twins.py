import numpy as np
import pytest
import torch
from scipy import ndimage

from beam3r.kernels.accumulate import accumulate
from beam3r.kernels.fan import fan_depth
from beam3r.kernels.packing import corrected, mirror, pack
from beam3r.kernels.paths import path_dose
from beam3r.kernels.rays import trace
from beam3r.kernels.refine import refined
from beam3r.kernels.release import release
from beam3r.kernels.slices import to_slices
from beam3r.kernels.spline import sample
from beam3r.kernels.sweep import sweep

CASES = {
    "spline": (sample, sample.example),
    "pack": (pack, pack.example),
    "corrected": (corrected, corrected.example),
    "release": (release, release.example),
    "slices": (to_slices, to_slices.example),
    "rays": (trace, trace.example),
    "refine": (refined, refined.example),
    "accumulate": (accumulate, accumulate.example),
    "fan": (fan_depth, fan_depth.example),
    "paths": (path_dose, path_dose.example),
    **{f"sweep along {axis}": (sweep, lambda axis=axis: sweep.example(axis)) for axis in range(3)},
}


def value_and_gradients(function, arguments):
    value = function(*arguments)
    inputs = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
    upstream = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
    return [value, *(torch.autograd.grad(value, inputs, upstream) if inputs else [])]


@pytest.mark.parametrize("name", CASES)
def test_twin_matches_its_definition_in_value_and_gradient(name):
    operation, example = CASES[name]
    expected = value_and_gradients(operation.plain, example())
    for found, wanted in zip(value_and_gradients(operation.twin("cpu"), example()), expected, strict=True):
        assert (found - wanted).norm() < 2e-5 * wanted.norm()  # float32 sums in another order


@pytest.mark.parametrize("name", CASES)
def test_twin_matches_its_definition_when_no_gradient_is_wanted(name):
    operation, example = CASES[name]
    with torch.no_grad():
        found, wanted = operation.twin("cpu")(*example()), operation.plain(*example())
    assert (found - wanted).norm() < 2e-5 * wanted.norm()


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (1, 2)])
def test_mirroring_a_packed_tensor_mirrors_its_lattice(axes):
    channels = pack.example()
    assert torch.equal(mirror(pack(*channels), axes), pack(*(channel.flip(axes) for channel in channels)))


def test_subdivided_heights_hold_the_same_spline():
    coarse = torch.nn.functional.pad(refined.example()[0], (0, 0, 2, 2))
    fine = refined.plain(coarse, 0 * coarse, coarse.repeat(1, 2, 1))
    heights = np.linspace(1, 11, 47)
    before, after = (
        ndimage.map_coordinates(values[2, :, 5].numpy(), [at], order=3, prefilter=False)
        for values, at in ((coarse, heights), (fine, 2 * heights))
    )
    np.testing.assert_allclose(after, before, atol=1e-6)
