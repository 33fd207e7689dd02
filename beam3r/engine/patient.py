"""An image made ready for one dose model, and the way from that model's dose back to the image's grid."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from beam3r.engine.resampler import resample
from beam3r.engine.turns import NO_TURN, Turn, into_plane
from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.extent import check_extent
from beam3r.geometry.grid import Grid, Image, Index, Patch, as_index, box_at
from beam3r.geometry.regrid import Orientation, Regridding, TurnedRegridding, regridding
from beam3r.kernels.accumulate import accumulate
from beam3r.kernels.transfer import fetch
from beam3r.nets.model import DoseModel
from beam3r.physics.tissue import AIR_HU, MAX_HU, body_mask
from beam3r.physics.view import Anatomy, Term
from beam3r.plan.beams import Beam, positioned

Box = tuple[Index, Tensor]  # its first voxel, and its values

WHOLE = (slice(0, None),) * 3
FLOOR_SHARE = 0.8  # of a cutoff; dose to medium and regridding can raise a value a little
TURNS_KEPT = 3  # each holds the patient on the model's grid


def _whole(hu: np.ndarray) -> np.ndarray:
    return np.rint(hu.astype(np.float32, copy=False).clip(AIR_HU, MAX_HU)).astype(np.intp)


class Patient:
    """`anatomy` suits coplanar, head-first beams. For any other, ask `facing` for the patient and beam to use."""

    def __init__(self, ct: Image, model: DoseModel, device: torch.device) -> None:
        self.grid, self._orientation = ct.grid, Orientation(ct.grid)
        upright = self._orientation.grid
        check_extent(upright)
        hu = self._orientation.from_stored(ct.values_zyx)
        box = bounding_box(hu, above=AIR_HU) if model.physics.crops_image else WHOLE
        if not hu[box].size:  # the image is all air
            box = WHOLE
        self._start = as_index([axis.start for axis in box])
        self._hu, self._matter = hu[box], upright.crop(self._start, as_index(hu[box].shape))
        self._model, self.position = model, ct.patient_position
        self._turn = NO_TURN
        self._kept: dict[Turn, Patient] = {}
        self._regridding: Regridding = regridding(self._matter, model.config.lattice.voxel_xyz_mm)

        table = model.physics.quantity_by_hu().astype(np.float32)
        medium_table = model.physics.medium_by_hu().astype(np.float32)
        quantity, medium = np.empty(self._hu.shape, np.float32), np.empty(self._hu.shape, np.float32)
        for z, whole_hu in enumerate(map(_whole, self._hu)):  # by slices, so that no temporary is as large as the image
            table.take(whole_hu - AIR_HU, out=quantity[z], mode="clip")
            medium_table.take(whole_hu - AIR_HU, out=medium[z], mode="clip")
            medium[z] *= body_mask(whole_hu[None])[0]
        self._medium = torch.from_numpy(medium).to(device)
        self.anatomy = self._anatomy(torch.from_numpy(quantity).to(device), upright)

    def facing(self, beam: Beam) -> tuple["Patient", Beam]:
        """This patient and a checked beam, turned together as the physics needs them. Dose comes back unturned."""
        ((turn, turned),) = self.into_plane([beam])
        return self.turned(turn), turned

    def into_plane(self, beams: Sequence[Beam]) -> list[tuple[Turn, Beam]]:
        """For each checked beam, the argument of `turned` and the beam to compute there. Beams share what they can."""
        return into_plane([positioned(beam, self.position) for beam in beams], self._orientation.grid)

    def turned(self, turn: Turn) -> "Patient":
        """It shares this patient's image and outputs, and differs in `anatomy` and the way back from it."""
        if turn == NO_TURN:
            return self
        if (found := self._kept.get(turn)) is None:
            with torch.inference_mode(False):  # gradients may pass through it later, whoever asks first
                found = copy(self)
                found._turn, found._kept = turn, {}
                voxel_mm = self._model.config.lattice.voxel_xyz_mm
                found._regridding = TurnedRegridding(self._matter, voxel_mm, turn.matrix, turn.within_mm)
                image = Orientation(self._orientation.grid.turned(turn.matrix)).grid
                found.anatomy = found._anatomy(self._quantity, image)
        others = [entry for entry in self._kept.items() if entry[0] != turn]
        self._kept = dict([*others, (turn, found)][-TURNS_KEPT:])  # in one step, since workers share it
        return found

    @cached_property
    def _quantity(self) -> Tensor:
        """Kept only once a turn has needed it."""
        table, values = self._model.physics.quantity_by_hu().astype(np.float32), np.empty(self._hu.shape, np.float32)
        for plane, out in zip(self._hu, values, strict=True):
            table.take(_whole(plane) - AIR_HU, out=out, mode="clip")
        return torch.from_numpy(values).to(self._medium.device)

    def _anatomy(self, quantity: Tensor, image: Grid) -> Anatomy:
        on_model = self._regridding.to_model(quantity)
        return replace(self._model.physics.anatomy(on_model, self._regridding.grid), image=image)

    def resampled(self, terms: list[Term], cutoff_gy: float = 0.0, surveyed: np.ndarray | None = None) -> Box | None:
        """The model's dose in a box of the image, turned to the nearest LPS axes. Gradients reach the terms."""
        found = self._on_model(terms, cutoff_gy, surveyed)
        return found and self._on_image(*found)

    def _on_model(self, terms: list[Term], cutoff_gy: float, surveyed: np.ndarray | None) -> Box | None:
        return resample(terms, self._regridding.grid, FLOOR_SHARE * cutoff_gy, surveyed) if terms else None

    def _on_image(self, start: Index, values: Tensor) -> Box:
        start, values = self._regridding.to_image(start, values)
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

    def summand(
        self, terms: list[Term], cutoff_gy: float = 0.0, surveyed: np.ndarray | None = None
    ) -> tuple["Patient", Box | None]:
        """A map for `summed`. That of a turned patient stays on the model's grid."""
        return self, (self.resampled if self._turn == NO_TURN else self._on_model)(terms, cutoff_gy, surveyed)

    def summed(self, weighted: Iterable[tuple["Patient", Box | None, float]]) -> Image:
        """Each run of one turn is resampled once, and the factor to dose to medium is applied once to all."""
        total = self.no_dose()
        for patient, run in groupby(weighted, key=lambda entry: entry[0]):
            boxes = ((box, weight) for _, box, weight in run if box is not None)
            for (start, values), weight in boxes if patient is self else patient._added_up(boxes):
                accumulate(total, values, start, weight)
        total[box_at(self._start, self._medium.shape)].mul_(self._medium)
        return Image(self.grid, self.stored(((0, 0, 0), total))().values_zyx)

    def _added_up(self, weighted: Iterable[tuple[Box, float]]) -> list[tuple[Box, float]]:
        """Boxes of the model's grid as one box of the image, if there are any."""
        total, corners = self._medium.new_zeros(self._regridding.grid.shape_zyx), []
        for (start, values), weight in weighted:
            accumulate(total, values, start, weight)
            corners += [start, as_index(np.add(start, values.shape))]
        if not corners:
            return []
        start = as_index(np.min(corners, 0))
        return [(self._on_image(start, total[box_at(start, as_index(np.ptp(corners, 0)))]), 1.0)]

    def no_dose(self) -> Tensor:
        """Zeros on the whole image, turned as `dose` is."""
        return self._medium.new_zeros(self._orientation.grid.shape_zyx)

    def as_stored(self, values_zyx: Tensor) -> Tensor:
        return self._orientation.to_stored((0, 0, 0), values_zyx)[1]

    def upright(self, values_zyx: np.ndarray) -> np.ndarray:
        """Values on the image's grid, turned as `dose` is."""
        return self._orientation.from_stored(values_zyx)
