"""Released energy for GPUs, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beam3r.kernels import sweep

CELLS, GROUPS = tl.constexpr(1024), tl.constexpr(sweep.GROUPS)


@triton.jit(do_not_specialize=range(6))  # every argument, so that new sizes compile nothing
def _release_kernel(
    crossed: tl.tensor, aperture: tl.tensor, density: tl.tensor, spectrum: tl.tensor, out: tl.tensor, cells: tl.int32
) -> None:
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    exists = cell < cells
    path, opening = tl.load(crossed + cell, exists, 0.0), tl.load(aperture + cell, exists, 0.0)
    hardened, rho = path * path / (path + 2), tl.load(density + cell, exists, 0.0)
    for c in tl.static_range(GROUPS + 1):
        row = spectrum + 3 * c
        released = opening * tl.exp(tl.load(row) - tl.load(row + 1) * path + tl.load(row + 2) * hardened)
        if c < GROUPS:
            released *= rho
        tl.store(out + c * cells.to(tl.int64) + cell, released, exists)


def release_energy(crossed: Tensor, aperture: Tensor, density: Tensor, spectrum: Tensor) -> Tensor:
    inputs = [tensor.float().contiguous() for tensor in (crossed, aperture, density, spectrum)]
    out = inputs[0].new_empty(len(spectrum), *crossed.shape)
    with torch.cuda.device_of(out):
        _release_kernel[(triton.cdiv(crossed.numel(), CELLS.value),)](*inputs, out, crossed.numel())
    return out
