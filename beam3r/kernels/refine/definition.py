"""The definition, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional


def refine_heights(coefficients: Tensor, strength: Tensor, detail: Tensor) -> Tensor:
    """The same cubic B-spline (depth, height, slice) on subdivided heights, plus `strength` x `detail`.

    `detail` has the subdivided heights and `strength` the others. Coefficients beyond the ends count as zero.
    """
    padded = functional.pad(coefficients, (0, 0, 1, 1))
    midpoints = (padded[:, :-1] + padded[:, 1:]) / 2
    at_nodes = torch.lerp(coefficients, (midpoints[:, :-1] + midpoints[:, 1:]) / 2, 0.5)
    both = torch.stack([at_nodes, midpoints[:, 1:]], dim=2)
    return torch.addcmul(both, strength[:, :, None], detail.view_as(both)).flatten(1, 2)


def example() -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.rand(5, rows, 37, generator=generator, requires_grad=True) for rows in (9, 9, 18))
