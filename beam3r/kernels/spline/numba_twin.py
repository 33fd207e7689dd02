"""The spline sampler for the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from beam3r.kernels.jit import array, float32, jit, uint64


@jit
def _taps(position: float, count: int) -> tuple[tuple[int, ...], tuple[float, ...]]:
    node = int(position)
    f = float32(position - node)
    g, last = float32(1) - f, count - 1
    sixth, half, centre = float32(1 / 6), float32(0.5), float32(2 / 3)
    weights = g * g * g * sixth, centre + f * f * (half * f - float32(1)), centre + g * g * (half * g - float32(1))
    indices = min(abs(node - 1), last), node, abs(last - abs(last - node - 1)), abs(last - abs(last - node - 2))
    return (indices[0], indices[1], min(indices[2], last), min(indices[3], last)), (*weights, f * f * f * sixth)


@jit
def _transfer(coefficients: np.ndarray, values: np.ndarray, affine: np.ndarray, first: int, backward: bool) -> None:
    """Add the spline to `values`; or, backward, spread `values` over the coefficients."""
    rows, columns, slices = coefficients.shape
    low, high = max(first, 0), min(first + values.shape[2], slices)
    source, target = coefficients.ravel(), values.ravel()
    for p in range(values.shape[0]):
        for q in range(values.shape[1]):
            a = affine[0, 0] * p + affine[0, 1] * q + affine[0, 2]
            b = affine[1, 0] * p + affine[1, 1] * q + affine[1, 2]
            if not (0 <= a <= rows - 1 and 0 <= b <= columns - 1 and low < high):
                continue
            row_nodes, row_weights = _taps(a, rows)
            (j0, j1, j2, j3), (v0, v1, v2, v3) = _taps(b, columns)
            out = uint64((p * values.shape[1] + q) * values.shape[2] + low - first)
            for tap in range(4):
                row, weight = row_nodes[tap] * columns * slices + low, row_weights[tap]
                w0, w1, w2, w3 = weight * v0, weight * v1, weight * v2, weight * v3
                # Unsigned indices spare the check for negative ones, which would keep the loops from vectorising.
                c0, c1 = uint64(row + j0 * slices), uint64(row + j1 * slices)
                c2, c3 = uint64(row + j2 * slices), uint64(row + j3 * slices)
                if backward:
                    for start, share in (c0, w0), (c1, w1), (c2, w2), (c3, w3):
                        for k in range(uint64(high - low)):
                            source[start + k] += share * target[out + k]
                else:
                    for k in range(uint64(high - low)):
                        near = w0 * source[c0 + k] + w1 * source[c1 + k]
                        target[out + k] += near + w2 * source[c2 + k] + w3 * source[c3 + k]


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coefficients: Tensor, affine: np.ndarray, shape: tuple[int, ...], first: int) -> Tensor:
        ctx.geometry = coefficients.shape, affine, first
        values = torch.zeros(shape)
        _transfer(array(coefficients), values.numpy(), affine, first, False)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        shape, affine, first = ctx.geometry
        spread = torch.zeros(shape)
        _transfer(spread.numpy(), array(gradients[0]), affine, first, True)
        return spread, None, None, None


def sample_spline(coefficients: Tensor, affine: np.ndarray, shape: tuple[int, int, int], first_slice: int) -> Tensor:
    return _Sample.apply(coefficients, np.ascontiguousarray(affine, float), shape, first_slice)
