"""The path bundle for the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from beam3r.kernels.jit import array, float32, int32, jit, uint32


@jit
def _landing(
    shift: np.ndarray, rows: int, slices: int, fluence: np.ndarray, node: np.ndarray, weight: np.ndarray
) -> None:
    """Each ray's node in a flattened plane, and its fluence if that node is really its own."""
    for j in range(fluence.shape[0]):
        row = min(max(j + shift[0], 0), rows - 1)
        for k in range(fluence.shape[1]):
            column = min(max(k + shift[1], 0), slices - 1)
            node[j * fluence.shape[1] + k] = row * slices + column
            weight[j * fluence.shape[1] + k] = fluence[j, k] if row == j + shift[0] and column == k + shift[1] else 0


@jit
def _moved(shifts: np.ndarray, d: int, before: int) -> bool:
    return not 0 <= before < len(shifts) or shifts[d, 0] != shifts[before, 0] or shifts[d, 1] != shifts[before, 1]


@jit
def _locate(depth: float, entries: int) -> tuple[int, float]:
    position = min(max(depth, float32(0)), float32(entries - 1))
    index = min(int32(position), int32(entries - 2))
    return uint32(index), position - float32(index)


@jit
def _forward(volume: np.ndarray, fluence: np.ndarray, shifts: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    _, rows, slices = volume.shape
    thickness = volume.reshape(-1, rows * slices)
    node, weight = np.empty(fluence.size, np.uint32), np.empty(fluence.size, np.float32)
    middle, index = np.empty_like(weight), np.empty_like(node)
    slope = table[1:] - table[:-1]
    for path in shifts:
        depth = np.zeros_like(weight)
        for d in range(len(thickness)):
            if _moved(path, d, d - 1):
                _landing(path[d], rows, slices, fluence, node, weight)
            plane, target = thickness[d], out[d]
            for n in range(len(node)):
                middle[n] = plane[node[n]]
            for n in range(len(node)):  # alone, this loop vectorises
                crossed = middle[n]
                index[n], middle[n] = _locate(depth[n] + float32(0.5) * crossed, len(table))
                depth[n] += crossed
            for n in range(len(node)):
                target[node[n]] += weight[n] * (table[index[n]] + middle[n] * slope[index[n]])


@jit
def _backward(
    volume: np.ndarray, fluence: np.ndarray, shifts: np.ndarray, table: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    _, rows, slices = volume.shape
    thickness = volume.reshape(-1, rows * slices)
    node, weight = np.empty(fluence.size, np.uint32), np.empty(fluence.size, np.float32)
    pull, thickness_gradient, table_gradient = (
        np.empty((len(thickness), fluence.size), np.float32),
        np.zeros_like(thickness),
        np.zeros(len(table)),
    )
    for path in shifts:
        depth, later = np.zeros_like(weight), np.zeros_like(weight)
        for d in range(len(thickness)):
            if _moved(path, d, d - 1):
                _landing(path[d], rows, slices, fluence, node, weight)
            for n in range(len(node)):
                crossed, upstream = thickness[d, node[n]], weight[n] * wanted[d, node[n]]
                middle = depth[n] + float32(0.5) * crossed
                depth[n] += crossed
                index, share = _locate(middle, len(table))
                table_gradient[index] += upstream - upstream * share
                table_gradient[index + 1] += upstream * share
                pull[d, n] = upstream * (table[index + 1] - table[index]) if 0 <= middle <= len(table) - 1 else 0
        for d in range(len(thickness) - 1, -1, -1):
            if _moved(path, d, d + 1):
                _landing(path[d], rows, slices, fluence, node, weight)
            for n in range(len(node)):
                thickness_gradient[d, node[n]] += later[n] + float32(0.5) * pull[d, n]
                later[n] += pull[d, n]
    return thickness_gradient, table_gradient


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, thickness: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(thickness, *others)
        out = torch.zeros(thickness.shape)
        _forward(array(thickness), *map(array, others), out.flatten(1).numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, Tensor]:
        thickness, *others = ctx.saved_tensors
        by_cell, by_entry = _backward(*map(array, (thickness, *others, gradients[0].flatten(1))))
        return torch.from_numpy(by_cell).view(thickness.shape), None, None, torch.from_numpy(by_entry).float()


def follow_paths(thickness: Tensor, fluence: Tensor, shifts: Tensor, table: Tensor) -> Tensor:
    return _Follow.apply(thickness, fluence, shifts, table)
