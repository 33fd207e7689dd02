"""The path bundle for GPUs. A program takes a few rays down one path.

Paths add to the nodes atomically, in no fixed order, so the last bits of the sum can differ between runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beam3r.kernels import paths as plain
from beam3r.kernels.dispatch import wants_gradient

PLANES, RAYS = tl.constexpr(8), tl.constexpr(64)


@triton.jit(do_not_specialize=range(11))  # every argument, so that new sizes compile nothing
def _follow_kernel(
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
        row = ray // ray_slices + tl.load(path + 2 * plane, plane < planes, 0)
        column = ray % ray_slices + tl.load(path + 2 * plane + 1, plane < planes, 0)
        near_row, near_column = tl.minimum(tl.maximum(row, 0), rows - 1), tl.minimum(tl.maximum(column, 0), slices - 1)
        node = (plane.to(tl.int64) * rows + near_row) * slices + near_column
        crossed = tl.load(thickness + node, exists, 0.0)
        position = tl.minimum(tl.maximum(before + tl.cumsum(crossed, 0) - crossed / 2, 0.0), entries - 1.0)
        before += tl.sum(crossed, 0, keep_dims=True)

        index = tl.minimum(position.to(tl.int32), entries - 2)
        low, high = tl.load(table + index), tl.load(table + index + 1)
        left = weight * (low + (position - index) * (high - low))
        tl.atomic_add(out + node, left, exists & (row == near_row) & (column == near_column), sem="relaxed")
        start += PLANES


def follow_paths(thickness: Tensor, fluence: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    if wants_gradient(thickness, table):
        return plain.follow_paths(thickness, fluence, shifts, table)
    inputs = [tensor.contiguous() for tensor in (thickness.float(), fluence.float(), shifts.int(), table.float())]
    out = inputs[0].new_zeros(thickness.shape)
    programs = triton.cdiv(fluence.numel(), RAYS.value), len(shifts)
    with torch.cuda.device_of(out):
        _follow_kernel[programs](*inputs, out, *thickness.shape, *fluence.shape, len(table))
    return out
