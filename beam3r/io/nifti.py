"""Single-file NIfTI-1, as nifti1.h defines it. Its world is RAS."""

import math
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from isal import igzip
from scipy.spatial.transform import Rotation

from beam3r.errors import InputError
from beam3r.geometry.grid import RAS_SIGNS, Grid, Image, Index, as_index, as_vector
from beam3r.io import integrity, made_with

HEADER_BYTES, FIRST_VOXEL_AT = 348, 352
FIELDS = {
    "sizeof_hdr": ("<i4", 0),
    "dim": ("(8,)<i2", 40),
    "datatype": ("<i2", 70),
    "bitpix": ("<i2", 72),
    "pixdim": ("(8,)<f4", 76),
    "vox_offset": ("<f4", 108),
    "scl_slope": ("<f4", 112),
    "scl_inter": ("<f4", 116),
    "xyzt_units": ("u1", 123),
    "descrip": ("S80", 148),
    "qform_code": ("<i2", 252),
    "sform_code": ("<i2", 254),
    "quatern": ("(3,)<f4", 256),
    "qoffset": ("(3,)<f4", 268),
    "srow": ("(3,4)<f4", 280),
    "magic": ("S4", 344),
}
HEADER = np.dtype(FIELDS)  # type: ignore[call-overload]
DATATYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
METRES, MILLIMETRES, MICRONS = 1, 2, 3
SCANNER_FRAME = 1
COMMENT_CODE, EXTENSION_STEP, MOST_COMMENT_BYTES = 6, 16, 4096
SAME_PLACE_MM = 0.5  # a qform's float32 quaternion is coarse near half a turn
ROUNDING_RAD = 1e-3


def read(path: Path, layered: bool) -> list[Image]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    with integrity.inflating(), igzip.open(path) if is_gzip else path.open("rb") as stream:
        header, order = _parse_header(stream.read(HEADER_BYTES))
        sizes = header["dim"][1 : 1 + max(header["dim"][0], 0)].tolist()
        layers = integrity.count_layers(sizes[:3], sizes[3:], 1, layered)
        grid = _grid(header, as_index(sizes[2::-1]))
        if (datatype := int(header["datatype"])) not in DATATYPES:
            raise InputError(f"datatype: expected one value a voxel, and a real one; got type {datatype}")
        if not 0 <= header["vox_offset"] < 2**31:
            raise InputError(f"vox_offset: expected a place in the file, got {header['vox_offset']}")
        extensions = stream.read(min(max(int(header["vox_offset"]) - HEADER_BYTES, 0), MOST_COMMENT_BYTES))
        stream.seek(max(int(header["vox_offset"]), FIRST_VOXEL_AT))
        values = integrity.read_voxels(stream, layers * math.prod(sizes[:3]), np.dtype(order + DATATYPES[datatype]))
        stream.read(integrity.CHUNK_BYTES)  # reaches the checksum
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]]).tolist()
    values = integrity.rescaled(values, slope, intercept) if slope else values
    stated = made_with.from_text(extensions[12:].rstrip(b"\0").decode("latin-1"))  # if the first one is ours
    return [Image(grid, layer, made_with=stated) for layer in values.reshape(layers, *grid.shape_zyx)]


def write(path: Path, image: Image) -> None:
    """Compressed if the name ends in .gz."""
    grid, values = image.grid, integrity.little_endian(image.values_zyx)
    if (longest := max(grid.shape_zyx)) >= 2**15:
        raise InputError(f"size: NIfTI cannot hold {longest:,} voxels along one axis")
    axes_ras, origin_ras_mm = RAS_SIGNS[:, None] * grid.axes, RAS_SIGNS * grid.origin_xyz_mm
    handedness = np.sign(np.linalg.det(axes_ras))
    header, extension = np.zeros((), HEADER), _extension(made_with.as_text(image.made_with))
    for field, value in {
        "sizeof_hdr": HEADER_BYTES,
        "dim": [3, *grid.shape_zyx[::-1], 1, 1, 1, 1],
        "datatype": next(number for number, code in DATATYPES.items() if code == values.dtype.str[1:]),
        "bitpix": 8 * values.itemsize,
        "pixdim": [handedness, *grid.spacing_xyz_mm, 0, 0, 0, 0],
        "vox_offset": HEADER_BYTES + len(extension),
        "scl_slope": 1,
        "xyzt_units": MILLIMETRES,
        "descrip": made_with.in_brief(image.made_with)[:79],
        "qform_code": SCANNER_FRAME,
        "sform_code": SCANNER_FRAME,
        "quatern": Rotation.from_matrix(axes_ras * [1, 1, handedness]).as_quat(canonical=True)[:3],
        "qoffset": origin_ras_mm,
        "srow": np.c_[axes_ras * grid.spacing_xyz_mm, origin_ras_mm],
        "magic": b"n+1",
    }.items():
        header[field] = value
    with path.open("wb") as file, integrity.gzipping(file) if path.suffix == ".gz" else nullcontext(file) as stream:
        stream.write(header.tobytes() + extension)
        stream.writelines(plane.tobytes() for plane in values)


def _extension(comment: str) -> bytes:
    """The four bytes that say whether an extension follows; then its size, its code and its text."""
    if not comment:
        return bytes(4)
    size = EXTENSION_STEP * math.ceil((8 + len(comment) + 1) / EXTENSION_STEP)
    return np.array([1, size, COMMENT_CODE], "<i4").tobytes() + comment.encode().ljust(size - 8, b"\0")


def _parse_header(data: bytes) -> tuple[np.void, str]:
    """The fields, and the file's byte order."""
    if len(data) < HEADER_BYTES or not data.endswith(b"n+1\0"):
        raise InputError("header: the file is truncated or is not a single-file NIfTI-1 image")
    order = "<" if int.from_bytes(data[:4], "little") == HEADER_BYTES else ">"
    return np.frombuffer(data, HEADER.newbyteorder(order))[0], order  # type: ignore[arg-type]


def _grid(header: np.void, shape_zyx: Index) -> Grid:
    unit_mm = {METRES: 1000.0, MICRONS: 0.001}.get(int(header["xyzt_units"]) & 7, 1.0)
    spacing_mm = header["pixdim"][1:4].astype(float) * unit_mm
    has_spacing = np.isfinite(spacing_mm).all() and spacing_mm.min() > 0
    if header["sform_code"] <= 0:
        if not has_spacing:
            raise InputError(f"pixdim: the file states no usable spacing, got {as_vector(spacing_mm)}")
        grid = Grid(shape_zyx, as_vector(spacing_mm))
        return _by_qform(header, grid, unit_mm) if header["qform_code"] > 0 else grid

    grid = _by_sform(header, shape_zyx, unit_mm)
    if has_spacing:  # ITK takes its spacing from pixdim, and prefers the qform to an sform that is not the scanner's
        other = Grid(shape_zyx, as_vector(spacing_mm), grid.origin_xyz_mm, grid.direction)
        if header["qform_code"] > 0 and header["sform_code"] != SCANNER_FRAME:
            other = _by_qform(header, other, unit_mm)
        if (apart_mm := np.linalg.norm(grid.corners_mm - other.corners_mm, axis=1).max()) > SAME_PLACE_MM:
            raise InputError(
                f"sform: it places the image {apart_mm:.3g} mm from where the qform and pixdim do; make them agree"
            )
    return grid


def _by_sform(header: np.void, shape_zyx: Index, unit_mm: float) -> Grid:
    sform_mm = RAS_SIGNS[:, None] * header["srow"] * unit_mm
    spacing_mm = np.linalg.norm(sform_mm[:, :3], axis=0)
    if not (np.isfinite(sform_mm).all() and spacing_mm.min() > 0):
        raise InputError(f"sform: the file states no usable spacing and origin, got {header['srow'].tolist()}")
    axes, lean = np.linalg.qr(sform_mm[:, :3] / spacing_mm)  # squares the axes, and keeps the plane of the slices
    if abs(np.triu(lean, 1)).max() > ROUNDING_RAD:
        raise InputError("sform: the axes are not perpendicular, as with gantry tilt; resample onto a rectangular grid")
    return Grid.from_axes(shape_zyx, axes * np.sign(lean.diagonal()), spacing_mm, sform_mm[:, 3])


def _by_qform(header: np.void, grid: Grid, unit_mm: float) -> Grid:
    if not np.isfinite(bcd := header["quatern"].astype(float)).all():
        raise InputError(f"quatern: expected finite numbers, got {as_vector(bcd)}")
    a_squared = 1 - bcd @ bcd
    axes_ras = Rotation.from_quat([*bcd, math.sqrt(a_squared) if a_squared > 1e-7 else 0]).as_matrix()
    axes = RAS_SIGNS[:, None] * axes_ras * [1, 1, -1 if header["pixdim"][0] < 0 else 1]
    return Grid.from_axes(grid.shape_zyx, axes, grid.spacing_xyz_mm, RAS_SIGNS * header["qoffset"] * unit_mm)
