"""The path bundle for GPUs. A program takes a few rays down one path.

Paths add to the nodes atomically, in no fixed order, so the last bits of a sum can differ between runs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

PLANES, RAYS = tl.constexpr(8), tl.constexpr(64)


@triton.jit
def _crossed(
    thickness: tl.tensor,
    path: tl.tensor,
    plane: tl.tensor,
    ray: tl.tensor,
    exists: tl.tensor,
    planes: tl.tensor,
    rows: tl.tensor,
    slices: tl.tensor,
    ray_slices: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each ray's nearest node in each plane, whether the ray is really there, and the thickness of that cell."""
    row = ray // ray_slices + tl.load(path + 2 * plane, plane < planes, 0)
    column = ray % ray_slices + tl.load(path + 2 * plane + 1, plane < planes, 0)
    near_row, near_column = tl.minimum(tl.maximum(row, 0), rows - 1), tl.minimum(tl.maximum(column, 0), slices - 1)
    node = (plane.to(tl.int64) * rows + near_row) * slices + near_column
    return node, exists & (row == near_row) & (column == near_column), tl.load(thickness + node, exists, 0.0)


@triton.jit
def _to_middles(before: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The running sum up to the middle of each plane of a tile, and to the tile's end."""
    return before + tl.cumsum(values, 0) - values / 2, before + tl.sum(values, 0, keep_dims=True)


@triton.jit
def _locate(depth: tl.tensor, entries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The table's entry before a depth, and the share of the next."""
    position = tl.minimum(tl.maximum(depth, 0.0), entries - 1.0)
    index = tl.minimum(position.to(tl.int32), entries - 2)
    return index, position - index


@triton.jit(do_not_specialize=range(11))  # every argument, so that new sizes compile nothing
def _forward_kernel(
    thickness: tl.tensor,
    fluence: tl.tensor,
    shifts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    planes: tl.int32,
    rows: tl.int32,
    slices: tl.int32,
    ray_rows: tl.int32,
    ray_slices: tl.int32,
    entries: tl.int32,
) -> None:
    ray = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[None, :]
    path = shifts + tl.program_id(1).to(tl.int64) * planes * 2
    weight = tl.load(fluence + ray, ray < ray_rows * ray_slices, 0.0)
    before = tl.zeros((1, RAYS), tl.float32)
    start = 0
    while start < planes:
        plane = start + tl.arange(0, PLANES)[:, None]
        exists = (plane < planes) & (ray < ray_rows * ray_slices)
        node, inside, crossed = _crossed(thickness, path, plane, ray, exists, planes, rows, slices, ray_slices)
        depth, before = _to_middles(before, crossed)
        index, share = _locate(depth, entries)
        low, high = tl.load(table + index), tl.load(table + index + 1)
        tl.atomic_add(out + node, weight * (low + share * (high - low)), inside, sem="relaxed")
        start += PLANES


@triton.jit(do_not_specialize=range(13))
def _backward_kernel(
    thickness: tl.tensor,
    fluence: tl.tensor,
    shifts: tl.tensor,
    table: tl.tensor,
    wanted: tl.tensor,
    by_thickness: tl.tensor,
    by_table: tl.tensor,
    planes: tl.int32,
    rows: tl.int32,
    slices: tl.int32,
    ray_rows: tl.int32,
    ray_slices: tl.int32,
    entries: tl.int32,
) -> None:
    """A cell deepens its own middle by half and all later ones in full, so it gets their gradients by depth.

    A first trip down the ray sums those, and a second hands out what is left, which spares storing them.
    Each path has its own row of `by_table`, so that few atomic additions meet.
    """
    ray = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[None, :]
    path = shifts + tl.program_id(1).to(tl.int64) * planes * 2
    by_entry = by_table + tl.program_id(1).to(tl.int64) * entries
    weight = tl.load(fluence + ray, ray < ray_rows * ray_slices, 0.0)
    total = tl.zeros((1, RAYS), tl.float32)
    for trip in tl.static_range(2):
        before, passed = tl.zeros((1, RAYS), tl.float32), tl.zeros((1, RAYS), tl.float32)
        start = 0
        while start < planes:
            plane = start + tl.arange(0, PLANES)[:, None]
            exists = (plane < planes) & (ray < ray_rows * ray_slices)
            node, inside, crossed = _crossed(thickness, path, plane, ray, exists, planes, rows, slices, ray_slices)
            depth, before = _to_middles(before, crossed)
            index, share = _locate(depth, entries)
            by_dose = weight * tl.load(wanted + node, inside, 0.0)
            slope = tl.load(table + index + 1) - tl.load(table + index)
            by_depth = tl.where((depth >= 0) & (depth <= entries - 1), by_dose * slope, 0.0)
            earlier, passed = _to_middles(passed, by_depth)
            if trip == 0:
                tl.atomic_add(by_entry + index, by_dose * (1 - share), inside, sem="relaxed")
                tl.atomic_add(by_entry + index + 1, by_dose * share, inside, sem="relaxed")
            else:
                tl.atomic_add(by_thickness + node, total - earlier, exists, sem="relaxed")
            start += PLANES
        total = passed


def _launch(kernel: Any, inputs: tuple[Tensor, ...], *others: Tensor) -> None:
    thickness, fluence, shifts, table = inputs
    programs = triton.cdiv(fluence.numel(), RAYS.value), len(shifts)
    with torch.cuda.device_of(thickness):
        kernel[programs](*inputs, *others, *thickness.shape, *fluence.shape, len(table))


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        out = torch.zeros_like(inputs[0])
        _launch(_forward_kernel, inputs, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, Tensor]:
        thickness, _, shifts, table = inputs = ctx.saved_tensors
        by_thickness, by_table = torch.zeros_like(thickness), table.new_zeros(len(shifts), len(table))
        _launch(_backward_kernel, inputs, gradients[0].contiguous(), by_thickness, by_table)
        return by_thickness, None, None, by_table.sum(0)


def follow_paths(thickness: Tensor, fluence: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    inputs = thickness.float(), fluence.detach().float(), shifts.int(), table.float()
    return _Follow.apply(*(tensor.contiguous() for tensor in inputs))
