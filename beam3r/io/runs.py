"""A patch as runs of voxels: the part of each row between its first and last dose. A diagonal beam fills a fifth of
its box, and its box a fraction of the grid, so everything that follows the one scan here touches runs alone."""

from dataclasses import dataclass

import numpy as np
from numba import types

from beam3r.geometry.grid import Grid, Patch
from beam3r.kernels.jit import compiled

MAX_RUN = 1024  # voxels; keeps a run's checksum terms within 32 bits

# With explicit signatures the kernels compile on import, never in the middle of a timed job.
WORDS = types.Array(types.uint32, 1, "C", readonly=True)
TABLE = types.Array(types.int64, 2, "C", readonly=True)
_INDEX = types.UniTuple(types.int64, 3)


@dataclass(frozen=True, eq=False)
class Runs:
    """`table` has a row for each run, in file order: its start in `values`, its start in the flat grid, its length."""

    values: np.ndarray
    table: np.ndarray

    @classmethod
    def of(cls, patch: Patch, grid: Grid) -> "Runs":
        box = patch.values_zyx.shape
        inside = all(0 <= a <= size - n for a, n, size in zip(patch.start_zyx, box, grid.shape_zyx, strict=True))
        if patch.values_zyx.size and not inside:  # the kernels do not check bounds
            raise ValueError(f"a patch of {box} at {patch.start_zyx} does not fit a grid of {grid.shape_zyx}")
        values = np.ascontiguousarray(patch.values_zyx, np.float32).ravel()
        start, shape = tuple(map(int, patch.start_zyx)), tuple(map(int, grid.shape_zyx))
        return cls(values, _find(values.view(np.uint32), box, start, shape))

    def add_to(self, total_zyx: np.ndarray, weight: float = 1.0) -> None:
        """Add the weighted values to a C-contiguous float32 array of the grid's shape."""
        _add(self.values, self.table, total_zyx.reshape(-1), weight)


@compiled(types.int64[:, ::1](WORDS, _INDEX, _INDEX, _INDEX))
def _find(words: np.ndarray, box: tuple[int, ...], start: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    depth, height, width = box
    table = np.empty((depth * height * ((width + MAX_RUN - 1) // MAX_RUN), 3), np.int64)
    count = 0
    for z in range(depth):
        for y in range(height):
            source = (z * height + y) * width
            target = ((start[0] + z) * shape[1] + start[1] + y) * shape[2] + start[2]
            row = words[source : source + width]
            # Two 32-bit maxima without an early exit vectorise, and beat searching from both ends.
            end, from_right = np.int32(0), np.int32(0)
            for x in range(len(row)):
                mask = np.int32(-1 if row[x] else 0)
                end = max(end, np.int32(mask & (x + 1)))
                from_right = max(from_right, np.int32(mask & (width - x)))
            for x in range(width - from_right, end, MAX_RUN):
                table[count, 0], table[count, 1], table[count, 2] = source + x, target + x, min(MAX_RUN, int(end) - x)
                count += 1
    return table[:count]


@compiled((WORDS.copy(dtype=types.float32), TABLE, types.float32[::1], types.float32))
def _add(values: np.ndarray, table: np.ndarray, total: np.ndarray, weight: float) -> None:
    for run in range(len(table)):
        source, target, length = np.uint64(table[run, 0]), np.uint64(table[run, 1]), np.uint64(table[run, 2])
        for x in range(length):  # unsigned indices spare the check for negative ones, which would stop vectorising
            total[target + x] += weight * values[source + x]
