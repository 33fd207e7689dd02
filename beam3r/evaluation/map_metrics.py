"""Scores of one dose map against its reference. docs/evaluation.md defines each."""

import math

import numpy as np
from scipy import ndimage

from beam3r.errors import InputError
from beam3r.evaluation.depth_dose import depth_dose, idd_distance
from beam3r.geometry.boxes import bounding_box
from beam3r.geometry.grid import Grid
from beam3r.plan.beams import Beam

Scores = dict[str, float]

TISSUE_HU = -950
HIGH_DOSE = 0.1  # of the peak
SMOOTHING_ZYX_VOXELS = {"proton": (0.0, 0.8, 0.8), "photon": (1.0, 1.0, 1.0)}
SMOOTHING_RADIUS_VOXELS = 4  # SciPy cuts the Gaussian off at four sigma


def tissue_mask(hu_zyx: np.ndarray) -> np.ndarray:
    """Everything but air, whose Monte Carlo dose is too noisy to judge by."""
    return hu_zyx > TISSUE_HU


def score_map(
    reference_zyx: np.ndarray,
    predicted_zyx: np.ndarray,
    grid: Grid,
    beam: Beam,
    tissue_zyx: np.ndarray | None = None,
    noise_zyx: np.ndarray | None = None,
    share_of_histories: float | None = None,
) -> Scores:
    """Score whole-grid arrays. A score that is undefined, as for a reference without dose, is NaN.

    Always gives the challenge's `beam_mae` and `idd`. A `tissue_mask` adds `tissue_idd` and `total`. With it, a sample
    of the reference's noise adds `net_rms`, `tissue_mae` and `noise_floor`, and the reference's share of the
    challenge's histories adds `projected_mae`.
    """
    for name, values in [
        ("reference", reference_zyx),
        ("predicted", predicted_zyx),
        ("tissue", tissue_zyx),
        ("noise", noise_zyx),
    ]:
        if values is not None and values.shape != grid.shape_zyx:
            raise InputError(f"{name}: expected shape {grid.shape_zyx}, got {values.shape}")
    if noise_zyx is not None and tissue_zyx is None:
        raise InputError("tissue: the noise-corrected scores need a tissue mask")

    def idd(reference: np.ndarray, predicted: np.ndarray) -> float:
        return idd_distance(*(depth_dose(dose, grid, beam.direction) for dose in (reference, predicted)))

    scores = {"beam_mae": beam_mae(reference_zyx, predicted_zyx), "idd": idd(reference_zyx, predicted_zyx)}
    if tissue_zyx is None:
        return scores
    reference, predicted = reference_zyx * tissue_zyx, predicted_zyx * tissue_zyx
    scores["tissue_idd"] = idd(reference, predicted)
    scores["total"] = total_ratio(reference_zyx, predicted_zyx, tissue_zyx)
    if noise_zyx is not None:
        sigma_zyx = SMOOTHING_ZYX_VOXELS[beam.particle]
        scores |= _net_of_noise(reference, predicted, tissue_zyx, noise_zyx, sigma_zyx)
        if share_of_histories is not None:
            own_squared = np.maximum(scores["tissue_mae"] ** 2 - scores["noise_floor"] ** 2, 0)
            scores["projected_mae"] = math.sqrt(own_squared + scores["noise_floor"] ** 2 * share_of_histories)
    return scores


def beam_mae(reference_zyx: np.ndarray, predicted_zyx: np.ndarray) -> float:
    """Mean absolute error where the reference reaches a tenth of its peak, over that peak."""
    peak = np.float64(reference_zyx.max())
    if peak <= 0:
        return math.nan
    high = reference_zyx >= HIGH_DOSE * peak
    return float(np.abs(predicted_zyx[high].astype(float) - reference_zyx[high]).mean() / peak)


def total_ratio(reference_zyx: np.ndarray, predicted_zyx: np.ndarray, tissue_zyx: np.ndarray) -> float:
    """Predicted over reference dose, summed over tissue."""
    reference, predicted = (float((dose * tissue_zyx).sum(dtype=np.float64)) for dose in (reference_zyx, predicted_zyx))
    return predicted / reference if reference > 0 else math.nan


def _net_of_noise(
    reference: np.ndarray, predicted: np.ndarray, tissue: np.ndarray, noise: np.ndarray, sigma_zyx: tuple[float, ...]
) -> Scores:
    """The peak and the scored voxels come from the smoothed reference, so that its noise does not choose them."""

    def smoothed_around(threshold: float) -> tuple[tuple[slice, ...], np.ndarray]:
        # Smoothing is a local mean, so it cannot reach the threshold further than one radius from a voxel that does.
        box = bounding_box(reference >= threshold, 2 * SMOOTHING_RADIUS_VOXELS)
        weight = ndimage.gaussian_filter(tissue[box].astype(float), sigma_zyx).clip(1e-6)
        return box, tissue[box] * ndimage.gaussian_filter(reference[box].astype(float), sigma_zyx) / weight

    hottest = reference.max()
    if hottest <= 0:
        return dict.fromkeys(("net_rms", "tissue_mae", "noise_floor"), math.nan)
    first_box, first = smoothed_around(hottest)
    least_peak = first[reference[first_box] == hottest].max()
    box, smooth = smoothed_around(HIGH_DOSE * least_peak)
    peak = smooth.max()
    high = smooth >= HIGH_DOSE * peak
    residual = (predicted[box][high].astype(float) - reference[box][high]) / peak
    sample = noise[box][high].astype(float) / peak
    return {
        "net_rms": math.sqrt(max(np.mean(residual**2) - np.mean(sample**2), 0)),
        "tissue_mae": float(np.abs(residual).mean()),
        "noise_floor": float(np.abs(sample).mean()),
    }
