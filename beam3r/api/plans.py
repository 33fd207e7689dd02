"""Plans as the API takes them: a file, or beams in memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.io.plan_schema import MAX_WEIGHT, check_map_count
from beam3r.io.plans import read_plan, read_plan_by_location
from beam3r.plan.beams import Beam, PlannedBeam

PlanSource = Iterable[PlannedBeam | Beam] | Path | str


def load_plan(path: Path | str) -> list[PlannedBeam]:
    """The control points or beamlets of a plan file, in its order, each with its name and weight."""
    return read_plan(path)


@dataclass(frozen=True)
class Plan:
    """A plan that is not empty and has one particle. Its entries are keyed by their place in `source`, for errors."""

    source: Path | str
    located: dict[str, PlannedBeam]

    @classmethod
    def of(cls, plan: PlanSource) -> "Plan":
        if isinstance(plan, Path | str):
            return cls(Path(plan), read_plan_by_location(Path(plan)))
        with naming("plan"):
            if not isinstance(plan, Iterable):
                raise InputError(f"expected a path or a list of beams, got {type(plan).__name__}")
            located = dict(_located(entry, index) for index, entry in enumerate(plan))
            check_map_count(len(located))
            if len({planned.beam.particle for planned in located.values()}) > 1:
                raise InputError("mixes control points (photons) and beamlets (protons); use one plan for each")
        return cls("plan", located)

    @property
    def beams(self) -> list[Beam]:
        return [planned.beam for planned in self.located.values()]

    def weights(self, replacement: ArrayLike | None = None) -> list[float]:
        own = [planned.weight for planned in self.located.values()]
        try:
            weights = np.asarray(own if replacement is None else replacement, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.source}: weight: expected a number for each map ({error})") from error
        if weights.shape != (len(own),):
            raise InputError(f"beam_weights: expected {len(own)} numbers, one for each map, got shape {weights.shape}")
        if len(bad := np.flatnonzero(~((weights >= 0) & (weights <= MAX_WEIGHT)))):
            cause = f"expected 0 to {MAX_WEIGHT:g}, got {weights[bad[0]]:g}"
            raise InputError(f"{self.source}: {list(self.located)[bad[0]]}: weight: {cause}")
        return weights.tolist()


def _located(entry: PlannedBeam | Beam, index: int) -> tuple[str, PlannedBeam]:
    if isinstance(entry, PlannedBeam):
        if not isinstance(entry.beam, Beam):
            raise InputError(
                f"entry {index}: beam: expected a ControlPoint or Beamlet, got {type(entry.beam).__name__}"
            )
        return f"entry {index} ({entry.name})", entry
    if not isinstance(entry, Beam):
        raise InputError(f"entry {index}: expected a PlannedBeam, ControlPoint or Beamlet, got {type(entry).__name__}")
    return f"entry {index}", PlannedBeam(f"Dose_{index}", entry)
