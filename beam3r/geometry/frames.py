"""The gantry, collimator and couch of IEC 61217, in the LPS axes of a head-first supine patient."""

import math

import numpy as np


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


def beam_axes(gantry_deg: float, collimator_deg: float = 0.0, couch_deg: float = 0.0) -> np.ndarray:
    """Rows: the beam's direction, leaf travel and leaf stacking."""
    sine, cosine = sine_and_cosine(gantry_deg)
    across = collimator_turn(collimator_deg) @ np.array([[cosine, sine, 0], [0, 0, 1]])
    return np.array([[-sine, cosine, 0], *across]) @ couch_turn(couch_deg).T


def gantry_deg_of(direction_xy: tuple[float, float]) -> float:
    return math.degrees(math.atan2(-direction_xy[0], direction_xy[1])) % 360
