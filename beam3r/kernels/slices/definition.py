"""The definition, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional


def columns_to_slices(far_yxk: Tensor, weights_zk: Tensor, near_yxz: Tensor, near_start_zyx: tuple[int, ...]) -> Tensor:
    """The far field, mixed along z by `weights_zk`, plus the near field in a box within it: (z, y, x).

    The weights get no gradient.
    """
    far_zyx = (weights_zk.detach() @ far_yxk.flatten(0, 1).T).unflatten(1, far_yxk.shape[:2])
    near_zyx = near_yxz.permute(2, 0, 1)
    margins = zip(near_start_zyx, near_zyx.shape, far_zyx.shape, strict=True)
    padding = [(start, whole - start - count) for start, count, whole in margins]
    return far_zyx + functional.pad(near_zyx, [amount for pair in padding[::-1] for amount in pair])


def near_part(values_zyx: Tensor, near_shape_yxz: tuple[int, ...], near_start_zyx: tuple[int, ...]) -> Tensor:
    """The near field's box of `values_zyx`, as a view in the near field's order."""
    (rows, columns, slices), (z, y, x) = near_shape_yxz, near_start_zyx
    return values_zyx[z : z + slices, y : y + rows, x : x + columns].permute(1, 2, 0)


def example() -> tuple[Tensor, Tensor, Tensor, tuple[int, int, int]]:
    generator = torch.Generator().manual_seed(0)
    far, weights, near = (torch.rand(shape, generator=generator) for shape in [(11, 37, 5), (13, 5), (7, 31, 9)])
    return far.requires_grad_(), weights * (weights > 0.3), near.requires_grad_(), (3, 1, 6)
