"""Any direction. The physics knows only beams in the axial plane, so patient and beams are turned together.

A control point is turned into the room, along whose z the magnetic field lies. A proton ray may be turned about itself
as well, so it gets the turn that resamples the image least.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from beam3r.geometry.frames import PARALLEL_RAD, beam_axes, gantry_deg_of, room_axes
from beam3r.geometry.grid import IDENTITY, Grid, Vector, as_vector
from beam3r.geometry.regrid import Orientation, is_aligned
from beam3r.plan.beams import Beam, Beamlet, ControlPoint

RAY_REACH_MM = 84.0  # a beamlet leaves no dose further from its ray
THICK_SLICE = 1.25  # times the other spacings


@dataclass(frozen=True)
class Turn:
    """A rotation about the origin, and perhaps the corners of the only box that its beams reach afterwards."""

    rows: tuple[float, ...] = IDENTITY
    within_mm: tuple[Vector, Vector] | None = None

    @classmethod
    def of(cls, matrix: np.ndarray, within_mm: tuple[Vector, Vector] | None = None) -> "Turn":
        return cls(tuple(matrix.ravel().tolist()), within_mm)

    @property
    def matrix(self) -> np.ndarray:
        return np.reshape(self.rows, (3, 3))


NO_TURN = Turn()


def into_plane(beams: Sequence[Beam], upright: Grid) -> list[tuple[Turn, Beam]]:
    """Each beam's turn, and the beam after it: coplanar and head first. The beams are of one particle."""
    if beamlets := [beam for beam in beams if isinstance(beam, Beamlet)]:
        return _rays_into_plane(beamlets, upright)
    return [_into_room(beam, upright) for beam in beams if isinstance(beam, ControlPoint)]


def _into_room(point: ControlPoint, upright: Grid) -> tuple[Turn, ControlPoint]:
    room, turn = _room_turns(upright, point.couch_deg, point.patient_position)
    if room == turn == NO_TURN and not point.couch_deg:
        return turn, point
    direction = turn.matrix @ room.matrix.T @ beam_axes(point.gantry_deg)[0]
    gantry_deg = point.gantry_deg if turn == room else gantry_deg_of(direction)
    isocenter_mm = as_vector(turn.matrix @ point.isocenter_mm)
    return turn, replace(point, gantry_deg=gantry_deg, isocenter_mm=isocenter_mm, couch_deg=0.0, patient_position=None)


@lru_cache(64)
def _room_turns(upright: Grid, couch_deg: float = 0.0, position: str | None = None) -> tuple[Turn, Turn]:
    """Into the room; and on about z, which the physics cannot tell, if that aligns the image's voxels."""
    into_room = room_axes(couch_deg, position)
    in_room = Orientation(upright.turned(into_room)).grid
    _, x_axis, z_axis = beam_axes(gantry_deg_of(in_room.axes[:, 1]))
    about_z = np.array([x_axis, np.cross(z_axis, x_axis), z_axis])
    helps = not is_aligned(in_room) and is_aligned(in_room.turned(about_z))
    return Turn.of(into_room), Turn.of(about_z @ into_room if helps else into_room)


def _rays_into_plane(beamlets: list[Beamlet], upright: Grid) -> list[tuple[Turn, Beam]]:
    ends_mm = np.array([(beamlet.source_mm, beamlet.target_mm) for beamlet in beamlets])
    directions = ends_mm[:, 1] - ends_mm[:, 0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    corners_mm, (image_axes, has_thick_slices) = upright.corners_mm, _image_axes(upright)
    middle_mm, radius_mm = corners_mm.mean(0), math.dist(corners_mm[0], corners_mm[-1]) / 2
    nearest_mm = ends_mm[:, 1] + directions * ((middle_mm - ends_mm[:, 1]) * directions).sum(1, keepdims=True)

    found: dict[int, tuple[Turn, Beam]] = {}
    for tilt, members in _by_tilt(directions, image_axes, has_thick_slices).items():
        turn = _room_turns(upright)[1] if tilt is None else Turn.of(_tilting(*tilt) @ image_axes)
        if tilt is not None and tilt[1] not in (0, math.pi / 2):
            reached_mm = np.concatenate(
                [nearest_mm[members] + side * radius_mm * directions[members] for side in (-1, 1)]
            )
            reached_mm = reached_mm @ turn.matrix.T
            within_mm = as_vector(reached_mm.min(0) - RAY_REACH_MM), as_vector(reached_mm.max(0) + RAY_REACH_MM)
            turn = replace(turn, within_mm=within_mm)
        turned_mm = ends_mm[members] @ turn.matrix.T
        turned_mm[:, :, 2] = (nearest_mm[members] @ turn.matrix[2])[:, None]  # any slope that is left is rounding
        unchanged = (turned_mm == ends_mm[members]).all((1, 2)).tolist()
        for i, (source_mm, target_mm), is_same in zip(members, turned_mm.tolist(), unchanged, strict=True):
            found[i] = turn, beamlets[i] if is_same else replace(beamlets[i], source_mm=source_mm, target_mm=target_mm)
    return [found[i] for i in range(len(beamlets))]


def _image_axes(upright: Grid) -> tuple[np.ndarray, bool]:
    """As the rows of a rotation, and whether the slices are thick. If so the last crosses them, as in the model."""
    left, _, right = np.linalg.svd(upright.axes)  # headers round them
    axes = np.eye(3) if is_aligned(upright) else (left @ right).T
    _, middle_mm, thickest_mm = sorted(upright.spacing_xyz_mm)
    is_thick = thickest_mm > THICK_SLICE * middle_mm
    across = upright.spacing_xyz_mm.index(thickest_mm) if is_thick else 2
    return np.roll(axes, 2 - across, axis=0), is_thick


def _by_tilt(
    directions: np.ndarray, image_axes: np.ndarray, has_thick_slices: bool
) -> dict[tuple[int, float] | None, list[int]]:
    """The rays that share the arguments of `_tilting`. None has those that need no turn, but cross the slices."""
    groups: dict[tuple[int, float] | None, list[int]] = defaultdict(list)
    known_rad = {(0, round(math.pi / 2 / PARALLEL_RAD)): math.pi / 2}  # by axis, and in steps of the tolerance
    rays = zip((directions @ image_axes.T).tolist(), directions[:, 2].tolist(), strict=True)
    for index, ((x, y, z), rise) in enumerate(rays):
        if abs(z) <= PARALLEL_RAD:
            groups[0, 0.0].append(index)
        elif not has_thick_slices and min(abs(x), abs(y)) <= PARALLEL_RAD:  # other planes serve as its slices
            groups[int(abs(x) > PARALLEL_RAD), math.pi / 2].append(index)
        elif abs(rise) <= PARALLEL_RAD:
            groups[None].append(index)
        else:
            axis = int(abs(y) > abs(x) + 10 * PARALLEL_RAD)  # the margin keeps rounding from splitting a field
            lowest_rad = PARALLEL_RAD - math.pi / 2
            tilt_rad = (math.atan2(z, (x, y)[axis]) - lowest_rad) % math.pi + lowest_rad
            step = round(tilt_rad / PARALLEL_RAD)
            near_rad = (known_rad.get((axis, step + offset), math.inf) for offset in (0, -1, 1))
            tilt_rad = next((each for each in near_rad if abs(each - tilt_rad) <= PARALLEL_RAD), tilt_rad)
            known_rad.setdefault((axis, round(tilt_rad / PARALLEL_RAD)), tilt_rad)
            groups[axis, tilt_rad].append(index)
    return groups


def _tilting(axis: int, tilt_rad: float) -> np.ndarray:
    """Rows: the axes after x (0) or y (1) has been raised towards z. The other of the two stays."""
    matrix, (sine, cosine) = np.eye(3), np.round([math.sin(tilt_rad), math.cos(tilt_rad)], 15)
    matrix[np.ix_([axis, 2], [axis, 2])] = [[cosine, sine], [-sine, cosine]]
    return matrix
