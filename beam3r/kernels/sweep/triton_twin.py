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

LINES, STEPS, CELLS = tl.constexpr(16), tl.constexpr(32), tl.constexpr(1024)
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
def _returned(weights: tl.tensor, channel: tl.constexpr, rho: tl.tensor) -> tl.tensor:
    """The share of a stream's flow that a channel of the state gets."""
    share = tl.load(weights + RETURN + channel)
    if channel < GROUPS:
        share += tl.load(weights + RETURN_PER_DENSITY + channel) * rho
    return share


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
                returned = _returned(weights, c, rho) * flow
                if c < GROUPS:
                    kept *= tl.load(keep + c)
                target = out + c * cells + cell
                tl.store(target, kept + tl.load(target, exists & (stream > 0), 0.0) + returned, exists)
            start += STEPS
        tl.debug_barrier()  # the next stream may give these cells to other threads
        stream += 1


@triton.jit(do_not_specialize=range(8))
def _adjoint_kernel(
    density: tl.tensor,
    streams: tl.tensor,
    wanted: tl.tensor,
    by_fed: tl.tensor,
    lines: tl.int32,
    length: tl.int32,
    stride: tl.int32,
    ups: tl.int32,
) -> None:
    """The gradient for what each cell feeds to one stream. It obeys the flow's recurrence, run the other way."""
    cells, stream = lines.to(tl.int64) * length, tl.program_id(1)
    weights = streams + stream * (LOSS + 1)
    entering = tl.zeros((LINES, 1), tl.float32)
    start = 0
    while start < length:
        cell, exists = _tile(start, stream >= ups, lines, length, stride)
        rho = tl.load(density + cell, exists, 0.0)
        by_flow = tl.zeros((LINES, STEPS), tl.float32)
        for c in tl.static_range(GROUPS + 1):
            by_flow += _returned(weights, c, rho) * tl.load(wanted + c * cells + cell, exists, 0.0)
        adjoint, entering = _carried(by_flow, rho, weights, entering)
        tl.store(by_fed + stream * cells + cell, adjoint, exists)
        start += STEPS


@triton.jit(do_not_specialize=range(12))
def _gradient_kernel(
    state: tl.tensor,
    density: tl.tensor,
    keep: tl.tensor,
    streams: tl.tensor,
    flows: tl.tensor,
    wanted: tl.tensor,
    by_fed: tl.tensor,
    by_state: tl.tensor,
    by_keep: tl.tensor,
    by_streams: tl.tensor,
    cells: tl.int32,
    stream_count: tl.int32,
) -> None:
    """A program writes the gradient of its own cells, and their shares of the weights'. Nothing is written twice."""
    program, volume = tl.program_id(0).to(tl.int64), cells.to(tl.int64)
    cell = program * CELLS + tl.arange(0, CELLS)
    exists = cell < cells
    rho = tl.load(density + cell, exists, 0.0)
    for c in tl.static_range(GROUPS + 1):
        by_out = tl.load(wanted + c * volume + cell, exists, 0.0)
        by_held = by_out
        if c < GROUPS:
            held = tl.load(state + c * volume + cell, exists, 0.0)
            by_held *= tl.load(keep + c)
            tl.store(by_keep + program * GROUPS + c, tl.sum(by_out * held))
        stream = 0
        while stream < stream_count:
            flow = tl.load(flows + stream * volume + cell, exists, 0.0)
            adjoint = tl.load(by_fed + stream * volume + cell, exists, 0.0)
            by_weights = by_streams + (program * stream_count + stream) * (LOSS + 1)
            tl.store(by_weights + RETURN + c, tl.sum(by_out * flow))
            if c < GROUPS:
                by_held += tl.load(streams + stream * (LOSS + 1) + FEED + c) * adjoint
                tl.store(by_weights + FEED + c, tl.sum(adjoint * held))
                tl.store(by_weights + RETURN_PER_DENSITY + c, tl.sum(by_out * flow * rho))
            else:  # once for each stream
                tl.store(by_weights + LOSS_PER_DENSITY, -tl.sum(adjoint * flow * rho))
                tl.store(by_weights + LOSS, -tl.sum(adjoint * flow))
            stream += 1
        tl.store(by_state + c * volume + cell, by_held, exists)


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: int, ups: int, saving: bool, *inputs: Tensor) -> Tensor:
        state, density, _, streams = inputs
        out = torch.empty_like(state)
        flows = state.new_empty(len(streams), *density.shape) if saving else out  # not written unless saving
        length, stride = density.shape[axis], math.prod(density.shape[axis + 1 :])
        lines = density.numel() // length
        ctx.programs, ctx.sizes, ctx.ups = triton.cdiv(lines, LINES.value), (lines, length, stride), ups
        with torch.cuda.device_of(out):
            _forward_kernel[(ctx.programs,)](*inputs, flows, out, *ctx.sizes, len(streams), ups, saving)
        if saving:
            ctx.save_for_backward(*inputs, flows)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        state, density, keep, streams, flows = saved = ctx.saved_tensors
        wanted = gradients[0].contiguous()
        blocks = triton.cdiv(density.numel(), CELLS.value)
        by_fed, by_state = torch.empty_like(flows), torch.empty_like(state)
        by_keep, by_streams = keep.new_empty(blocks, *keep.shape), streams.new_empty(blocks, *streams.shape)
        with torch.cuda.device_of(state):
            _adjoint_kernel[ctx.programs, len(streams)](density, streams, wanted, by_fed, *ctx.sizes, ctx.ups)
            _gradient_kernel[(blocks,)](
                *saved, wanted, by_fed, by_state, by_keep, by_streams, density.numel(), len(streams)
            )
        return None, None, None, by_state, None, by_keep.sum(0), by_streams.sum(0)


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int, ups: int) -> Tensor:
    inputs = [tensor.float().contiguous() for tensor in (state, density.detach(), keep, streams)]
    return _Sweep.apply(axis, ups, wants_gradient(*inputs), *inputs)
