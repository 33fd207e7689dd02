"""Straight proton rays for GPUs. A program takes a few rays from the source outwards."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beam3r.kernels.rays import definition as plain

PLANES, RAYS = tl.constexpr(16), tl.constexpr(32)
STOPPING, WET, SCATTERING = tl.constexpr(plain.STOPPING), tl.constexpr(plain.WET), tl.constexpr(plain.SCATTERING)
WEIGHT, RESIDUAL = tl.constexpr(plain.WEIGHT), tl.constexpr(plain.RESIDUAL)
LEAST_RESIDUAL_MM = tl.constexpr(plain.LEAST_RESIDUAL_MM)


@triton.jit
def _entry(position: tl.tensor, entries: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position + 0.5, 0.0), entries - 1.0).to(tl.int32)


@triton.jit(do_not_specialize=range(13))  # every argument, so that new sizes compile nothing
def _trace_kernel(
    stopping: tl.tensor,
    entering: tl.tensor,
    by_wet: tl.tensor,
    by_stopping: tl.tensor,
    out: tl.tensor,
    planes: tl.int32,
    rays: tl.int32,
    wet_entries: tl.int32,
    stopping_entries: tl.int32,
    step_mm: tl.float32,
    upstream_mm: tl.float32,
    entries_per_mm: tl.float32,
    entries_per_stopping: tl.float32,
) -> None:
    ray = tl.program_id(0) * RAYS + tl.arange(0, RAYS)[None, :]
    fluence, cells = tl.load(entering + ray, ray < rays, 0.0), planes.to(tl.int64) * rays
    before = tl.zeros((1, RAYS), tl.float32)
    start = 0
    while start < planes:
        plane = start + tl.arange(0, PLANES)[:, None]
        cell, exists = plane.to(tl.int64) * rays + ray, (plane < planes) & (ray < rays)
        here = tl.load(stopping + cell, exists, 0.0)
        wet_mm = (before + tl.cumsum(here, 0) - here / 2) * step_mm + upstream_mm
        before += tl.sum(here, 0, keep_dims=True)
        entry = by_wet + _entry(wet_mm * entries_per_mm, wet_entries)
        tissue = tl.load(by_stopping + _entry(here * entries_per_stopping, stopping_entries)) * tl.maximum(here, 0.0)
        residual_mm = tl.load(entry)
        tl.store(out + STOPPING * cells + cell, here, exists)
        tl.store(out + WET * cells + cell, wet_mm, exists)
        tl.store(out + SCATTERING * cells + cell, tl.load(entry + wet_entries) * tissue, exists)
        tl.store(out + WEIGHT * cells + cell, (residual_mm + LEAST_RESIDUAL_MM) * fluence, exists)
        tl.store(out + RESIDUAL * cells + cell, residual_mm, exists)
        start += PLANES


def trace_rays(stopping: Tensor, entering: Tensor, by_wet: Tensor, by_stopping: Tensor, *scalars: float) -> Tensor:
    inputs = [tensor.float().contiguous() for tensor in (stopping, entering, by_wet, by_stopping)]
    out = inputs[0].new_empty(plain.RESIDUAL + 1, *stopping.shape)
    sizes = len(stopping), entering.numel(), by_wet.shape[1], len(by_stopping)
    with torch.cuda.device_of(out):
        _trace_kernel[(triton.cdiv(entering.numel(), RAYS.value),)](*inputs, out, *sizes, *map(float, scalars))
    return out
