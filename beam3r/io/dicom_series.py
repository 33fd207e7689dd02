"""A CT or MR series: a folder of DICOM files, or one multi-frame file. The slices' positions give its grid."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset, uid

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.dicom import is_dicom, kind_of, parsing, read_dataset, read_pixels
from beam3r.io.dicom_geometry import numbers, plane_axes, stack_planes
from beam3r.io.files import naming
from beam3r.io.identity import DicomImage, Identity
from beam3r.plan.beams import require_position

MAX_FILES = 10_000
MODALITIES = {
    **dict.fromkeys([uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage], "CT"),
    **dict.fromkeys([uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage], "MR"),
}
PADDING_HU, HIGHEST_TISSUE_HU = -1024, 3071
MOST_STRAY_PICTURES, STRAY_ANGLE_DEG = 3, 20.0
# A slice that differs from the others in one of these belongs to another image.
SHARED_TEXT = "FrameOfReferenceUID", "SOPClassUID", "Rows", "Columns"
SHARED_NUMBERS = {"PixelSpacing": 2, "ImageOrientationPatient": 6}
# What a multi-frame file says of each frame, or of all, in place of a slice's own fields (PS3.3 C.7.6.16.2).
FUNCTIONAL_GROUPS = (
    *("PixelMeasuresSequence", "PlanePositionSequence", "PlaneOrientationSequence"),
    "PixelValueTransformationSequence",
)
FRAME_FIELDS = (
    *SHARED_TEXT,
    *SHARED_NUMBERS,
    *("SeriesInstanceUID", "ImagePositionPatient", "PatientPosition", "PhotometricInterpretation"),
    *("RescaleSlope", "RescaleIntercept", "RescaleType", "RealWorldValueMappingSequence"),
    *("PixelPaddingValue", "PixelPaddingRangeLimit"),
)


class Slice(NamedTuple):
    name: str  # for errors
    path: Path
    frame: int
    fields: Dataset


@dataclass(frozen=True, eq=False)
class Series:
    """The checked headers of a series. `slices` are in the order of the grid's."""

    modality: str
    grid: Grid
    slices: list[Slice]
    header: Dataset  # of one file
    position: str | None

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(slice_.path for slice_ in self.slices))

    def read(self) -> Image:
        """Rescaled values as float32: HU for a CT."""
        values_zyx = np.empty(self.grid.shape_zyx, np.float32)
        path = None
        for slice_, plane in sorted(zip(self.slices, values_zyx, strict=True), key=lambda pair: pair[0].path):
            with naming(slice_.name), parsing():
                if slice_.path != path:
                    frames = read_pixels(read_dataset(path := slice_.path))
                _rescale(frames[slice_.frame], slice_.fields, plane)
        with parsing():
            stated = {"position": self.position} if self.position else {}
            return DicomImage(self.grid, values_zyx, Identity.of(self.header), made_with=stated)


def holds_dicom(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_dicom, _files(folder)))


def open_series(path: Path) -> Series:
    """Other files may lie beside the series, such as its structure set, plan and dose."""
    slices = _without_pictures(_slices_in_folder(path) if path.is_dir() else _slices_in_file(path))
    _require_one_series(slices)
    usual, positions_mm = _most_usual(slices), []
    for slice_ in [usual, *slices]:
        with naming(slice_.name), parsing():
            positions_mm.append(numbers(slice_.fields, "ImagePositionPatient", 3))
            _check_slice(slice_.fields, usual)
    with parsing():
        grid, order = stack_planes(usual.fields, np.array(positions_mm[1:]), [slice_.name for slice_ in slices])
        in_order = [slices[index] for index in order]
        return Series(_modality(usual.fields), grid, in_order, read_dataset(usual.path), _position(slices))


def _files(folder: Path) -> list[Path]:
    paths = [path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir()]
    if len(paths) > MAX_FILES:
        raise InputError(f"the folder holds {len(paths):,} files; the limit for a series is {MAX_FILES:,}")
    return sorted(path for path in paths if path.is_file() or not path.exists())  # a broken link is a lost slice


def _slices_in_file(path: Path) -> list[Slice]:
    if (kind := (header := read_dataset(path)).SOPClassUID) not in MODALITIES:
        raise InputError(f"SOPClassUID: expected a CT, MR or RT Dose image, got {kind.name}")
    if len(slices := _slices(path, header)) < 2:
        raise InputError("this is one slice of a DICOM series; give its folder")
    return slices


def _slices_in_folder(folder: Path) -> list[Slice]:
    slices, foreign, other_kinds = [], [], set()
    for path in _files(folder):
        with naming(path.name), parsing():
            if (kind := kind_of(path)) is None:
                foreign.append(path)
            elif kind not in MODALITIES:
                other_kinds.add(kind.name)
            elif "LOCALIZER" in ((header := read_dataset(path)).get("ImageType") or ()):
                other_kinds.add("localizers")
            else:
                slices += _slices(path, header)
    # The loss of the first or last slice leaves no gap, so a file that is named like a slice must be one.
    patterns = {_name_pattern(slice_.path) for slice_ in slices}
    for path in foreign:
        if path.suffix.lower() == ".dcm" or _name_pattern(path) in patterns:
            raise InputError(f"{path.name}: the file is truncated or is not DICOM")
    if not slices:
        cause = f"only {', '.join(sorted(other_kinds))}" if other_kinds else "none; subfolders are not searched"
        raise InputError(f"expected a folder of DICOM CT or MR files, found {cause}")
    return slices


def _name_pattern(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _slices(path: Path, header: Dataset) -> list[Slice]:
    if "PixelData" not in header:
        raise InputError("PixelData: missing; the file is truncated or incomplete")
    with parsing():
        per_frame = header.get("PerFrameFunctionalGroupsSequence") or []
        if (count := int(header.get("NumberOfFrames") or 1)) != (len(per_frame) or 1):
            raise InputError(f"PerFrameFunctionalGroupsSequence: describes {len(per_frame)} of {count} frames")
        if not per_frame:
            return [Slice(path.name, path, 0, _gathered([header]))]
        shared = header.get("SharedFunctionalGroupsSequence") or []
        return [
            Slice(f"{path.name} frame {index + 1}", path, index, _gathered([header, *shared, own]))
            for index, own in enumerate(per_frame)
        ]


def _gathered(sources: list[Dataset]) -> Dataset:
    """The fields that matter, from these and their functional groups. A later source overrides an earlier one."""
    fields = Dataset()
    for source in sources:
        for item in [source, *(item for group in FUNCTIONAL_GROUPS for item in source.get(group) or [])]:
            for keyword in filter(item.__contains__, FRAME_FIELDS):
                fields.add(item[keyword])
    return fields


def _without_pictures(slices: list[Slice]) -> list[Slice]:
    """Scouts, the key picture of a reformat, and screenshots need not say what they are. They are not in the stack."""
    normals = {}
    for index, slice_ in enumerate(slices):
        with naming(slice_.name), parsing():
            if slice_.fields.get("ImageOrientationPatient"):
                normals[index] = plane_axes(slice_.fields)[2]
    if not normals:
        return slices
    usual_normal = np.linalg.eigh(sum(np.outer(normal, normal) for normal in normals.values()))[1][:, -1]
    parallel = {i for i, normal in normals.items() if abs(normal @ usual_normal) > np.cos(np.radians(STRAY_ANGLE_DEG))}
    # One that has no orientation but belongs to the stack's series is a damaged slice, and stays to be refused.
    series = [slice_.fields.get("SeriesInstanceUID") for slice_ in slices]
    own = {str(series[index]) for index in parallel}
    stack = [s for i, s in enumerate(slices) if i in parallel or (i not in normals and str(series[i]) in own)]
    return stack if len(slices) - len(stack) <= min(MOST_STRAY_PICTURES, len(stack) - 1) else slices


def _require_one_series(slices: list[Slice]) -> None:
    names = defaultdict(list)
    for slice_ in slices:
        names[str(slice_.fields.get("SeriesInstanceUID"))].append(slice_.name)
    if len(names) > 1:
        groups = sorted(names.values(), key=len, reverse=True)[:3]
        listed = ", ".join(f"one of {len(group)} with {group[0]}" for group in groups)
        raise InputError(f"SeriesInstanceUID: the folder mixes {len(names)} series ({listed}); give a folder of one")


def _most_usual(slices: list[Slice]) -> Slice:
    """The others are compared with it, so that an error blames the odd one."""
    traits = [str([slice_.fields.get(keyword) for keyword in (*SHARED_TEXT, *SHARED_NUMBERS)]) for slice_ in slices]
    return slices[traits.index(Counter(traits).most_common(1)[0][0])]


def _position(slices: list[Slice]) -> str | None:
    """Slices that leave the field empty agree with any."""
    names = {position: slice_.name for slice_ in slices if (position := _text(slice_.fields, "PatientPosition"))}
    if len(names) > 1:
        listed = " and ".join(f"{position} in {name}" for position, name in names.items())
        raise InputError(f"PatientPosition: the slices disagree, with {listed}")
    return next(iter(names), None)


def _check_slice(fields: Dataset, usual: Slice) -> None:
    if position := _text(fields, "PatientPosition"):
        require_position("PatientPosition", position)
    if (colours := _text(fields, "PhotometricInterpretation")) not in ("", "MONOCHROME1", "MONOCHROME2"):
        raise InputError(f"PhotometricInterpretation: expected shades of grey, got {colours!r:.20}")
    # US is unspecified, which converters write for any image. Some scanners spell out Hounsfield, and not alike.
    if _is_ct(fields) and not re.fullmatch(r"|HU|US|HOUN.*", units := _text(fields, "RescaleType")):
        raise InputError(f"RescaleType: expected Hounsfield units (HU), got {units!r:.20}; export the CT in HU")
    differing = [keyword for keyword in SHARED_TEXT if fields.get(keyword) != usual.fields.get(keyword)]
    for keyword, count in SHARED_NUMBERS.items():
        if abs(numbers(fields, keyword, count) - numbers(usual.fields, keyword, count)).max() > 1e-4:
            differing.append(keyword)
    if differing:
        raise InputError(f"{differing[0]}: differs from that of {usual.name}; the folder mixes different images")


def _text(fields: Dataset, keyword: str) -> str:
    return str(fields.get(keyword) or "").strip().upper()


def _is_ct(fields: Dataset) -> bool:
    return MODALITIES[fields.SOPClassUID] == "CT"


def _modality(fields: Dataset) -> str:
    """A CT scanner's map of something else, such as blood flow, can be read but is no CT."""
    if _is_ct(fields) and _text(fields, "RescaleType") == "US":
        mappings = fields.get("RealWorldValueMappingSequence") or []
        units = [code.get("CodeValue") for item in mappings for code in item.get("MeasurementUnitsCodeSequence") or []]
        if units and "[hnsf'U]" not in units:
            return f"a map in {units[0]} (RescaleType US)"
    return MODALITIES[fields.SOPClassUID]


def _rescale(stored: np.ndarray, fields: Dataset, plane: np.ndarray) -> None:
    slope, intercept = (
        float(numbers(fields, keyword, 1)[0]) if _is_ct(fields) or fields.get(keyword) is not None else default
        for keyword, default in (("RescaleSlope", 1.0), ("RescaleIntercept", 0.0))
    )
    if slope == 0:
        raise InputError("RescaleSlope: expected a number other than 0")
    np.multiply(stored, np.float32(slope), out=plane)
    plane += intercept
    if _is_ct(fields) and isinstance(padding := fields.get("PixelPaddingValue"), int):
        ends = np.array([padding, fields.get("PixelPaddingRangeLimit") or padding])
        ends_hu = ends.astype(stored.dtype) * slope + intercept  # writers confuse signed and unsigned
        # Low padding is air as it stands, and some converters wrongly declare 0, which would cut holes in water.
        if ends_hu.min() > HIGHEST_TISSUE_HU:
            plane[(plane > ends_hu.min() - 0.5) & (plane < ends_hu.max() + 0.5)] = PADDING_HU
