"""The search for a match: gamma^2 = (dose difference / dose criterion)^2 + (distance / distance criterion)^2 <= 1.

The dose is interpolated linearly, at points on concentric shells. These are the points at which pymedphys looks with
`interp_fraction=10`, as the challenge calls it, so the same voxels pass. Points that cannot match are passed over.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from beam3r.kernels.jit import compiled

STEPS = 10  # shells within the distance criterion; also the points for each criterion's length along a shell
EDGE_VOXELS = 1e-9  # a point on the grid's face is inside, however it was rounded
EPSILON = float(np.finfo(float).eps)

Place = tuple[float, float, float]


def find_matches(
    point_axes_mm: Sequence[np.ndarray],
    wanted_gy: np.ndarray,
    criterion_gy: np.ndarray,
    dose_axes_mm: Sequence[np.ndarray],
    dose_gy: np.ndarray,
    criterion_mm: float,
) -> np.ndarray:
    """Which points have a match, in one to three dimensions. One that wants NaN has none.

    The dose's axes ascend in even steps, and each has two nodes or more.
    """
    missing = 3 - len(dose_axes_mm)
    steps_mm = [(axis[-1] - axis[0]) / (len(axis) - 1) for axis in dose_axes_mm]
    indices = [(at - axis[0]) / step for at, axis, step in zip(point_axes_mm, dose_axes_mm, steps_mm, strict=True)]
    reach_voxels = np.pad(criterion_mm / np.array(steps_mm), (0, missing))
    offsets, starts, strides = _shells(len(dose_axes_mm))
    wanted, criterion, dose = (
        np.ascontiguousarray(values, float).reshape(values.shape + (1,) * missing)
        for values in (wanted_gy, criterion_gy, dose_gy)
    )
    axes = (*indices, *[np.zeros(1)] * missing)
    found = _search(axes, wanted, criterion, dose, reach_voxels, offsets * reach_voxels, starts, strides)
    return found.reshape(wanted_gy.shape)


@cache
def _shells(dimensions: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In distance criteria: all offsets, where each shell starts among them, and each one's longest stride."""
    shells = [np.zeros((1, 3))] + [_shell(radius, dimensions) / STEPS for radius in range(1, STEPS + 1)]
    strides = [np.linalg.norm(np.diff(shell, axis=0), axis=1).max(initial=EPSILON) for shell in shells]
    return np.concatenate(shells), np.cumsum([0, *map(len, shells)]), np.array(strides)


def _shell(radius: float, dimensions: int) -> np.ndarray:
    """Two points, a circle, or circles of latitude, with less than 1 between neighbours."""
    if dimensions == 1:
        return np.array([[radius, 0, 0], [-radius, 0, 0]])
    if dimensions == 2:
        return _circle(radius, 0)
    polar_rad = np.linspace(0, math.pi, math.ceil(math.pi * radius) + 1)
    return np.concatenate([_circle(radius * math.sin(angle), radius * math.cos(angle)) for angle in polar_rad])


def _circle(radius: float, height: float) -> np.ndarray:
    around = radius * np.exp(1j * np.linspace(0, math.tau, math.ceil(math.tau * radius) + 1, endpoint=False))
    return np.stack([around.real, around.imag, np.full(len(around), height)], axis=1)


@compiled()
def _search(
    axes: tuple[np.ndarray, np.ndarray, np.ndarray],
    wanted_gy: np.ndarray,
    criterion_gy: np.ndarray,
    dose_gy: np.ndarray,
    reach_voxels: np.ndarray,
    offsets_voxels: np.ndarray,
    starts: np.ndarray,
    strides: np.ndarray,
) -> np.ndarray:
    found = np.zeros(wanted_gy.shape, np.bool_)
    for point in np.ndindex(wanted_gy.shape):
        wanted, criterion = wanted_gy[point], criterion_gy[point]
        if math.isnan(wanted):
            continue
        centre = axes[0][point[0]], axes[1][point[1]], axes[2][point[2]]
        difference = abs(_interpolate(dose_gy, centre) - wanted)
        if difference <= criterion and _is_inside(dose_gy, centre):
            found[point] = True
            continue
        least, most, slope = _bounds(dose_gy, centre, reach_voxels)
        for shell in range(1, STEPS + 1):
            allowed = criterion * math.sqrt(1 - (shell / STEPS) ** 2 + EPSILON)
            if found[point] or max(least - wanted, wanted - most) > allowed:
                break
            if difference - slope * shell / STEPS <= allowed:
                offsets = offsets_voxels[starts[shell] : starts[shell + 1]]
                found[point] = _has_match(dose_gy, centre, offsets, wanted, allowed, slope * strides[shell])
    return found


@compiled(error_model="numpy")
def _has_match(
    dose_gy: np.ndarray, centre: Place, offsets: np.ndarray, wanted_gy: float, allowed_gy: float, stride_gy: float
) -> bool:
    """From one offset to the next the dose changes by `stride_gy` at most, so a wide miss rules out those after it."""
    index = 0
    while index < len(offsets):
        place = centre[0] + offsets[index, 0], centre[1] + offsets[index, 1], centre[2] + offsets[index, 2]
        miss_gy = abs(_interpolate(dose_gy, place) - wanted_gy) - allowed_gy
        if miss_gy <= 0 and _is_inside(dose_gy, place):
            return True
        index += 1 + (int(min(miss_gy / stride_gy, len(offsets))) if miss_gy > stride_gy else 0)
    return False


@compiled()
def _bounds(dose_gy: np.ndarray, centre: Place, reach_voxels: np.ndarray) -> tuple[float, float, float]:
    """Within reach: the least and the most dose, and a bound on its change over one distance criterion."""
    first_z, last_z = _span(centre[0], reach_voxels[0], dose_gy.shape[0])
    first_y, last_y = _span(centre[1], reach_voxels[1], dose_gy.shape[1])
    first_x, last_x = _span(centre[2], reach_voxels[2], dose_gy.shape[2])
    least, most, along_z, along_y, along_x = math.inf, -math.inf, 0.0, 0.0, 0.0
    for z in range(first_z, last_z + 1):
        for y in range(first_y, last_y + 1):
            for x in range(first_x, last_x + 1):
                here = dose_gy[z, y, x]
                least, most = min(least, here), max(most, here)
                along_z = max(along_z, abs(dose_gy[min(z + 1, last_z), y, x] - here))
                along_y = max(along_y, abs(dose_gy[z, min(y + 1, last_y), x] - here))
                along_x = max(along_x, abs(dose_gy[z, y, min(x + 1, last_x)] - here))
    squares = (along_z * reach_voxels[0]) ** 2 + (along_y * reach_voxels[1]) ** 2 + (along_x * reach_voxels[2]) ** 2
    return least, most, math.sqrt(squares)


@compiled()
def _span(index: float, reach: float, count: int) -> tuple[int, int]:
    return min(max(math.floor(index - reach), 0), count - 1), min(max(math.ceil(index + reach), 0), count - 1)


@compiled()
def _interpolate(dose_gy: np.ndarray, place: Place) -> float:
    """Beyond the grid the dose of its face, which keeps the bound on the slope true there."""
    z, next_z, share_z = _cell(place[0], dose_gy.shape[0])
    y, next_y, share_y = _cell(place[1], dose_gy.shape[1])
    x, next_x, share_x = _cell(place[2], dose_gy.shape[2])
    low_front = _mix(dose_gy[z, y, x], dose_gy[z, y, next_x], share_x)
    low_back = _mix(dose_gy[z, next_y, x], dose_gy[z, next_y, next_x], share_x)
    high_front = _mix(dose_gy[next_z, y, x], dose_gy[next_z, y, next_x], share_x)
    high_back = _mix(dose_gy[next_z, next_y, x], dose_gy[next_z, next_y, next_x], share_x)
    return _mix(_mix(low_front, low_back, share_y), _mix(high_front, high_back, share_y), share_z)


@compiled()
def _cell(index: float, count: int) -> tuple[int, int, float]:
    index = min(max(index, 0.0), count - 1.0)
    return int(index), min(int(index) + 1, count - 1), index - int(index)


@compiled()
def _mix(first: float, second: float, share: float) -> float:
    return first + share * (second - first)


@compiled()
def _is_inside(dose_gy: np.ndarray, place: Place) -> bool:
    beyond = max(place[0] - dose_gy.shape[0], place[1] - dose_gy.shape[1], place[2] - dose_gy.shape[2]) + 1
    return max(beyond, -min(place)) <= EDGE_VOXELS
