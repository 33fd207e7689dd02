"""Fan integrals for GPUs: one launch sums along the rays, and a second reads the sums back at the nodes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PLANES, NODES = tl.constexpr(8), tl.constexpr(64)


@triton.jit
def _neighbours(
    node: tl.tensor, centre: tl.tensor, factor: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The nodes on both sides of a magnified position, and the share of the second."""
    position = tl.minimum(tl.maximum((node.to(tl.float32) - centre) * factor + centre, 0.0), count - 1.0)
    low = position.to(tl.int32)
    return low, tl.minimum(low + 1, count - 1), position - low


@triton.jit
def _along_row(row: tl.tensor, left: tl.tensor, right: tl.tensor, share: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return (1 - share) * tl.load(row + left, exists, 0.0) + share * tl.load(row + right, exists, 0.0)


@triton.jit(do_not_specialize=range(8))  # every argument, so that new sizes compile nothing
def _magnify_kernel(
    values: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    planes: tl.int32,
    rows: tl.int32,
    slices: tl.int32,
    axis_row: tl.float32,
    axis_slice: tl.float32,
    summing: tl.constexpr,
) -> None:
    """Read the planes magnified by `scale` and sum along depth; or only read them, shrunk by it."""
    node = tl.program_id(0) * NODES + tl.arange(0, NODES)[None, :]
    before = tl.zeros((1, NODES), tl.float32)
    start = 0
    while start < planes:
        plane = start + tl.arange(0, PLANES)[:, None]
        exists = (plane < planes) & (node < rows * slices)
        factor = tl.load(scale + plane, plane < planes, 1.0)
        if not summing:
            factor = 1 / factor
        below, above, row_share = _neighbours(node // slices, axis_row, factor, rows)
        left, right, slice_share = _neighbours(node % slices, axis_slice, factor, slices)
        first = plane.to(tl.int64) * rows * slices
        value = (1 - row_share) * _along_row(values + first + below * slices, left, right, slice_share, exists)
        value += row_share * _along_row(values + first + above * slices, left, right, slice_share, exists)
        if summing:
            crossed = value
            value = before + tl.cumsum(crossed, 0) - crossed / 2
            before += tl.sum(crossed, 0, keep_dims=True)
        tl.store(out + first + node, value, exists)
        start += PLANES


def integrate_fan(density: Tensor, scale: Tensor, axis: tuple[float, float]) -> Tensor:
    values, scale = density.float().contiguous(), scale.float().contiguous()
    programs = triton.cdiv(density.shape[1] * density.shape[2], NODES.value)
    with torch.cuda.device_of(values):
        for summing in True, False:
            out = values.new_empty(values.shape)
            _magnify_kernel[(programs,)](values, scale, out, *values.shape, *map(float, axis), summing)
            values = out
    return values
