"""The definition, as chunked matrix products in plain PyTorch.

For each head, with x the value and k, q the key and query after their bias and rotation:

    S[t] = a[t] S[t-1] + (1 - trapezoid[t]) step[t] a[t] x[t-1] k[t-1]' + trapezoid[t] step[t] x[t] k[t]'
    y[t] = (S[t] q[t] + skip x[t]) silu(gate[t]),      a = exp(log_decay)
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

LOG2_E = math.log2(math.e)


class ScanInputs(NamedTuple):
    """Narrow inputs have length as their last axis, so that element-wise work on them vectorises.

    `value` and `gate` set the precision of the matrix products. The rest are float32 or wider.
    """

    value: Tensor  # (sequences, length, heads, headdim)
    gate: Tensor  # (sequences, length, heads, headdim)
    key_query: Tensor  # (2, state, sequences, length), shared by the heads
    key_query_bias: Tensor  # (2, heads, state)
    step: Tensor  # (heads, sequences, length), positive
    log_decay: Tensor  # (heads, sequences, length), negative
    trapezoid_logit: Tensor  # (heads, sequences, length)
    turn: Tensor  # (angles, sequences, length); state pair m turns by pi tanh(turn[m]) step
    skip: Tensor  # (heads,)


def scan_tensors(*arguments: Any) -> Tensor:
    """The fields of ScanInputs, and then the chunk size."""
    with torch.autocast(arguments[0].device.type, enabled=False):
        return scan_chunked(ScanInputs(*arguments[:-1]), arguments[-1])


def scan_chunked(inputs: ScanInputs, chunk_size: int) -> Tensor:
    """Masked attention inside each chunk, plus the state that the earlier chunks leave."""
    sequences, length, heads, headdim = inputs.value.shape
    size = min(chunk_size, length)
    chunks = -(-length // size)
    dtype = inputs.value.dtype

    def chunked(narrow: Tensor) -> Tensor:
        return _extend(narrow, -1, chunks * size).reshape(*narrow.shape[:-2], sequences * chunks, size)

    weight, late, angle = map(chunked, token_terms(inputs))
    weight, late = weight.view(-1, 1, size), late.view(-1, size)
    key, query = rotate(chunked(inputs.key_query), inputs.key_query_bias, angle)
    value = _extend(inputs.value.permute(2, 0, 1, 3), 2, chunks * size).reshape(-1, size, headdim)

    # The future is masked in the exponent, where it could otherwise overflow.
    level = chunked(inputs.log_decay * LOG2_E).view(-1, 1, size).cumsum(-1)
    future = level.new_full((size, size), -math.inf).triu(1)
    decay = (level.mT - level).add_(future).exp2_()
    # At its own position a token has not yet gained its late weight. The skip connection rides along.
    diagonal = inputs.skip.repeat_interleave(sequences * chunks)[:, None] - late * (key * query).sum(1)
    key = key * weight
    mixing = torch.bmm(query.to(dtype).mT, key.to(dtype)) * decay
    mixing.diagonal(dim1=1, dim2=2).add_(diagonal)
    mixed = torch.bmm(mixing.to(dtype), value)

    if chunks > 1:
        end = level[..., -1:]
        added = torch.bmm((key * (end - level).exp2_()).to(dtype), value)
        carry = _carry(end.view(-1, chunks)).to(dtype)
        state = torch.bmm(carry, added.view(heads * sequences, chunks, -1)).view_as(added)
        mixed = mixed.baddbmm_((query * level.exp2()).to(dtype).mT, state)
    return silu(inputs.gate) * mixed.view(heads, sequences, -1, headdim)[:, :, :length].permute(1, 2, 0, 3)


def token_terms(inputs: ScanInputs) -> tuple[Tensor, Tensor, Tensor]:
    """A token's whole weight in the state; the part of it that its successor leaves over; and its angles."""
    own = torch.sigmoid(inputs.trapezoid_logit) * inputs.step
    late = pad((inputs.step - own)[..., 1:], (0, 1))
    return own + late, late, (torch.tanh(inputs.turn) * (math.pi * inputs.step)[:, None]).cumsum(-1)


def _extend(values: Tensor, axis: int, length: int) -> Tensor:
    """Append zeros. Unlike `pad`, this writes each element once and its gradient is a view."""
    shape = list(values.shape)
    shape[axis] = length - shape[axis]
    return torch.cat([values, values.new_zeros(shape)], axis) if shape[axis] else values


def rotate(key_query: Tensor, bias: Tensor, angle: Tensor) -> list[Tensor]:
    """Each head's key and query as (heads * chunks, state, chunk size).

    The state axis comes out reordered, alike in both, which no product of the two can see.
    """
    angle = angle.transpose(1, 2).contiguous()
    cos, sin = angle.cos(), angle.sin()
    pairs = angle.shape[2]
    sizes = [2 * pairs, key_query.shape[1] - 2 * pairs]
    rotated = []
    for shared, shift in zip(key_query.transpose(1, 2).contiguous(), bias[:, :, None, :, None], strict=True):
        turning, still = (shared + shift).split(sizes, 2)
        v, w = turning.unflatten(2, (pairs, 2)).unbind(3)
        parts = [torch.addcmul(v * cos, w, sin, value=-1), torch.addcmul(v * sin, w, cos), still]
        rotated.append(torch.cat(parts, 2).flatten(0, 1))
    return rotated


def _carry(log2_decay: Tensor) -> Tensor:
    """[i, j] is the share of what chunk j adds to the state that is left when chunk i starts."""
    chunks = log2_decay.shape[-1]
    # Each span is summed on its own: differences of one long running sum would cancel.
    previous = pad(log2_decay[:, :-1], (1, 0))
    return previous[:, :, None].expand(-1, -1, chunks).tril(-2).cumsum(1).exp2().tril(-1)


def example(
    state: int = 16, headdim: int = 19, sizes: tuple[int, int, int] = (2, 11, 2), chunk_size: int = 4
) -> tuple[Tensor | int, ...]:
    generator, (sequences, length, heads) = torch.Generator().manual_seed(0), sizes
    wide, narrow = (sequences, length, heads, headdim), (heads, sequences, length)
    shapes = wide, wide, (2, state, sequences, length), (2, heads, state), narrow, narrow, narrow
    drawn = ScanInputs(*(torch.randn(s, generator=generator) for s in (*shapes, (state // 4, *narrow[1:]), (heads,))))
    drawn = drawn._replace(step=drawn.step.abs(), log_decay=-0.2 * drawn.log_decay.abs())
    return *(tensor.requires_grad_() for tensor in drawn), chunk_size
