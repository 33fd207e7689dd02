"""The spline sampler for GPUs. A program takes a few points, finds their taps once, and runs along the slices."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

POINTS, SLICES = tl.constexpr(16), tl.constexpr(32)


@triton.jit
def _tap(node: tl.tensor, fraction: tl.tensor, tap: tl.constexpr, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The mirrored index and the weight of the node `tap - 1` places on."""
    index = tl.minimum(tl.abs(last - tl.abs(last - node - (tap - 1))), last)
    distance = tl.abs(fraction - (tap - 1))
    outer, inner = 2 - distance, tl.maximum(1 - distance, 0.0)
    return index.to(tl.int64), (outer * outer * outer - 4 * inner * inner * inner) * (1 / 6)


@triton.jit(do_not_specialize=range(15))  # every argument, so that new sizes compile nothing
def _transfer_kernel(
    coefficients: tl.tensor,
    values: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    slices: tl.int32,
    out_rows: tl.int32,
    out_columns: tl.int32,
    out_slices: tl.int32,
    first_slice: tl.int32,
    a_per_p: tl.float64,
    a_per_q: tl.float64,
    a_offset: tl.float64,
    b_per_p: tl.float64,
    b_per_q: tl.float64,
    b_offset: tl.float64,
    backward: tl.constexpr,
) -> None:
    """Write the spline to `values`; or, backward, spread `values` over the coefficients."""
    point = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)[:, None]
    p, q = point // out_columns, point % out_columns
    # In float32, a point on the last node could fall outside and read zero.
    a = p.to(tl.float64) * a_per_p + q.to(tl.float64) * a_per_q + a_offset
    b = p.to(tl.float64) * b_per_p + q.to(tl.float64) * b_per_q + b_offset
    inside = (a >= 0) & (a <= rows - 1) & (b >= 0) & (b <= columns - 1)
    a, b = tl.where(inside, a, 0.0), tl.where(inside, b, 0.0)
    row, column = a.to(tl.int32), b.to(tl.int32)
    row_fraction, column_fraction = (a - row).to(tl.float32), (b - column).to(tl.float32)

    start = 0
    while start < out_slices:
        k = start + tl.arange(0, SLICES)[None, :]
        exists = (p < out_rows) & (k < out_slices)
        reads = exists & inside & (first_slice + k >= 0) & (first_slice + k < slices)
        target = values + point * out_slices + k
        value = tl.load(target, reads, 0.0) if backward else tl.zeros((POINTS, SLICES), tl.float32)
        for m in tl.static_range(4):
            i, row_weight = _tap(row, row_fraction, m, rows - 1)
            for n in tl.static_range(4):
                j, column_weight = _tap(column, column_fraction, n, columns - 1)
                source = coefficients + (i * columns + j) * slices + (first_slice + k)
                if backward:
                    tl.atomic_add(source, row_weight * column_weight * value, reads, sem="relaxed")
                else:
                    value += row_weight * column_weight * tl.load(source, reads, 0.0)
        if not backward:
            tl.store(target, value, exists)
        start += SLICES


def _transfer(coefficients: Tensor, values: Tensor, affine: np.ndarray, first_slice: int, backward: bool) -> None:
    programs = triton.cdiv(values.shape[0] * values.shape[1], POINTS.value)
    geometry = *coefficients.shape, *values.shape, int(first_slice), *map(float, affine[:2].flat)
    with torch.cuda.device_of(values):
        _transfer_kernel[(programs,)](coefficients, values, *geometry, backward)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, affine: np.ndarray, shape: tuple[int, ...], first: int) -> Tensor:
        ctx.geometry = coefficients.shape, affine, first
        values = coefficients.new_empty(shape)
        _transfer(coefficients, values, affine, first, False)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        shape, affine, first = ctx.geometry
        spread = gradients[0].new_zeros(shape)
        _transfer(spread, gradients[0].contiguous(), affine, first, True)
        return spread, None, None, None


def sample_spline(coefficients: Tensor, affine: np.ndarray, shape: tuple[int, int, int], first_slice: int) -> Tensor:
    return _Sample.apply(coefficients.float().contiguous(), affine, shape, first_slice)
