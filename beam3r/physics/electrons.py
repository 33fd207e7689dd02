"""Where the electrons that photons release leave their energy, in mixed tissue and a magnetic field."""

import torch
from torch import Tensor, nn

from beam3r.kernels.sweep import CHANNELS, FEED, FEED_PER_DENSITY, LOSS, LOSS_PER_DENSITY, RETURN, sweep

DEPTH, HEIGHT, SLICE = range(3)
STAGES = (DEPTH, HEIGHT, SLICE, DEPTH, HEIGHT, SLICE)
STREAMS = 4  # of each stage: a short and a long range, each way
COLUMNS = LOSS + 1


class ElectronTransport(nn.Module):
    """A chain of linear streams along the lattice's axes, whose ranges scale with the local density.

    It is linear in fluence. Terms that do not scale with density stand for the magnetic field, which turns
    electrons in lung and gas and sends them back into tissue. Only the z axis is symmetric in that field.
    """

    def __init__(self) -> None:
        super().__init__()
        keep, streams = torch.ones(len(STAGES), CHANNELS), torch.zeros(len(STAGES), STREAMS, COLUMNS)
        for stage, axis in enumerate(STAGES):
            first = stage < len(STAGES) // 2
            up, down = {DEPTH: (0.8, 0.05), HEIGHT: (0.4, 0.3), SLICE: (0.35, 0.35)}[axis] if first else (0.2, 0.2)
            keep[stage, 1:] = 1 - up - down
            for index, stream in enumerate(streams[stage]):
                channel = 1 + index // 2
                stream[FEED_PER_DENSITY][channel] = stream[FEED][channel] = 1
                stream[RETURN][channel] = down if index % 2 else up
                stream[LOSS_PER_DENSITY] = (1.0, -0.7)[channel - 1] + 0.5 * (axis != DEPTH) + 0.3 * (not first)
                stream[LOSS] = -3.0
        # One vector, so that an optimiser can see how the constants trade against each other.
        self.constants = nn.Parameter(torch.cat([keep.flatten(), streams.flatten(), torch.full((CHANNELS,), 1 / 3)]))

    def forward(self, fluence: Tensor, density: Tensor) -> Tensor:
        """Dose from `fluence` (group, depth, height, slice), in its units."""
        keep, raw, shares = self.constants.split([len(STAGES) * CHANNELS, len(STAGES) * STREAMS * COLUMNS, CHANNELS])
        raw = raw.view(len(STAGES), STREAMS, COLUMNS)
        # Feeds are stored per unit of loss, so that uniform fluence stays uniform whatever the density.
        per_density, plain = raw[..., LOSS_PER_DENSITY, None].exp(), raw[..., LOSS, None].exp()
        feeds = [per_density * raw[..., FEED_PER_DENSITY], plain * raw[..., FEED]]
        streams = torch.cat([*feeds, raw[..., RETURN], per_density, plain], dim=-1)
        for axis, kept, stage in zip(STAGES, keep.view(-1, CHANNELS), streams, strict=True):
            both_ways = stage[::2].repeat_interleave(2, dim=0) if axis == SLICE else stage
            fluence = sweep(fluence, density, kept, both_ways, axis)
        return torch.tensordot(shares, fluence, 1)
