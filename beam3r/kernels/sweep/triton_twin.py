"""Electron streams for GPUs. A program owns a few lines along the axis, and scans each stream over them in tiles."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from beam3r.kernels.dispatch import wants_gradient
from beam3r.kernels.sweep import definition as plain

LINES, STEPS = tl.constexpr(16), tl.constexpr(32)
# A kernel can read only constants of this type.
GROUPS, FEED = tl.constexpr(plain.GROUPS), tl.constexpr(plain.FEED.start)
RETURN_PER_DENSITY, RETURN = tl.constexpr(plain.RETURN_PER_DENSITY.start), tl.constexpr(plain.RETURN.start)
LOSS_PER_DENSITY, LOSS = tl.constexpr(plain.LOSS_PER_DENSITY), tl.constexpr(plain.LOSS)


@triton.jit
def _chain(
    gate: tl.tensor, flow: tl.tensor, later_gate: tl.tensor, later_flow: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Two stretches of a line as one: the share of an entering flow that passes, and the flow fed on the way."""
    return gate * later_gate, flow * later_gate + later_flow


@triton.jit
def _carried(fed: tl.tensor, rho: tl.tensor, weights: tl.tensor, entering: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A stream's flow through a tile, and the flow that enters the next."""
    gate = 1 / (1 + rho * tl.load(weights + LOSS_PER_DENSITY) + tl.load(weights + LOSS))
    passing, flow = tl.associative_scan((gate, fed * gate), 1, _chain)
    flow += passing * entering
    return flow, tl.sum(tl.where(tl.arange(0, STEPS)[None, :] == STEPS - 1, flow, 0.0), 1, keep_dims=True)


@triton.jit
def _tile(
    start: tl.tensor, up: tl.tensor, lines: tl.tensor, length: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The cells of this program's lines from `start` steps on, up or down the axis, and which of them exist."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    step = start + tl.arange(0, STEPS)[None, :]
    along = tl.where(up, step, length - 1 - step).to(tl.int64)
    return line // stride * length * stride + line % stride + along * stride, (line < lines) & (step < length)


@triton.jit(do_not_specialize=range(11))  # every argument, so that new sizes compile nothing
def _forward_kernel(
    state: tl.tensor,
    density: tl.tensor,
    keep: tl.tensor,
    streams: tl.tensor,
    flows: tl.tensor,
    out: tl.tensor,
    lines: tl.int32,
    length: tl.int32,
    stride: tl.int32,
    stream_count: tl.int32,
    ups: tl.int32,
    saving: tl.constexpr,
) -> None:
    cells = lines.to(tl.int64) * length
    stream = 0
    while stream < stream_count:
        weights = streams + stream * (LOSS + 1)
        entering = tl.zeros((LINES, 1), tl.float32)
        start = 0
        while start < length:
            cell, exists = _tile(start, stream < ups, lines, length, stride)
            rho = tl.load(density + cell, exists, 0.0)
            fed = tl.zeros((LINES, STEPS), tl.float32)
            for c in tl.static_range(GROUPS):
                fed += tl.load(weights + FEED + c) * tl.load(state + c * cells + cell, exists, 0.0)
            flow, entering = _carried(fed, rho, weights, entering)
            if saving:
                tl.store(flows + stream * cells + cell, flow, exists)

            for c in tl.static_range(GROUPS + 1):
                kept = tl.load(state + c * cells + cell, exists & (stream == 0), 0.0)
                returned = tl.load(weights + RETURN + c) * flow
                if c < GROUPS:
                    kept *= tl.load(keep + c)
                    returned += tl.load(weights + RETURN_PER_DENSITY + c) * rho * flow
                target = out + c * cells + cell
                tl.store(target, kept + tl.load(target, exists & (stream > 0), 0.0) + returned, exists)
            start += STEPS
        tl.debug_barrier()  # the next stream may give these cells to other threads
        stream += 1


@triton.jit
def _by_channel(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2), 1)


@triton.jit(do_not_specialize=range(12))
def _backward_kernel(
    state: tl.tensor,
    density: tl.tensor,
    streams: tl.tensor,
    flows: tl.tensor,
    wanted: tl.tensor,
    by_state: tl.tensor,
    by_streams: tl.tensor,
    lines: tl.int32,
    length: tl.int32,
    stride: tl.int32,
    stream_count: tl.int32,
    ups: tl.int32,
) -> None:
    """The adjoint of a flow obeys the same recurrence, run the other way.

    A program adds only to its own lines of `by_state`, and writes its own share (stream, weight) of `by_streams`.
    """
    cells, channel = lines.to(tl.int64) * length, tl.arange(0, GROUPS + 1)
    c = channel[:, None, None]
    stream = 0
    while stream < stream_count:
        weights = streams + stream * (LOSS + 1)
        feed, returned = tl.load(weights + FEED + c, c < GROUPS, 0.0), tl.load(weights + RETURN + c)
        returned_per_density = tl.load(weights + RETURN_PER_DENSITY + c, c < GROUPS, 0.0)
        # Summed cell by cell, so that threads exchange their sums only once for each stream.
        by_feed = tl.zeros((GROUPS + 1, LINES, STEPS), tl.float32)
        by_return, by_return_per_density = tl.zeros_like(by_feed), tl.zeros_like(by_feed)
        by_loss, by_loss_per_density = tl.zeros((LINES, STEPS), tl.float32), tl.zeros((LINES, STEPS), tl.float32)
        entering = tl.zeros((LINES, 1), tl.float32)
        start = 0
        while start < length:
            cell, exists = _tile(start, stream >= ups, lines, length, stride)
            rho, flow = tl.load(density + cell, exists, 0.0), tl.load(flows + stream * cells + cell, exists, 0.0)
            place, in_groups = c * cells + cell, exists & (c < GROUPS)
            by_out = tl.load(wanted + place, exists, 0.0)
            by_flow = tl.sum((returned_per_density * rho + returned) * by_out, 0)
            by_fed, entering = _carried(by_flow, rho, weights, entering)

            tl.store(by_state + place, tl.load(by_state + place, in_groups, 0.0) + feed * by_fed, in_groups)
            by_feed += by_fed * tl.load(state + place, in_groups, 0.0)
            by_return += by_out * flow
            by_return_per_density += by_out * (flow * rho)
            by_loss -= by_fed * flow
            by_loss_per_density -= by_fed * (flow * rho)
            start += STEPS

        by_weights = by_streams + (tl.program_id(0).to(tl.int64) * stream_count + stream) * (LOSS + 1)
        tl.store(by_weights + FEED + channel, _by_channel(by_feed), channel < GROUPS)
        tl.store(by_weights + RETURN_PER_DENSITY + channel, _by_channel(by_return_per_density), channel < GROUPS)
        tl.store(by_weights + RETURN + channel, _by_channel(by_return))
        tl.store(by_weights + LOSS_PER_DENSITY, tl.sum(by_loss_per_density))
        tl.store(by_weights + LOSS, tl.sum(by_loss))
        tl.debug_barrier()  # the next stream may give these cells to other threads
        stream += 1


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: int, ups: int, saving: bool, *inputs: Tensor) -> Tensor:
        state, density, _, streams = inputs
        out = torch.empty_like(state)
        flows = state.new_empty(len(streams), *density.shape) if saving else out  # not written unless saving
        length, stride = density.shape[axis], math.prod(density.shape[axis + 1 :])
        lines = density.numel() // length
        ctx.programs, ctx.sizes = triton.cdiv(lines, LINES.value), (lines, length, stride, len(streams), ups)
        with torch.cuda.device_of(out):
            _forward_kernel[(ctx.programs,)](*inputs, flows, out, *ctx.sizes, saving)
        if saving:
            ctx.save_for_backward(*inputs, flows)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (state, density, keep, streams, flows), wanted = ctx.saved_tensors, gradients[0].contiguous()
        by_state, by_keep = plain.gradients_of_kept(state, keep, wanted)
        by_streams = streams.new_empty(ctx.programs, *streams.shape)
        with torch.cuda.device_of(state):
            _backward_kernel[(ctx.programs,)](state, density, streams, flows, wanted, by_state, by_streams, *ctx.sizes)
        return None, None, None, by_state, None, by_keep, by_streams.sum(0)


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int, ups: int) -> Tensor:
    inputs = [tensor.float().contiguous() for tensor in (state, density.detach(), keep, streams)]
    return _Sweep.apply(axis, ups, wants_gradient(*inputs), *inputs)
