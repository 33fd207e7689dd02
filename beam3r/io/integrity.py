"""What the image formats share: sizes, numbers and units in a header, and voxels that must be all there."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from isal import igzip, isal_zlib

from beam3r.errors import InputError

MAX_VOXELS = 2**28  # 512 x 512 x 1024
MAX_LAYERED_VOXELS = 4 * MAX_VOXELS
MAX_HEADER_BYTES = 1 << 20
CHUNK_BYTES = 1 << 22
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
MM_PER_UNIT = {
    **dict.fromkeys(["", "?", "mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["um", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer", "micrometre"], 0.001),
}


def require_size(size_xyz: Sequence[int]) -> None:
    text = " x ".join(map(str, size_xyz))
    if len(size_xyz) != 3:
        raise InputError(f"size: expected a 3D image, got {len(size_xyz)}D ({text})")
    if math.prod(size_xyz) > MAX_VOXELS:
        raise InputError(f"size: {text} is more than the limit of {MAX_VOXELS:,} voxels")


def count_layers(size_xyz: Sequence[int], other_sizes: Sequence[int], components: int, layered: bool) -> int:
    """How many 3D images a file holds. Unless `layered`, it must be one."""
    layers = math.prod(other_sizes) * components
    if not layered:
        require_size([*size_xyz, *other_sizes] if math.prod(other_sizes) != 1 else size_xyz)
        require_scalar(components)
    require_size(size_xyz)
    if min(components, *other_sizes, 1) < 1 or layers * math.prod(size_xyz) > MAX_LAYERED_VOXELS:
        raise InputError(
            f"size: expected layers with up to {MAX_LAYERED_VOXELS:,} voxels in all, got {layers:,} layers"
        )
    return layers


def require_scalar(components: int) -> None:
    if components != 1:
        raise InputError(f"pixel type: expected one value a voxel, got {components}")


def require_finite(values: np.ndarray) -> None:
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise InputError("voxels: the image holds NaN or infinite values")


def parse_numbers(field: str, text: str, count: int) -> np.ndarray:
    if len(words := text.split()) != count or not all(map(NUMBER.fullmatch, words)):
        raise InputError(f"{field}: expected {count} number{'s' * (count != 1)}, got {text:.80}")
    return np.array(words, float)


def parse_integers(field: str, text: str, count: int) -> list[int]:
    if len(words := text.split()) != count or not all(re.fullmatch(r"-1|\d{1,18}", word) for word in words):
        raise InputError(f"{field}: expected {count} whole number{'s' * (count != 1)}, got {text:.80}")
    return list(map(int, words))


def mm_per_unit(field: str, unit: str) -> float:
    if (name := re.sub(r"(?<=...)s$", "", unit.strip().casefold())) not in MM_PER_UNIT:
        raise InputError(f"{field}: expected mm, cm, m or um, got {unit!r:.40}")
    return MM_PER_UNIT[name]


def read_voxels(stream: Any, count: int, dtype: np.dtype) -> np.ndarray:
    """The next `count` values of anything that has `readinto`, flat and in native byte order."""
    voxels = np.empty(count, dtype)
    target, filled = voxels.view(np.uint8).data, 0
    while filled < voxels.nbytes:
        if not (found := stream.readinto(target[filled : filled + CHUNK_BYTES])):
            raise InputError(f"voxels: the file is truncated; it holds {filled} of {voxels.nbytes} bytes")
        filled += found
    return voxels.astype(dtype.newbyteorder("="), copy=False)


def require_end(stream: Any, fields: str) -> None:
    """In a compressed stream this also reaches the checksum."""
    if stream.read(64).strip():
        raise InputError(f"voxels: the file is corrupt; it holds more data than {fields} describe")


def rescaled(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if (slope, intercept) == (1, 0):
        return stored
    values = stored.astype(np.result_type(stored.dtype, np.float32), copy=False)
    with np.errstate(all="ignore"):  # what is not finite is refused later, in one line
        values *= slope
        values += intercept
    return values


def little_endian(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<"))


def gzipping(file: BinaryIO) -> igzip.IGzipFile:
    """With no name and no time in its header, so that equal images give equal files."""
    return igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0)


@contextmanager
def inflating() -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise InputError("voxels: the file is truncated; its compressed data ends early") from error
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise InputError(f"voxels: the compressed data is corrupt ({error})") from error
