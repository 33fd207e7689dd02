"""What a report is about, checked once."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.evaluation.gamma import GammaCriteria
from beam3r.geometry.grid import Grid, Image
from beam3r.io.files import naming
from beam3r.io.images import require_same_grid, to_sitk
from beam3r.io.integrity import require_finite
from beam3r.machine import Machine
from beam3r.plan.beams import PlannedBeam

DEFAULT_TITLE = "Dose report"
# Splines and networks undershoot a little. Anything lower is another kind of image.
UNDERSHOOT_SHARE, UNDERSHOOT_GY = 0.05, 100.0


@dataclass(frozen=True, eq=False)
class Study:
    """Each image may have its own grid. `files` says where a field came from, for the page and for refusals."""

    image: Image
    dose: Image
    plan: Sequence[PlannedBeam] | None = None
    labels: Image | None = None
    names: Mapping[int, str] | None = None
    reference: Image | None = None
    title: str = DEFAULT_TITLE
    prescription_gy: float | None = None
    target_label: int | None = None
    gamma: GammaCriteria | None = field(default_factory=GammaCriteria)
    machine: Machine | None = None  # for drawing the plan
    files: Mapping[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.prescription_gy is not None and not 0 < self.prescription_gy < math.inf:
            raise InputError(f"prescription: expected a positive dose in Gy, got {self.prescription_gy}")
        for name, value in ("names", self.names), ("target", self.target_label):
            if value is not None and self.labels is None:
                raise InputError(f"{name}: there is no label map; add --labels")
        for role in "image", "dose", "reference", "labels":
            if (image := getattr(self, role)) is not None:
                with self.naming(role):
                    require_finite(image.values_zyx)
                    _require_overlap(image.grid, self.image.grid)
                    if role in ("dose", "reference"):
                        _require_dose(image.values_zyx)

    def naming(self, role: str) -> AbstractContextManager[None]:
        return naming(self.files.get(role, role))


def on_grid(image: Image, grid: Grid, outside: float = 0.0, nearest: bool = False) -> np.ndarray:
    """The image's values at another grid's voxel centres."""
    if same_grid(image.grid, grid):
        return image.values_zyx
    source = to_sitk(Image(image.grid, image.values_zyx.astype(np.float32, copy=False)))
    method = sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear
    place = grid.origin_xyz_mm, grid.spacing_xyz_mm, grid.direction
    size = [int(count) for count in grid.shape_zyx[::-1]]
    return sitk.GetArrayFromImage(sitk.Resample(source, size, sitk.Transform(), method, *place, outside))


def same_grid(first: Grid, second: Grid) -> bool:
    try:
        require_same_grid(first, second)
    except InputError:
        return False
    return True


def corners_mm(grid: Grid) -> np.ndarray:
    """The eight outer corners, half a voxel beyond the outermost centres."""
    return grid.to_mm(np.array(list(np.ndindex(2, 2, 2))) * grid.shape_zyx[::-1] - 0.5)


def _require_overlap(grid: Grid, image: Grid) -> None:
    ours, theirs = corners_mm(grid), corners_mm(image)
    for axis, name in enumerate("xyz"):
        low, high, first, last = ours[:, axis].min(), ours[:, axis].max(), theirs[:, axis].min(), theirs[:, axis].max()
        if low >= last or high <= first:
            raise InputError(
                f"origin: it lies outside the image, at {name} = {low:g} to {high:g} mm"
                f" where the image covers {first:g} to {last:g} mm"
            )


def _require_dose(values_zyx: np.ndarray) -> None:
    lowest, highest = float(values_zyx.min()), float(values_zyx.max())
    if lowest < -min(UNDERSHOOT_SHARE * max(highest, 0), UNDERSHOOT_GY):
        raise InputError(f"voxels: values run from {lowest:g} to {highest:g}, but a dose is not negative")
