"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

from beam3r.geometry.grid import Index, box_at


@torch.no_grad()
def add_positive(total: Tensor, values: Tensor, start_zyx: Index, weight: float) -> Tensor:
    """Add `weight` x the positive `values` to their box of the contiguous `total`, in place. No gradient."""
    total[box_at(start_zyx, values.shape)].add_(values.clamp(min=0), alpha=weight)
    return total


def example() -> tuple[Tensor, Tensor, Index, float]:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(7, 11, 41, generator=generator), torch.randn(5, 9, 37, generator=generator), (2, 1, 3), 0.7
