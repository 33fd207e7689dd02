"""One DICOM file of any kind, known by its content. pydicom takes a while to import, so that waits for its use."""

import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from beam3r.errors import InputError
from beam3r.io.files import describe

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.uid import UID

MARKER, PREAMBLE_BYTES = b"DICM", 128
# Without the marker, a file opens with a group up to 0008, and soon gives a UID as its transfer syntax, class or
# instance. Each is a tag in either byte order, four bytes of type and length, and then the UID's digits.
UNMARKED = re.compile(
    rb"(?=[\0-\x08]\0|\0\x08).*?(\x02\0\x10\0|\x08\0[\x16\x18]\0|\0\x08\0[\x16\x18]).{4}\d\.\d", re.DOTALL
)
SIGNATURE_BYTES, DEFERRED_BYTES = 4096, 2**16
MODALITY_TAG = 0x0008_0060
IMAGE_CLASSES = {"CT": "CTImageStorage", "MR": "MRImageStorage"}
RT_CLASSES = {"RTDOSE": "RTDoseStorage", "RTPLAN": "RTPlanStorage", "RTSTRUCT": "RTStructureSetStorage"}
PIXEL_FORMAT = "Rows", "Columns", "BitsAllocated", "PixelRepresentation"


def is_dicom(path: Path) -> bool:
    """With or without a preamble, a marker and file meta information, and under any name."""
    return _start(path) is not None


def kind_of(path: Path) -> "UID | None":
    """The SOP class, such as `uid.RTDoseStorage`, or None if the file is not DICOM. Its `name` suits a message."""
    if not is_dicom(path):
        return None
    from pydicom.filereader import read_partial

    with parsing(), _open(path) as file:
        return _kind(read_partial(file, lambda tag, *_: tag > MODALITY_TAG, force=True))


def read_dataset(path: Path) -> "Dataset":
    """With its SOP class and transfer syntax filled in. Use its fields within `parsing`: they are decoded late."""
    if not is_dicom(path):
        raise InputError("the file is truncated or is not DICOM")
    from pydicom import dcmread, uid

    with parsing(), _open(path) as file:
        dataset = dcmread(file, defer_size=None if _start(path) else DEFERRED_BYTES, force=True)
        dataset.SOPClassUID = _kind(dataset)
        if not dataset.file_meta.get("TransferSyntaxUID"):
            is_implicit, is_little_endian = dataset.original_encoding
            explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return dataset


def read_pixels(dataset: "Dataset") -> np.ndarray:
    """The stored values, before any rescaling, indexed by frame, row and column."""
    from pydicom import uid
    from pydicom.pixels import pixel_array

    with parsing():
        pixels = _pixels_alone(dataset)
        syntax = pixels.file_meta.TransferSyntaxUID
        if not syntax.is_compressed:
            _drop_padding(pixels)
        values = _decode_jpeg(pixels) if syntax.is_compressed and syntax != uid.RLELossless else pixel_array(pixels)
        return values.reshape(pixels.NumberOfFrames, pixels.Rows, pixels.Columns)


@contextmanager
def parsing() -> Iterator[None]:
    """pydicom decodes a field when it is first used, and raises errors of a dozen types for a damaged one."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about text that breaks the standard, as scanners' often does
            yield
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise InputError(f"the file is truncated or corrupt ({describe(error):.200})") from error


def required(header: "Dataset", keyword: str) -> Any:
    if (value := header.get(keyword)) in (None, "", b""):
        raise InputError(f"{keyword}: missing or empty; the file is truncated or incomplete")
    return value


def _open(path: Path) -> BinaryIO:
    start = _start(path)
    return io.BytesIO(path.read_bytes()[start:]) if start else path.open("rb")  # pydicom would seek back to 0


def _start(path: Path) -> int | None:
    """Where pydicom must begin to read."""
    with path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES)
    if head.startswith(MARKER, PREAMBLE_BYTES):
        return 0
    if head.startswith(MARKER):
        return len(MARKER)
    if not UNMARKED.match(head):
        return None
    return next((size for size in (PREAMBLE_BYTES + len(MARKER), PREAMBLE_BYTES) if not any(head[:size])), 0)


def _kind(dataset: "Dataset") -> "UID":
    from pydicom import uid

    modality = str(dataset.get("Modality"))
    for fields, keyword in (dataset, "SOPClassUID"), (dataset.file_meta, "MediaStorageSOPClassUID"):
        if (raw := fields.get_item(keyword)) is not None and raw.value:
            if len(raw.value) < getattr(raw, "length", 0):  # the start of one class is the whole of another
                raise InputError(f"{keyword}: the file is truncated")
            kind = uid.UID(fields[keyword].value)
            if not (kind.is_private and modality in RT_CLASSES):  # Ethos and ViewRay give plans a class of their own
                return kind
    if name := (IMAGE_CLASSES | RT_CLASSES).get(modality):
        return getattr(uid, name)
    raise InputError("SOPClassUID: missing; the file is truncated or incomplete")


def _pixels_alone(dataset: "Dataset") -> "Dataset":
    """A decoder that sees nothing else can neither trip over another field nor apply it."""
    from pydicom import Dataset, FileMetaDataset

    if (samples := dataset.get("SamplesPerPixel") or 1) != 1:
        raise InputError(f"SamplesPerPixel: expected one value a voxel, got {samples}")
    pixels = Dataset()
    for keyword in (*PIXEL_FORMAT, "PixelData"):
        required(dataset, keyword)
        pixels.add(dataset[keyword])
    pixels.SamplesPerPixel, pixels.PhotometricInterpretation = 1, "MONOCHROME2"
    pixels.BitsStored = dataset.get("BitsStored") or pixels.BitsAllocated
    pixels.HighBit, pixels.NumberOfFrames = pixels.BitsStored - 1, int(dataset.get("NumberOfFrames") or 1)
    pixels.file_meta = FileMetaDataset()
    pixels.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    return pixels


def _drop_padding(pixels: "Dataset") -> None:
    """PS3.5 8.1.1 allows spare bytes at the end. A row or more of them must be zeros, and not come of a wrong width."""
    data, rows = pixels.PixelData, pixels.NumberOfFrames * pixels.Rows
    row_bytes = pixels.Columns * pixels.BitsAllocated // 8
    expected = rows * row_bytes
    sizes = f"holds {len(data)} bytes, but Rows, Columns and NumberOfFrames describe {expected}"
    if len(data) < expected:
        raise InputError(f"PixelData: the file is truncated; it {sizes}")
    if len(spare := data[expected:]) >= row_bytes:
        is_wider = len(data) % rows == 0 and _roughness(data, len(data) // rows) < _roughness(data, row_bytes)
        if any(spare) or is_wider:
            raise InputError(f"PixelData: {sizes}")
    pixels.add_new("PixelData", pixels["PixelData"].VR, data[:expected])


def _roughness(data: bytes, row_bytes: int) -> int:
    """How much each row differs from the next. A wrong width shears the picture, and so raises this."""
    values = np.frombuffer(data, np.uint8).astype(np.int16)
    return int(abs(values - np.roll(values, row_bytes)).sum())


def _decode_jpeg(pixels: "Dataset") -> np.ndarray:
    """ITK has the codecs that pydicom lacks, but reads only files."""
    import SimpleITK as sitk
    from pydicom import uid

    pixels.SOPClassUID, pixels.SOPInstanceUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, "1.2"
    with tempfile.TemporaryDirectory() as folder:
        pixels.save_as(path := Path(folder, "pixels.dcm"), enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
