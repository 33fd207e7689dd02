"""The MetaImage container. ITK returns wrong voxels from a cut or damaged one, so its body is decoded here."""

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid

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
# Each holds NDims to this power of numbers.
GEOMETRY_FIELDS = {
    **dict.fromkeys(["DimSize", "ElementSpacing", "ElementSize", "Offset", "Origin", "Position"], 1),
    **dict.fromkeys(["TransformMatrix", "Rotation", "Orientation"], 2),
}
NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
MAX_HEADER_BYTES = 1 << 20
CHUNK_BYTES = 1 << 22


def format_header(grid: Grid, dtype: np.dtype, compressed_bytes: int, frames: int | None = None) -> bytes:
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
        "ElementType": [next(name for name, code in ELEMENT_TYPES.items() if code == dtype.str[1:])],
        "ElementDataFile": ["LOCAL"],
    }
    return "".join(f"{key} = {' '.join(map(str, values))}\n" for key, values in fields.items()).encode()


def write_dense(path: Path, grid: Grid, values_zyx: np.ndarray) -> None:
    little_endian = np.ascontiguousarray(values_zyx, values_zyx.dtype.newbyteorder("<"))
    body = isal_zlib.compress(little_endian.data, 1)
    with path.open("wb") as file:
        file.write(format_header(grid, little_endian.dtype, len(body)))
        file.write(body)


def read_header(path: Path) -> tuple[dict[str, str], int]:
    """The header's fields, and the offset of the first byte after it."""
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while "ElementDataFile" not in fields and (line := file.readline(MAX_HEADER_BYTES - file.tell())):
            key, _, value = line.decode(errors="surrogateescape").partition("=")
            fields[key.strip()] = value.strip()
        for key in "NDims", "DimSize", "ElementType", "ElementDataFile":
            if not fields.get(key):
                raise InputError(f"{key}: missing from the header; the file is truncated or is not a MetaImage")
        if fields["ElementType"] not in ELEMENT_TYPES:
            raise InputError(f"ElementType: expected a scalar type such as MET_SHORT, got {fields['ElementType']}")
        _check_geometry(fields)
        return fields, file.tell()


def _check_geometry(fields: dict[str, str]) -> None:
    """ITK reads a missing or misspelt number as zero, and so would move the image."""
    if not fields["NDims"].isdecimal():
        raise InputError(f"NDims: expected a whole number, got {fields['NDims']:.40}")
    for key, power in GEOMETRY_FIELDS.items():
        if key in fields:
            words, count = fields[key].split(), int(fields["NDims"]) ** power
            if len(words) != count or not all(map(NUMBER.fullmatch, words)):
                raise InputError(f"{key}: expected {count} numbers, got {fields[key]:.80}")


def read_voxels(path: Path, count: int) -> np.ndarray:
    """All `count` voxels, flat and in native byte order, after checking the body's length and checksum."""
    fields, offset = read_header(path)

    def is_set(key: str, default: str = "False") -> bool:
        return fields.get(key, default)[:1] in ("T", "t", "1")

    if not is_set("BinaryData", "True"):
        raise InputError("BinaryData: voxels stored as text are not supported")
    if (name := fields["ElementDataFile"]).upper() != "LOCAL":
        path, offset = path.parent / name, 0
        if not path.is_file():
            raise InputError(f"ElementDataFile: expected LOCAL or one file beside the header, but found no {name}")

    order = ">" if is_set("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "False")) else "<"
    voxels = np.empty(count, order + ELEMENT_TYPES[fields["ElementType"]])
    skipped = fields.get("HeaderSize", "0")
    if skipped == "-1":  # the voxels are the last bytes of the file
        offset = max(offset, path.stat().st_size - voxels.nbytes)
    elif skipped.isdecimal():
        offset = int(skipped) or offset
    with path.open("rb") as file:
        file.seek(offset)
        target = voxels.view(np.uint8)
        found = _inflate_into(file, target) if is_set("CompressedData") else file.readinto(target.data)
        if found < voxels.nbytes:
            raise InputError(f"voxels: the file is truncated; it holds {found} of {voxels.nbytes} bytes")
        if not is_set("CompressedData") and file.read(64).strip():
            raise InputError("voxels: the file holds more data than DimSize and ElementType describe")
    return voxels.astype(voxels.dtype.newbyteorder("="), copy=False)


def _inflate_into(file: BinaryIO, target: np.ndarray) -> int:
    stream = isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)  # zlib or gzip framing, as ITK accepts
    filled = 0
    try:
        while not stream.eof:
            source = stream.unconsumed_tail or file.read(CHUNK_BYTES // 4)
            piece = stream.decompress(source, CHUNK_BYTES)
            if not source and not piece:
                break
            if filled + len(piece) > len(target):
                raise InputError("voxels: the file is corrupt; it holds more than DimSize and ElementType describe")
            target[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
    except isal_zlib.error as error:  # type: ignore[misc]
        raise InputError(f"voxels: the compressed data is corrupt ({error})") from error
    if filled == len(target) and not stream.eof:
        raise InputError("voxels: the file is truncated; its checksum is missing")
    return filled
