"""Electron streams for the CPU, a plane at a time so that the work stays in the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from beam3r.kernels.dispatch import wants_gradient
from beam3r.kernels.jit import array, float32, jit, uint64
from beam3r.kernels.sweep.definition import STREAMS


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
def _flow(state: np.ndarray, d: int, rho: np.ndarray, weights: np.ndarray, flow: np.ndarray, gate: np.ndarray) -> None:
    f0, f1, f2, loss_per_density, loss = weights[0], weights[1], weights[2], weights[10], weights[11]
    s0, s1, s2 = state[0, d], state[1, d], state[2, d]
    for n in range(len(flow)):
        flow[n] = f0 * s0[n] + f1 * s1[n] + f2 * s2[n]
        gate[n] = float32(1) / (float32(1) + loss + rho[n] * loss_per_density)


@jit
def _forward(
    state: np.ndarray,
    density: np.ndarray,
    keep: np.ndarray,
    streams: np.ndarray,
    layout: tuple[int, int, int],
    flows: tuple[np.ndarray, ...],
) -> None:
    """In place, on flattened planes, for four streams. Each flow has either every plane, or one as scratch."""
    (planes, cells), (slices, axis, ups) = density.shape, layout
    gate, before = np.empty(cells, np.float32), np.zeros((STREAMS, cells), np.float32)
    ahead = ups if axis == 0 else STREAMS  # streams from this one on run against the planes' order, so go first
    for d in range(planes - 1, -1, -1):
        for s in range(ahead, STREAMS):
            if streams[s].any():
                _flow(state, d, density[d], streams[s], flows[s][d], gate)
                _recur(flows[s][d], gate, before[s], slices, axis, True)
    for d in range(planes):
        rho = density[d]
        for s in range(ahead):
            flow = flows[s][d % len(flows[s])]
            _flow(state, d, rho, streams[s], flow, gate)
            _recur(flow, gate, before[s], slices, axis, s >= ups)
        f0, f1 = flows[0][d % len(flows[0])], flows[1][d % len(flows[1])]
        f2, f3 = flows[2][d % len(flows[2])], flows[3][d % len(flows[3])]
        for c in range(3):
            (a0, a1, a2, a3), (b0, b1, b2, b3) = streams[:, 3 + c], streams[:, 6 + c]
            target, kept = state[c, d], keep[c]
            for n in range(cells):
                collided = a0 * f0[n] + a1 * f1[n] + a2 * f2[n] + a3 * f3[n]
                target[n] = kept * target[n] + rho[n] * collided + b0 * f0[n] + b1 * f1[n] + b2 * f2[n] + b3 * f3[n]
        (b0, b1, b2, b3), target = streams[:, 9], state[3, d]
        for n in range(cells):
            target[n] += b0 * f0[n] + b1 * f1[n] + b2 * f2[n] + b3 * f3[n]


@jit
def _dots(first: np.ndarray, second: np.ndarray, density: np.ndarray) -> tuple[float, float]:
    """The sum of first x second, with and without the density as a weight."""
    weighted = plain = float32(0)
    for n in range(len(first)):
        weighted += first[n] * second[n] * density[n]
        plain += first[n] * second[n]
    return weighted, plain


@jit
def _backward(
    state: np.ndarray,
    density: np.ndarray,
    streams: np.ndarray,
    layout: tuple[int, int, int],
    flows: tuple[np.ndarray, ...],
    wanted: np.ndarray,
    state_gradient: np.ndarray,
) -> np.ndarray:
    """The adjoint of a flow obeys the same recurrence, run the other way."""
    (planes, cells), (slices, axis, ups) = density.shape, layout
    gate, adjoint = np.empty(cells, np.float32), np.empty(cells, np.float32)
    before, gradient = np.zeros((len(streams), cells), np.float32), np.zeros(streams.shape)
    for step in range(planes):
        for s in range(len(streams)):
            d = planes - 1 - step if axis == 0 and s < ups else step
            a0, a1, a2, b0, b1, b2, to_dose, loss_per_density, loss = streams[s, 3:]
            g0, g1, g2, g3, rho, flow = wanted[0, d], wanted[1, d], wanted[2, d], wanted[3, d], density[d], flows[s][d]
            for n in range(cells):
                plain = b0 * g0[n] + b1 * g1[n] + b2 * g2[n] + to_dose * g3[n]
                adjoint[n] = plain + rho[n] * (a0 * g0[n] + a1 * g1[n] + a2 * g2[n])
            for n in range(cells):
                gate[n] = float32(1) / (float32(1) + loss + rho[n] * loss_per_density)
            _recur(adjoint, gate, before[s], slices, axis, s < ups)
            for c in range(3):
                source, target, feed, total = state[c, d], state_gradient[c, d], streams[s, c], float32(0)
                for n in range(cells):
                    total += adjoint[n] * source[n]
                    target[n] += adjoint[n] * feed
                weighted, plain = _dots(wanted[c, d], flow, rho)
                gradient[s, c] += total
                gradient[s, 3 + c] += weighted
                gradient[s, 6 + c] += plain
            gradient[s, 9] += _dots(g3, flow, rho)[1]
            weighted, plain = _dots(adjoint, flow, rho)
            gradient[s, 10] -= weighted
            gradient[s, 11] -= plain
    return gradient


def _planes(*tensors: Tensor) -> list[np.ndarray]:
    return [array(tensor.flatten(-2)) for tensor in tensors]


def _run(state: Tensor, others: Sequence[Tensor], layout: tuple[int, int, int], save: bool) -> list[Tensor]:
    """Update `state`, and return the flows. Missing streams are filled in with ones that carry nothing."""
    (density, keep, streams), (_, axis, ups) = others, layout
    whole = [save or (axis == 0 and s >= ups) for s in range(len(streams))]
    flows = [torch.empty(len(density) if every else 1, *density.shape[1:]) for every in whole]
    flows += [torch.zeros(1, *density.shape[1:])] * (STREAMS - len(streams))
    padded = functional.pad(streams, (0, 0, 0, STREAMS - len(streams)))
    _forward(*_planes(state, density), array(keep), array(padded), layout, tuple(_planes(*flows)))
    return flows


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: tuple[int, int, int], *tensors: Tensor) -> Tensor:
        out = tensors[0].clone(memory_format=torch.contiguous_format)
        ctx.save_for_backward(*tensors, *_run(out, tensors[1:], layout, save=True))
        ctx.layout = layout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        state, density, keep, streams, *flows = ctx.saved_tensors
        wanted = gradients[0].contiguous()
        by_state = torch.cat([keep, keep.new_ones(1)])[:, None, None, None] * wanted
        by_stream = _backward(
            *_planes(state, density), array(streams), ctx.layout, tuple(_planes(*flows)), *_planes(wanted, by_state)
        )
        by_keep = torch.stack([wanted[c].flatten() @ state[c].flatten() for c in range(len(keep))])
        return None, by_state, None, by_keep, torch.from_numpy(by_stream).float()


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int, ups: int) -> Tensor:
    layout = density.shape[2], axis, ups
    if wants_gradient(state, keep, streams):
        return _Sweep.apply(layout, state, density, keep, streams)
    state = state.contiguous()
    _run(state, (density, keep, streams), layout, save=False)
    return state
