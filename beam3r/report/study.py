"""What a report is about, checked once."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from beam3r.errors import InputError
from beam3r.evaluation.dose_kinds import require_one_kind
from beam3r.evaluation.gamma import GammaCriteria
from beam3r.geometry.grid import Grid, Image
from beam3r.io.files import naming
from beam3r.io.identity import identity_of, require_one_patient
from beam3r.io.integrity import require_finite
from beam3r.io.label_maps import LabelMap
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
    labels: LabelMap | Image | None = None
    names: Mapping[int, str] | None = None
    reference: Image | None = None
    title: str = DEFAULT_TITLE
    prescription_gy: float | None = None
    target_label: int | str | None = None
    gamma: GammaCriteria | None = field(default_factory=GammaCriteria)
    machine: Machine | None = None  # for drawing the plan
    files: Mapping[str, Path] = field(default_factory=dict)
    rbe: float | None = None  # divides an RTDOSE whose type is EFFECTIVE

    def __post_init__(self) -> None:
        if self.prescription_gy is not None and not 0 < self.prescription_gy < math.inf:
            raise InputError(f"prescription: expected a positive dose in Gy, got {self.prescription_gy}")
        for name, value in ("names", self.names), ("target", self.target_label):
            if value is not None and self.labels is None:
                raise InputError(f"{name}: there is no label map; add --labels")
        images = {"image": self.image, **self.doses}
        identities = {role: identity_of(image) for role, image in images.items()}
        identities["labels"] = self.label_map.identity if self.label_map else None
        require_one_patient({self.files.get(role, role): identity for role, identity in identities.items()})
        require_one_kind({self.files.get(role, role): dose for role, dose in self.doses.items()}, self.rbe)
        for role, image in images.items():
            with self.naming(role):
                require_finite(image.values_zyx)
                _require_overlap([image.grid], self.image.grid)
                if role != "image":
                    _require_dose(image.values_zyx)
        if self.label_map:
            with self.naming("labels"):
                _require_overlap(self.label_map.grids, self.image.grid)

    @property
    def doses(self) -> dict[str, Image]:
        return {role: dose for role, dose in (("dose", self.dose), ("reference", self.reference)) if dose}

    @cached_property
    def label_map(self) -> LabelMap | None:
        if self.labels is None:
            return None
        with self.naming("labels"):
            labels = LabelMap.of(self.labels) if isinstance(self.labels, Image) else self.labels
        return labels.named(self.names or {})

    def naming(self, role: str) -> AbstractContextManager[None]:
        return naming(self.files.get(role, role))


def _require_overlap(grids: list[Grid], image: Grid) -> None:
    ours, theirs = np.concatenate([grid.corners_mm for grid in grids]), image.corners_mm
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
