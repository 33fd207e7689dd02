"""Released energy for the CPU, in one pass."""

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.jit import array, float32, jit
from beam3r.kernels.sweep import GROUPS


@jit
def _exp(x: float) -> float:
    """A series, squared five times. The library's exponential would keep the loop from vectorising."""
    x = max(x, float32(-30)) * float32(1 / 32)
    tail = float32(1 / 6) + x * (float32(1 / 24) + x * (float32(1 / 120) + x * float32(1 / 720)))
    y = float32(1) + x * (float32(1) + x * (float32(0.5) + x * tail))
    for _ in range(5):
        y *= y
    return y


@jit
def _release(
    crossed: np.ndarray, aperture: np.ndarray, density: np.ndarray, spectrum: np.ndarray, out: np.ndarray
) -> None:
    hardened, interacting = np.empty_like(crossed[0]), np.empty_like(crossed[0])
    for d in range(len(crossed)):
        path, opening, rho = crossed[d], aperture[d], density[d]
        for n in range(len(path)):
            hardened[n] = path[n] * path[n] / (path[n] + float32(2))
            interacting[n] = opening[n] * rho[n]
        for c in range(len(spectrum)):
            (log_share, attenuation, hardening), target = spectrum[c], out[c, d]
            weight = interacting if c < GROUPS else opening
            for n in range(len(path)):
                target[n] = weight[n] * _exp(log_share - attenuation * path[n] + hardening * hardened[n])


def release_energy(crossed: Tensor, aperture: Tensor, density: Tensor, spectrum: Tensor) -> Tensor:
    out = torch.empty(len(spectrum), *crossed.shape)
    _release(*(array(v.flatten(1)) for v in (crossed, aperture, density)), array(spectrum), out.flatten(2).numpy())
    return out
