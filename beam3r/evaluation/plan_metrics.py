"""Scores of a summed plan against its reference. docs/evaluation.md defines each."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import ndimage

from beam3r.errors import InputError
from beam3r.evaluation.gamma import GammaCriteria, gamma_pass_percent
from beam3r.evaluation.map_metrics import Scores
from beam3r.geometry.grid import Grid

BAND_EDGES = (0.1, 0.3, 0.8, math.inf)  # of the prescription
COVERAGE = 0.95  # of the prescription
NEAREST_ORGANS = 3

Voxels = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class Structures:
    """The voxel indices of a target and of the organs that are scored with it."""

    target: Voxels
    organs: dict[int, Voxels]

    @classmethod
    def from_labels(cls, labels_zyx: np.ndarray, target_label: int) -> "Structures":
        """Every other label but 0 is an organ. Those whose centroids are nearest the target's, in voxels, are kept."""
        whole = labels_zyx.astype(np.int32)
        if not np.array_equal(whole, labels_zyx):
            raise InputError("voxels: a label map holds whole numbers only")
        voxels = {int(label): where for label, where in ndimage.value_indices(whole, ignore_value=0).items()}
        if target_label not in voxels:
            raise InputError(f"target: no structure has the label {target_label}")
        target = voxels.pop(target_label)
        centre = np.mean(target, axis=1)
        nearest = sorted(voxels, key=lambda label: math.dist(np.mean(voxels[label], axis=1), centre))
        return cls(target, {label: voxels[label] for label in nearest[:NEAREST_ORGANS]})


def default_prescription_gy(reference_zyx: np.ndarray, tissue_zyx: np.ndarray, structures: Structures | None) -> float:
    """The dose for which the target's D95 is 95 %, as in the challenge. Without a target, the maximum in tissue."""
    if structures is None:
        return float(reference_zyx.max(where=tissue_zyx, initial=0))
    return float(np.percentile(reference_zyx[structures.target], 5) / COVERAGE)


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
        scores["dvh_score"] = dvh_score(reference, predicted, prescription_gy, structures) if dosed else math.nan
    return scores


def stratified_mae(reference_zyx: np.ndarray, predicted_zyx: np.ndarray, prescription_gy: float) -> float:
    """The mean, over the low, middle and high dose bands that have voxels, of their error over the prescription."""
    scored = reference_zyx >= np.float64(BAND_EDGES[0] * prescription_gy)
    reference = reference_zyx[scored].astype(float)
    error = np.abs(predicted_zyx[scored] - reference) / prescription_gy
    bands = [(reference >= a * prescription_gy) & (reference < b * prescription_gy) for a, b in pairwise(BAND_EDGES)]
    means = [error[band].mean() for band in bands if band.any()]
    return float(np.mean(means)) if means else math.nan


def dvh_score(
    reference_zyx: np.ndarray, predicted_zyx: np.ndarray, prescription_gy: float, structures: Structures
) -> float:
    """In percent: half from the target's D98 and V95, half from the organs' D2 and mean dose, if there are organs."""

    def figures(dose_zyx: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target = dose_zyx[structures.target].astype(float)
        organs = [dose_zyx[voxels].astype(float) / prescription_gy for voxels in structures.organs.values()]
        return (
            np.array([np.percentile(target, 2) / prescription_gy, np.mean(target >= COVERAGE * prescription_gy)]),
            np.array([(np.percentile(organ, 98), organ.mean()) for organ in organs]),
        )

    halves = [np.abs(p - r) for p, r in zip(figures(predicted_zyx), figures(reference_zyx), strict=True)]
    return float(100 * np.mean([half.mean() for half in halves if half.size]))
