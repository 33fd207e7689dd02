"""The upright grid that a generator works on, and the way to it and back from an image's own."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beam3r.geometry.grid import IDENTITY, Grid, Vector, as_index, as_vector, box_at
from beam3r.geometry.regrid import Orientation, regridding

SMALL_TILT_DEG = 15.0  # patients lie this crookedly anyway, and interpolating thick slices would cost more
SLICE_TOLERANCE = 0.21  # slices this near to the generator's are kept as they are
OBLIQUE_MARGIN_MM = 6.0


class WorkingGrid:
    def __init__(self, image: Grid, voxel_xyz_mm: Vector, device: torch.device) -> None:
        self._orientation, self._device = Orientation(image), device
        source, self._margin_zyx = self._orientation.grid, (0, 0, 0)
        spacing_mm = np.array(source.spacing_xyz_mm)
        if source.axes.diagonal().min() > np.cos(np.radians(SMALL_TILT_DEG)):
            # A whole number of voxels spans the image, so that none at its faces is partly empty.
            source, size_mm = replace(source, direction=IDENTITY), spacing_mm * source.shape_zyx[::-1]
            fitted_mm = size_mm / np.rint(size_mm / voxel_xyz_mm).clip(1)
            keeps_slices = abs(spacing_mm[2] / voxel_xyz_mm[2] - 1) < SLICE_TOLERANCE
            voxel_xyz_mm = as_vector([*fitted_mm[:2], spacing_mm[2] if keeps_slices else fitted_mm[2]])
        else:  # repeating the faces keeps interpolation from mixing air into them
            margin = np.ceil(OBLIQUE_MARGIN_MM / spacing_mm[::-1])
            source = source.crop(as_index(-margin), as_index(source.shape_zyx + 2 * margin))
            self._margin_zyx = as_index(margin)
        self._source_shape_zyx, self._regridding = source.shape_zyx, regridding(source, voxel_xyz_mm)
        self.grid = self._regridding.grid

    def upright(self, values_zyx: np.ndarray) -> Tensor:
        """An image's values, turned but not yet resampled."""
        turned = np.ascontiguousarray(self._orientation.from_stored(values_zyx), np.float32)
        values = torch.from_numpy(turned).to(self._device)
        if any(self._margin_zyx):
            values = functional.pad(values[None], np.repeat(self._margin_zyx[::-1], 2).tolist(), "replicate")[0]
        return values

    def from_upright(self, values_zyx: Tensor) -> Tensor:
        return self._regridding.to_model(values_zyx)

    def upright_box(self, box: tuple[slice, ...], values_zyx: Tensor) -> tuple[tuple[slice, ...], Tensor]:
        """Values in a box of the working grid, and zero around it, as a box of the upright image."""
        start, values = self._regridding.to_image(as_index([axis.start for axis in box]), values_zyx)
        return box_at(start, values.shape), values

    def to_image(self, box: tuple[slice, ...], values_zyx: Tensor, fill: int) -> np.ndarray:
        """A box from `upright_box` as the whole image, as it is stored."""
        whole = values_zyx.new_full(self._source_shape_zyx, fill)
        whole[box] = values_zyx
        upright = whole[box_at(self._margin_zyx, self._orientation.grid.shape_zyx)]
        return self._orientation.to_stored((0, 0, 0), upright.cpu().numpy())[1]
