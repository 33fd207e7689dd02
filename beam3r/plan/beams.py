"""The unit of dose: one photon control point or one proton beamlet."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.frames import POSITIONS, beam_axes
from beam3r.geometry.grid import Vector
from beam3r.settings import settle_number, settle_numbers

Particle = Literal["photon", "proton"]


class Claim(NamedTuple):
    """What a plan file says of its machine. It changes no dose, but the machine must bear it out."""

    kind: Literal["nominal_mv", "jaw_mm"]
    value: float
    quote: str  # for the refusal


@dataclass(frozen=True)
class ControlPoint:
    """A static MLC aperture, with the angles of IEC 61217. Without a `patient_position` it has the image's, or HFS.

    Leaf tips are signed positions in the isocentre plane. At collimator 0, pair 0 is furthest from the gantry.
    """

    particle: ClassVar[Particle] = "photon"

    gantry_deg: float
    isocenter_mm: Vector
    sad_mm: float
    left_mm: tuple[float, ...]
    right_mm: tuple[float, ...]
    collimator_deg: float = 0.0
    couch_deg: float = 0.0
    patient_position: str | None = None
    claims: tuple[Claim, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in "gantry_deg", "collimator_deg", "couch_deg":
            settle_number(self, name)
        settle_numbers(self, "isocenter_mm", 3)
        settle_number(self, "sad_mm")
        settle_numbers(self, "left_mm")
        settle_numbers(self, "right_mm")
        if self.patient_position is not None:
            require_position("patient_position", self.patient_position)

    @property
    def axes(self) -> np.ndarray:
        """Rows: the beam's direction, leaf travel and leaf stacking, in the patient's axes."""
        return beam_axes(self.gantry_deg, self.collimator_deg, self.couch_deg, self.patient_position)

    @property
    def direction(self) -> np.ndarray:
        return self.axes[0]

    @property
    def direction_xy(self) -> tuple[float, float]:
        """In the room."""
        x, y, _ = beam_axes(self.gantry_deg)[0].tolist()
        return x, y


@dataclass(frozen=True)
class Beamlet:
    """A parallel Gaussian proton pencil. Without `sigma_spot_mm` the width is the machine's for that energy."""

    particle: ClassVar[Particle] = "proton"

    source_mm: Vector
    target_mm: Vector
    energy_mev: float
    sigma_spot_mm: float | None = None

    def __post_init__(self) -> None:
        settle_numbers(self, "source_mm", 3)
        settle_numbers(self, "target_mm", 3)
        settle_number(self, "energy_mev")
        if self.sigma_spot_mm is not None:
            settle_number(self, "sigma_spot_mm")

    def require_direction(self) -> None:
        if not 0 < math.dist(self.source_mm, self.target_mm) < math.inf:
            raise InputError("ray_source and ray_target must be two different, finite points; the ray has no direction")

    @property
    def direction(self) -> np.ndarray:
        self.require_direction()
        return np.subtract(self.target_mm, self.source_mm) / math.dist(self.source_mm, self.target_mm)

    @property
    def direction_xy(self) -> tuple[float, float]:
        """Of a ray in the axial plane."""
        x, y = self.target_mm[0] - self.source_mm[0], self.target_mm[1] - self.source_mm[1]
        length = math.hypot(x, y)
        return x / length, y / length


Beam = ControlPoint | Beamlet


def require_position(key: str, position: object) -> None:
    if position not in list(POSITIONS):
        raise InputError(f"{key}: expected one of {', '.join(POSITIONS)}, got {position!r:.20}")


def positioned(beam: Beam, scanned: str | None) -> Beam:
    """The beam on an image that may state its position. A patient can be swung round after a scan, but not rolled."""
    if scanned is None or isinstance(beam, Beamlet):
        return beam
    require_position("PatientPosition", scanned)
    if beam.patient_position is None:
        return replace(beam, patient_position=scanned)
    if beam.patient_position[2:] != scanned[2:]:
        raise InputError(
            f"patient_position: the plan has {beam.patient_position}, but the image's PatientPosition is {scanned};"
            " they may differ only in whether the head or the feet come first"
        )
    return beam


@dataclass(frozen=True)
class PlannedBeam:
    """A beam of a plan file. `name` is its dose file's stem in the data set, such as Dose_B0_CP012."""

    name: str
    beam: Beam
    weight: float = 1.0
