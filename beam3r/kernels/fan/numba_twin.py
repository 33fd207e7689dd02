"""Fan integrals for the CPU."""

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.jit import array, float32, jit, uint32


@jit
def _magnify(plane: np.ndarray, factor: float, axis: tuple[float, float], out: np.ndarray) -> None:
    rows, slices = plane.shape
    nodes, shares, blended = np.empty(slices, np.uint32), np.empty(slices, np.float32), np.empty(slices, np.float32)
    for k in range(slices):
        position = min(max(axis[1] + (k - axis[1]) * factor, 0), slices - 1)
        nodes[k] = min(int(position), slices - 2)
        shares[k] = position - nodes[k]
    for j in range(rows):
        position = min(max(axis[0] + (j - axis[0]) * factor, 0), rows - 1)
        row = min(int(position), rows - 2)
        share, below, above, target = float32(position - row), plane[row], plane[row + 1], out[j]
        for k in range(slices):
            blended[k] = below[k] + share * (above[k] - below[k])
        for k in range(slices):
            left = blended[nodes[k]]
            target[k] = left + shares[k] * (blended[nodes[k] + uint32(1)] - left)


@jit
def _integrate(density: np.ndarray, scale: np.ndarray, axis: tuple[float, float], out: np.ndarray) -> None:
    plane, before = np.empty_like(density[0]), np.zeros(density[0].size, np.float32)
    cells = plane.ravel()
    for d in range(len(density)):
        _magnify(density[d], scale[d], axis, plane)
        for n in range(len(cells)):
            cell = cells[n]
            cells[n] = before[n] + float32(0.5) * cell
            before[n] += cell
        _magnify(plane, 1 / scale[d], axis, out[d])


def integrate_fan(density: Tensor, scale: Tensor, axis: tuple[float, float]) -> Tensor:
    out = torch.empty(density.shape)
    _integrate(array(density), array(scale.double()), (float(axis[0]), float(axis[1])), out.numpy())
    return out
