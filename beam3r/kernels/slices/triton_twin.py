"""Columns to slices for GPUs. A program mixes the far field, adds the near one, and stores its tile transposed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from beam3r.kernels.slices.definition import near_part

PIXELS, SLICES, NODES = tl.constexpr(64), tl.constexpr(32), tl.constexpr(32)


@triton.jit(do_not_specialize=range(14))  # every argument, so that new sizes compile nothing
def _forward_kernel(
    far: tl.tensor,
    weights: tl.tensor,
    near: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    nodes: tl.int32,
    slices: tl.int32,
    near_rows: tl.int32,
    near_columns: tl.int32,
    near_slices: tl.int32,
    first_slice: tl.int32,
    first_row: tl.int32,
    first_column: tl.int32,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[None, :]
    z = tl.program_id(1).to(tl.int64) * SLICES + tl.arange(0, SLICES)[:, None]
    y, x, k = pixel // columns - first_row, pixel % columns - first_column, z - first_slice
    within = (y >= 0) & (y < near_rows) & (x >= 0) & (x < near_columns) & (k >= 0) & (k < near_slices)
    dose = tl.load(near + (y * near_columns + x) * near_slices + k, within, 0.0)
    node = 0
    while node < nodes:
        weight = tl.load(weights + z * nodes + node, z < slices, 0.0)
        dose += weight * tl.load(far + pixel * nodes + node, pixel < rows * columns, 0.0)
        node += 1
    tl.store(out + z * rows * columns + pixel, dose, (z < slices) & (pixel < rows * columns))


@triton.jit(do_not_specialize=range(6))
def _backward_kernel(
    wanted: tl.tensor, weights: tl.tensor, by_far: tl.tensor, pixels: tl.int32, nodes: tl.int32, slices: tl.int32
) -> None:
    """A program sums over all slices for its own tile of the far field."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    node = tl.program_id(1) * NODES + tl.arange(0, NODES)[None, :]
    total = tl.zeros((PIXELS, NODES), tl.float32)
    z = 0
    while z < slices:
        weight = tl.load(weights + z * nodes + node, node < nodes, 0.0)
        total += weight * tl.load(wanted + z * pixels.to(tl.int64) + pixel, pixel < pixels, 0.0)
        z += 1
    tl.store(by_far + pixel * nodes + node, total, (pixel < pixels) & (node < nodes))


class _ToSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, far: Tensor, weights: Tensor, near: Tensor, start: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(weights)
        ctx.geometry = near.shape, start
        out = far.new_empty(len(weights), *far.shape[:2])
        programs = triton.cdiv(out.shape[1] * out.shape[2], PIXELS.value), triton.cdiv(len(out), SLICES.value)
        with torch.cuda.device_of(out):
            _forward_kernel[programs](far, weights, near, out, *far.shape, len(out), *near.shape, *start)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor, None]:
        (weights,), wanted = ctx.saved_tensors, gradients[0].contiguous()
        (slices, rows, columns), nodes = wanted.shape, weights.shape[1]
        by_far = wanted.new_empty(rows, columns, nodes)
        if by_far.numel():
            programs = triton.cdiv(rows * columns, PIXELS.value), triton.cdiv(nodes, NODES.value)
            with torch.cuda.device_of(wanted):
                _backward_kernel[programs](wanted, weights, by_far, rows * columns, nodes, slices)
        return by_far, None, near_part(wanted, *ctx.geometry), None


def columns_to_slices(far_yxk: Tensor, weights_zk: Tensor, near_yxz: Tensor, near_start_zyx: tuple[int, ...]) -> Tensor:
    inputs = (tensor.float().contiguous() for tensor in (far_yxk, weights_zk.detach(), near_yxz))
    return _ToSlices.apply(*inputs, tuple(map(int, near_start_zyx)))
