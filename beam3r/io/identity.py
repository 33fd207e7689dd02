"""Whose an image is, and what a dose holds. Only DICOM says so; any other file is taken to belong with the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Self

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.grid import Image

if TYPE_CHECKING:
    from pydicom import Dataset


@dataclass(frozen=True, repr=False)
class Identity:
    """Each is empty where the file leaves it out."""

    patient_id: str
    patient_name: str
    frame_of_reference: str

    @classmethod
    def of(cls, header: "Dataset") -> Self:
        patient_id, name, frame = (
            str(header.get(keyword) or "").strip() for keyword in ("PatientID", "PatientName", "FrameOfReferenceUID")
        )
        return cls(patient_id, " ".join(name.casefold().replace("^", " ").split()), frame)


@dataclass(frozen=True, eq=False)
class DicomImage(Image):
    identity: Identity


@dataclass(frozen=True, eq=False)
class RtDose(DicomImage):
    """`own_slices` marks the file's frames. Where those are unevenly spaced, the slices between are interpolated."""

    dose_type: str
    summation_type: str
    beam_numbers: tuple[int, ...]
    own_slices: np.ndarray


def identity_of(image: Image) -> Identity | None:
    return image.identity if isinstance(image, DicomImage) else None


def require_one_patient(identities: Mapping[object, Identity | None]) -> None:
    """Refuse inputs, given by name, of two patients or two frames of reference. The message holds no name or ID."""
    stated = [(name, identity) for name, identity in identities.items() if identity]
    for (first_name, first), (name, other) in combinations(stated, 2):
        # Systems spell one name in different ways, so it counts only where there are no IDs to compare.
        if first.patient_id and other.patient_id:
            patient = "PatientID", first.patient_id, other.patient_id
        else:
            patient = "PatientName", first.patient_name, other.patient_name
        frame = "FrameOfReferenceUID", first.frame_of_reference, other.frame_of_reference
        for (keyword, ours, theirs), cause in (patient, "it is another patient's"), (frame, "it has other coordinates"):
            if ours and theirs and ours != theirs:
                raise InputError(f"{name}: {keyword}: differs from that of {first_name}, so {cause}")
