"""Score whole cases: each map, then the weighted plan."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from beam3r.errors import InputError
from beam3r.evaluation.cases import Case
from beam3r.evaluation.gamma import GammaCriteria
from beam3r.evaluation.map_metrics import Scores, score_map, tissue_mask
from beam3r.evaluation.plan_metrics import Structures, default_prescription_gy, score_plan
from beam3r.evaluation.predictions import Predictor
from beam3r.evaluation.structure_dose import uncovered_percent, voxel_doses_gy
from beam3r.geometry.grid import Image
from beam3r.io.cases import map_path
from beam3r.io.files import naming
from beam3r.io.images import read_ct, read_on_grid
from beam3r.io.label_maps import read_label_map
from beam3r.plan.beams import positioned


@dataclass(frozen=True)
class PlanOptions:
    """`labels` is a label map's path within each case, or an absolute one."""

    prescription_gy: float | None = None
    gamma: GammaCriteria | None = field(default_factory=GammaCriteria)
    labels: Path | None = None
    target_label: int | str | None = None

    def __post_init__(self) -> None:
        if self.prescription_gy is not None and not 0 < self.prescription_gy < math.inf:
            raise InputError(f"prescription: expected a positive dose in Gy, got {self.prescription_gy}")
        if (self.labels is None) != (self.target_label is None):
            raise InputError("labels: the DVH score needs both --labels and --target")


@dataclass(frozen=True)
class CaseResult:
    name: str
    scores: Scores  # the means of the maps' scores, then the plan's
    prescription_gy: float
    organ_labels: list[int]
    maps: dict[str, Scores]
    uncovered_percent: dict[str, float] = field(default_factory=dict)  # by label: the share beyond the CT's grid
    made_with: dict[str, str] = field(default_factory=dict)  # if the maps were computed here


def score_case(
    case: Case, predict: Predictor, options: PlanOptions, progress: Callable[[], object] = lambda: None
) -> CaseResult:
    """Holds one map at a time, and the two sums."""
    ct = read_ct(case.ct_path)
    grid, tissue = ct.grid, tissue_mask(ct.values_zyx)
    structures, uncovered = _structures(case, ct, options)
    reference_sum, predicted_sum = np.zeros((2, *grid.shape_zyx))
    maps = {}
    for planned, predicted in zip(case.beams, predict(case, ct), strict=True):
        reference = read_on_grid(map_path(case.dose_folder, planned), grid)
        noise = read_on_grid(map_path(case.noise_folder, planned), grid) if case.has_noise else None
        with naming(case.plan_path, planned.name):
            beam = positioned(planned.beam, ct.patient_position)
        maps[planned.name] = score_map(reference, predicted, grid, beam, tissue, noise, case.share_of_histories)
        for total, dose in (reference_sum, reference), (predicted_sum, predicted):
            for total_slice, dose_slice in zip(total, dose, strict=True):
                if dose_slice.any():
                    total_slice += np.float64(planned.weight) * dose_slice
        progress()

    prescription_gy = options.prescription_gy or default_prescription_gy(Image(grid, reference_sum), tissue, structures)
    plan = score_plan(reference_sum, predicted_sum, grid, prescription_gy, options.gamma, structures)
    organs = [organ.label for organ in structures.organs] if structures else []
    return CaseResult(case.name, mean_scores(maps.values()) | plan, prescription_gy, organs, maps, uncovered)


def mean_scores(rows: Iterable[Scores]) -> Scores:
    """Each score's mean over the rows in which it is defined."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for key, value in row.items():
            columns.setdefault(key, []).extend([] if math.isnan(value) else [value])
    return {key: sum(values) / len(values) if values else math.nan for key, values in columns.items()}


def _structures(case: Case, ct: Image, options: PlanOptions) -> tuple[Structures | None, dict[str, float]]:
    if options.labels is None or options.target_label is None:
        return None, {}
    path = case.folder / options.labels
    labels = read_label_map(path)
    with naming(path):
        structures = Structures.around(labels, options.target_label, ct.grid)
        shares = {
            str(structure.label): uncovered_percent(voxel_doses_gy(structure, ct))
            for structure in (structures.target, *structures.organs)
        }
        if shares[str(structures.target.label)] == 100:
            raise InputError("origin: the target lies outside the CT")
    return structures, {label: percent for label, percent in shares.items() if percent}
