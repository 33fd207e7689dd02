"""DICOM RT Dose (PS3.3 A.18): one file with a frame for each slice."""

from collections.abc import Iterable
from copy import deepcopy
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds

from beam3r.errors import InputError
from beam3r.geometry.grid import Image
from beam3r.io.dicom import parsing, read_dataset, read_pixels, required
from beam3r.io.dicom_geometry import numbers, plane_axes, stack_planes
from beam3r.io.dicom_series import Series
from beam3r.io.files import writing
from beam3r.io.integrity import require_size

LARGEST_PIXEL = 2e9  # below 2**31, because some readers take 32-bit pixels as signed
# These file the dose with its patient and study. The standard wants each present, if only empty.
INHERITED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
INHERITED_IF_PRESENT = "SpecificCharacterSet", "IssuerOfPatientID"


def require_frame(series: Series) -> None:
    for keyword in "FrameOfReferenceUID", "StudyInstanceUID":
        if not series.header.get(keyword):
            raise InputError(f"{keyword}: missing from the series, so an RTDOSE could not refer to it")


def write_rtdose(path: Path, dose_gy: np.ndarray, series: Series) -> None:
    """Write values on the series' grid, in its study and frame of reference."""
    if dose_gy.min() < 0:
        raise InputError(f"voxels: an RTDOSE cannot hold negative dose, got {dose_gy.min():g} Gy")
    with parsing():
        dose = _identity(series.header)
    grid = series.grid
    dose.ImagePositionPatient = _decimals(grid.origin_xyz_mm)
    dose.ImageOrientationPatient = _decimals(grid.axes.T[:2].ravel())
    dose.PixelSpacing = _decimals(grid.spacing_xyz_mm[1::-1])
    dose.SliceThickness = format_number_as_ds(grid.spacing_xyz_mm[2])
    dose.NumberOfFrames, dose.Rows, dose.Columns = grid.shape_zyx
    dose.FrameIncrementPointer = Tag("GridFrameOffsetVector")
    dose.GridFrameOffsetVector = _decimals((np.arange(grid.shape_zyx[0]) * grid.spacing_xyz_mm[2]).round(6))

    dose.DoseUnits, dose.DoseType, dose.DoseSummationType = "GY", "PHYSICAL", "PLAN"
    dose.DoseComment = "Dose to medium. Research only, not for treatment"
    dose.TissueHeterogeneityCorrection = "IMAGE"
    plan = Dataset()  # a PLAN dose must name an RT Plan, although ours came from JSON
    plan.ReferencedSOPClassUID, plan.ReferencedSOPInstanceUID = uid.RTPlanStorage, uid.generate_uid(None)
    dose.ReferencedRTPlanSequence = [plan]

    dose.SamplesPerPixel, dose.PhotometricInterpretation, dose.PixelRepresentation = 1, "MONOCHROME2", 0
    dose.BitsAllocated, dose.BitsStored, dose.HighBit = 32, 32, 31
    dose.DoseGridScaling = f"{float(dose_gy.max()) / LARGEST_PIXEL or 1:.8e}"
    step_gy = np.float64(dose.DoseGridScaling)
    dose.PixelData = b"".join(np.rint(plane / step_gy).astype("<u4").tobytes() for plane in dose_gy)
    with writing(path), path.open("wb") as file:
        try:
            dose.save_as(file, enforce_file_format=True)
        except OSError as error:  # pydicom raises it again with a traceback for its text, and no number
            raise error.__cause__ or error from None


def read_rtdose(path: Path) -> Image:
    """Dose in Gy, on the file's own grid."""
    with parsing():
        dose = read_dataset(path)
        if (kind := required(dose, "SOPClassUID")) != uid.RTDoseStorage:
            raise InputError(f"SOPClassUID: expected RT Dose, got {kind.name}; for a series, give its folder")
        if (units := required(dose, "DoseUnits")) != "GY":
            raise InputError(f"DoseUnits: expected GY, got {units!r:.20}")
        frames = int(required(dose, "NumberOfFrames"))
        require_size((dose.Columns, dose.Rows, frames))
        offsets_mm = numbers(dose, "GridFrameOffsetVector", frames)  # from the first frame, or else absolute z
        positions_mm = numbers(dose, "ImagePositionPatient", 3) + np.outer(
            offsets_mm - offsets_mm[0], plane_axes(dose)[2]
        )
        grid, order = stack_planes(dose, positions_mm, [f"frame {index + 1}" for index in range(frames)])
        dose_gy = read_pixels(dose)[order].astype(np.float32)
        dose_gy *= float(numbers(dose, "DoseGridScaling", 1)[0])
    return Image(grid, dose_gy)


def _identity(source: Dataset) -> Dataset:
    dose, now = Dataset(), datetime.now()
    for keyword in (*INHERITED_IF_PRESENT, *INHERITED):
        if keyword in source:
            dose.add(deepcopy(source[keyword]))
        elif keyword in INHERITED:
            setattr(dose, keyword, None)
    dose.file_meta = FileMetaDataset()
    dose.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # the one that every reader must accept
    dose.SOPClassUID, dose.Modality = uid.RTDoseStorage, "RTDOSE"
    dose.SOPInstanceUID, dose.SeriesInstanceUID = uid.generate_uid(None), uid.generate_uid(None)
    dose.SeriesNumber, dose.InstanceNumber, dose.OperatorsName = None, 1, None
    dose.SeriesDescription = "BEAM3R dose, research only"
    dose.Manufacturer, dose.SoftwareVersions = "BEAM3R", version("beam3r")
    dose.ContentDate, dose.ContentTime = f"{now:%Y%m%d}", f"{now:%H%M%S}"
    return dose


def _decimals(values: Iterable[float]) -> list[str]:
    """DICOM allows 16 characters for each."""
    return [format_number_as_ds(float(value)) for value in values]
