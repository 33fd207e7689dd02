"""Columns to slices for the CPU. Each row is transposed in the cache, and zero weights are skipped."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from beam3r.kernels.jit import array, jit
from beam3r.kernels.slices.definition import near_part


@jit
def _forward(far: np.ndarray, weights: np.ndarray, near: np.ndarray, start: tuple[int, ...], out: np.ndarray) -> None:
    z0, y0, x0 = start
    turned = np.empty((far.shape[2], far.shape[1]), np.float32)
    for y in range(len(far)):
        _transpose(far[y], turned)
        for z in range(len(out)):
            target = out[z, y]
            target[:] = 0
            for k in range(len(turned)):
                weight = weights[z, k]
                if weight != 0:
                    source = turned[k]
                    for x in range(len(target)):
                        target[x] += weight * source[x]
            if 0 <= y - y0 < near.shape[0] and 0 <= z - z0 < near.shape[2]:
                row, part = near[y - y0], target[x0:]
                for x in range(len(row)):
                    part[x] += row[x, np.uint64(z - z0)]


@jit
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] = source[j, i]


@jit
def _backward(wanted: np.ndarray, weights: np.ndarray, by_far: np.ndarray) -> None:
    turned = np.empty((by_far.shape[2], by_far.shape[1]), np.float32)
    for y in range(len(by_far)):
        turned[:] = 0
        for z in range(len(wanted)):
            for k in range(len(turned)):
                weight = weights[z, k]
                if weight != 0:
                    source, target = wanted[z, y], turned[k]
                    for x in range(len(target)):
                        target[x] += weight * source[x]
        _transpose(turned, by_far[y])


class _ToSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, far: Tensor, weights: Tensor, near: Tensor, start: tuple[int, ...]) -> Tensor:
        out = torch.empty(len(weights), *far.shape[:2])
        _forward(array(far), array(weights), array(near), start, out.numpy())
        ctx.geometry = far.shape, weights, near.shape, start
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor, None]:
        far_shape, weights, near_shape, start = ctx.geometry
        by_far = torch.empty(far_shape) if ctx.needs_input_grad[0] else None
        if by_far is not None:
            _backward(array(gradients[0]), array(weights), by_far.numpy())
        return by_far, None, near_part(gradients[0], near_shape, start), None


def columns_to_slices(far_yxk: Tensor, weights_zk: Tensor, near_yxz: Tensor, near_start_zyx: tuple[int, ...]) -> Tensor:
    return _ToSlices.apply(far_yxk, weights_zk, near_yxz, near_start_zyx)
