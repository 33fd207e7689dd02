"""The Mamba-3 SISO scan. On a GPU it runs on mamba-ssm's kernels where they apply, and otherwise on ours."""

from torch import Tensor

from beam3r.kernels.dispatch import NUMBA, TRITON, Operation
from beam3r.kernels.scan import mamba_ssm_twin
from beam3r.kernels.scan.definition import ScanInputs, example, scan_tensors

scanned = Operation(scan_tensors, example, NUMBA | TRITON, forward_only=True)
scanned_by_mamba_ssm = Operation(
    scan_tensors, mamba_ssm_twin.example, {"cuda": "mamba_ssm_twin"}, tolerance=mamba_ssm_twin.TOLERANCE
)


def scan(inputs: ScanInputs, chunk_size: int) -> Tensor:
    """The gated output, shaped like `value`. The chunk size changes only speed and rounding."""
    operation = scanned_by_mamba_ssm if mamba_ssm_twin.applies(inputs, chunk_size) else scanned
    return operation(*inputs, chunk_size)
