"""Streams of electrons along one lattice axis: a linear recurrence that the density gates."""

import torch
from torch import Tensor

from beam3r.kernels.dispatch import Operation

CHANNELS = 3
# The columns of a stream's row of weights.
FEED_PER_DENSITY, FEED, RETURN = slice(0, 3), slice(3, 6), slice(6, 9)
LOSS_PER_DENSITY, LOSS = 9, 10


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int) -> Tensor:
    """Move part of `state` (channel, depth, height, slice) along a lattice axis. `density` gets no gradient.

    Each row of `streams` is one flow; even rows run up the axis and odd rows down it. In each cell

        flow = (flow of the cell before + (density x feed per density + feed) . state) / (1 + density x loss per
        density + loss)

    and the result is keep x state, plus every flow times its return weights.
    """
    density = density.detach()
    result = keep[:, None, None, None] * state
    for index, weights in enumerate(streams):
        fed = density * torch.tensordot(weights[FEED_PER_DENSITY], state, 1) + torch.tensordot(weights[FEED], state, 1)
        gate = 1 / (1 + density * weights[LOSS_PER_DENSITY] + weights[LOSS])
        order = slice(None, None, -1 if index % 2 else 1)
        flow, flows = state.new_zeros(()), []
        for plane_fed, plane_gate in zip(fed.unbind(axis)[order], gate.unbind(axis)[order], strict=True):
            flow = (flow + plane_fed) * plane_gate
            flows.append(flow)
        result = result + weights[RETURN, None, None, None] * torch.stack(flows[order], axis)
    return result


def _example(axis: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    generator = torch.Generator().manual_seed(0)
    state, density, keep, streams = (
        torch.rand(shape, generator=generator) for shape in [(CHANNELS, 7, 19, 37), (7, 19, 37), (CHANNELS,), (4, 11)]
    )
    return state.requires_grad_(), density, keep.requires_grad_(), streams.requires_grad_(), axis


sweep = Operation(sweep_streams, _example, {"cpu": "sweep_numba"})
