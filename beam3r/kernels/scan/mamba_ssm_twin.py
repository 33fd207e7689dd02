"""The scan on mamba-ssm's Triton kernels, which have a backward pass, and always round their inputs to bfloat16."""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch
from torch import Tensor

from beam3r.kernels.scan import definition
from beam3r.kernels.scan.definition import ScanInputs

PACKAGE = "mamba_ssm"
TOLERANCE = 0.05  # relative norm; bfloat16 has eight bits, and the kernels' sines are approximate
# They need bfloat16 hardware, and the forward kernel of 2.3.2 can corrupt its output on Blackwell.
COMPUTE_CAPABILITIES = range(8, 10)


def applies(inputs: ScanInputs, chunk_size: int) -> bool:
    """Its kernels want several heads, and tiles whose sides are powers of two from 16 up."""
    heads, headdim = inputs.value.shape[2:]
    return (
        inputs.value.is_cuda
        and heads > 1
        and all(side >= 16 and side.bit_count() == 1 for side in (headdim, inputs.key_query.shape[1], chunk_size))
        and torch.cuda.get_device_capability(inputs.value.device)[0] in COMPUTE_CAPABILITIES
        and find_spec(PACKAGE) is not None
    )


@cache
def _kernel() -> Callable[..., Tensor]:
    """Imported without running the package's top level, which needs a compiled extension and `transformers`."""
    name = f"{PACKAGE}.ops.triton.mamba3.mamba3_siso_combined"
    if PACKAGE in sys.modules or (spec := find_spec(PACKAGE)) is None:
        return import_module(name).mamba3_siso_combined
    sys.modules[PACKAGE] = module_from_spec(spec)
    try:
        return import_module(name).mamba3_siso_combined
    finally:  # so that a caller's own import of the package gets the whole of it
        for loaded in [module for module in sys.modules if module.partition(".")[0] == PACKAGE]:
            del sys.modules[loaded]


def scan_tensors(*arguments: Any) -> Tensor:
    inputs, chunk_size = ScanInputs(*arguments[:-1]), arguments[-1]
    key, query = inputs.key_query.permute(0, 2, 3, 1).unsqueeze(3)
    key_bias, query_bias = inputs.key_query_bias.float()
    with torch.cuda.device_of(inputs.value):
        output = _kernel()(
            Q=query.contiguous(),
            K=key.contiguous(),
            V=inputs.value,
            ADT=inputs.log_decay.transpose(0, 1).contiguous(),
            DT=inputs.step.transpose(0, 1).contiguous(),
            Trap=inputs.trapezoid_logit.transpose(0, 1).contiguous(),
            Q_bias=query_bias,
            K_bias=key_bias,
            Angles=inputs.turn.permute(1, 2, 0).unsqueeze(2).expand(-1, -1, len(inputs.skip), -1).contiguous(),
            D=inputs.skip.float(),
            Z=inputs.gate,
            chunk_size=chunk_size,
        )
    return output.to(inputs.value.dtype)


def example() -> tuple[Tensor | int, ...]:
    """With the head sizes of `paper`, for which the kernels then tune themselves."""
    return definition.example(state=128, headdim=64, sizes=(2, 37, 3), chunk_size=16)
