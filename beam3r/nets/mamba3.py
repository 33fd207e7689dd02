"""The Mamba-3 SISO block, with the state dict and initial values of mamba-ssm 2.3.2."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from beam3r.errors import InputError
from beam3r.kernels.scan import ScanInputs, scan

EXPAND = 2
NORM_EPS = 1e-5
MIN_RATE = 1e-4
INITIAL_STEP_RANGE = (0.001, 0.1)


class Mamba3(nn.Module):
    """Causal mixing along the length of (sequences, length, d_model). Half of the state rotates."""

    def __init__(self, d_model: int, d_state: int = 128, headdim: int = 64, chunk_size: int = 16) -> None:
        super().__init__()
        inner = EXPAND * d_model
        if headdim < 1 or inner < 1 or inner % headdim:
            raise InputError(f"headdim: must divide {EXPAND} x d_model = {inner}, got {headdim}")
        if d_state < 4:
            raise InputError(f"d_state: must be at least 4, got {d_state}")
        if chunk_size < 1:
            raise InputError(f"chunk_size: must be at least 1, got {chunk_size}")
        self.heads, self.headdim, self.d_state, self.chunk_size = inner // headdim, headdim, d_state, chunk_size
        self.control_sizes = [2 * d_state, self.heads, self.heads, self.heads, d_state // 4]

        # Random values are drawn in mamba-ssm's order, so that one seed gives the same block.
        self.in_proj = nn.Linear(d_model, 2 * inner + sum(self.control_sizes), bias=False)
        low, high = map(math.log, INITIAL_STEP_RANGE)
        step = torch.exp(torch.rand(self.heads) * (high - low) + low)
        self.dt_bias = nn.Parameter(step + torch.log(-torch.expm1(-step)))
        self.B_bias = nn.Parameter(torch.ones(self.heads, 1, d_state))
        self.C_bias = nn.Parameter(torch.ones(self.heads, 1, d_state))
        self.B_norm = nn.RMSNorm(d_state, NORM_EPS)
        self.C_norm = nn.RMSNorm(d_state, NORM_EPS)
        self.D = nn.Parameter(torch.ones(self.heads))
        self.out_proj = nn.Linear(inner, d_model, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out_proj(scan(self.project(tokens), self.chunk_size).flatten(2))

    def project(self, tokens: Tensor) -> ScanInputs:
        """Three products in place of one give each part contiguously, and in the layout that the scan wants."""
        sequences, length, _ = tokens.shape
        tokens = tokens.flatten(0, 1)
        inner = self.heads * self.headdim
        to_gate, to_value, to_controls = self.in_proj.weight.split([inner, inner, sum(self.control_sizes)])
        controls = (to_controls @ tokens.T).unflatten(1, (sequences, length))
        controls = controls.to(torch.promote_types(controls.dtype, torch.float32))
        key_query, step, rate, trapezoid_logit, turn = controls.split(self.control_sizes)

        # The norms are written out because nn.RMSNorm works only on the last axis.
        key_query = key_query.unflatten(0, (2, self.d_state))
        inverse_rms = ((key_query * key_query).sum(1, keepdim=True) / self.d_state + NORM_EPS).rsqrt()
        gain = torch.stack([self.B_norm.weight, self.C_norm.weight])[..., None, None]
        step = softplus(step + self.dt_bias[:, None, None])
        return ScanInputs(
            value=linear(tokens, to_value).view(sequences, length, self.heads, self.headdim),
            gate=linear(tokens, to_gate).view(sequences, length, self.heads, self.headdim),
            key_query=key_query * inverse_rms * gain,
            key_query_bias=torch.stack([self.B_bias, self.C_bias]).squeeze(2),
            step=step,
            log_decay=-softplus(rate).clamp(min=MIN_RATE) * step,
            trapezoid_logit=trapezoid_logit,
            turn=turn,
            skip=self.D,
        )
