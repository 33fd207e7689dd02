"""Summing maps on the CPU, in one pass and on one thread, so that the engine's workers keep their cores."""

import numpy as np
from torch import Tensor

from beam3r.geometry.grid import Index, box_at
from beam3r.kernels.jit import array, float32, jit


@jit
def _add(total: np.ndarray, values: np.ndarray, start: Index, weight: float) -> None:
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            source, target = values[z, y], total[start[0] + z, start[1] + y][start[2] :]
            for x in range(len(source)):
                target[x] += weight * max(source[x], float32(0))


def add_positive(total: Tensor, values: Tensor, start_zyx: Index, weight: float) -> Tensor:
    assert total[box_at(start_zyx, values.shape)].shape == values.shape  # the loop does not check bounds
    _add(total.numpy(), array(values), start_zyx, np.float32(weight))
    return total
