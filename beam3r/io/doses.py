"""Dose maps as compressed MetaImage, streamed from patches: 4D stacks, single maps and their sum.

Writing runs in the caller's thread without the interpreter lock, so it overlaps with an engine that computes ahead.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

import numpy as np

from beam3r.geometry.grid import Grid, Image, Patch
from beam3r.io.deflate import SparseDeflate
from beam3r.io.files import writing
from beam3r.io.map_folder import MapFile
from beam3r.io.metaimage import format_header
from beam3r.io.runs import Runs


class StackWriter:
    """Writes `frames` maps as a 4D image, or one map as a 3D image if `frames` is None.

    The header is written last, so an unfinished file is not an image. Take `path` from a Staging to hide it as well.
    """

    def __init__(self, path: Path, grid: Grid, frames: int | None, notes: Mapping[str, str] | None = None) -> None:
        self._path, self._grid, self._frames, self._notes = path, grid, frames, notes
        self._voxels = math.prod(grid.shape_zyx)
        self._written = 0
        self._file = path.open("wb")
        self._file.seek(len(self._header(0)))
        self._stream = SparseDeflate(self._file)

    def append(self, runs: Runs) -> None:
        with writing(self._path):
            self._stream.write(runs, self._written * self._voxels)
        self._written += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None:
            with suppress(OSError):  # on a full disk, closing fails too and would hide the first cause
                self._file.close()
            return
        with writing(self._path), self._file:
            if self._written != (expected := 1 if self._frames is None else self._frames):
                raise ValueError(f"expected {expected} maps for the stack, got {self._written}")
            size = self._stream.finish(self._written * self._voxels)
            self._file.seek(0)
            self._file.write(self._header(size))

    def _header(self, compressed_bytes: int) -> bytes:
        return format_header(self._grid, np.dtype("<f4"), compressed_bytes, self._frames, self._notes)


def write_patch(
    path: Path, grid: Grid, patch: Patch, frames: Literal[1] | None = None, notes: Mapping[str, str] | None = None
) -> None:
    with StackWriter(path, grid, frames, notes) as writer:
        writer.append(Runs.of(patch, grid))


def write_maps_and_sum(
    patches: Iterator[Patch],
    grid: Grid,
    files: Sequence[MapFile],
    weights: Sequence[float],
    progress: Callable[[], None],
) -> Image:
    """Write each map unweighted to its own file, and return the weighted sum."""
    total_zyx = np.zeros(grid.shape_zyx, np.float32)
    with stopping(patches):
        for file, weight, patch in zip(files, weights, patches, strict=True):
            runs = Runs.of(patch, grid)
            with StackWriter(file.path, grid, None, file.notes) as writer:
                writer.append(runs)
            runs.add_to(total_zyx, weight)
            progress()
    return Image(grid, total_zyx)


@contextmanager
def stopping(patches: Iterator[Patch]) -> Iterator[None]:
    """Close a generator of maps on the way out, so that its workers stop after a failure."""
    try:
        yield
    finally:
        if close := getattr(patches, "close", None):
            close()
