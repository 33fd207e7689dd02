"""Most of a grid holds no dose, so each metric works on the box that can affect it."""

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[slice, ...]


def bounding_box(mask: np.ndarray, margin: ArrayLike = 0) -> Box:
    """The box around the true voxels, grown by `margin` voxels within the array. Empty if there are none."""
    box = []
    for axis, grow in enumerate(np.broadcast_to(margin, mask.ndim).tolist()):
        found = np.flatnonzero(mask.any(tuple(other for other in range(mask.ndim) if other != axis)))
        if not found.size:
            return (slice(0, 0),) * mask.ndim
        box.append(slice(max(int(found[0]) - grow, 0), min(int(found[-1]) + 1 + grow, mask.shape[axis])))
    return tuple(box)
