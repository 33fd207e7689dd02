"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

PHASES = 4


def pack_channels(first: Tensor, *others: Tensor) -> Tensor:
    """From channels (depth, height, slice) to (depth / 2, 4 x channel, height / 2, slice).

    Node (i, j) becomes phase 2 (i mod 2) + (j mod 2). Channels are last in memory, as the convolutions want.
    """
    phases = [channel[i::2, j::2] for channel in (first, *others) for i in (0, 1) for j in (0, 1)]
    return torch.stack(phases, dim=-1).permute(0, 3, 1, 2)


def unpack(packed: Tensor) -> Tensor:
    """The inverse of `pack`, as one tensor (channel, depth, height, slice)."""
    planes, channels, rows, slices = packed.shape
    phased = packed.unflatten(1, (channels // PHASES, 2, 2)).permute(1, 0, 2, 4, 3, 5)
    return phased.reshape(-1, 2 * planes, 2 * rows, slices)


def mirror(packed: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Flip a packed tensor along axes of its lattice."""
    if not axes:
        return packed
    cells = packed.permute(0, 2, 3, 1).unflatten(3, (-1, 2, 2))
    return cells.flip([*axes, *(4 + axis for axis in axes if axis < 2)]).flatten(3).permute(0, 3, 1, 2)


def add_corrections(gains: Tensor, unit: float, base: Tensor, *corrections: Tensor) -> Tensor:
    """`base` plus `unit` x each packed channel of `gains` x its correction."""
    for gain, correction in zip(unpack(gains), corrections, strict=True):
        base = torch.addcmul(base, gain, correction, value=unit)
    return base


def example_channels() -> tuple[Tensor, ...]:
    channels = torch.rand(3, 6, 10, 37, generator=torch.Generator().manual_seed(0))
    return tuple(channel.requires_grad_() for channel in channels)


def example_corrections() -> tuple[Tensor | float, ...]:
    first, second, third = example_channels()
    return pack_channels(third, first).detach().requires_grad_(), 0.1, first, second, third
