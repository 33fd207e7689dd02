"""Subdivided heights for the CPU, in one pass."""

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.jit import array, float32, jit


@jit
def _refine(coefficients: np.ndarray, strength: np.ndarray, detail: np.ndarray, out: np.ndarray) -> None:
    planes, rows, slices = coefficients.shape
    outside = np.zeros(slices, np.float32)
    for d in range(planes):
        for j in range(rows):
            below = coefficients[d, j - 1] if j > 0 else outside
            above = coefficients[d, j + 1] if j + 1 < rows else outside
            here, gain = coefficients[d, j], strength[d, j]
            added, target = detail[d, 2 * j], out[d, 2 * j]
            for k in range(slices):
                target[k] = float32(0.75) * here[k] + float32(0.125) * (below[k] + above[k]) + gain[k] * added[k]
            added, target = detail[d, 2 * j + 1], out[d, 2 * j + 1]
            for k in range(slices):
                target[k] = float32(0.5) * (here[k] + above[k]) + gain[k] * added[k]


def refine_heights(coefficients: Tensor, strength: Tensor, detail: Tensor) -> Tensor:
    out = torch.empty(detail.shape)
    _refine(array(coefficients), array(strength), array(detail), out.numpy())
    return out
