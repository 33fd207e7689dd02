"""Turning columns of dose, whose slices are fastest in memory, into the slices that images store."""

import torch
from torch import Tensor
from torch.nn import functional

from beam3r.kernels.dispatch import Operation


def columns_to_slices(far_yxk: Tensor, weights_zk: Tensor, near_yxz: Tensor, near_start_zyx: tuple[int, ...]) -> Tensor:
    """The far field, mixed along z by `weights_zk`, plus the near field in a box within it: (z, y, x)."""
    far_zyx = (weights_zk @ far_yxk.flatten(0, 1).T).unflatten(1, far_yxk.shape[:2])
    near_zyx = near_yxz.permute(2, 0, 1)
    margins = zip(near_start_zyx, near_zyx.shape, far_zyx.shape, strict=True)
    padding = [(start, whole - start - count) for start, count, whole in margins]
    return far_zyx + functional.pad(near_zyx, [amount for pair in padding[::-1] for amount in pair])


def _example() -> tuple[Tensor, Tensor, Tensor, tuple[int, int, int]]:
    generator = torch.Generator().manual_seed(0)
    far, weights, near = (torch.rand(shape, generator=generator) for shape in [(11, 37, 5), (13, 5), (7, 31, 9)])
    return far.requires_grad_(), weights * (weights > 0.3), near.requires_grad_(), (3, 1, 6)


to_slices = Operation(columns_to_slices, _example, {"cpu": "slices_numba", "cuda": "slices_triton"})
