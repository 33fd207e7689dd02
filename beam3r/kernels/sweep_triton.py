"""Electron streams for GPUs. A program owns a few lines along the axis, and scans each stream over them in tiles."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from beam3r.kernels import sweep as plain
from beam3r.kernels.dispatch import wants_gradient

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


@triton.jit(do_not_specialize=range(10))  # every argument, so that new sizes compile nothing
def _sweep_kernel(
    state: tl.tensor,
    density: tl.tensor,
    keep: tl.tensor,
    streams: tl.tensor,
    out: tl.tensor,
    lines: tl.int32,
    length: tl.int32,
    stride: tl.int32,
    stream_count: tl.int32,
    ups: tl.int32,
) -> None:
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    place = tl.arange(0, STEPS)[None, :]
    line_start, cells = line // stride * length * stride + line % stride, lines.to(tl.int64) * length
    stream = 0
    while stream < stream_count:
        weights = streams + stream * (LOSS + 1)
        entering = tl.zeros((LINES, 1), tl.float32)
        start = 0
        while start < length:
            step = start + place
            cell = line_start + tl.where(stream < ups, step, length - 1 - step).to(tl.int64) * stride
            exists = (line < lines) & (step < length)
            rho = tl.load(density + cell, exists, 0.0)
            fed = tl.zeros((LINES, STEPS), tl.float32)
            for c in tl.static_range(GROUPS):
                fed += tl.load(weights + FEED + c) * tl.load(state + c * cells + cell, exists, 0.0)
            gate = 1 / (1 + rho * tl.load(weights + LOSS_PER_DENSITY) + tl.load(weights + LOSS))
            passing, flow = tl.associative_scan((gate, fed * gate), 1, _chain)
            flow += passing * entering
            entering = tl.sum(tl.where(place == STEPS - 1, flow, 0.0), 1, keep_dims=True)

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


def sweep_streams(state: Tensor, density: Tensor, keep: Tensor, streams: Tensor, axis: int, ups: int) -> Tensor:
    if wants_gradient(state, keep, streams):
        return plain.sweep_streams(state, density, keep, streams, axis, ups)
    inputs = [tensor.float().contiguous() for tensor in (state, density, keep, streams)]
    out = inputs[0].new_empty(state.shape)
    length, stride = density.shape[axis], math.prod(density.shape[axis + 1 :])
    lines = density.numel() // length
    with torch.cuda.device_of(out):
        _sweep_kernel[(triton.cdiv(lines, LINES.value),)](*inputs, out, lines, length, stride, len(streams), ups)
    return out
