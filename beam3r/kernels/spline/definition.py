"""The definition, in plain PyTorch."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

POLE = math.sqrt(3) - 2
POLE_REACH = 14  # the pole's powers are below float32's precision from here on


def mirrored(index: Tensor, count: int) -> Tensor:
    """Reflect indices about the end samples."""
    period = max(2 * count - 2, 1)
    index = index % period
    return torch.minimum(index, period - index)


def basis(offset: Tensor) -> Tensor:
    """The cubic B-spline, centred on zero."""
    distance = offset.abs()
    return ((2 - distance).clamp(min=0) ** 3 - 4 * (1 - distance).clamp(min=0) ** 3) / 6


def prefilter_(values: Tensor) -> Tensor:
    """Turn samples into the coefficients that interpolate them along the first two axes, in place."""
    for rows in values.unbind(0), values.unbind(1):
        count = len(rows)
        if count == 1:
            continue
        values *= -6 * POLE
        history = mirrored(torch.arange(POLE_REACH), count).tolist()
        rows[0].copy_(torch.stack([POLE**k * rows[index] for k, index in enumerate(history)]).sum(0))
        for i in range(1, count):
            rows[i].add_(rows[i - 1], alpha=POLE)
        rows[-1].add_(rows[-2], alpha=POLE).div_(1 - POLE**2)
        for i in range(count - 2, -1, -1):
            rows[i].add_(rows[i + 1], alpha=POLE)
    return values


def sample_spline(coefficients: Tensor, affine: np.ndarray, shape: tuple[int, int, int], first_slice: int) -> Tensor:
    """Evaluate the spline over the first two axes of `coefficients` (a, b, slice), with mirror boundaries.

    Output node (p, q, k) reads (a, b) = affine[:2] @ (p, q, 1) in slice `first_slice + k`. It is zero where
    that lies outside the coefficients.
    """
    rows, columns, slices = coefficients.shape
    device = coefficients.device
    p, q = (torch.arange(count, dtype=torch.float64, device=device) for count in shape[:2])
    taps = torch.arange(-1, 3, device=device)
    indices, weights = [], []
    for (per_p, per_q, offset), count in zip(affine[:2].tolist(), (rows, columns), strict=True):
        position = (per_p * p[:, None] + per_q * q + offset).reshape(-1, 1)
        nodes = position.floor() + taps
        indices.append(mirrored(nodes.long(), count))
        weights.append((basis(position - nodes) * ((position >= 0) & (position <= count - 1))).to(coefficients.dtype))
    low, high = min(max(first_slice, 0), slices), min(max(first_slice + shape[2], 0), slices)
    if low == high:
        return coefficients.new_zeros(shape)
    values = functional.embedding_bag(
        (indices[0][:, :, None] * columns + indices[1][:, None]).flatten(1),
        coefficients[..., low:high].reshape(rows * columns, -1),
        per_sample_weights=(weights[0][:, :, None] * weights[1][:, None]).flatten(1),
        mode="sum",
    )
    return functional.pad(values, (low - first_slice, first_slice + shape[2] - high)).reshape(shape)


def example() -> tuple[Tensor, np.ndarray, tuple[int, int, int], int]:
    coefficients = torch.rand(13, 9, 37, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return coefficients, np.array([[0.61, -0.43, 2.3], [0.37, 0.52, -1.7]]), (23, 11, 41), -2
