"""A comparison as the page shows it. docs/evaluation.md defines the scores."""

import math

import numpy as np

from beam3r.evaluation.comparison import Comparison
from beam3r.evaluation.gamma import GammaCriteria, pass_percent
from beam3r.evaluation.map_metrics import Scores
from beam3r.geometry.grid import Image
from beam3r.geometry.sampling import same_grid
from beam3r.report.layers import Json, category_layer

PASSED, TOO_LOW, TOO_HIGH = 1, 2, 3


def figure(name: str, value: float, unit: str, detail: str = "") -> Json:
    """A headline number. An undefined one is shown as such."""
    return {"name": name, "value": float(value) if math.isfinite(value) else None, "unit": unit, "detail": detail}


def score_figures(scores: Scores) -> list[Json]:
    figures = [
        figure("Mean error", 100 * scores["beam_mae"], "%", "of the reference's peak, where above 10 % of it"),
        figure("Stratified error", 100 * scores["plan_mae"], "%", "of the 100 % level, over three dose bands"),
        figure("Total dose", 100 * scores["total"], "%", "of the reference's, in tissue"),
    ]
    if "dvh_score" in scores:
        figures.append(figure("DVH score", scores["dvh_score"], "%", "the target and its three nearest organs"))
    return figures


def extent_notes(compared: Comparison, level_gy: float) -> list[str]:
    """What was compared, and what was not."""
    if same_grid(compared.reference.grid, compared.dose.grid):
        return []
    notes = [
        f"The reference has another grid. The doses are compared at the {compared.points:,} points of the reference"
        " that lie within the dose's grid, with the dose interpolated there."
    ]
    left_out = compared.left_out_percent(level_gy)
    for role, other in ("reference", "dose"), ("dose", "reference"):
        if left_out[role]:
            notes.append(
                f"Of the {role}'s volume above 10 %, {left_out[role]:.3g} % lies beyond the {other}'s grid"
                " and is not compared."
            )
    return notes


def gamma(compared: Comparison, level_gy: float, criteria: GammaCriteria) -> tuple[Json, Json]:
    """The pass rate, and a layer of the voxels that pass, fail low and fail high."""
    scored, passed = compared.gamma_passes(level_gy, criteria)
    codes = scored * np.uint8(TOO_LOW)
    codes[scored & (compared.shared_dose.values_zyx > compared.shared_reference.values_zyx)] = TOO_HIGH
    codes[passed] = PASSED
    detail = f"{criteria}; {np.count_nonzero(scored):,} voxels of the reference"
    layer = category_layer(Image(compared.reference.grid, codes))
    return figure("Gamma pass rate", pass_percent(scored, passed), "%", detail), layer
