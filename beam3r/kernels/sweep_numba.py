"""Electron streams for the CPU, a plane at a time so that the work stays in the cache."""

from typing import Any

import numpy as np
import torch
from numba import float32, uint64
from torch import Tensor

from beam3r.kernels.dispatch import wants_gradient
from beam3r.kernels.jit import array, jit


@jit
def _recur(flow: np.ndarray, gate: np.ndarray, before: np.ndarray, slices: int, axis: int, down: bool) -> None:
    """flow = (flow of the cell before + flow) x gate, in one flattened plane. `before` is the previous plane."""
    rows = len(flow) // slices
    if axis == 0:
        for n in range(len(flow)):
            before[n] = flow[n] = (before[n] + flow[n]) * gate[n]
    elif axis == 1:
        before[:slices] = 0
        for step in range(rows):
            start = uint64((rows - 1 - step if down else step) * slices)
            for k in range(uint64(slices)):
                before[k] = flow[start + k] = (before[k] + flow[start + k]) * gate[start + k]
    else:
        # Rows are independent, so four at a time hide each other's latency.
        for row in range(0, rows, 4):
            f0 = f1 = f2 = f3 = float32(0)
            r0, r1 = uint64(row * slices), uint64(min(row + 1, rows - 1) * slices)
            r2, r3 = uint64(min(row + 2, rows - 1) * slices), uint64(min(row + 3, rows - 1) * slices)
            for step in range(slices):
                k = uint64(slices - 1 - step if down else step)
                f0, f1 = (f0 + flow[r0 + k]) * gate[r0 + k], (f1 + flow[r1 + k]) * gate[r1 + k]
                f2, f3 = (f2 + flow[r2 + k]) * gate[r2 + k], (f3 + flow[r3 + k]) * gate[r3 + k]
                flow[r0 + k], flow[r1 + k], flow[r2 + k], flow[r3 + k] = f0, f1, f2, f3


@jit
def _add(out: np.ndarray, weight: float, values: np.ndarray) -> None:
    for n in range(len(out)):
        out[n] += weight * values[n]


@jit
def _forward(
    state: np.ndarray,
    density: np.ndarray,
    keep: np.ndarray,
    streams: np.ndarray,
    slices: int,
    axis: int,
    out: np.ndarray,
    flows: np.ndarray,
) -> None:
    """Planes are flattened. `flows` has either every plane, for the backward pass, or one as scratch."""
    planes, cells = density.shape
    gate, before = np.empty(cells, np.float32), np.zeros((len(streams), cells), np.float32)
    started = np.zeros(planes, np.bool_)
    for step in range(planes):
        for s in range(len(streams)):
            d = planes - 1 - step if axis == 0 and s % 2 else step
            a0, a1, a2, b0, b1, b2, r0, r1, r2, loss_per_density, loss = streams[s]
            s0, s1, s2, rho, flow = state[0, d], state[1, d], state[2, d], density[d], flows[s, d % flows.shape[1]]
            for n in range(cells):
                flow[n] = (rho[n] * a0 + b0) * s0[n] + (rho[n] * a1 + b1) * s1[n] + (rho[n] * a2 + b2) * s2[n]
                gate[n] = float32(1) / (float32(1) + loss + rho[n] * loss_per_density)
            _recur(flow, gate, before[s], slices, axis, s % 2 == 1)
            for c, returned in enumerate((r0, r1, r2)):
                if started[d]:
                    _add(out[c, d], returned, flow)
                else:
                    target, source, kept = out[c, d], state[c, d], keep[c]
                    for n in range(cells):
                        target[n] = kept * source[n] + returned * flow[n]
            started[d] = True


@jit
def _backward(
    state: np.ndarray,
    density: np.ndarray,
    streams: np.ndarray,
    slices: int,
    axis: int,
    flows: np.ndarray,
    wanted: np.ndarray,
    state_gradient: np.ndarray,
) -> np.ndarray:
    """The adjoint of a flow obeys the same recurrence, run the other way."""
    planes, cells = density.shape
    gate, adjoint = np.empty(cells, np.float32), np.empty(cells, np.float32)
    before, gradient = np.zeros((len(streams), cells), np.float32), np.zeros(streams.shape)
    for step in range(planes):
        for s in range(len(streams)):
            d = planes - 1 - step if axis == 0 and s % 2 == 0 else step
            r0, r1, r2, loss_per_density, loss = streams[s, 6:]
            g0, g1, g2, rho, flow = wanted[0, d], wanted[1, d], wanted[2, d], density[d], flows[s, d]
            for n in range(cells):
                adjoint[n] = r0 * g0[n] + r1 * g1[n] + r2 * g2[n]
                gate[n] = float32(1) / (float32(1) + loss + rho[n] * loss_per_density)
            _recur(adjoint, gate, before[s], slices, axis, s % 2 == 0)
            for c in range(3):
                source, upstream, target = state[c, d], wanted[c, d], state_gradient[c, d]
                a, b = streams[s, c], streams[s, 3 + c]
                per_density = plain = returned = float32(0)
                for n in range(cells):
                    per_density += adjoint[n] * source[n] * rho[n]
                    plain += adjoint[n] * source[n]
                    returned += upstream[n] * flow[n]
                    target[n] += adjoint[n] * (rho[n] * a + b)
                gradient[s, c] += per_density
                gradient[s, 3 + c] += plain
                gradient[s, 6 + c] += returned
            per_density = plain = float32(0)
            for n in range(cells):
                per_density += adjoint[n] * flow[n] * rho[n]
                plain += adjoint[n] * flow[n]
            gradient[s, 9] -= per_density
            gradient[s, 10] -= plain
    return gradient


def _planes(tensor: Tensor) -> np.ndarray:
    return array(tensor.flatten(-2))


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int, save: bool
    ) -> Tensor:
        planes, rows, slices = density.shape
        out, flows = torch.empty(state.shape), torch.empty(len(streams), planes if save else 1, rows, slices)
        _forward(
            *map(_planes, (state, density)), array(keep), array(streams), slices, axis, *map(_planes, (out, flows))
        )
        ctx.save_for_backward(state, density, keep, streams, flows)
        ctx.axis = axis
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        state, density, keep, streams, flows = ctx.saved_tensors
        wanted = gradients[0].contiguous()
        state_gradient = keep[:, None, None, None] * wanted
        stream_gradient = _backward(
            *map(_planes, (state, density)),
            array(streams),
            density.shape[2],
            ctx.axis,
            *map(_planes, (flows, wanted, state_gradient)),
        )
        keep_gradient = torch.stack([g.flatten() @ s.flatten() for g, s in zip(wanted, state, strict=True)])
        return state_gradient, None, keep_gradient, torch.from_numpy(stream_gradient).float(), None, None


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int) -> Tensor:
    return _Sweep.apply(state, density, keep, streams, axis, wants_gradient(state, keep, streams))
