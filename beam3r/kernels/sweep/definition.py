"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

GROUPS = 3  # of electrons; the state holds each group's energy per volume, and then the dose
STREAMS = 4  # at most
# The columns of a stream's row of weights.
FEED, RETURN_PER_DENSITY, RETURN, LOSS_PER_DENSITY, LOSS = slice(0, 3), slice(3, 6), slice(6, 10), 10, 11


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int, ups: int) -> Tensor:
    """Move part of `state` (GROUPS + 1, depth, height, slice) along a lattice axis. `density` gets no gradient.

    Each row of `streams` is one flow. The first `ups` run up the axis, and the others down it. In each cell

        flow = (flow of the cell before + feed . groups) / (1 + density x loss per density + loss)

    The groups become keep x groups + (density x return per density + return) x flow, summed over the flows.
    The dose grows by the last return weight x flow. When no gradient is wanted, `state` may be overwritten.
    """
    density, groups = density.detach(), state[:GROUPS]
    result = torch.cat([keep[:, None, None, None] * groups, state[GROUPS:]])
    for index, weights in enumerate(streams):
        fed = torch.tensordot(weights[FEED], groups, 1)
        gate = 1 / (1 + density * weights[LOSS_PER_DENSITY] + weights[LOSS])
        order = slice(None, None, 1 if index < ups else -1)
        flow, flows = state.new_zeros(()), []
        for plane_fed, plane_gate in zip(fed.unbind(axis)[order], gate.unbind(axis)[order], strict=True):
            flow = (flow + plane_fed) * plane_gate
            flows.append(flow)
        per_density = torch.cat([weights[RETURN_PER_DENSITY], weights.new_zeros(1)])
        returned = per_density[:, None, None, None] * density + weights[RETURN, None, None, None]
        result = result + returned * torch.stack(flows[order], axis)
    return result


def example(axis: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int]:
    generator = torch.Generator().manual_seed(0)
    shapes = (GROUPS + 1, 7, 19, 37), (7, 19, 37), (GROUPS,), (3, LOSS + 1)
    state, density, keep, streams = (torch.rand(shape, generator=generator) for shape in shapes)
    return state.requires_grad_(), density, keep.requires_grad_(), streams.requires_grad_(), axis, 2
