"""Scores of a summed plan against its reference. docs/evaluation.md defines each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from beam3r.evaluation.gamma import GammaCriteria, gamma_pass_percent
from beam3r.evaluation.map_metrics import Scores
from beam3r.evaluation.structure_dose import covered, dose_to_volume_gy, voxel_doses_gy
from beam3r.geometry.grid import Grid, Image
from beam3r.io.label_maps import LabelMap, Structure

BAND_EDGES = (0.1, 0.3, 0.8, math.inf)  # of the prescription
COVERAGE = 0.95  # of the prescription
NEAREST_ORGANS = 3


@dataclass(frozen=True, eq=False)
class Structures:
    """A target and the organs that are scored with it."""

    target: Structure
    organs: list[Structure]

    @classmethod
    def around(cls, labels: LabelMap, wanted: int | str, grid: Grid) -> "Structures":
        """The organs are those whose centroids are nearest the target's, in voxels of the patient image's `grid`."""
        target = labels.target(wanted)
        centre = grid.to_index(target.centroid_mm)
        others = [structure for structure in labels.structures if structure is not target]
        others.sort(key=lambda organ: round(math.dist(grid.to_index(organ.centroid_mm), centre), 6))
        return cls(target, others[:NEAREST_ORGANS])


def default_prescription_gy(reference: Image, tissue_zyx: np.ndarray, structures: Structures | None) -> float:
    """The dose for which the target's D95 is 95 %, as in the challenge. Without a target, the maximum in tissue."""
    if structures is None:
        return float(reference.values_zyx.max(where=tissue_zyx, initial=0))
    (target_gy,) = covered(voxel_doses_gy(structures.target, reference))
    return dose_to_volume_gy(target_gy, 95) / COVERAGE if target_gy.size else 0.0


def score_plan(
    reference_zyx: np.ndarray,
    predicted_zyx: np.ndarray,
    grid: Grid,
    prescription_gy: float,
    gamma: GammaCriteria | None = None,
    structures: Structures | None = None,
) -> Scores:
    """`plan_mae`, with `gamma_percent` if there are criteria and `dvh_score` if there are structures."""
    reference, predicted = reference_zyx.clip(0), predicted_zyx.clip(0)
    dosed = prescription_gy > 0
    scores = {"plan_mae": stratified_mae(reference, predicted, prescription_gy) if dosed else math.nan}
    if gamma is not None:
        scores["gamma_percent"] = (
            gamma_pass_percent(reference, predicted, grid, prescription_gy, gamma) if dosed else math.nan
        )
    if structures is not None:
        doses = Image(grid, reference), Image(grid, predicted)
        scores["dvh_score"] = dvh_score(*doses, prescription_gy, structures) if dosed else math.nan
    return scores


def stratified_mae(reference_zyx: np.ndarray, predicted_zyx: np.ndarray, prescription_gy: float) -> float:
    """The mean, over the low, middle and high dose bands that have voxels, of their error over the prescription."""
    scored = reference_zyx >= np.float64(BAND_EDGES[0] * prescription_gy)
    reference = reference_zyx[scored].astype(float)
    error = np.abs(predicted_zyx[scored] - reference) / prescription_gy
    bands = [(reference >= a * prescription_gy) & (reference < b * prescription_gy) for a, b in pairwise(BAND_EDGES)]
    means = [error[band].mean() for band in bands if band.any()]
    return float(np.mean(means)) if means else math.nan


def dvh_score(reference: Image, predicted: Image, prescription_gy: float, structures: Structures) -> float:
    """In percent: half from the target's D98 and V95, half from the organs' D2 and mean dose, if there are organs.

    Each structure counts where both doses cover it.
    """

    def target_figures(voxels_gy: np.ndarray) -> tuple[float, float]:
        return dose_to_volume_gy(voxels_gy, 98) / prescription_gy, float(
            np.mean(voxels_gy >= COVERAGE * prescription_gy)
        )

    def organ_figures(voxels_gy: np.ndarray) -> tuple[float, float]:
        return dose_to_volume_gy(voxels_gy, 2) / prescription_gy, voxels_gy.mean() / prescription_gy

    def errors(group: list[Structure], figures: Callable[[np.ndarray], tuple[float, float]]) -> list[np.ndarray]:
        pairs = (covered(voxel_doses_gy(each, reference), voxel_doses_gy(each, predicted)) for each in group)
        return [abs(np.subtract(figures(ours), figures(theirs))) for theirs, ours in pairs if ours.size]

    target, organs = errors([structures.target], target_figures), errors(structures.organs, organ_figures)
    return float(100 * np.mean([np.mean(half) for half in (target, organs) if half])) if target else math.nan
