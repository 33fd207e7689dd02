"""Straight proton rays for the CPU, in one pass."""

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.jit import array, float32, jit, uint32
from beam3r.kernels.rays.definition import LEAST_RESIDUAL_MM, RESIDUAL, SCATTERING, STOPPING, WEIGHT, WET


@jit
def _entry(position: float, entries: int) -> int:
    return uint32(min(max(position + float32(0.5), float32(0)), float32(entries - 1)))


@jit
def _trace(
    stopping: np.ndarray,
    entering: np.ndarray,
    by_wet: np.ndarray,
    by_stopping: np.ndarray,
    scalars: np.ndarray,
    out: np.ndarray,
) -> None:
    step_mm, upstream_mm, entries_per_mm, entries_per_stopping = scalars
    before = np.zeros_like(entering)
    for d in range(len(stopping)):
        for n in range(len(entering)):
            here = stopping[d, n]
            wet_mm = (before[n] + float32(0.5) * here) * step_mm + upstream_mm
            before[n] += here
            entry = _entry(wet_mm * entries_per_mm, by_wet.shape[1])
            tissue = by_stopping[_entry(here * entries_per_stopping, len(by_stopping))] * max(here, float32(0))
            out[STOPPING, d, n], out[WET, d, n], out[RESIDUAL, d, n] = here, wet_mm, by_wet[0, entry]
            out[SCATTERING, d, n] = by_wet[1, entry] * tissue
            out[WEIGHT, d, n] = (by_wet[0, entry] + float32(LEAST_RESIDUAL_MM)) * entering[n]


def trace_rays(stopping: Tensor, entering: Tensor, by_wet: Tensor, by_stopping: Tensor, *scalars: float) -> Tensor:
    out = torch.empty(RESIDUAL + 1, *stopping.shape)
    inputs = map(array, (stopping.flatten(1), entering.flatten(), by_wet, by_stopping))
    _trace(*inputs, np.array(scalars, np.float32), out.flatten(2).numpy())
    return out
