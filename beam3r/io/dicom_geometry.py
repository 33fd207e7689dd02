"""From DICOM's planes to a grid. Slice numbers, file names and the spacing tags are often wrong, and are not read."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, as_vector
from beam3r.io.integrity import require_size

ROUNDING_MM = 0.101  # some scanners write positions with one decimal


def numbers(header: Dataset, keyword: str, count: int) -> np.ndarray:
    try:
        values = np.array(header.get(keyword), float).ravel()
    except ValueError:
        values = np.array([])
    if len(values) != count or not np.isfinite(values).all():
        raise InputError(f"{keyword}: missing or corrupt; expected {count} number{'s' * (count > 1)}")
    return values


def plane_axes(header: Dataset) -> np.ndarray:
    """The directions of a row, a column and the normal, as rows."""
    along_x, along_y = numbers(header, "ImageOrientationPatient", 6).reshape(2, 3)
    axes = np.array([along_x, along_y, np.cross(along_x, along_y)])
    if not np.allclose(axes @ axes.T, np.eye(3), atol=1e-3):
        raise InputError("ImageOrientationPatient: expected two perpendicular unit vectors")
    return axes


def stack_planes(header: Dataset, positions_mm: np.ndarray, names: Sequence[str]) -> tuple[Grid, np.ndarray]:
    """The grid of planes like `header`'s at these positions, and their order along its normal."""
    if len(names) < 2:
        raise InputError(f"expected a 3D image, but {names[0]} is the only slice")
    shape_zyx = len(names), int(header.Rows), int(header.Columns)
    require_size(shape_zyx[::-1])
    axes = plane_axes(header)
    order = np.argsort(positions_mm @ axes[2], kind="stable")
    offsets_mm = (positions_mm[order] - positions_mm[order[0]]) @ np.linalg.inv(axes)
    steps_mm, even_mm = np.diff(offsets_mm[:, 2]), np.linspace(0, offsets_mm[-1, 2], len(order))

    def pair(step: np.intp) -> str:
        return f"ImagePositionPatient: {names[order[step]]} and {names[order[step + 1]]}"

    if steps_mm.min() < 0.01:
        raise InputError(f"{pair(steps_mm.argmin())} are duplicates, at one position; keep one phase, echo or copy")
    if abs(offsets_mm[:, 2] - even_mm).max() > min(ROUNDING_MM, even_mm[1] / 5):
        usual_mm = np.quantile(steps_mm, 0.5, method="lower")
        worst = abs(steps_mm - usual_mm).argmax()
        raise InputError(
            f"{pair(worst)} are {steps_mm[worst]:.4g} mm apart, and most slices {usual_mm:.4g} mm;"
            " the series has a gap (a missing slice) or uneven spacing"
        )
    if (drift_mm := abs(offsets_mm[:, :2]).max()) > ROUNDING_MM:
        raise InputError(
            f"ImagePositionPatient: the slices shift sideways by {drift_mm:.3g} mm, as with gantry tilt;"
            " resample the series onto a rectangular grid"
        )
    y_mm, x_mm = numbers(header, "PixelSpacing", 2)  # between rows, then between columns
    spacing_mm, origin_mm = as_vector([x_mm, y_mm, even_mm[1]]), as_vector(positions_mm[order[0]])
    return Grid(shape_zyx, spacing_mm, origin_mm, tuple(axes.T.ravel().tolist())), order
