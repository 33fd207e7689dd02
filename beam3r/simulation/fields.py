"""Smooth random fields and blurs, on voxels whose slices need not be evenly spaced."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def ramp(values: Tensor, low: float, high: float) -> Tensor:
    """0 up to `low`, and 1 from `high`."""
    return (values - low).mul_(1 / (high - low)).clamp_(0, 1)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def white_noise(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(rng.integers(2**62))))


@dataclass(frozen=True, eq=False)
class Sampling:
    """The positions of a volume's voxels along z, y and x. Pixels are square."""

    axes_mm: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(cls, slices_mm: Tensor, shape_yx: tuple[int, ...], pixel_mm: float) -> "Sampling":
        return cls((slices_mm.float(), torch.arange(shape_yx[0]) * pixel_mm, torch.arange(shape_yx[1]) * pixel_mm))

    def field(self, rng: np.random.Generator, scale_mm: float) -> Tensor:
        """Gaussian, with unit variance, and features about `scale_mm` wide."""
        matrices = []
        for positions_mm in self.axes_mm:
            steps = (positions_mm - positions_mm[0]) / scale_mm + rng.random()
            weights = _gaussian(steps[:, None] - torch.arange(-1, int(steps[-1]) + 3), 0.6)
            matrices.append(weights / weights.norm(dim=1, keepdim=True))
        return _apply(white_noise(rng, *(matrix.shape[1] for matrix in matrices)), *matrices)

    def blur(self, values_zyx: Tensor, sigma_mm: float) -> Tensor:
        """Within each slice."""
        pixel_mm = float(self.axes_mm[2][1])
        if sigma_mm > 1.6 * pixel_mm:
            return _apply(values_zyx, None, *(_averaging(axis, axis, sigma_mm) for axis in self.axes_mm[1:]))
        reach = max(round(2 * sigma_mm / pixel_mm), 1)  # a few shifted sums cost a third of the matrices
        taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) * pixel_mm / sigma_mm) ** 2)
        values_zyx = functional.pad(values_zyx, (reach,) * 4, "replicate")
        for axis in 1, 2:
            first, *others = values_zyx.unfold(axis, len(taps), 1).unbind(-1)
            values_zyx = first * (taps[0] / taps.sum())
            for shifted, tap in zip(others, taps[1:] / taps.sum(), strict=True):
                values_zyx.add_(shifted, alpha=tap)
        return values_zyx

    def thicken(self, values_zyx: Tensor, axis: int, thickness_mm: float, phase: float | None) -> Tensor:
        """As thick slices along `axis` show it: in steps that start at `phase`, or interpolated if that is None."""
        centres_mm = positions_mm = self.axes_mm[axis]
        if phase is not None:
            centres_mm = ((positions_mm / thickness_mm + phase).round() - phase) * thickness_mm
        matrix = _averaging(centres_mm, positions_mm, thickness_mm * (0.45 if phase is None else 0.33))
        return _apply(values_zyx, *(matrix if each == axis else None for each in range(3)))


def _gaussian(distance: Tensor, sigma: float) -> Tensor:
    return (distance / sigma).square_().clamp_(max=40).mul_(-0.5).exp_()  # the limit keeps clear of denormals


def _averaging(centres_mm: Tensor, positions_mm: Tensor, sigma_mm: float) -> Tensor:
    weights = _gaussian(centres_mm[:, None] - positions_mm, sigma_mm)
    return weights / weights.sum(1, keepdim=True)


def _apply(values_zyx: Tensor, along_z: Tensor | None, along_y: Tensor | None, along_x: Tensor | None) -> Tensor:
    if along_z is not None:
        values_zyx = (along_z @ values_zyx.flatten(1)).unflatten(1, values_zyx.shape[1:])
    if along_y is not None:
        values_zyx = along_y @ values_zyx
    return values_zyx if along_x is None else values_zyx @ along_x.T
