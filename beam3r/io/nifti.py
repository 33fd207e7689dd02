"""What ITK's NIfTI reader passes over: missing voxels, NaN read as zero, and an sform that it does not use."""

import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from isal import igzip

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid
from beam3r.io.integrity import gzip_errors, require_finite
from beam3r.io.metaimage import CHUNK_BYTES

HEADER_BYTES = 348
DATATYPE_AT, VOXEL_OFFSET_AT, UNITS_AT, SFORM_CODE_AT, SFORM_AT = 70, 108, 123, 254, 280  # as in nifti1.h
FLOATS = {16: "f4", 64: "f8"}
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
SAME_PLACE_MM = 0.5  # a qform's float32 quaternion is coarse near half a turn


def read_sform(path: Path) -> np.ndarray | None:
    """The matrix from (x, y, z, 1) indices to LPS millimetres, if the file has one. ITK would drop a sheared one."""
    with _opened(path) as (_, header, order):
        if struct.unpack_from(order + "h", header, SFORM_CODE_AT)[0] <= 0:
            return None
    ras = np.frombuffer(header, order + "f4", 12, SFORM_AT).reshape(3, 4)
    sform = ras * np.array([[-1], [-1], [1]]) * MM_PER_UNIT.get(header[UNITS_AT] & 7, 1.0)
    lengths = np.linalg.norm(sform[:, :3], axis=0)
    if not (abs(sform[:, :3].T @ sform[:, :3] - np.diag(lengths**2)) < 1e-3 * np.outer(lengths, lengths)).all():
        raise InputError("sform: the axes are not perpendicular, as with gantry tilt; resample onto a rectangular grid")
    return sform


def require_place(sform: np.ndarray | None, grid: Grid) -> None:
    """Where the two transforms disagree, ITK may take the qform and other programs take the sform."""
    if sform is None:
        return
    corners = np.array(list(itertools.product((0, 1), repeat=3))) * np.subtract(grid.shape_zyx[::-1], 1)
    apart_mm = np.linalg.norm(corners @ sform[:, :3].T + sform[:, 3] - grid.to_mm(corners), axis=1).max()
    if not apart_mm <= SAME_PLACE_MM:
        raise InputError(
            f"sform: it places the image {apart_mm:.3g} mm from where the qform and pixdim do; make them agree"
        )


def check_voxels(path: Path, grid: Grid) -> None:
    with _opened(path) as (file, header, order):
        datatype, bits = struct.unpack_from(order + "hh", header, DATATYPE_AT)
        file.seek(int(struct.unpack_from(order + "f", header, VOXEL_OFFSET_AT)[0]))
        expected = math.prod(grid.shape_zyx) * bits // 8
        for start in range(0, expected, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, expected - start)
            if len(chunk := file.read(wanted)) < wanted:
                raise InputError(f"voxels: the file is truncated; it holds {start + len(chunk)} of {expected} bytes")
            if datatype in FLOATS:
                require_finite(np.frombuffer(chunk, order + FLOATS[datatype]))
        file.read(CHUNK_BYTES)  # reaches the checksum


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], bytes, str]]:
    """The file, its header, and its byte order."""
    with gzip_errors(), igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        if len(header) < HEADER_BYTES or header[-4:] != b"n+1\0":
            raise InputError("header: the file is truncated or is not a single-file NIfTI-1 image")
        yield file, header, "<" if header[:4] == struct.pack("<i", HEADER_BYTES) else ">"
