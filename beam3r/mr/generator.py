"""The synthetic-CT generator: from an MR image to Hounsfield units on the same grid."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from beam3r.devices import choose_device, describe_device
from beam3r.errors import InputError
from beam3r.geometry.extent import check_extent
from beam3r.geometry.grid import Grid, Image
from beam3r.geometry.regrid import Orientation
from beam3r.mr.body import bounds, enclose, find_body, grown
from beam3r.mr.bundles import find_generators, generators_by_region, load_generator
from beam3r.mr.field_of_view import continued, meaning_of_zeros
from beam3r.mr.intensity import magnitude, require_mr
from beam3r.mr.networks import GeneratorModel
from beam3r.mr.working_grid import WorkingGrid
from beam3r.nets.bundle_file import fingerprint
from beam3r.physics.tissue import AIR_HU
from beam3r.regions import region_named

SKIN_HU, FAT_HU = -500, -100
BODY_HU = (-1000, 3000)  # above -1024, so that gas keeps its dose
SKIN_VOXELS = 2  # the dermis is dark, so the patient can reach beyond what a threshold finds
MARGIN_VOXELS = 4


class CtGenerator:
    """Call it with an MR. Of several models, it uses the one that was trained on the nearest voxel size."""

    def __init__(self, models: Sequence[GeneratorModel], device: torch.device) -> None:
        self.models, self.device = [model.to(device).eval() for model in models], device

    @classmethod
    def load(cls, weights: Path | None = None, device: str | None = None, region: str | None = None) -> "CtGenerator":
        """`weights` is a folder of bundles; if it has no generator, the shipped one is used."""
        paths = find_generators(weights, region_named(region))
        return cls([load_generator(path).model for path in paths], choose_device(device))

    @cached_property
    def made_with(self) -> dict[str, str]:
        names = (f"{model.config.preset} sct {fingerprint(model)}" for model in self.models)
        return {"generator": ", ".join(names), "device": describe_device(self.device)}

    def __call__(self, mr: Image) -> Image:
        """HU as int16 on the MR's own grid, and -1024 outside the body."""
        require_mr(mr)
        upright = Orientation(mr.grid).grid
        check_extent(upright)
        model = min(self.models, key=lambda each: each.config.mismatch(upright.spacing_xyz_mm))
        with torch.inference_mode():
            working = WorkingGrid(mr.grid, model.config.voxel_xyz_mm, self.device)
            upright_signal = working.upright(magnitude(mr.values_zyx))
            signal, rough, masked = signal_and_body(working.from_upright(upright_signal), working.grid)
            box = bounds(rough, MARGIN_VOXELS)
            hu = model.translate(signal, rough, box)
            if not hu.sum().isfinite():
                raise InputError("the generator's weights gave HU that are not finite")
            hu, body = _trimmed(hu, rough[box] & (signal[box] > 0), working.grid)
            rim = grown(~body, 1)
            if masked:  # the mask is the outline that dose is wanted in; only its holes need the generator's
                image_box, inner = working.upright_box(box, (~rim).float())
                outside = (upright_signal[image_box] == 0) & (inner < 0.5)
            else:  # drawn on the image's own grid, which places the skin within a working voxel
                image_box, solid = working.upright_box(box, hu.masked_fill(body & (hu <= SKIN_HU), 0) - AIR_HU)
                outside = solid <= SKIN_HU - AIR_HU
                # Voxels under half full become air, so those over half must become whole, or every path is short.
                hu = hu.masked_fill(rim & (hu < FAT_HU), FAT_HU)
            above_air = working.upright_box(box, hu - AIR_HU)[1]
            whole_hu = above_air.add_(AIR_HU).clamp_(*BODY_HU).round_().short().masked_fill_(outside, AIR_HU)
            stated = self.made_with | ({"position": mr.patient_position} if mr.patient_position else {})
            return Image(mr.grid, working.to_image(image_box, whole_hu, AIR_HU), made_with=stated)

    def warm_up(self) -> None:
        """Pay for every first use now, so that no job waits for that."""
        for model in self.models:
            signal = torch.ones(8, 32, 32, device=self.device)
            with torch.inference_mode():
                body, _ = find_body(signal, model.config.voxel_xyz_mm)
                if model.config.preset == "lean" or self.device.type != "cpu":  # a published window takes a minute
                    model.translate(signal, body, bounds(body))


class RegionalGenerators:
    """The generators of a folder of weights, each loaded when it is first needed."""

    def __init__(self, weights: Path | None = None, device: str | None = None) -> None:
        self._weights, self._device = weights, device
        self._loaded: dict[tuple[Path, ...], CtGenerator] = {}

    def for_region(self, region: str | None) -> CtGenerator:
        paths = tuple(find_generators(self._weights, region))
        if paths not in self._loaded:
            self._loaded[paths] = CtGenerator.load(self._weights, self._device, region)
        return self._loaded[paths]

    def warm_up(self) -> None:
        for region in generators_by_region(self._weights):
            self.for_region(region).warm_up()


def signal_and_body(signal_zyx: Tensor, grid: Grid) -> tuple[Tensor, Tensor, bool]:
    """The MR in units of bright tissue, a generous mask of the patient, and whether the image came masked."""
    body, bright = find_body(signal_zyx, grid.spacing_xyz_mm)
    signal_zyx = signal_zyx / bright
    zeros = meaning_of_zeros(signal_zyx, body, grid.spacing_xyz_mm)
    if zeros == "unscanned":
        signal_zyx = continued(signal_zyx, grid.spacing_xyz_mm[2])
        body, _ = find_body(signal_zyx, grid.spacing_xyz_mm)
    return signal_zyx, grown(body, SKIN_VOXELS), zeros == "mask"


def _trimmed(hu_zyx: Tensor, possible_zyx: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The HU without tissue outside the patient, and the body as the generator sees it."""
    tissue = hu_zyx > SKIN_HU
    solid = (tissue & possible_zyx).cpu().numpy()
    if not solid.any():
        raise InputError("voxels: no patient found; the generator sees only air")
    body = torch.from_numpy(enclose(solid, float(np.prod(grid.spacing_xyz_mm)))).to(hu_zyx.device)
    return hu_zyx.masked_fill(tissue & ~body, AIR_HU), body
