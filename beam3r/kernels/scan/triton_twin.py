"""The Mamba-3 scan for GPUs. A program keeps a few rows of one head's state in registers along a sequence."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from beam3r.kernels.scan.definition import ScanInputs

ROWS, PI = tl.constexpr(16), tl.constexpr(math.pi)


@triton.jit
def _rotated(
    shared: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    n: tl.tensor,
    state_size: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
) -> tl.tensor:
    """A key or query with its bias. Entries turn in pairs, so `sin` is negative for the first of each."""
    own = tl.load(shared + n * stride, n < state_size, 0.0) + tl.load(bias + n, n < state_size, 0.0)
    m = n ^ 1
    other = tl.load(shared + m * stride, m < state_size, 0.0) + tl.load(bias + m, m < state_size, 0.0)
    return own * cos + other * sin


@triton.jit(do_not_specialize=range(16))  # every argument, so that new sizes compile nothing
def _scan_kernel(
    value: tl.tensor,
    gate: tl.tensor,
    key_query: tl.tensor,
    key_query_bias: tl.tensor,
    step: tl.tensor,
    log_decay: tl.tensor,
    trapezoid_logit: tl.tensor,
    turn: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    sequences: tl.int32,
    length: tl.int32,
    heads: tl.int32,
    headdim: tl.int32,
    state_size: tl.int32,
    angles: tl.int32,
    padded_state: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, n = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, padded_state)[None, :]
    tokens, bypass = sequences.to(tl.int64) * length, tl.load(skip + head)
    key_bias, query_bias = key_query_bias + head * state_size, key_query_bias + (heads + head) * state_size
    state, last = tl.zeros((ROWS, padded_state), tl.float32), tl.zeros((ROWS, padded_state), tl.float32)
    angle = tl.zeros((1, padded_state), tl.float32)
    t = 0
    while t < length:
        token = sequence * length + t
        dt, decay = tl.load(step + head * tokens + token), tl.exp(tl.load(log_decay + head * tokens + token))
        own = dt * tl.sigmoid(tl.load(trapezoid_logit + head * tokens + token))
        turning = tl.load(turn + n // 2 * tokens + token, n // 2 < angles, 0.0)
        angle += PI * dt * (2 * tl.sigmoid(2 * turning) - 1)
        cos, sin = tl.cos(angle), tl.sin(angle) * (2 * (n % 2) - 1)
        key = _rotated(key_query + token, tokens, key_bias, n, state_size, cos, sin)
        query = _rotated(key_query + state_size * tokens + token, tokens, query_bias, n, state_size, cos, sin)

        place = (token * heads + head) * headdim + row
        x = tl.load(value + place, row < headdim, 0.0).to(tl.float32)
        opening = tl.load(gate + place, row < headdim, 0.0).to(tl.float32)
        state = decay * (state + (dt - own) * last)
        last = x * key
        state += own * last
        y = (tl.sum(state * query, 1, keep_dims=True) + bypass * x) * opening * tl.sigmoid(opening)
        tl.store(out + place, y.to(out.dtype.element_ty), row < headdim)
        t += 1


def scan_tensors(*arguments: Any) -> Tensor:
    inputs = ScanInputs(*(tensor.contiguous() for tensor in arguments[:-1]))
    out = torch.empty_like(inputs.value)
    (sequences, _, heads, headdim), state_size = out.shape, inputs.key_query.shape[1]
    sizes = *out.shape, state_size, len(inputs.turn), triton.next_power_of_2(state_size)
    with torch.cuda.device_of(out):
        _scan_kernel[sequences, heads, triton.cdiv(headdim, ROWS.value)](*inputs, out, *sizes, num_warps=1)
    return out
