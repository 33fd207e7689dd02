"""The near lattice of a photon field: the smallest box that holds it and its margin wherever they meet the patient."""

from dataclasses import dataclass

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.lattice import Axis, BeamFrame, Lattice
from beam3r.physics.scatter import POOL
from beam3r.physics.view import Anatomy

FURTHEST_MM = 900.0  # from the isocentre, along the beam
LEAST_NODES = 16


@dataclass(frozen=True)
class Margins:
    """A `snapped` box lies on whole cells of the network and the scatter, so theirs are the same for every field."""

    snapped: bool
    search_mm: float  # matter within this distance of the field sets the depths
    height_mm: float
    z_mm: float
    skin_mm: float  # of vacuum, before and behind the patient
    image_end_mm: float


SNAPPED = Margins(True, 13.0, 13.0, 13.0, 6.0, 4.0)
# Rounding the count of heights up adds 3 mm on average. The dose tapers off over the last 9 mm.
CENTRED = Margins(False, 18.0, 15.0, 18.0, 5.0, 9.0)


def field_box(
    anatomy: Anatomy,
    frame: BeamFrame,
    bounds_mm: np.ndarray,
    sad_mm: float,
    node_spacing_mm: tuple[float, float],
    margins: Margins,
) -> Lattice | None:
    """`bounds_mm` are the field's lowest and highest height and z, in the isocentre plane."""
    heights_mm, z_mm = bounds_mm.T
    span_mm = anatomy.depth_span_mm(frame, sad_mm, tuple(heights_mm), 1 / sad_mm, margins.search_mm)
    if span_mm is None:
        return None
    if max(-span_mm[0], span_mm[1]) > FURTHEST_MM:
        raise InputError(f"iso_center: the image reaches over {FURTHEST_MM:g} mm from it along the beam")
    scales = 1 + np.array(span_mm) / sad_mm
    across_mm, along_mm = np.outer(heights_mm, scales), np.outer(z_mm, scales)
    slice_mm, centre = anatomy.grid.spacing_xyz_mm[2], anatomy.grid.to_index(frame.anchor_mm)[2]
    # A ray that meets the image in the first plane must still be on the lattice in the last.
    ends_mm = np.outer(np.array([0, anatomy.grid.shape_zyx[0]]) - centre, [1, scales[1] / scales[0]]) * slice_mm
    first = centre + max(along_mm.min() - margins.z_mm, ends_mm.min() - margins.image_end_mm) / slice_mm
    last = centre + min(along_mm.max() + margins.z_mm, ends_mm.max() + margins.image_end_mm) / slice_mm
    if first >= last:
        return None
    axis, (depth_step_mm, height_step_mm) = Axis.snapped if margins.snapped else Axis.covering, node_spacing_mm
    depths_mm = span_mm[0] - margins.skin_mm, span_mm[1] + margins.skin_mm
    widths_mm = across_mm.min() - margins.height_mm, across_mm.max() + margins.height_mm
    return Lattice(
        frame,
        axis(*depths_mm, depth_step_mm, POOL if margins.snapped else 2 * POOL, LEAST_NODES),
        axis(*widths_mm, height_step_mm, 2 * POOL, LEAST_NODES),
        axis(first, last, 1, POOL, LEAST_NODES),
    )
