"""The scan for the CPU, token by token. One sequence's state stays in the cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from beam3r.kernels.jit import array, jit
from beam3r.kernels.scan import definition
from beam3r.kernels.scan.definition import ScanInputs, rotate, token_terms

LARGEST_STATE = 32  # beyond it, the definition's matrix products are faster


@jit
def _recur(
    value: np.ndarray, key: np.ndarray, query: np.ndarray, decay: np.ndarray, diagonal: np.ndarray, out: np.ndarray
) -> None:
    sequences, length, heads, headdim = value.shape
    state, total = np.empty((key.shape[1], headdim), np.float32), np.empty(headdim, np.float32)
    for row in range(heads * sequences):
        head, sequence = divmod(row, sequences)
        state[:] = 0
        for t in range(length):
            x, a = value[sequence, t, head], decay[row, t]
            for d in range(headdim):
                total[d] = diagonal[row, t] * x[d]
            for s in range(len(state)):
                k, q = key[row, s, t], query[row, s, t]
                for d in range(headdim):
                    state[s, d] = kept = a * state[s, d] + k * x[d]
                    total[d] += q * kept
            for d in range(headdim):
                out[sequence, t, head, d] *= total[d]


def scan_tensors(*arguments: Any) -> Tensor:
    inputs = ScanInputs(*arguments[:-1])
    if inputs.value.dtype != torch.float32 or inputs.key_query.shape[1] > LARGEST_STATE:
        return definition.scan_tensors(*arguments)
    weight, late, angle = token_terms(inputs)
    weight, late = weight.flatten(0, 1), late.flatten(0, 1)
    key, query = rotate(inputs.key_query, inputs.key_query_bias, angle)
    diagonal = inputs.skip.repeat_interleave(len(inputs.value))[:, None] - late * (key * query).sum(1)
    out, decay = silu(inputs.gate).contiguous(), inputs.log_decay.exp().flatten(0, 1)
    _recur(*map(array, (inputs.value, key * weight[:, None], query, decay, diagonal)), out.numpy())
    return out
