"""Multiple Coulomb scattering of a proton pencil: how wide it grows, and a bundle of typical paths."""

from functools import cache

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from beam3r.kernels.paths import interpolate
from beam3r.kernels.transfer import upload

MODES = 4  # of the random walk in angle; the rest hardly move a proton
KNOTS = 64


def displacement_variance(power_rad2_per_mm: Tensor, step_mm: float) -> Tensor:
    """Fermi-Eyges: the variance in mm2 at the middle of each cell, from scattering powers along the first axis."""
    moments = power_rad2_per_mm.cumsum(0).cumsum(0).cumsum(0)  # weights (n + 1)(n + 2) / 2, n cells on
    variance = torch.zeros_like(moments)
    variance[1:] = moments[:-1]
    variance[2:] += moments[:-2]  # n(n + 1) / 2 + (n - 1)n / 2 is n squared
    return variance * step_mm**3


@cache
def _walks(paths: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Brownian paths (knot, path, axis) over unit time, and each one's starting place within its cell.

    Sobol points spread the leading modes evenly. Half of the paths mirror the others, and the modes are whitened,
    so the bundle has exactly the right mean and variance.
    """
    uniform = stats.qmc.Sobol(2 * MODES + 2, seed=7).random(paths // 2)
    uniform = (uniform.argsort(0).argsort(0) + 0.5) / len(uniform)
    normal = special.ndtri(np.delete(uniform, [2, 3], axis=1))
    normal = np.linalg.solve(np.linalg.cholesky(normal.T @ normal / len(normal)), normal.T).T
    frequency = np.pi * (np.arange(MODES) + 0.5)
    modes = 2**0.5 * np.sin(np.linspace(0, 1, KNOTS)[:, None] * frequency) / frequency
    walks, offsets = np.einsum("km,pma->kpa", modes, normal.reshape(-1, MODES, 2)), uniform[:, 2:4] - 0.5
    with torch.inference_mode(False):  # training may use them later
        return upload(np.concatenate([walks, -walks], axis=1), device), upload(np.r_[offsets, -offsets], device)


def path_shifts(power_rad2_per_mm: Tensor, steps_mm: tuple[float, float, float], paths: int) -> Tensor:
    """Whole-node displacements (path, depth, height or slice) of paths with this scattering power in each plane."""
    walks, offsets = _walks(paths, power_rad2_per_mm.device)
    angle_variance = (power_rad2_per_mm.cumsum(0) - power_rad2_per_mm / 2) * steps_mm[0]
    total = angle_variance[-1] + 1e-12
    # Early kicks move a proton most, but the last millimetres hold most of the variance. Cutting the walk's time
    # to what matters keeps the few modes where they count.
    lever = torch.arange(len(angle_variance), 0, -1, device=total.device) ** 2 * power_rad2_per_mm
    horizon = torch.minimum(total, 3 * (lever * angle_variance).sum() / (lever.sum() + 1e-12) + 1e-12)
    angles = interpolate(walks, (angle_variance / horizon * (KNOTS - 1))) * horizon.sqrt()
    nodes = (angles.cumsum(0) - angles / 2) * upload(np.divide(steps_mm[0], steps_mm[1:]), total.device)
    return (nodes + offsets).round().int().transpose(0, 1).contiguous()
