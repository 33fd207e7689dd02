import numpy as np
import pytest
from scipy import ndimage

from beam3r.geometry.boxes import bounding_box
from beam3r.physics.tissue import fill_slices


@pytest.mark.parametrize("seed", range(20))
def test_the_box_is_that_of_scipy_around_the_grown_mask(seed):
    rng = np.random.default_rng(seed)
    hu = np.full(rng.integers(1, 12, rng.integers(1, 4)), -1024, np.int16)
    hu.flat[rng.integers(hu.size, size=3)] = -1023
    margin = rng.integers(0, 3, hu.ndim)
    (expected,) = ndimage.find_objects(ndimage.maximum_filter(hu > -1024, 2 * margin + 1).astype(int))
    assert bounding_box(hu, margin, above=-1024) == bounding_box(hu > -1024, margin) == expected


@pytest.mark.parametrize("shape", [(3, 4, 5), (0, 4, 5), (3, 0)])
def test_the_box_around_nothing_is_empty(shape):
    assert bounding_box(np.zeros(shape, bool), 2) == (slice(0, 0),) * len(shape)


def test_an_unsigned_image_lies_wholly_above_air():
    assert bounding_box(np.zeros((2, 3), np.uint16), above=-1024) == (slice(0, 2), slice(0, 3))


@pytest.mark.parametrize("seed", range(10))
def test_slices_filled_within_their_box_are_filled_as_in_scipy(seed):
    rng = np.random.default_rng(seed)
    mask = np.pad(rng.random((3, 9, 12)) < 0.07 * seed, rng.integers(0, 3, (3, 2)))
    assert np.array_equal(fill_slices(mask), [ndimage.binary_fill_holes(plane) for plane in mask])
