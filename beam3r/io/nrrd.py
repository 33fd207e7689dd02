"""NRRD, as Teem defines it: a text header, then the voxels or the name of their file."""

import math
import re
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import igzip

from beam3r.errors import InputError
from beam3r.geometry.grid import RAS_SIGNS, Grid, Image, as_index
from beam3r.io import integrity, made_with
from beam3r.io.integrity import mm_per_unit, parse_integers, parse_numbers

TYPE_NAMES = {
    "i1": ("int8", "int8_t", "signed char"),
    "u1": ("uint8", "uint8_t", "uchar", "unsigned char"),
    "i2": ("int16", "int16_t", "short", "short int", "signed short", "signed short int"),
    "u2": ("uint16", "uint16_t", "ushort", "unsigned short", "unsigned short int"),
    "i4": ("int32", "int32_t", "int", "signed int"),
    "u4": ("uint32", "uint32_t", "uint", "unsigned int"),
    "i8": ("int64", "int64_t", "longlong", "long long", "long long int", "signed long long", "signed long long int"),
    "u8": ("uint64", "uint64_t", "ulonglong", "unsigned long long", "unsigned long long int"),
    "f4": ("float",),
    "f8": ("double",),
}
# The signs that lead to LPS. A space that names no anatomy is taken as LPS, as ITK takes it.
SPACES = {
    **dict.fromkeys(["lps", "leftposteriorsuperior", "scannerxyz", "3drighthanded", ""], np.ones(3)),
    **dict.fromkeys(["ras", "rightanteriorsuperior"], RAS_SIGNS),
    **dict.fromkeys(["las", "leftanteriorsuperior"], np.array([1.0, -1.0, 1.0])),
}
GZIP, TEXT = ("gzip", "gz"), ("ascii", "text", "txt")


class Header(NamedTuple):
    fields: dict[str, str]  # by their names in lower case and without spaces, which the format allows too
    notes: dict[str, str]  # the key:=value pairs, in which 3D Slicer describes its segments
    end: int

    def required(self, field: str) -> str:
        if not (text := self.get(field)):
            raise InputError(f"{field}: missing from the header; the file is truncated or incomplete")
        return text

    def get(self, field: str, default: str = "") -> str:
        return self.fields.get(field.replace(" ", ""), default)


def read(path: Path, layered: bool) -> list[Image]:
    """The layers lie along the axes that have no direction in space."""
    header = read_header(path)
    (dimension,) = parse_integers("dimension", header.required("dimension"), 1)
    sizes = parse_integers("sizes", header.required("sizes"), dimension)
    grid, in_space = _grid(header, sizes)
    components = math.prod(size for axis, size in enumerate(sizes) if axis not in in_space)
    layers = integrity.count_layers(grid.shape_zyx[::-1], [], components, layered)
    values = _read_values(path, header, math.prod(sizes)).reshape(sizes[::-1])
    values = np.moveaxis(values, [dimension - 1 - axis for axis in in_space], [-1, -2, -3])
    return [
        Image(grid, layer, made_with=made_with.from_fields(header.notes))
        for layer in values.reshape(layers, *grid.shape_zyx)
    ]


def read_header(path: Path) -> Header:
    fields, notes = {}, {}
    with path.open("rb") as file:
        if not file.readline(16).startswith(b"NRRD000"):
            raise InputError("header: the file is truncated or is not NRRD")
        while line := file.readline(integrity.MAX_HEADER_BYTES - file.tell()).decode(errors="surrogateescape").strip():
            key, _, value = line.partition(":")
            if value.startswith("="):
                notes[key] = value[1:]
            else:
                fields[key.lower().replace(" ", "")] = value.strip()
        return Header(fields, notes, file.tell())


def write(path: Path, image: Image) -> None:
    grid, values = image.grid, integrity.little_endian(image.values_zyx)
    *steps, origin = (
        f"({','.join(map(repr, vector))})"
        for vector in np.c_[grid.axes * grid.spacing_xyz_mm, grid.origin_xyz_mm].T.tolist()
    )
    fields = {
        "type": TYPE_NAMES[values.dtype.str[1:]][0],
        "dimension": 3,
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, grid.shape_zyx[::-1])),
        "space directions": " ".join(steps),
        "kinds": "domain domain domain",
        "endian": "little",
        "encoding": "gzip",
        "space origin": origin,
    }
    lines = [f"{field}: {value}\n" for field, value in fields.items()]
    lines += [f"{key}:={value}\n" for key, value in made_with.as_fields(image.made_with).items()]
    with path.open("wb") as file:
        file.write("".join(["NRRD0004\n", *lines, "\n"]).encode())
        with integrity.gzipping(file) as stream:
            stream.writelines(plane.tobytes() for plane in values)


def _grid(header: Header, sizes: list[int]) -> tuple[Grid, list[int]]:
    """The grid, and which of the file's axes are its x, y and z."""
    field = "space directions" if header.get("space directions") else "spacings"
    if not (entries := re.findall(r"\(.*?\)|\S+", header.get(field))):
        raise InputError("space directions: missing from the header, as is spacings; the file states no spacing")
    if len(entries) != len(sizes):
        raise InputError(f"{field}: expected {len(sizes)} entries, got {header.get(field):.80}")
    in_space = [axis for axis, entry in enumerate(entries) if entry.lower() not in ("none", "nan")]
    world_axes = 4 if len(in_space) == 4 else 3  # ITK makes the layers of a 4D image a fourth dimension of space
    in_space = in_space[:3] if world_axes == 4 else in_space
    if len(in_space) < 3 <= len(sizes):
        raise InputError(f"{field}: the file states no spacing for one of three axes, got {header.get(field):.80}")
    integrity.require_size(size_xyz := [sizes[axis] for axis in in_space])
    if (signs := SPACES.get(re.sub(r"[\W_]", "", header.get("space").lower()))) is None:
        raise InputError(f"space: expected LPS, RAS or LAS, got {header.get('space'):.40}")

    world_mm = _units_mm(header, "space units", world_axes)[:3]
    axis_mm = _units_mm(header, "units", len(sizes))[in_space]
    world_mm = world_mm if header.get("space units") else axis_mm
    origin_mm = _vector("space origin", header.get("space origin", "0 " * world_axes), world_axes) * world_mm
    if field == "space directions":
        steps_mm = np.transpose([_vector(field, entries[axis], world_axes) * world_mm for axis in in_space])
    else:
        axis_mm = axis_mm if header.get("units") else world_mm
        spacing = parse_numbers(field, " ".join(entries[axis] for axis in in_space), 3)
        steps_mm = np.diag(spacing * axis_mm)
        if header.get("axis mins") and not header.get("space origin"):
            centres = header.get("centers", header.get("centerings", "cell " * 3)).lower().split()
            is_cell = [centre != "node" for centre in (centres * 3)[:3]]  # whose least place is its edge
            origin_mm = (parse_numbers("axis mins", header.get("axis mins"), 3) + spacing / 2 * is_cell) * axis_mm
    spacing_mm = np.linalg.norm(steps_mm, axis=0)
    axes = signs[:, None] * steps_mm / np.where(spacing_mm > 0, spacing_mm, 1)
    return Grid.from_axes(as_index(size_xyz[::-1]), axes, spacing_mm, signs * origin_mm), in_space


def _vector(field: str, text: str, count: int) -> np.ndarray:
    return parse_numbers(field, re.sub(r"[(,)]", " ", text), count)[:3]


def _units_mm(header: Header, field: str, count: int) -> np.ndarray:
    units = [unit.strip('"') for unit in re.findall(r'".*?"|\S+', header.get(field))] or [""] * count
    if len(units) != count:
        raise InputError(f"{field}: expected {count} units, got {header.get(field):.80}")
    return np.array([mm_per_unit(field, unit) for unit in units])


def _dtype(header: Header, is_text: bool) -> np.dtype:
    name = header.required("type").lower()
    if (code := next((code for code, names in TYPE_NAMES.items() if name in names), None)) is None:
        raise InputError(f"type: expected a scalar type such as short, got {name:.40}")
    if is_text or code.endswith("1"):
        return np.dtype(code)
    if (endian := header.required("endian").lower()) not in ("little", "big"):
        raise InputError(f"endian: expected little or big, got {endian:.40}")
    return np.dtype(("<" if endian == "little" else ">") + code)


def _read_values(path: Path, header: Header, count: int) -> np.ndarray:
    if (encoding := header.required("encoding").lower()) not in ("raw", *GZIP, *TEXT):
        raise InputError(f"encoding: expected raw, gzip or text, got {encoding:.40}")
    dtype, start = _dtype(header, encoding in TEXT), header.end
    if name := header.get("data file"):
        path, start = path.parent / name, 0
        if not path.is_file():
            raise InputError(f"data file: expected one file beside the header, but found no {name}")
    (lines,), (skipped,) = (parse_integers(field, header.get(field, "0"), 1) for field in ("line skip", "byte skip"))
    with path.open("rb") as file, integrity.inflating():
        file.seek(start)
        while lines > 0 and file.readline():
            lines -= 1
        with igzip.open(file) if encoding in GZIP else nullcontext(file) as stream:
            start = stream.tell()
            # -1 means that the voxels are the last bytes.
            stream.seek(start + skipped if skipped >= 0 else max(start, stream.seek(0, 2) - count * dtype.itemsize))
            if encoding in TEXT:
                return _parse_text(stream.read(), count, dtype)
            values = integrity.read_voxels(stream, count, dtype)
            integrity.require_end(stream, "sizes and type")
    return values


def _parse_text(text: bytes, count: int, dtype: np.dtype) -> np.ndarray:
    if len(words := text.replace(b",", b" ").split()) != count:
        raise InputError(f"voxels: the file is truncated or corrupt; it holds {len(words)} of {count} values")
    try:
        return np.array(words).astype(dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"voxels: the file is corrupt ({error})") from error
