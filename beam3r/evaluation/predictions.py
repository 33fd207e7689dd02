"""Where predicted maps come from. Each source checks all cases first, so that a fault shows before any scoring."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from beam3r.errors import InputError
from beam3r.evaluation.cases import Case, map_path, read_on_grid, require_maps
from beam3r.geometry.grid import Image
from beam3r.io.files import naming

# A case and its CT give one whole-grid map for each of the case's beams, in order.
Predictor = Callable[[Case, Image], Iterator[np.ndarray]]


def from_folder(root: Path, cases: Sequence[Case]) -> Predictor:
    """Maps named as in the data set, in root/NAME or root/NAME/dose. Those of a lone case may be in `root` itself."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")

    def folder_of(case: Case) -> Path:
        folder = root / case.name if len(cases) > 1 or (root / case.name).is_dir() else root
        return folder / "dose" if (folder / "dose").is_dir() else folder

    def predict(case: Case, ct: Image) -> Iterator[np.ndarray]:
        return (read_on_grid(map_path(folder_of(case), planned), ct.grid) for planned in case.beams)

    for case in cases:
        require_maps(folder_of(case), case.beams)
    return predict


def from_engine(cases: Sequence[Case], weights: Path | None = None, device: str | None = None) -> Predictor:
    from beam3r.engine import DoseEngine

    particles = sorted({case.beams[0].beam.particle for case in cases})
    engines = {particle: DoseEngine.load(particle, weights, device) for particle in particles}

    def predict(case: Case, ct: Image) -> Iterator[np.ndarray]:
        beams = [planned.beam for planned in case.beams]
        engine = engines[beams[0].particle]
        with naming(case.ct_path):
            patient = engine.prepare(ct)
        for planned, patch in zip(case.beams, engine.maps(patient, beams), strict=True):
            # Means ignore NaN, so a broken map would otherwise vanish from the summary.
            if not np.isfinite(patch.values_zyx).all():
                raise InputError(f"{case.plan_path}: {planned.name}: the weights gave a dose that is not finite")
            yield patch.expand(ct.grid)

    for case in cases:
        for planned in case.beams:
            with naming(case.plan_path, planned.name):
                engines[planned.beam.particle].check(planned.beam)
    return predict
