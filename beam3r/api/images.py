"""Images in and out. Those that the API returns carry no patient data, which ITK would copy into any file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io import images
from beam3r.io.files import Staging, naming
from beam3r.io.image_files import image_files

if TYPE_CHECKING:
    from beam3r.io.dicom_series import Series

ImageSource = sitk.Image | Path | str
MODALITY_KEY = "0008|0060"  # as ITK names DICOM's Modality


def load_image(path: Path | str) -> sitk.Image:
    """Read and check a MetaImage, NIfTI, NRRD or DICOM RT Dose file, or a DICOM CT or MR series."""
    scan = images.read_scan(path)
    image = images.to_sitk(scan.image)
    if scan.modality:
        image.SetMetaData(MODALITY_KEY, scan.modality)
    return image


def save_image(image: sitk.Image, path: Path | str, *, series: Path | str | None = None) -> None:
    """Write .mha, .nii, .nii.gz or .nrrd. An older file is replaced only by a complete one.

    A name that ends in .dcm gives a DICOM RT Dose. `series` is then the folder of the images that the dose lies on.
    """
    values, opened = as_scan(image, "image").image, None
    if series is not None:
        from beam3r.io.dicom_series import open_series

        with naming(series):
            if not Path(series).exists():
                raise InputError("expected the folder of a DICOM series, or its multi-frame file")
            opened = open_series(Path(series))
        with naming("image"):
            images.require_same_grid(values.grid, opened.grid)
    with Staging(image_files(None if series is None else Path(series))) as staging:
        reserve_dose(staging, Path(path), opened)(values)


def as_scan(source: ImageSource | Image, name: str) -> images.Scan:
    """`name` stands for an image in memory, in errors."""
    if isinstance(source, Path | str):
        return images.read_scan(source)
    if isinstance(source, Image):
        return images.Scan(source)
    if not isinstance(source, sitk.Image):
        raise InputError(f"{name}: expected a SimpleITK image or a path, got {type(source).__name__}")
    with naming(name):
        modality = source.GetMetaData(MODALITY_KEY).strip() if source.HasMetaDataKey(MODALITY_KEY) else None
        # ITK's DICOM writer labels anything OT, for other.
        return images.Scan(images.from_sitk(source), modality if modality in ("CT", "MR", "RTDOSE") else None)


def reserve_dose(staging: Staging, path: Path, series: "Series | None") -> Callable[[Image], None]:
    """Check an output's name and place before its dose is computed, and return the function that writes it."""
    if not images.is_rtdose(path):
        return partial(images.write_reserved, images.reserve_image(staging, path))
    if series is None:
        raise InputError(f"{path}: an RTDOSE takes its frame of reference from a DICOM series, and none was given")
    from beam3r.io import rtdose

    with naming(path):
        rtdose.require_frame(series)
    reserved = staging.add(path)
    return partial(rtdose.write_rtdose, reserved, series)
