"""The gantry, collimator and couch of IEC 61217, and the patient positions of DICOM.

The room's axes are the LPS axes of a head-first supine patient: y points down, and z towards the gantry.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

PARALLEL_RAD = 3e-4  # rays that differ by less differ by a plan file's rounding; 0.06 mm over 200 mm
HEAD_FIRST_SUPINE = "HFS"
_TOWARDS_GANTRY = {"HF": (0, 0, 1), "FF": (0, 0, -1)}
_DOWNWARDS = {"S": (0, 1, 0), "P": (0, -1, 0), "DL": (1, 0, 0), "DR": (-1, 0, 0)}  # decubitus left lies on the left
POSITIONS = {
    first + lying: np.array([np.cross(down, towards), down, towards])
    for first, towards in _TOWARDS_GANTRY.items()
    for lying, down in _DOWNWARDS.items()
}


def sine_and_cosine(angle_deg: float) -> tuple[float, float]:
    """Exact at multiples of 90 degrees."""
    quarters, rest_deg = divmod(angle_deg, 90)
    sine, cosine = math.sin(math.radians(rest_deg)), math.cos(math.radians(rest_deg))
    return [(sine, cosine), (cosine, -sine), (-sine, -cosine), (-cosine, sine)][int(quarters % 4)]


def collimator_turn(collimator_deg: float) -> np.ndarray:
    """Rows: leaf travel and stacking, in those of an unturned collimator. The source sees it turn anticlockwise."""
    sine, cosine = sine_and_cosine(collimator_deg)
    return np.array([[cosine, sine], [-sine, cosine]])


def couch_turn(couch_deg: float) -> np.ndarray:
    """The matrix from a direction in the room to the patient's axes. From above, the couch turns anticlockwise."""
    sine, cosine = sine_and_cosine(couch_deg)
    return np.array([[cosine, 0, sine], [0, 1, 0], [-sine, 0, cosine]])


def room_axes(couch_deg: float = 0.0, position: str | None = None) -> np.ndarray:
    """Rows: the room's axes, in the patient's. Without a position the patient is head first and supine."""
    return couch_turn(couch_deg).T @ POSITIONS[position or HEAD_FIRST_SUPINE]


def beam_axes(
    gantry_deg: float, collimator_deg: float = 0.0, couch_deg: float = 0.0, position: str | None = None
) -> np.ndarray:
    """Rows: the beam's direction, leaf travel and leaf stacking, in the patient's axes."""
    sine, cosine = sine_and_cosine(gantry_deg)
    across = collimator_turn(collimator_deg) @ np.array([[cosine, sine, 0], [0, 0, 1]])
    return np.array([[-sine, cosine, 0], *across]) @ room_axes(couch_deg, position)


def gantry_deg_of(direction: ArrayLike) -> float:
    """Of a direction in the room; its z is not read."""
    x, y = np.asarray(direction)[:2]
    return math.degrees(math.atan2(-x, y)) % 360


def gantry_and_couch_deg_of(direction: ArrayLike, axial_rad: float = PARALLEL_RAD) -> tuple[float, float]:
    """For a head-first supine patient, with the couch within 90 degrees of straight, and at 0 up to `axial_rad`."""
    x, _, z = np.asarray(direction)
    couch_deg = 0.0 if abs(z) <= axial_rad else (math.degrees(math.atan2(z, -x)) + 90) % 180 - 90
    return gantry_deg_of(room_axes(couch_deg) @ direction), couch_deg
