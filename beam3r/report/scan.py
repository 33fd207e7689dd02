"""The CT or MR behind the dose: its layer, its grey windows, and the slices that the page steps through."""

import math

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import check_hounsfield
from beam3r.report.layers import Json, cropped, smooth_layer

AIR_HU, SKIN_HU, STEP_HU = -1024.0, -500.0, 8.0
CT_WINDOWS_HU = {"Soft tissue": (-240, 320), "Lung": (-1024, 200), "Bone": (-400, 1400)}
MR_STEPS = 128  # up to the brightest tissue
MR_SKIN_SHARE = 0.08  # of the brightest tissue
MARGIN_MM = 10.0


def is_ct(image: Image) -> bool:
    try:
        check_hounsfield(image.values_zyx)
    except InputError:
        return False
    return True


def describe_scan(image: Image, ct: bool) -> Json:
    """`skin` is the value above which the body begins. The layer is cropped to that."""
    if ct:
        windows: Json = CT_WINDOWS_HU
        lowest, step, skin = AIR_HU, STEP_HU, SKIN_HU
    else:
        lowest, brightest = np.percentile(image.values_zyx.ravel()[::7], (0.1, 99.7)).tolist()
        span = brightest - lowest or 1.0
        windows = {"Automatic": (lowest, lowest + span), "Brighter": (lowest, lowest + span / 2)}
        step, skin = span / MR_STEPS, lowest + MR_SKIN_SHARE * span
    body = cropped(image, image.values_zyx > skin, MARGIN_MM)
    return {
        "is_ct": ct,
        "skin": skin,
        "windows": windows,
        "axes": _slices(body.grid),
        "layer": smooth_layer(body, lowest, step),
    }


def _slices(grid: Grid) -> list[Json]:
    """Planes along x, y and z that cover the grid. Unless it is oblique, they pass through its voxel centres."""
    corners = grid.corners_mm
    axes = []
    for low_mm, high_mm, cosines in zip(corners.min(0), corners.max(0), grid.axes, strict=True):
        step_mm = float(grid.spacing_xyz_mm[np.abs(cosines).argmax()])
        count = max(math.ceil((high_mm - low_mm) / step_mm - 0.5), 1)
        axes.append({"first_mm": (low_mm + high_mm - (count - 1) * step_mm) / 2, "step_mm": step_mm, "count": count})
    return axes
