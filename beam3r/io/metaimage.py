"""MetaImage: a text header, then the voxels or the name of their file."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, as_index
from beam3r.io import integrity, made_with
from beam3r.io.integrity import parse_integers, parse_numbers

ELEMENT_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
}
ORIGIN_FIELDS = "Offset", "Origin", "Position"
DIRECTION_FIELDS = "TransformMatrix", "Rotation", "Orientation"


def format_header(
    grid: Grid,
    dtype: np.dtype,
    compressed_bytes: int,
    frames: int | None = None,
    notes: Mapping[str, str] | None = None,
) -> bytes:
    """The header of a 3D image, or of a 4D stack of `frames`. Its length does not depend on `compressed_bytes`."""
    extra = 0 if frames is None else 1
    matrix = np.eye(3 + extra)
    matrix[:3, :3] = grid.axes.T
    fields: dict[str, list] = {
        "ObjectType": ["Image"],
        "NDims": [3 + extra],
        "BinaryData": [True],
        "BinaryDataByteOrderMSB": [False],
        "CompressedData": [True],
        "CompressedDataSize": [f"{compressed_bytes:020d}"],
        "TransformMatrix": matrix.ravel().tolist(),
        "Offset": [*grid.origin_xyz_mm, *[0] * extra],
        "CenterOfRotation": [0] * (3 + extra),
        "ElementSpacing": [*grid.spacing_xyz_mm, *[1] * extra],
        "DimSize": [*grid.shape_zyx[::-1], *[frames] * extra],
        **{key: [text] for key, text in (notes or {}).items()},
        "ElementType": [next(name for name, code in ELEMENT_TYPES.items() if code == dtype.str[1:])],
        "ElementDataFile": ["LOCAL"],
    }
    return "".join(f"{key} = {' '.join(map(str, values))}\n" for key, values in fields.items()).encode()


def write(path: Path, image: Image) -> None:
    values = integrity.little_endian(image.values_zyx)
    body = isal_zlib.compress(values.data, 1)
    with path.open("wb") as file:
        file.write(format_header(image.grid, values.dtype, len(body), notes=made_with.as_fields(image.made_with)))
        file.write(body)


def read(path: Path, layered: bool) -> list[Image]:
    fields, offset = read_header(path)
    sizes = parse_integers("DimSize", fields["DimSize"], *parse_integers("NDims", fields["NDims"], 1))
    (channels,) = parse_integers("ElementNumberOfChannels", fields.get("ElementNumberOfChannels", "1"), 1)
    layers = integrity.count_layers(sizes[:3], sizes[3:], channels, layered)
    grid = _grid(fields, sizes)
    stored = _read_voxels(path, fields, offset, layers * math.prod(grid.shape_zyx))
    (slope,) = _numbers(fields, ("ElementToIntensityFunctionSlope",), np.ones(1))
    (intercept,) = _numbers(fields, ("ElementToIntensityFunctionOffset",), np.zeros(1))
    frames = integrity.rescaled(stored, slope, intercept).reshape(-1, *grid.shape_zyx, channels)
    stated = made_with.from_fields(fields)
    return [Image(grid, frame[..., channel], made_with=stated) for frame in frames for channel in range(channels)]


def read_header(path: Path) -> tuple[dict[str, str], int]:
    """The header's fields, and the offset of the first byte after it."""
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while "ElementDataFile" not in fields and (line := file.readline(integrity.MAX_HEADER_BYTES - file.tell())):
            key, _, value = line.decode("utf-8-sig", "surrogateescape").partition("=")
            fields[key.strip()] = value.strip()
        for key in "NDims", "DimSize", "ElementType", "ElementDataFile":
            if not fields.get(key):
                raise InputError(f"{key}: missing from the header; the file is truncated or is not a MetaImage")
        if fields["ElementType"] not in ELEMENT_TYPES:
            raise InputError(f"ElementType: expected a scalar type such as MET_SHORT, got {fields['ElementType']}")
        return fields, file.tell()


def _grid(fields: dict[str, str], sizes: list[int]) -> Grid:
    if (key := next((key for key in ("ElementSpacing", "ElementSize") if key in fields), None)) is None:
        raise InputError("ElementSpacing: missing from the header; the file states no spacing")
    # Programs disagree on whether its letters name the start or the end of each axis. RAI is ITK's name for LPS.
    letters = fields.get("AnatomicalOrientation", "").strip("?")
    if letters not in ("", "RAI") and not fields.keys() & DIRECTION_FIELDS:
        raise InputError(f"AnatomicalOrientation: {letters:.20} is ambiguous without a TransformMatrix; add one")
    unit_mm = integrity.mm_per_unit("DistanceUnits", fields.get("DistanceUnits", ""))
    count = len(sizes)
    axes = _numbers(fields, DIRECTION_FIELDS, np.eye(count).ravel()).reshape(count, count).T
    spacing, origin = parse_numbers(key, fields[key], count), _numbers(fields, ORIGIN_FIELDS, np.zeros(count))
    return Grid.from_axes(as_index(sizes[2::-1]), axes[:3, :3], spacing[:3] * unit_mm, origin[:3] * unit_mm)


def _numbers(fields: dict[str, str], synonyms: tuple[str, ...], default: np.ndarray) -> np.ndarray:
    found = {key: parse_numbers(key, fields[key], len(default)) for key in synonyms if key in fields}
    first = next(iter(found.values()), default)
    if not all(np.allclose(numbers, first) for numbers in found.values()):
        raise InputError(f"{' and '.join(found)}: these name one thing, but differ; keep one")
    return first


def _read_voxels(path: Path, fields: dict[str, str], offset: int, count: int) -> np.ndarray:
    def is_set(key: str, default: str = "False") -> bool:
        return fields.get(key, default)[:1] in ("T", "t", "1")

    if not is_set("BinaryData", "True"):
        raise InputError("BinaryData: voxels stored as text are not supported")
    if (name := fields["ElementDataFile"]).upper() != "LOCAL":
        path, offset = path.parent / name, 0
        if not path.is_file():
            raise InputError(f"ElementDataFile: expected LOCAL or one file beside the header, but found no {name}")

    order = ">" if is_set("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "False")) else "<"
    dtype = np.dtype(order + ELEMENT_TYPES[fields["ElementType"]])
    (skipped,) = parse_integers("HeaderSize", fields.get("HeaderSize", "0"), 1)
    if skipped == -1:  # the voxels are the last bytes of the file
        skipped = max(offset, path.stat().st_size - count * dtype.itemsize)
    with path.open("rb") as file, integrity.inflating():
        file.seek(skipped or offset)
        stream = _Inflated(file) if is_set("CompressedData") else file
        voxels = integrity.read_voxels(stream, count, dtype)
        integrity.require_end(stream, "DimSize and ElementType")
    return voxels


class _Inflated(io.RawIOBase):
    """Compressed data in zlib or gzip framing, as ITK accepts."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stream = file, isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        while not self._stream.eof:
            source = self._stream.unconsumed_tail or self._file.read(integrity.CHUNK_BYTES // 4)
            if piece := self._stream.decompress(source, len(target)):
                target[: len(piece)] = piece
                return len(piece)
            if not source:
                raise EOFError
        return 0
