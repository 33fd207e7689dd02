"""3D scalar images as MetaImage, NIfTI, NRRD or DICOM.

ITK opens none of these files. It passes over damage and units, takes the voxels of x.nii for those of x.nii.gz, and
leaves names to C libraries that differ between systems. pydicom takes a while to import, so that waits for its use.
"""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io import integrity, made_with, metaimage, nifti, nrrd
from beam3r.io.dicom import is_dicom, kind_of
from beam3r.io.files import Staging, naming, require_file, writing

if TYPE_CHECKING:
    from beam3r.io.dicom_series import Series

FORMATS = {
    ".mha": metaimage.read,
    ".mhd": metaimage.read,
    ".nii": nifti.read,
    ".nii.gz": nifti.read,
    ".nrrd": nrrd.read,
}
OUTPUT_SUFFIXES = (".mha", ".nii", ".nii.gz", ".nrrd")  # a header and its data file cannot be replaced in one step
RTDOSE_SUFFIX = ".dcm"
POSITION_KEY = "0018|5100"  # as ITK names DICOM's PatientPosition
SAME_PLACE_MM = 0.01  # NIfTI stores its geometry in float32


class Scan(NamedTuple):
    """An image with what DICOM says of it. Other formats say nothing."""

    image: Image
    modality: str | None = None
    series: "Series | None" = None

    def require(self, modality: str) -> None:
        if self.modality not in (None, modality):
            advice = {"MR": "; say that the modality is mr", "CT": "; say that the modality is ct"}
            raise InputError(f"Modality: expected {modality}, got {self.modality}{advice.get(self.modality, '')}")


def read_scan(path: Path | str) -> Scan:
    """An image file, a DICOM CT or MR series as a folder or a multi-frame file, or a DICOM RT Dose file."""
    path = Path(path)
    with naming(path):
        scan = _read_dicom(path) if _is_for_dicom(path) else Scan(_read_file(path, layered=False)[0])
        _check_values(scan.image.values_zyx)
    return scan


def read_layers(path: Path) -> tuple[list[Image], dict[str, str]]:
    """Each 3D image in a file that may hold several, as label maps do, and an NRRD header's key-value pairs."""
    with naming(path):
        layers = [_read_dicom(path).image] if _is_for_dicom(path) else _read_file(path, layered=True)
        for layer in layers:
            _check_values(layer.values_zyx)
        return layers, nrrd.read_header(path).notes if path.suffix.lower() == ".nrrd" else {}


def read_image(path: Path | str) -> Image:
    """An image on its own grid. A file keeps its pixel type; DICOM is rescaled to float32."""
    return read_scan(path).image


def read_ct(path: Path | str) -> Image:
    """An image in Hounsfield units. Padding and metal are passed through."""
    scan = read_scan(path)
    with naming(path):
        scan.require("CT")
        check_hounsfield(scan.image.values_zyx)
    return scan.image


def read_on_grid(path: Path, grid: Grid) -> np.ndarray:
    """The voxels of an image that must lie on the CT's grid."""
    image = read_image(path)
    with naming(path):
        require_same_grid(image.grid, grid)
    return image.values_zyx


def require_same_grid(found: Grid, grid: Grid) -> None:
    for field, actual, expected, tolerance in [
        ("size", found.shape_zyx[::-1], grid.shape_zyx[::-1], 0),
        ("spacing", found.spacing_xyz_mm, grid.spacing_xyz_mm, SAME_PLACE_MM / max(grid.shape_zyx)),
        ("origin", found.origin_xyz_mm, grid.origin_xyz_mm, SAME_PLACE_MM),
        ("direction", found.direction, grid.direction, 1e-5),
    ]:
        if not np.allclose(actual, expected, rtol=0, atol=tolerance):
            raise InputError(f"{field}: expected the patient image's {expected}, got {actual}")


def is_rtdose(path: Path) -> bool:
    return path.suffix.lower() == RTDOSE_SUFFIX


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
            " or an MR image (air must be near -1000 and water near 0)"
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
    with writing(path):
        {".nii": nifti, ".gz": nifti, ".nrrd": nrrd}.get(path.suffix, metaimage).write(path, image)


def to_sitk(image: Image) -> sitk.Image:
    result = sitk.GetImageFromArray(image.values_zyx)
    result.SetSpacing(image.grid.spacing_xyz_mm)
    result.SetOrigin(image.grid.origin_xyz_mm)
    result.SetDirection(image.grid.direction)
    for field, value in made_with.as_fields(image.made_with).items():
        result.SetMetaData(field, value)
    return result


def from_sitk(image: sitk.Image) -> Image:
    """A copy, checked as a file would be."""
    grid = grid_of(image)
    integrity.require_scalar(image.GetNumberOfComponentsPerPixel())
    values_zyx = sitk.GetArrayFromImage(image)
    _check_values(values_zyx)
    fields = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys() if key.startswith(made_with.PREFIX)}
    stated = made_with.from_fields(fields)
    if image.HasMetaDataKey(POSITION_KEY) and (position := image.GetMetaData(POSITION_KEY).strip().upper()):
        stated["position"] = position
    return Image(grid, values_zyx, made_with=stated)


def grid_of(source: sitk.Image) -> Grid:
    size = source.GetSize()
    integrity.require_size(size)
    return Grid.from_axes(size[::-1], source.GetDirection(), source.GetSpacing(), source.GetOrigin())


def _check_values(values_zyx: np.ndarray) -> None:
    if values_zyx.dtype.kind == "c":
        raise InputError("pixel type: expected real numbers, got complex ones")
    if values_zyx.dtype.kind == "f":
        integrity.require_finite(values_zyx)


def _suffix(path: Path, known: tuple[str, ...], advice: str = "") -> str:
    for suffix in known:
        if path.name.lower().endswith(suffix):
            return suffix
    raise InputError(f"unknown image format; the name must end in one of {', '.join(known)}{advice}")


def _is_for_dicom(path: Path) -> bool:
    if path.is_dir():
        return True
    require_file(path)
    return is_dicom(path) or is_rtdose(path)


def _read_file(path: Path, layered: bool) -> list[Image]:
    return FORMATS[_suffix(path, tuple(FORMATS), ", unless the file is DICOM")](path, layered)


def _read_dicom(path: Path) -> Scan:
    from pydicom.uid import RTDoseStorage

    from beam3r.io.dicom_series import open_series
    from beam3r.io.rtdose import read_rtdose

    if path.is_file() and kind_of(path) == RTDoseStorage:
        return Scan(read_rtdose(path), "RTDOSE")
    series = open_series(path)
    return Scan(series.read(), series.modality, series)
