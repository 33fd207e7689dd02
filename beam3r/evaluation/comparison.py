"""A dose against a reference on any grid: at the reference's own points, and only where both doses exist."""

import math

import numpy as np

from beam3r.errors import InputError
from beam3r.evaluation.gamma import GammaCriteria, gamma_passes
from beam3r.evaluation.map_metrics import HIGH_DOSE, Scores, beam_mae, total_ratio
from beam3r.evaluation.plan_metrics import Structures, dvh_score, stratified_mae
from beam3r.geometry.grid import Image
from beam3r.geometry.sampling import sample
from beam3r.io.identity import RtDose


class Comparison:
    """The reference is never interpolated, and the dose only between its own points. Neither may be negative.

    `shared_reference` and `shared_dose` lie on the reference's grid, and are 0 where there is no dose to compare.
    """

    def __init__(self, reference: Image, dose: Image) -> None:
        self.reference, self.dose = reference, dose
        dose_zyx = sample(dose, reference.grid, reach_voxels=0)
        self._shared_zyx = ~np.isnan(dose_zyx)
        self._slices = reference.own_slices if isinstance(reference, RtDose) else np.ones(len(dose_zyx), bool)
        self.points = int(np.count_nonzero(self._shared_zyx[self._slices]))
        if not self.points:
            raise InputError("origin: none of its points lies within the dose's grid, so nothing can be compared")
        self.shared_reference, self.shared_dose = (
            Image(reference.grid, values if self._shared_zyx.all() else np.where(self._shared_zyx, values, 0))
            for values in (reference.values_zyx, dose_zyx)
        )

    def left_out_percent(self, prescription_gy: float) -> dict[str, float]:
        """Of each dose's points from a tenth of the prescription up, the share that lies beyond the other's grid."""
        least_gy = HIGH_DOSE * prescription_gy
        high = self._at_points(self.reference.values_zyx) >= least_gy
        high_voxels = np.flatnonzero(self.dose.values_zyx >= least_gy)
        beyond = {
            "reference": ~self._at_points(self._shared_zyx)[high],
            "dose": np.isnan(sample(self.reference, self.dose.grid, high_voxels, nearest=True)),
        }
        return {role: float(100 * points.mean()) if points.size else 0.0 for role, points in beyond.items()}

    def scores(self, prescription_gy: float, tissue_zyx: np.ndarray, structures: Structures | None = None) -> Scores:
        """`beam_mae`, `plan_mae`, `total` and perhaps `dvh_score`. The tissue mask lies on the reference's grid."""
        reference, dose = self._pairs()
        scores = {
            "beam_mae": beam_mae(reference, dose),
            "plan_mae": stratified_mae(reference, dose, prescription_gy),
            "total": total_ratio(reference, dose, self._at_points(tissue_zyx)),
        }
        if structures is not None:
            scores["dvh_score"] = dvh_score(self.reference, self.dose, prescription_gy, structures)
        return scores

    def typical_difference_percent(self, prescription_gy: float) -> float:
        """What 98 % of the points from a tenth of the prescription up stay within, in percent of the prescription."""
        reference, dose = self._pairs()
        high = reference >= HIGH_DOSE * prescription_gy
        errors_gy = np.abs(dose[high] - reference[high])
        return float(100 * np.percentile(errors_gy, 98) / prescription_gy) if errors_gy.size else math.nan

    def gamma_passes(self, prescription_gy: float, criteria: GammaCriteria) -> tuple[np.ndarray, np.ndarray]:
        """Masks, on the reference's grid, of the points that are scored and of those that pass."""
        points = Image(self.reference.grid, self.shared_reference.values_zyx * self._slices[:, None, None])
        return gamma_passes(points, self.dose, prescription_gy, criteria)

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return self._at_points(self.shared_reference.values_zyx), self._at_points(self.shared_dose.values_zyx)

    def _at_points(self, values_zyx: np.ndarray) -> np.ndarray:
        """Without the slices that were added between an RT Dose's uneven frames."""
        return values_zyx if self._slices.all() else values_zyx[self._slices]
