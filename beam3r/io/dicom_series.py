"""A CT or MR series: a folder with one DICOM file for each slice. Its geometry comes from the slices' positions."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.dicom import is_dicom, kind_of, parsing, read_dataset, read_pixels, required
from beam3r.io.dicom_geometry import numbers, stack_planes
from beam3r.io.files import naming

MAX_FILES = 10_000
MODALITIES = {uid.CTImageStorage: "CT", uid.MRImageStorage: "MR"}
PADDING_HU, HIGHEST_TISSUE_HU = -1024, 3071
# A slice that differs from the first in one of these belongs to another image.
SHARED_TEXT = "FrameOfReferenceUID", "SOPClassUID", "Rows", "Columns", "PatientPosition"
SHARED_NUMBERS = {"PixelSpacing": 2, "ImageOrientationPatient": 6}


@dataclass(frozen=True, eq=False)
class Series:
    """The checked headers of a series. `paths` are in the order of the grid's slices."""

    modality: str
    grid: Grid
    paths: list[Path]
    header: Dataset  # of one slice

    def read(self) -> Image:
        """Rescaled values as float32: HU for a CT."""
        values_zyx = np.empty(self.grid.shape_zyx, np.float32)
        for path, plane in zip(self.paths, values_zyx, strict=True):
            with naming(path.name), parsing():
                _read_plane(path, self.modality, plane)
        return Image(self.grid, values_zyx)


def holds_dicom(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_dicom, _files(folder)))


def open_series(folder: Path) -> Series:
    """Other files may lie beside the series, such as its structure set, plan and dose."""
    headers = _slice_headers(folder)
    (first_path, first), positions_mm = next(iter(headers.items())), []
    _require_one_series(headers)
    for path, header in headers.items():
        with naming(path.name), parsing():
            positions_mm.append(numbers(header, "ImagePositionPatient", 3))
            _check_slice(header, first, first_path.name)
    paths = list(headers)
    with parsing():
        grid, order = stack_planes(first, np.array(positions_mm), [path.name for path in paths])
    return Series(MODALITIES[first.SOPClassUID], grid, [paths[index] for index in order], first)


def _files(folder: Path) -> list[Path]:
    paths = [path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir()]
    if len(paths) > MAX_FILES:
        raise InputError(f"the folder holds {len(paths):,} files; the limit for a series is {MAX_FILES:,}")
    return sorted(path for path in paths if path.is_file() or not path.exists())  # a broken link is a lost slice


def _slice_headers(folder: Path) -> dict[Path, Dataset]:
    headers: dict[Path, Dataset] = {}
    foreign, other_kinds = [], set()
    for path in _files(folder):
        with naming(path.name), parsing():
            if (kind := kind_of(path)) is None:
                foreign.append(path)
            elif kind not in MODALITIES:
                other_kinds.add(kind.name)
            elif "LOCALIZER" not in ((header := read_dataset(path)).get("ImageType") or ()):
                required(header, "SeriesInstanceUID")
                headers[path] = header
    # The loss of the first or last slice leaves no gap, so a file that is named like a slice must be one.
    patterns = {_name_pattern(path) for path in headers}
    for path in foreign:
        if path.suffix.lower() == ".dcm" or _name_pattern(path) in patterns:
            raise InputError(f"{path.name}: the file is truncated or is not DICOM")
    if not headers:
        cause = f"only {', '.join(sorted(other_kinds))}" if other_kinds else "none; subfolders are not searched"
        raise InputError(f"expected a folder of DICOM CT or MR files with one slice each, found {cause}")
    return headers


def _name_pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _require_one_series(headers: dict[Path, Dataset]) -> None:
    names = defaultdict(list)
    for path, header in headers.items():
        names[str(header.SeriesInstanceUID)].append(path.name)
    if len(names) > 1:
        groups = sorted(names.values(), key=len, reverse=True)[:3]
        listed = ", ".join(f"one of {len(group)} with {group[0]}" for group in groups)
        raise InputError(f"SeriesInstanceUID: the folder mixes {len(names)} series ({listed}); give a folder of one")


def _check_slice(header: Dataset, first: Dataset, first_name: str) -> None:
    # Without the field a series is taken as a NIfTI file is, which cannot state a position at all.
    if (position := header.get("PatientPosition") or "HFS").strip().upper() != "HFS":
        raise InputError(f"PatientPosition: only head-first supine (HFS) is modelled, got {position!r:.20}")
    if (colours := required(header, "PhotometricInterpretation")) != "MONOCHROME2":
        raise InputError(f"PhotometricInterpretation: expected MONOCHROME2, got {colours!r:.20}")
    required(header, "Columns")
    differing = [keyword for keyword in SHARED_TEXT if header.get(keyword) != first.get(keyword)]
    for keyword, count in SHARED_NUMBERS.items():
        if abs(numbers(header, keyword, count) - numbers(first, keyword, count)).max() > 1e-4:
            differing.append(keyword)
    if differing:
        raise InputError(f"{differing[0]}: differs from that of {first_name}; the folder mixes different images")


def _read_plane(path: Path, modality: str, plane: np.ndarray) -> None:
    stored = read_dataset(path)
    required(stored, "PixelData")
    slope, intercept = 1.0, 0.0
    if modality == "CT" or stored.get("RescaleSlope") is not None:
        slope, intercept = (float(numbers(stored, key, 1)[0]) for key in ("RescaleSlope", "RescaleIntercept"))
        if slope == 0:
            raise InputError("RescaleSlope: expected a number other than 0")
    np.multiply(read_pixels(stored)[0], np.float32(slope), out=plane)
    plane += intercept
    if modality == "CT" and (padding := stored.get("PixelPaddingValue")) is not None:
        ends_hu = np.array([padding, stored.get("PixelPaddingRangeLimit") or padding]) * slope + intercept
        # Low padding is air as it stands, and some converters wrongly declare 0, which would cut holes in water.
        if ends_hu.min() > HIGHEST_TISSUE_HU:
            plane[(plane > ends_hu.min() - 0.5) & (plane < ends_hu.max() + 0.5)] = PADDING_HU
