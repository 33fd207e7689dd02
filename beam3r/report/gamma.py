"""Where gamma passes, searched as `beam3r evaluate` searches for its pass rate."""

import numpy as np

from beam3r.evaluation.boxes import bounding_box
from beam3r.evaluation.gamma import MAX_GAMMA, SEARCH_BYTES, GammaCriteria, require_pymedphys
from beam3r.geometry.grid import Grid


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
