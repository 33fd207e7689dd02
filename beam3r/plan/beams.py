"""The unit of dose: one photon control point or one proton beamlet."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from beam3r.geometry.frames import beam_axes
from beam3r.geometry.grid import Vector
from beam3r.settings import settle_number, settle_numbers

Particle = Literal["photon", "proton"]


@dataclass(frozen=True)
class ControlPoint:
    """A static MLC aperture. Leaf tips are signed positions in the isocentre plane; pair 0 is at the lowest z."""

    particle: ClassVar[Particle] = "photon"

    gantry_deg: float
    isocenter_mm: Vector
    sad_mm: float
    left_mm: tuple[float, ...]
    right_mm: tuple[float, ...]
    collimator_deg: float = 0.0
    couch_deg: float = 0.0

    def __post_init__(self) -> None:
        for field in "gantry_deg", "collimator_deg", "couch_deg":
            settle_number(self, field)
        settle_numbers(self, "isocenter_mm", 3)
        settle_number(self, "sad_mm")
        settle_numbers(self, "left_mm")
        settle_numbers(self, "right_mm")

    @property
    def axes(self) -> np.ndarray:
        """Rows: the beam's direction, leaf travel and leaf stacking."""
        return beam_axes(self.gantry_deg, self.collimator_deg, self.couch_deg)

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

    @property
    def direction_xy(self) -> tuple[float, float]:
        x, y = self.target_mm[0] - self.source_mm[0], self.target_mm[1] - self.source_mm[1]
        length = math.hypot(x, y)
        return x / length, y / length


Beam = ControlPoint | Beamlet


@dataclass(frozen=True)
class PlannedBeam:
    """A beam of a plan file. `name` is its dose file's stem in the data set, such as Dose_B0_CP012."""

    name: str
    beam: Beam
    weight: float = 1.0
