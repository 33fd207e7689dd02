"""Gamma pass rate, computed by pymedphys."""

import math
import threading
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.grid import Grid

# A match beyond the distance criterion cannot pass, so this gives the rate of the challenge's limit of 2, sooner.
# It must exceed 1, because pymedphys clips gamma to it.
MAX_GAMMA = 1.01
SEARCH_BYTES = 2**28

_searching = threading.Lock()  # Numba's fallback thread pool, which pymedphys uses, aborts if two threads enter it


@dataclass(frozen=True)
class GammaCriteria:
    """The defaults are the challenge's. The cutoff, and a global dose criterion, are relative to the prescription."""

    dose_percent: float = 1.0
    distance_mm: float = 1.0
    local: bool = True
    cutoff_percent: float = 10.0

    def __post_init__(self) -> None:
        for name in ("dose_percent", "distance_mm", "cutoff_percent"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"gamma {name}: expected a positive number, got {getattr(self, name)}")

    def __str__(self) -> str:
        kind = "local" if self.local else "global"
        return f"{kind} {self.dose_percent:g} %/{self.distance_mm:g} mm above {self.cutoff_percent:g} %"


def require_pymedphys() -> None:
    if find_spec("pymedphys") is None:
        raise InputError("gamma: pymedphys is not installed; install beam3r[evaluate], or pass --no-gamma")


def gamma_pass_percent(
    reference_zyx: np.ndarray, predicted_zyx: np.ndarray, grid: Grid, prescription_gy: float, criteria: GammaCriteria
) -> float:
    """The share of all reference voxels above the cutoff that pass."""
    scored, passed = gamma_passes(reference_zyx, predicted_zyx, grid, prescription_gy, criteria)
    return float(100 * np.count_nonzero(passed) / np.count_nonzero(scored)) if scored.any() else math.nan


def gamma_passes(
    reference_zyx: np.ndarray, predicted_zyx: np.ndarray, grid: Grid, prescription_gy: float, criteria: GammaCriteria
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the reference voxels above the cutoff, and of those that pass. One that finds no match fails."""
    require_pymedphys()
    import pymedphys

    scored = reference_zyx >= np.float64(criteria.cutoff_percent / 100 * prescription_gy)
    passed = np.zeros_like(scored)
    if not scored.any():
        return scored, passed
    spacing_zyx_mm = np.array(grid.spacing_xyz_mm[::-1])
    box = bounding_box(scored, np.ceil(MAX_GAMMA * criteria.distance_mm / spacing_zyx_mm).astype(int) + 1)
    reference, predicted = (dose[box].astype(float) for dose in (reference_zyx, predicted_zyx))
    # Distances do not depend on the grid's orientation, so the axes always ascend. A lone slice is searched in 2D.
    axes = tuple(np.arange(n) * step for n, step in zip(reference.shape, spacing_zyx_mm, strict=True) if n > 1)
    with _searching:
        gamma = pymedphys.gamma(
            axes,
            reference.squeeze(),
            axes,
            predicted.squeeze(),
            criteria.dose_percent,
            criteria.distance_mm,
            lower_percent_dose_cutoff=criteria.cutoff_percent,
            interp_fraction=10,
            max_gamma=MAX_GAMMA,
            local_gamma=criteria.local,
            global_normalisation=prescription_gy,
            skip_once_passed=True,
            ram_available=SEARCH_BYTES,
        )
    passed[box] = scored[box] & (gamma.reshape(reference.shape) <= 1)
    return scored, passed
