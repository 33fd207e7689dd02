"""Where the patient is. Arrays are upright: z, y and x run along the LPS axes."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from beam3r.errors import InputError
from beam3r.geometry.boxes import Box, bounding_box
from beam3r.geometry.grid import Vector
from beam3r.physics.tissue import fill_slices

CELL_MM = 4.5  # averaging over cells tames noise, and makes the morphology cheap
GAP_CELLS = 3  # dark bands and cortical bone narrower than this do not open the body
SMALLEST_PART_MM3 = 5000.0  # a sliver of an arm is kept; specks and markers are not
TRUNK_SHARE = 0.2  # of the largest part; a thin slab cuts the trunk into pieces, and arms are smaller
FAINT, CLEAR = 0.05, 0.25  # of the bright level; the threshold lies between them, above the noise
BRIGHT_PERCENTILE = 90


def enclose(solid_zyx: np.ndarray, voxel_mm3: float) -> np.ndarray:
    """Every part of some size, with what it surrounds: lungs too, where a face of the volume cuts them open."""
    parts, count = ndimage.label(solid_zyx)
    if count == 0:
        return solid_zyx
    sizes = np.bincount(parts[solid_zyx])
    body = (sizes >= min(SMALLEST_PART_MM3 / voxel_mm3, int(sizes.max())))[parts]
    # Filling by slices deals with the top and bottom faces. Each side face gets a lid across the trunk.
    for face in np.s_[:, 0], np.s_[:, -1], np.s_[:, :, 0], np.s_[:, :, -1]:
        trunk = sizes[parts[face]] >= TRUNK_SHARE * sizes.max()
        body[face] |= np.logical_or.accumulate(trunk, 1) & np.logical_or.accumulate(trunk[:, ::-1], 1)[:, ::-1]
    return fill_slices(body)


def find_body(signal_zyx: Tensor, spacing_xyz_mm: Vector) -> tuple[Tensor, float]:
    """A mask of the patient that errs outwards by up to a cell, and the signal of bright tissue (mostly fat)."""
    cell = [min(max(round(CELL_MM / mm), 1), n) for mm, n in zip(spacing_xyz_mm[::-1], signal_zyx.shape, strict=True)]
    cells = functional.avg_pool3d(signal_zyx[None], cell, ceil_mode=True)[0].cpu().numpy()
    cell_mm3 = float(np.prod(cell) * np.prod(spacing_xyz_mm))
    bright = float(np.percentile(cells[cells >= min(cells.mean(), cells.max())], BRIGHT_PERCENTILE))
    if bright <= 0:
        raise InputError("voxels: no patient found; the image is blank")

    def above(level: float) -> np.ndarray:
        bridged = ndimage.maximum_filter(cells > level, (1, GAP_CELLS, GAP_CELLS))
        return enclose(ndimage.minimum_filter(bridged, (1, GAP_CELLS, GAP_CELLS)), cell_mm3)

    clear = above(CLEAR * bright)
    background = cells[~ndimage.maximum_filter(clear, (1, 5, 5))]
    noise = 1.3 * float(np.percentile(background, 90)) if background.size else 0.0
    body = torch.from_numpy(above(min(max(noise, FAINT * bright), CLEAR * bright))).to(signal_zyx.device)
    bright = float(np.percentile(cells[clear], BRIGHT_PERCENTILE)) if clear.any() else bright
    for axis, (repeats, count) in enumerate(zip(cell, signal_zyx.shape, strict=True)):
        body = body.repeat_interleave(repeats, axis).narrow(axis, 0, count)
    return body, bright


def grown(mask_zyx: Tensor, voxels: int) -> Tensor:
    """In plane, by a square."""
    for axis in (1, 2) * voxels:
        source, mask_zyx, count = mask_zyx, mask_zyx.clone(), mask_zyx.shape[axis] - 1
        for start in 0, 1:
            mask_zyx.narrow(axis, start, count).logical_or_(source.narrow(axis, 1 - start, count))
    return mask_zyx


def bounds(body_zyx: Tensor, margin: int = 0) -> Box:
    """The box around a mask, with a margin in plane."""
    return bounding_box(body_zyx.cpu().numpy(), (0, margin, margin))
