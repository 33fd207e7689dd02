"""What every beam model shares: the patient that it reads, and the beam's-eye view that it returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn
from torch.nn import functional

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, as_index
from beam3r.geometry.lattice import BeamFrame, Lattice
from beam3r.kernels.dispatch import wants_gradient
from beam3r.kernels.spline import prefilter_, sample
from beam3r.kernels.transfer import HOST, fetch
from beam3r.physics.tissue import AIR_HU, MAX_HU

EVERY_HU = np.arange(AIR_HU, MAX_HU + 1)
VACUUM_VOXELS = 4  # around the patient, so that the spline's mirror boundary reflects nothing
SOURCE_CLEARANCE_MM = 10.0


@dataclass(frozen=True, eq=False)
class Spline:
    """A scalar field as in-plane spline coefficients, with slices fastest in memory."""

    grid: Grid
    coefficients_yxz: Tensor

    def on(self, lattice: Lattice) -> Tensor:
        """The field at the lattice's nodes, whose slices are this grid's. It is zero outside the grid."""
        return sample(self.coefficients_yxz, lattice.to_grid(self.grid), lattice.shape, round(lattice.slices.start))


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The one quantity that a beam model needs of a patient, on that model's grid."""

    field: Spline
    outline_mm: np.ndarray  # points that enclose all matter, seen along z
    coarse: Mapping[int, Spline] = dataclasses.field(default_factory=dict)  # averages over blocks, by their side
    image: Grid | None = None  # before it was cropped to its matter

    @classmethod
    def of(cls, values_zyx: Tensor, grid: Grid, vacuum_voxels: int = VACUUM_VOXELS) -> "Anatomy":
        pad = vacuum_voxels
        grid = grid.crop((0, -pad, -pad), as_index(np.add(grid.shape_zyx, [0, 2 * pad, 2 * pad])))
        values_yxz = functional.pad(
            values_zyx.flatten(1).T.contiguous().view(*values_zyx.shape[1:], -1), (0, 0, *[pad] * 4)
        )
        matter = np.pad(fetch(values_zyx.amax(0) > 0)(), pad)
        y, x = np.nonzero(matter & ~ndimage.binary_erosion(matter))
        return cls(Spline(grid, prefilter_(values_yxz)), grid.to_mm(np.c_[x, y, 0 * x]))

    @property
    def grid(self) -> Grid:
        return self.field.grid

    @property
    def device(self) -> torch.device:
        return self.field.coefficients_yxz.device

    def beyond_image(self, lattice: Lattice) -> np.ndarray:
        """The share of each (depth, height) cell that lies beyond the image's sides."""
        if self.image is None:
            return np.zeros(lattice.shape[:2])
        nodes_mm = np.meshgrid(lattice.depth_mm.nodes(HOST), lattice.height_mm.nodes(HOST), indexing="ij")
        half = np.array(self.image.shape_zyx[:0:-1]) / 2
        index_xy = self.image.to_index(lattice.frame.to_world(np.stack(nodes_mm, axis=-1)))[..., :2]
        outside_mm = (abs(index_xy + 0.5 - half) - half) * self.image.spacing_xyz_mm[:2]
        return (0.5 + np.maximum(outside_mm[..., 0], outside_mm[..., 1]) / lattice.depth_mm.step).clip(0, 1)

    def depth_span_mm(
        self, frame: BeamFrame, source_mm: float, heights_mm: tuple[float, float], divergence: float, margin_mm: float
    ) -> tuple[float, float] | None:
        """From the first to the last matter in a band of the beam, which widens by `divergence` a millimetre."""
        depth_mm, height_mm = frame.to_beam(self.outline_mm).T
        low_mm, high_mm = (edge_mm * (1 + divergence * depth_mm) for edge_mm in heights_mm)
        met_mm = depth_mm[(height_mm > low_mm - margin_mm) & (height_mm < high_mm + margin_mm)]
        if len(met_mm) == 0 or met_mm.max() < -source_mm:
            return None
        if met_mm.min() < SOURCE_CLEARANCE_MM - source_mm:
            raise InputError("ray_source or iso_center: the beam starts inside the image")
        return float(met_mm.min()), float(met_mm.max())


@dataclass(frozen=True, eq=False)
class Medium:
    """Electron density relative to water, on a lattice."""

    lattice: Lattice
    density: Tensor


@dataclass(frozen=True, eq=False)
class Term:
    """A part of one dose map: cubic B-spline coefficients in Gy, on a lattice."""

    lattice: Lattice
    coefficients: Tensor


@dataclass(frozen=True, eq=False)
class BeamView:
    """The network's inputs on one lattice, and what its outputs mean there.

    With an `analytic` dose, each output is the gain of one of `corrections`, and their sum is added to it.
    Without one, the only output is the dose itself. `detail` holds the last two arguments of `refined`.
    """

    lattice: Lattice
    inputs: list[Tensor]
    energy_mev: float = 0.0
    analytic: Tensor | None = None
    corrections: tuple[Tensor, ...] = ()
    coarse: tuple[Term, ...] = ()
    detail: tuple[Tensor, Tensor] | None = None
    slopes: Mapping[int, int] = dataclasses.field(default_factory=dict)  # by axis, the correction that a mirror negates


class Physics(nn.Module):
    """Calling it with an Anatomy, a beam and its machine gives a BeamView, or None when the beam leaves no dose."""

    crops_image: ClassVar[bool] = True

    def quantity_by_hu(self) -> np.ndarray:
        """What the Anatomy holds, for EVERY_HU. It is zero at -1024 HU: the air of a masked image counts as vacuum."""
        raise NotImplementedError

    def medium_by_hu(self) -> np.ndarray:
        """The factor from this model's dose to dose to medium, for EVERY_HU."""
        return np.ones(len(EVERY_HU))

    def anatomy(self, values_zyx: Tensor, grid: Grid) -> Anatomy:
        return Anatomy.of(values_zyx, grid)

    def check(self, anatomy: Anatomy, beam: Any, machine: Any) -> None:
        """Refuse, without computing it, a beam that lies wrongly in this patient."""

    def views(self, anatomy: Anatomy, beams: Sequence[Any], machine: Any) -> list[BeamView | None]:
        """As the engine computes a batch. What must come back from a GPU comes in one copy."""
        return [self(anatomy, beam, machine) for beam in beams]


def gaussian(offset: Tensor, variance: Tensor | float) -> Tensor:
    """The normal density. Its far tail is cut before it reaches denormal numbers, which are slow."""
    return torch.exp((-0.5 * offset**2 / variance).clamp(min=-25)) / (2 * np.pi * variance) ** 0.5


def sharpened(values: Tensor, amount: Tensor, axis: int) -> Tensor:
    """Subtract a second difference, to undo the blur of using samples as spline coefficients."""
    count = values.shape[axis] - 1
    step = amount * (values.narrow(axis, 1, count) - values.narrow(axis, 0, count))
    result = values.clone()
    result.narrow(axis, 0, count).sub_(step)
    result.narrow(axis, 1, count).add_(step)
    return result


def slope(values: Tensor, axis: int) -> Tensor:
    """The change across each node's two neighbours, and zero at the ends. Adding some of it shifts `values`."""
    count, result = values.shape[axis] - 2, torch.zeros_like(values)
    after, before = (values.narrow(axis, start, count) for start in (2, 0))
    if wants_gradient(values):
        return result.slice_scatter(after - before, axis, 1, count + 1)
    torch.sub(after, before, out=result.narrow(axis, 1, count))
    return result


def perceptron(inputs: int, hidden: int, outputs: int, layers: int = 2) -> nn.Sequential:
    """A small smooth function that starts at zero: the trainable part of a physical constant."""
    widths = [inputs, *[hidden] * layers]
    last = nn.Linear(hidden, outputs)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*(part for i in range(layers) for part in (nn.Linear(widths[i], hidden), nn.SiLU())), last)
