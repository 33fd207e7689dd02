"""DICOM RT Dose (PS3.3 A.18): one file with a frame for each slice."""

import math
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
from beam3r.geometry.grid import Grid, Image, as_index, as_vector
from beam3r.io import made_with
from beam3r.io.dicom import parsing, read_dataset, read_pixels, required
from beam3r.io.dicom_geometry import ROUNDING_MM, numbers, plane_axes
from beam3r.io.dicom_series import Series
from beam3r.io.files import writing
from beam3r.io.identity import Identity, RtDose
from beam3r.io.integrity import MAX_VOXELS, require_size

LARGEST_PIXEL = 2e9  # below 2**31, because some readers take 32-bit pixels as signed
SAME_FRAME_MM = 0.01
FINEST_DIVISION = 8  # of the narrowest gap between uneven frames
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


def write_rtdose(path: Path, series: Series, image: Image) -> None:
    """Write values on the series' grid, in its study and frame of reference."""
    if (dose_gy := image.values_zyx).min() < 0:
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
    dose.DoseComment = f"Dose to medium; {made_with.in_brief(image.made_with)}".rstrip("; ")[:64]
    if image.made_with:
        dose.ImageComments = made_with.as_text(image.made_with)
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


def read_rtdose(path: Path) -> RtDose:
    """Dose in Gy, on the file's own grid. Between unevenly spaced frames, slices are added to make it even."""
    with parsing():
        dose = read_dataset(path)
        if (kind := required(dose, "SOPClassUID")) != uid.RTDoseStorage:
            raise InputError(f"SOPClassUID: expected RT Dose, got {kind.name}; for a series, give its folder")
        if (units := _code(dose, "DoseUnits")) != "GY":
            raise InputError(f"DoseUnits: expected GY, got {units!r:.20}")
        if (dose_type := _code(dose, "DoseType")) not in ("PHYSICAL", "EFFECTIVE", ""):
            meaning = ", which is the difference of two doses" * (dose_type == "ERROR")
            raise InputError(f"DoseType: expected PHYSICAL or EFFECTIVE, got {dose_type!r:.20}{meaning}")
        if "Rows" not in dose and "DVHSequence" in dose:
            raise InputError("PixelData: missing; the file holds only dose-volume histograms")
        frames = int(dose.get("NumberOfFrames") or 1)
        require_size((required(dose, "Columns"), required(dose, "Rows"), frames))
        if (step_gy := float(numbers(dose, "DoseGridScaling", 1)[0])) <= 0:
            raise InputError(f"DoseGridScaling: expected a positive number, got {step_gy:g}")
        offsets_mm = _frame_offsets_mm(dose, frames)
        order = np.argsort(offsets_mm)
        frames_gy = read_pixels(dose)[order].astype(np.float32)
        frames_gy *= step_gy
        grid, dose_gy, own_slices = _even_slices(dose, offsets_mm[order], frames_gy)
        summation = _code(dose, "DoseSummationType")
        stated = made_with.from_text(str(dose.get("ImageComments") or ""))
        return RtDose(
            grid, dose_gy, Identity.of(dose), dose_type, summation, _beam_numbers(dose), own_slices, made_with=stated
        )


def _code(dose: Dataset, keyword: str) -> str:
    return str(dose.get(keyword) or "").strip().upper()


def _beam_numbers(dose: Dataset) -> tuple[int, ...]:
    return tuple(
        int(beam.ReferencedBeamNumber)
        for plan in dose.get("ReferencedRTPlanSequence") or ()
        for group in plan.get("ReferencedFractionGroupSequence") or ()
        for beam in group.get("ReferencedBeamSequence") or ()
        if isinstance(beam.get("ReferencedBeamNumber"), int)
    )


def _frame_offsets_mm(dose: Dataset, frames: int) -> np.ndarray:
    """From the first frame, along the normal. PS3.3 C.8.8.3.2 also lets a file give each axial frame's z."""
    if frames == 1:
        return np.zeros(1)
    offsets_mm, normal_z = numbers(dose, "GridFrameOffsetVector", frames), plane_axes(dose)[2, 2]
    if np.diff(np.sort(offsets_mm)).min() < SAME_FRAME_MM:
        raise InputError("GridFrameOffsetVector: two frames lie at one position")
    if abs(first_mm := offsets_mm[0]) <= ROUNDING_MM:
        return offsets_mm - first_mm
    if abs(first_mm - numbers(dose, "ImagePositionPatient", 3)[2]) > ROUNDING_MM or abs(normal_z) < 0.999:
        raise InputError(f"GridFrameOffsetVector: it starts at {first_mm:g}, which is neither 0 nor an axial frame's z")
    return (offsets_mm - first_mm) / normal_z


def _even_slices(dose: Dataset, offsets_mm: np.ndarray, frames_gy: np.ndarray) -> tuple[Grid, np.ndarray, np.ndarray]:
    """A grid that has a slice at each of these ascending frames, its dose, and which of its slices the frames are."""
    y_mm, x_mm = numbers(dose, "PixelSpacing", 2)
    axes, depths_mm = plane_axes(dose), offsets_mm - offsets_mm[0]
    count = _slice_count(depths_mm, MAX_VOXELS // frames_gy[0].size)
    step_mm = (
        depths_mm[-1] / (count - 1) if count > 1 else abs(float(dose.get("SliceThickness") or 0)) or min(x_mm, y_mm)
    )
    origin_mm = numbers(dose, "ImagePositionPatient", 3) + offsets_mm[0] * axes[2]
    shape_zyx = as_index((count, *frames_gy.shape[1:]))
    grid = Grid(shape_zyx, as_vector([x_mm, y_mm, step_mm]), as_vector(origin_mm), tuple(axes.T.ravel().tolist()))
    if count == len(frames_gy):
        return grid, frames_gy, np.ones(count, bool)
    dose_gy = np.empty(shape_zyx, np.float32)
    places = np.interp(np.arange(count) * step_mm, depths_mm, np.arange(len(depths_mm)))
    for plane, place in zip(dose_gy, places.tolist(), strict=True):
        plane[:] = (1 - place % 1) * frames_gy[math.floor(place)] + place % 1 * frames_gy[math.ceil(place)]
    return grid, dose_gy, np.isin(np.arange(count), np.rint(depths_mm / step_mm))


def _slice_count(depths_mm: np.ndarray, limit: int) -> int:
    """The fewest evenly spaced slices that pass through every frame or, if none do, that come nearest."""
    frames, length_mm = len(depths_mm), depths_mm[-1]
    if frames == 1 or abs(depths_mm - np.linspace(0, length_mm, frames)).max() <= min(
        ROUNDING_MM, length_mm / frames / 5
    ):
        return frames
    fewest = max(round(length_mm / np.diff(depths_mm).min()), frames)
    if fewest >= limit:
        raise InputError(
            f"GridFrameOffsetVector: even spacing would take {fewest + 1:,} slices; the limit is {limit:,}"
        )
    gaps = range(fewest, min(FINEST_DIVISION * fewest + 1, limit))

    def worst_miss_mm(count: int) -> float:
        places = depths_mm * count / length_mm
        return max(abs(places - np.rint(places)).max() * length_mm / count, SAME_FRAME_MM)

    return min(gaps, key=worst_miss_mm) + 1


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
