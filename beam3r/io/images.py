"""3D scalar images as MetaImage, NIfTI or NRRD."""

import errno
import math
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io import integrity, metaimage
from beam3r.io.files import Staging, naming, require_file, writing

MAX_VOXELS = 2**28  # 512 x 512 x 1024
FORMATS = {
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
    ".nii": "NiftiImageIO",
    ".nii.gz": "NiftiImageIO",
    ".nrrd": "NrrdImageIO",
}
OUTPUT_SUFFIXES = (".mha", ".nii", ".nii.gz", ".nrrd")  # a header and its data file cannot be replaced in one step


def read_image(path: Path | str) -> Image:
    """An image on its own grid and with its own pixel type."""
    path = Path(path)
    with naming(path):
        require_file(path)
        image = _read(path)
        values = image.values_zyx
        if values.dtype.kind == "f":
            integrity.require_finite(values)
        return image


def read_ct(path: Path | str) -> Image:
    """An image in Hounsfield units. Padding and metal are passed through."""
    image = read_image(path)
    with naming(path):
        check_hounsfield(image.values_zyx)
    return image


def check_hounsfield(values_zyx: np.ndarray) -> None:
    """Refuse what is plainly not HU. Drawn phantoms, which have few distinct values, need not contain air."""
    sample = values_zyx[tuple(slice(None, None, max(1, n // 40)) for n in values_zyx.shape)]
    sample = sample[sample > -1500].astype(np.float32)  # scanners pad with -2000 or less, rescaled or not
    if sample.size == 0:
        return
    has_air_or_fat = np.mean(sample < -30) > 0.02
    is_scan = len(np.unique(sample)) > 64
    water_is_near_1000 = np.mean(np.abs(sample - 1000) < 150) > 0.15
    if water_is_near_1000 and (is_scan or not has_air_or_fat):
        raise InputError(
            "voxels: not Hounsfield units; much of the image is near 1000, as in a CT that was never rescaled"
            " (air must be near -1000 and water near 0)"
        )
    if is_scan and not has_air_or_fat:
        raise InputError(
            f"voxels: not Hounsfield units; values run from {sample.min():g} to {sample.max():g} with no air or fat,"
            " as in an MR image or a CT that was never rescaled"
        )


def write_image(path: Path | str, image: Image) -> None:
    """Write in the format that the name asks for. An older file is replaced only by a complete one."""
    with Staging() as staging:
        write_reserved(reserve_image(staging, Path(path)), image)


def reserve_image(staging: Staging, path: Path) -> Path:
    """Check an output's name and place before its image is computed, and return the path for `write_reserved`."""
    with naming(path):
        suffix = _suffix(path, OUTPUT_SUFFIXES)
    return staging.add(path, "" if suffix == ".mha" else suffix)


def write_reserved(path: Path, image: Image) -> None:
    if image.values_zyx.dtype == bool:
        image = Image(image.grid, image.values_zyx.view(np.uint8))
    if not path.name.endswith(OUTPUT_SUFFIXES):
        with writing(path):
            metaimage.write_dense(path, image.grid, image.values_zyx)
        return
    try:
        sitk.WriteImage(to_sitk(image), str(path), useCompression=True, compressionLevel=1)
        _read(path)  # ITK does not report every failed write
    except (RuntimeError, InputError) as error:
        raise OSError(errno.EIO, "Could not write the whole image; is the disk full?", str(path)) from error


def to_sitk(image: Image) -> sitk.Image:
    result = sitk.GetImageFromArray(image.values_zyx)
    result.SetSpacing(image.grid.spacing_xyz_mm)
    result.SetOrigin(image.grid.origin_xyz_mm)
    result.SetDirection(image.grid.direction)
    return result


def grid_of(source: sitk.Image | sitk.ImageFileReader) -> Grid:
    size = source.GetSize()
    if len(size) != 3:
        raise InputError(f"size: expected a 3D image, got {len(size)}D ({' x '.join(map(str, size))})")
    if math.prod(size) > MAX_VOXELS:
        raise InputError(f"size: {' x '.join(map(str, size))} is more than the limit of {MAX_VOXELS:,} voxels")
    spacing = np.array(source.GetSpacing())
    axes = np.reshape(source.GetDirection(), (3, 3)) * np.where(spacing < 0, -1, 1)  # a negative step is a flip
    return Grid(size[::-1], tuple(np.abs(spacing).tolist()), source.GetOrigin(), tuple(axes.ravel().tolist()))


def _suffix(path: Path, known: tuple[str, ...]) -> str:
    for suffix in known:
        if path.name.lower().endswith(suffix):
            return suffix
    raise InputError(f"unknown image format; the name must end in one of {', '.join(known)}")


def _read(path: Path) -> Image:
    image_io = FORMATS[_suffix(path, tuple(FORMATS))]
    if image_io == "MetaImageIO":
        metaimage.read_header(path)  # names the missing field, where ITK would print a page of its own
    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        grid = grid_of(reader)
        if reader.GetNumberOfComponents() != 1:
            raise InputError(f"pixel type: expected one value a voxel, got {reader.GetNumberOfComponents()}")
        count = math.prod(grid.shape_zyx)
        if image_io == "MetaImageIO":
            return Image(grid, metaimage.read_voxels(path, count).reshape(grid.shape_zyx))
        if image_io == "NiftiImageIO":
            integrity.check_nifti(path, count)
        else:
            integrity.check_nrrd(path)
        return Image(grid, sitk.GetArrayFromImage(reader.Execute()))
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].split("): ")[-1]
        raise InputError(f"the file is truncated, corrupt or not in the format that its name says ({cause})") from error
