"""Dose in structures. Each is measured at its own voxels, over the part of it that the dose's grid covers."""

import numpy as np

from beam3r.geometry.grid import Image
from beam3r.geometry.sampling import sample
from beam3r.io.label_maps import Structure


def voxel_doses_gy(structure: Structure, dose: Image) -> np.ndarray:
    """NaN beyond the dose's grid, where the dose is unknown."""
    return sample(dose, structure.grid, structure.voxels).astype(np.float64)


def covered(*doses_gy: np.ndarray) -> list[np.ndarray]:
    """Of several doses in one structure, the voxels that all of them cover."""
    known = ~np.isnan(doses_gy).any(0)
    return [voxels_gy[known] for voxels_gy in doses_gy]


def uncovered_percent(voxels_gy: np.ndarray) -> float:
    return float(100 * np.isnan(voxels_gy).mean())


def dose_to_volume_gy(voxels_gy: np.ndarray, volume_percent: float) -> float:
    """The dose that this share of the voxels reaches: D95 for 95."""
    return float(np.percentile(voxels_gy, 100 - volume_percent))
