"""The definition, in plain PyTorch."""

import torch
from torch import Tensor


def interpolate(table: Tensor, position: Tensor) -> Tensor:
    """Read a table's first axis linearly at fractional indices, holding its end values."""
    held = position.detach().clamp(0, len(table) - 1)
    # The end entries have their segment's slope. Whether `clamp` passes a gradient there depends on PyTorch's version.
    position = torch.where(held == position, position, held) if position.requires_grad else held
    index = held.long().clamp(max=len(table) - 2)
    return torch.lerp(table[index], table[index + 1], (position - index).view(*index.shape, *[1] * (table.ndim - 1)))


def follow_paths(thickness: Tensor, fluence: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    """Send the whole beam down each path, and sum what it leaves at each node (depth, height, slice).

    `fluence` (height, slice) has one ray an entry, and may be smaller than a plane. On path m, ray (j, k) is at
    node (j, k) + `shifts[m, d]` in plane d. There it leaves fluence x `table` at the `thickness` that it has crossed
    up to the cell's middle.
    Outside the lattice it crosses the nearest cell and leaves nothing. `fluence` gets no gradient.
    """
    planes, rows, slices = thickness.shape
    plane, row, column = (torch.arange(count, device=thickness.device) for count in (planes, *fluence.shape))
    total = thickness.new_zeros(thickness.numel())
    for path in shifts.long():
        at_row, at_column = (row + path[:, :1])[:, :, None], (column + path[:, 1:])[:, None]
        inside = (at_row >= 0) & (at_row < rows) & (at_column >= 0) & (at_column < slices)
        node = (plane[:, None, None] * rows + at_row.clamp(0, rows - 1)) * slices + at_column.clamp(0, slices - 1)
        crossed = thickness.flatten()[node]
        left = interpolate(table, crossed.cumsum(0) - crossed / 2) * fluence.detach() * inside
        total = total.index_add(0, node.flatten(), left.flatten())
    return total.reshape(planes, rows, slices)


def example() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    # Exact sums, so that rounding cannot move a ray to a stretch of the table with another slope.
    thickness = torch.randint(-8, 72, (23, 19, 7), generator=generator) / 16
    shifts = torch.randint(-1, 2, (5, 23, 2), generator=generator).cumsum(1).int()
    table = torch.sin(torch.arange(41) / 9) + 1
    return thickness.requires_grad_(), torch.rand(17, 5, generator=generator), shifts, table.requires_grad_()
