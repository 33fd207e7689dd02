"""What ITK's readers pass over: absurd sizes, NaN, and compressed data that is cut or damaged."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib

from beam3r.errors import InputError
from beam3r.io.metaimage import CHUNK_BYTES, MAX_HEADER_BYTES

MAX_VOXELS = 2**28  # 512 x 512 x 1024


def require_size(size_xyz: Sequence[int]) -> None:
    text = " x ".join(map(str, size_xyz))
    if len(size_xyz) != 3:
        raise InputError(f"size: expected a 3D image, got {len(size_xyz)}D ({text})")
    if math.prod(size_xyz) > MAX_VOXELS:
        raise InputError(f"size: {text} is more than the limit of {MAX_VOXELS:,} voxels")


def require_finite(values: np.ndarray) -> None:
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise InputError("voxels: the image holds NaN or infinite values")


def check_nrrd(path: Path) -> None:
    with path.open("rb") as file:
        fields = {}
        while line := file.readline(MAX_HEADER_BYTES).strip():
            key, _, value = line.lower().partition(b":")
            fields[key] = value.strip()
        if fields.get(b"encoding") in (b"gz", b"gzip") and not fields.keys() & {b"data file", b"datafile"}:
            with gzip_errors(), igzip.open(file) as body:
                while body.read(CHUNK_BYTES):
                    pass


@contextmanager
def gzip_errors() -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise InputError("voxels: the file is truncated; its compressed data ends early") from error
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise InputError(f"voxels: the compressed data is corrupt ({error})") from error
