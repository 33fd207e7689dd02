"""Packing for the CPU, a row at a time so that its strided side stays in the cache."""

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.jit import array, jit
from beam3r.kernels.packing.definition import PHASES


@jit
def _pack(channels: tuple[np.ndarray, ...], out: np.ndarray) -> None:
    for p in range(out.shape[0]):
        for r in range(out.shape[1]):
            target = out[p, r]
            for c in range(len(channels)):
                upper, lower = channels[c][2 * p], channels[c][2 * p + 1]
                v0, v1, v2, v3 = upper[2 * r], upper[2 * r + 1], lower[2 * r], lower[2 * r + 1]
                for k in range(len(target)):
                    target[k, c, 0], target[k, c, 1], target[k, c, 2], target[k, c, 3] = v0[k], v1[k], v2[k], v3[k]


@jit
def _correct(
    gains: np.ndarray, unit: float, base: np.ndarray, corrections: tuple[np.ndarray, ...], out: np.ndarray
) -> None:
    for d in range(out.shape[0]):
        for j in range(out.shape[1]):
            target, row, phase = out[d, j], gains[d // 2, j // 2], 2 * (d % 2) + j % 2
            for c in range(len(corrections)):
                source, correction = base[d, j] if c == 0 else target, corrections[c][d, j]
                for k in range(len(target)):
                    target[k] = source[k] + unit * row[k, c, phase] * correction[k]


def pack_channels(first: Tensor, *others: Tensor) -> Tensor:
    planes, rows, slices = first.shape
    out = torch.empty(planes // 2, rows // 2, slices, 1 + len(others), PHASES)
    _pack(tuple(map(array, (first, *others))), out.numpy())
    return out.flatten(3).permute(0, 3, 1, 2)


def add_corrections(gains: Tensor, unit: float, base: Tensor, *corrections: Tensor) -> Tensor:
    out = torch.empty(base.shape)
    phased = array(gains.permute(0, 2, 3, 1).unflatten(3, (-1, PHASES)))
    _correct(phased, np.float32(unit), array(base), tuple(map(array, corrections)), out.numpy())
    return out
