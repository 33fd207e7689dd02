"""Most of a grid holds no patient, or no dose, so work is done in the box around what it does hold."""

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[slice, ...]


def bounding_box(values: np.ndarray, margin: ArrayLike = 0, above: int = 0) -> Box:
    """The box around the voxels over `above`, grown by `margin` voxels within the array. Empty if there are none."""
    box = []
    for count, grow in zip(values.shape, np.broadcast_to(margin, values.ndim).tolist(), strict=True):
        found = np.flatnonzero(values.max(tuple(range(1, values.ndim))) > above) if values.size else np.empty(0)
        if not found.size:
            return (slice(0, 0),) * values.ndim
        box.append(slice(max(int(found[0]) - grow, 0), min(int(found[-1]) + 1 + grow, count)))
        values = values[box[-1]].max(0)  # the later axes need only this shadow
    return tuple(box)
