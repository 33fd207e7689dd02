import numpy as np
import pytest
import torch
from scipy import ndimage

from beam3r.kernels.packing import unpack
from beam3r.kernels.spline import prefilter_, sample

SAMPLERS = pytest.mark.parametrize("sampler", [sample.plain, sample.twin("cpu")], ids=["plain", "numba"])
SIZES = pytest.mark.parametrize("size", [(17, 31), (1, 6), (6, 1), (2, 3), (3, 2), (1, 1)], ids=str)
ROUNDING = 3e-6  # float32, over 16 taps of values near one
OBLIQUE = np.array([[0.83, -0.41, 1.3], [0.41, 0.83, -2.2]])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def by_scipy(coefficients, affine, shape, first_slice):
    points = np.tensordot(affine, [*np.indices(shape[:2]), np.ones(shape[:2])], 1)
    inside = ((points >= 0) & (points <= np.reshape(coefficients.shape[:2], (2, 1, 1)) - 1)).all(0)
    values = np.zeros(shape)
    for k in range(shape[2]):
        if 0 <= first_slice + k < coefficients.shape[2]:
            plane = np.asarray(coefficients[..., first_slice + k]).astype(float)
            values[..., k] = inside * ndimage.map_coordinates(plane, points, order=3, mode="mirror", prefilter=False)
    return values


@SAMPLERS
@SIZES
def test_sampler_matches_scipy_up_to_the_mirrored_ends(sampler, size):
    coefficients, (rows, columns) = noise(*size, 3), size
    affine = np.array([[(rows - 1) / 8, 0, (1 - rows) / 8], [0, (columns - 1) / 16, (1 - columns) / 16]])
    geometry = affine, (11, 19, 3), 0  # from one step before the first node to one step past the last
    np.testing.assert_allclose(sampler(coefficients, *geometry), by_scipy(coefficients, *geometry), atol=ROUNDING)


@SAMPLERS
@pytest.mark.parametrize("first_slice", [-9, -7, -3, 0, 2, 5, 8])
def test_oblique_points_and_slices_outside_the_range_read_zero(sampler, first_slice):
    coefficients, geometry = noise(13, 9, 5), (OBLIQUE, (19, 14, 7), first_slice)
    np.testing.assert_allclose(sampler(coefficients, *geometry), by_scipy(coefficients, *geometry), atol=ROUNDING)


@SAMPLERS
def test_gradient_is_the_transpose_of_scipys_spline(sampler):
    coefficients, upstream, geometry = noise(4, 3, 2).requires_grad_(), noise(6, 7, 3), (OBLIQUE / 2, (6, 7, 3), -1)
    (found,) = torch.autograd.grad(sampler(coefficients, *geometry), coefficients, upstream)
    expected = [(by_scipy(unit, *geometry) * upstream.numpy()).sum() for unit in np.eye(24).reshape(24, 4, 3, 2)]
    np.testing.assert_allclose(found.flatten(), expected, atol=ROUNDING)


@SIZES
def test_prefilter_matches_scipy(size):
    samples = noise(*size, 2)
    expected = samples.double().numpy()
    for axis in 0, 1:
        expected = ndimage.spline_filter1d(expected, 3, axis, mode="mirror")
    np.testing.assert_allclose(prefilter_(samples), expected, atol=9 * ROUNDING)  # its gain reaches 3 an axis


@SAMPLERS
def test_prefiltered_spline_passes_through_its_samples(sampler):
    samples = noise(7, 20, 2)
    found = sampler(prefilter_(samples.clone()), np.eye(3), (7, 20, 2), 0)
    np.testing.assert_allclose(found, samples, atol=ROUNDING)


@SAMPLERS
def test_packed_coefficients_are_mirrored_on_the_fine_axes(sampler):
    packed, geometry = noise(3, 4, 2, 2), (OBLIQUE / 2, (14, 12, 2), 0)
    i, j, k = np.indices((6, 4, 2))
    fine = packed.numpy()[i // 2, 2 * (i % 2) + j % 2, j // 2, k]
    np.testing.assert_allclose(sampler(unpack(packed)[0], *geometry), by_scipy(fine, *geometry), atol=ROUNDING)
