"""The dose-influence matrix: a row for each voxel in z, y, x order, and a column for each map."""

import math
import zipfile
from array import array
from pathlib import Path

import numpy as np
from scipy import sparse

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Patch
from beam3r.io.files import writing

MAX_ENTRIES = 2**29  # 4 GiB of values and row numbers
FORECAST_MAPS, FORECAST_MARGIN = 20, 4  # a plan that is heading far beyond the limit is refused after this many maps


class Columns:
    """Collects `count` maps. An entry is kept if it is in the mask and above `cutoff_percent` of its map's maximum."""

    def __init__(self, grid: Grid, count: int, cutoff_percent: float = 0.0, mask_zyx: np.ndarray | None = None) -> None:
        if not 0 <= cutoff_percent < 100:
            raise InputError(f"cutoff: expected a percentage from 0 to under 100, got {cutoff_percent}")
        if mask_zyx is not None and not mask_zyx.any():
            raise InputError("mask: every voxel is 0 within the image, so the matrix would be empty")
        self._grid, self._count, self._share, self._mask_zyx = grid, count, cutoff_percent / 100, mask_zyx
        # These grow in place, whereas joining a list of arrays would need twice the matrix's memory.
        self._values, self._rows, self._ends = array("f"), array("i"), array("i", [0])

    def add(self, patch: Patch) -> Patch:
        """Append a column, and hand the map on."""
        values = patch.values_zyx
        kept = values > (self._share * values.max(initial=0) if self._share else 0)
        if self._mask_zyx is not None:
            kept &= self._mask_zyx[patch.box]
        _, height, width = self._grid.shape_zyx
        z, y, x = (np.arange(axis.start, axis.stop, dtype=np.int32) for axis in patch.box)
        rows = (((z[:, None] * height + y) * width)[:, :, None] + x)[kept]
        self._check_room(len(self._rows) + len(rows), len(self._ends))
        self._values.frombytes(values[kept].view(np.uint8).data)
        self._rows.frombytes(rows.view(np.uint8).data)
        self._ends.append(len(self._rows))
        return patch

    def matrix(self) -> sparse.csc_array:
        parts = tuple(np.frombuffer(part, part.typecode) for part in (self._values, self._rows, self._ends))
        return sparse.csc_array(parts, shape=(math.prod(self._grid.shape_zyx), self._count))

    def _check_room(self, entries: int, maps: int) -> None:
        forecast = entries * self._count // maps
        if entries > MAX_ENTRIES or (maps >= FORECAST_MAPS and forecast > FORECAST_MARGIN * MAX_ENTRIES):
            raise InputError(
                f"influence: the matrix would have about {forecast:,} entries, and the limit is {MAX_ENTRIES:,};"
                " give it a cutoff or a mask, or split the plan"
            )


def write_influence(path: Path, matrix: sparse.csc_array, comment: str) -> None:
    """For scipy.sparse.load_npz. Compressing it would take longer than computing it."""
    with writing(path), path.open("w+b") as file:
        sparse.save_npz(file, matrix, compressed=False)
        with zipfile.ZipFile(file, "a") as archive, archive.open("made_with.npy", "w") as entry:
            np.save(entry, comment)
