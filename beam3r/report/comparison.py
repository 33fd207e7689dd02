"""A dose against its reference, on the dose's grid. docs/evaluation.md defines the scores."""

import math

import numpy as np

from beam3r.evaluation.gamma import GammaCriteria, gamma_passes
from beam3r.evaluation.map_metrics import HIGH_DOSE, beam_mae
from beam3r.evaluation.plan_metrics import Structures, score_plan
from beam3r.geometry.grid import Image
from beam3r.report.layers import Json, category_layer

PASSED, TOO_LOW, TOO_HIGH = 1, 2, 3


def figure(name: str, value: float, unit: str, detail: str = "") -> Json:
    """A headline number. An undefined one is shown as such."""
    return {"name": name, "value": float(value) if math.isfinite(value) else None, "unit": unit, "detail": detail}


def scores(
    reference: Image, dose: Image, tissue_zyx: np.ndarray, prescription_gy: float, structures: Structures | None
) -> list[Json]:
    theirs, ours = reference.values_zyx, dose.values_zyx
    plan = score_plan(theirs, ours, dose.grid, prescription_gy, None, structures)
    their_total, our_total = (float(values.sum(dtype=np.float64, where=tissue_zyx)) for values in (theirs, ours))
    total_percent = 100 * our_total / their_total if their_total else math.nan
    figures = [
        figure("Mean error", 100 * beam_mae(theirs, ours), "%", "of the reference's peak, where above 10 % of it"),
        figure("Stratified error", 100 * plan["plan_mae"], "%", "of the 100 % level, over three dose bands"),
        figure("Total dose", total_percent, "%", "of the reference's, in tissue"),
    ]
    if "dvh_score" in plan:
        figures.append(figure("DVH score", plan["dvh_score"], "%", "the target and its three nearest organs"))
    return figures


def typical_difference_percent(reference: Image, dose: Image, prescription_gy: float) -> float:
    """What 98 % of the high-dose voxels stay within. It sets the first colour range."""
    high = reference.values_zyx >= HIGH_DOSE * prescription_gy
    errors_gy = np.abs(dose.values_zyx[high] - reference.values_zyx[high])
    return float(100 * np.percentile(errors_gy, 98) / prescription_gy) if errors_gy.size else 100.0


def gamma(reference: Image, dose: Image, prescription_gy: float, criteria: GammaCriteria) -> tuple[Json, Json]:
    """The pass rate, and a layer of the voxels that pass, fail low and fail high."""
    scored, passed = gamma_passes(reference.values_zyx, dose.values_zyx, dose.grid, prescription_gy, criteria)
    codes = scored * np.uint8(TOO_LOW)
    codes[scored & (dose.values_zyx > reference.values_zyx)] = TOO_HIGH
    codes[passed] = PASSED
    count = np.count_nonzero(scored)
    rate = 100 * np.count_nonzero(passed) / count if count else math.nan
    return figure("Gamma pass rate", rate, "%", f"{criteria}; {count:,} voxels"), category_layer(
        Image(dose.grid, codes)
    )
