"""Where predicted maps come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from beam3r.api.calculator import DoseCalculator
from beam3r.evaluation.cases import Case, require_maps
from beam3r.geometry.grid import Image
from beam3r.io.cases import CaseFolder, map_path
from beam3r.io.files import naming
from beam3r.io.images import read_on_grid
from beam3r.machine import Machine

# A case and its CT give one whole-grid map for each of the case's beams, in order.
Predictor = Callable[[Case, Image], Iterator[np.ndarray]]


def find_folder(root: Path, case: Case, lone: bool) -> Path:
    """Maps named as in the data set, in root/NAME or root/NAME/dose. Those of a lone case may be in `root` itself."""
    found = CaseFolder(root / case.name if not lone or (root / case.name).is_dir() else root)
    folder = found.dose_folder if found.dose_folder.is_dir() else found.folder
    require_maps(folder, case.beams)
    return folder


def from_folder(folder: Path) -> Predictor:
    return lambda case, ct: (read_on_grid(map_path(folder, planned), ct.grid) for planned in case.beams)


@dataclass
class FromEngine:
    """A predictor that computes the maps, and keeps what made the last case's."""

    weights: Path | None = None
    device: str | None = None
    machine: Machine | None = None
    made_with: dict[str, str] = field(default_factory=dict)

    def __call__(self, case: Case, ct: Image) -> Iterator[np.ndarray]:
        with naming(case.folder):
            calculator = DoseCalculator(ct, machine=self.machine, weights=self.weights, device=self.device)
            self.made_with = calculator.made_with(case.beams)
            for patch in calculator.patches(case.beams):
                yield patch.expand(ct.grid)
