"""An image made ready for one dose model, and the way from that model's dose back to the image's grid."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from beam3r.engine.resampler import resample
from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.extent import check_extent
from beam3r.geometry.grid import Image, Index, Patch, as_index, box_at
from beam3r.geometry.regrid import Orientation, regridding
from beam3r.kernels.accumulate import accumulate
from beam3r.kernels.transfer import fetch
from beam3r.nets.model import DoseModel
from beam3r.physics.tissue import AIR_HU, MAX_HU, body_mask
from beam3r.physics.view import Term

Box = tuple[Index, Tensor]  # its first voxel, and its values

WHOLE = (slice(0, None),) * 3
FLOOR_SHARE = 0.8  # of a cutoff; dose to medium and regridding can raise a value a little


class Patient:
    def __init__(self, ct: Image, model: DoseModel, device: torch.device) -> None:
        self.grid, self._orientation = ct.grid, Orientation(ct.grid)
        upright = self._orientation.grid
        check_extent(upright)
        hu = self._orientation.from_stored(ct.values_zyx)
        box = bounding_box(hu, above=AIR_HU) if model.physics.crops_image else WHOLE
        if not hu[box].size:  # the image is all air
            box = WHOLE
        self._start = as_index([axis.start for axis in box])
        self._regridding = regridding(
            upright.crop(self._start, as_index(hu[box].shape)), model.config.lattice.voxel_xyz_mm
        )

        tables = [table.astype(np.float32) for table in (model.physics.quantity_by_hu(), model.physics.medium_by_hu())]
        quantity, medium = (np.empty(hu[box].shape, np.float32) for _ in tables)
        for z, plane in enumerate(hu[box]):  # by slices, so that no temporary is as large as the image
            whole_hu = np.rint(plane.astype(np.float32, copy=False).clip(AIR_HU, MAX_HU)).astype(np.intp)
            for table, out in zip(tables, (quantity, medium), strict=True):
                table.take(whole_hu - AIR_HU, out=out[z], mode="clip")
            medium[z] *= body_mask(whole_hu[None])[0]
        self._medium = torch.from_numpy(medium).to(device)
        on_model = self._regridding.to_model(torch.from_numpy(quantity).to(device))
        self.anatomy = replace(model.physics.anatomy(on_model, self._regridding.grid), image=upright)

    def resampled(self, terms: list[Term], cutoff_gy: float = 0.0, surveyed: np.ndarray | None = None) -> Box | None:
        """The model's dose in a box of the image, turned to the nearest LPS axes. Gradients reach the terms."""
        found = resample(terms, self._regridding.grid, FLOOR_SHARE * cutoff_gy, surveyed) if terms else None
        if found is None:
            return None
        start, values = self._regridding.to_image(*found)
        return as_index(np.add(start, self._start)), values

    def dose(self, terms: list[Term], cutoff_gy: float = 0.0, surveyed: np.ndarray | None = None) -> Box | None:
        """The same as dose to medium, and zero outside the body."""
        if found := self.resampled(terms, cutoff_gy, surveyed):
            start, values = found
            values.mul_(self._medium[box_at(as_index(np.subtract(start, self._start)), values.shape)])
        return found

    def cut_dose(self, terms: list[Term], cutoff_gy: float = 0.0, surveyed: np.ndarray | None = None) -> Box | None:
        """The same, and zero unless above the cutoff as a float64."""
        if found := self.dose(terms, cutoff_gy, surveyed):
            threshold = np.float32(cutoff_gy)
            if float(threshold) > cutoff_gy:
                threshold = np.nextafter(threshold, np.float32(0))
            torch.threshold_(found[1], float(threshold), 0.0)
        return found

    def stored(self, box: Box | None) -> Callable[[], Patch]:
        """Start a box on its way to the host. Calling the result gives it on the image's own grid."""
        if box is None:
            return Patch.empty
        start, values = box[0], fetch(box[1])
        return lambda: Patch(*self._orientation.to_stored(start, values()))

    def summed(self, weighted: Iterable[tuple[Box | None, float]]) -> Image:
        """The sum of `resampled` maps. The factor to dose to medium is the same for all, so it is applied once."""
        total = self._medium.new_zeros(self._orientation.grid.shape_zyx)
        for box, weight in weighted:
            if box is not None:
                accumulate(total, box[1], box[0], weight)
        total[box_at(self._start, self._medium.shape)].mul_(self._medium)
        return Image(self.grid, self.stored(((0, 0, 0), total))().values_zyx)

    def upright(self, values_zyx: np.ndarray) -> np.ndarray:
        """Values on the image's grid, turned as `dose` is."""
        return self._orientation.from_stored(values_zyx)
