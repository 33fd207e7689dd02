import numpy as np
import pytest
import torch
from scipy import ndimage

from beam3r.kernels.packing import mirror, pack, unpack
from beam3r.kernels.refine import refined


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (1, 2)])
def test_mirroring_a_packed_tensor_mirrors_its_lattice(axes):
    channels = pack.example()
    assert torch.equal(mirror(pack(*channels), axes), pack(*(channel.flip(axes) for channel in channels)))


def test_subdivided_heights_hold_the_same_spline():
    coarse = torch.nn.functional.pad(refined.example()[0].detach(), (0, 0, 2, 2))
    fine = refined.plain(coarse, 0 * coarse, coarse.repeat(1, 2, 1))
    heights = np.linspace(1, 11, 47)
    before, after = (
        ndimage.map_coordinates(values[2, :, 5].numpy(), [at], order=3, prefilter=False)
        for values, at in ((coarse, heights), (fine, 2 * heights))
    )
    np.testing.assert_allclose(after, before, atol=1e-6)


def test_node_i_j_is_packed_into_phase_2i_plus_j():
    channels = torch.arange(144.0).view(2, 6, 4, 3)
    packed = pack(*channels)
    for c, i, j, k in np.ndindex(*channels.shape):
        assert packed[i // 2, 4 * c + 2 * (i % 2) + j % 2, j // 2, k] == channels[c, i, j, k]
    assert torch.equal(unpack(packed), channels)
