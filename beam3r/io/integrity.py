"""What ITK's NIfTI and NRRD readers pass over: absurd sizes, missing voxels, bad checksums, and NaN read as zero."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib

from beam3r.errors import InputError
from beam3r.io.metaimage import CHUNK_BYTES, MAX_HEADER_BYTES

MAX_VOXELS = 2**28  # 512 x 512 x 1024
NIFTI_HEADER_BYTES = 348
NIFTI_FLOATS = {16: "f4", 64: "f8"}


def require_size(size_xyz: Sequence[int]) -> None:
    text = " x ".join(map(str, size_xyz))
    if len(size_xyz) != 3:
        raise InputError(f"size: expected a 3D image, got {len(size_xyz)}D ({text})")
    if math.prod(size_xyz) > MAX_VOXELS:
        raise InputError(f"size: {text} is more than the limit of {MAX_VOXELS:,} voxels")


def require_finite(values: np.ndarray) -> None:
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise InputError("voxels: the image holds NaN or infinite values")


def check_nifti(path: Path, count: int) -> None:
    with _gzip_errors(), igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        header = file.read(NIFTI_HEADER_BYTES)
        order = "<" if header[:4] == struct.pack("<i", NIFTI_HEADER_BYTES) else ">"
        if header[-4:] != b"n+1\0":
            raise InputError("header: expected a single-file NIfTI-1 image")
        datatype, bits = struct.unpack_from(order + "hh", header, 70)
        file.seek(int(struct.unpack_from(order + "f", header, 108)[0]))
        expected = count * bits // 8
        for start in range(0, expected, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, expected - start)
            if len(chunk := file.read(wanted)) < wanted:
                raise InputError(f"voxels: the file is truncated; it holds {start + len(chunk)} of {expected} bytes")
            if datatype in NIFTI_FLOATS:
                require_finite(np.frombuffer(chunk, order + NIFTI_FLOATS[datatype]))
        file.read(CHUNK_BYTES)  # reaches the checksum


def check_nrrd(path: Path) -> None:
    with path.open("rb") as file:
        fields = {}
        while line := file.readline(MAX_HEADER_BYTES).strip():
            key, _, value = line.lower().partition(b":")
            fields[key] = value.strip()
        if fields.get(b"encoding") in (b"gz", b"gzip") and not fields.keys() & {b"data file", b"datafile"}:
            with _gzip_errors(), igzip.open(file) as body:
                while body.read(CHUNK_BYTES):
                    pass


@contextmanager
def _gzip_errors() -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise InputError("voxels: the file is truncated; its compressed data ends early") from error
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise InputError(f"voxels: the compressed data is corrupt ({error})") from error
