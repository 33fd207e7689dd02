"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

STOPPING, WET, SCATTERING, WEIGHT, RESIDUAL = range(5)
LEAST_RESIDUAL_MM = 1e-3  # so that every plane keeps some weight


def nearest(table: Tensor, position: Tensor) -> Tensor:
    return table.index_select(0, (position + 0.5).clamp_(0, len(table) - 1).int().flatten()).view(position.shape)


@torch.no_grad()
def trace_rays(
    stopping: Tensor,
    entering: Tensor,
    by_wet: Tensor,
    by_stopping: Tensor,
    step_mm: float,
    upstream_mm: float,
    entries_per_mm: float,
    entries_per_stopping: float,
) -> Tensor:
    """Five quantities at the middle of each cell (depth, height, slice), in the order of this module's constants.

    `by_wet` tabulates the residual range and the scattering power in water, and `by_stopping` a tissue's scattering
    per unit of stopping power. The weight is the `entering` fluence times the residual range. No gradient.
    """
    wet_mm = (stopping.cumsum(0) - stopping / 2) * step_mm + upstream_mm
    residual_mm, in_water = (nearest(table, wet_mm * entries_per_mm) for table in by_wet)
    scattering = in_water * nearest(by_stopping, stopping * entries_per_stopping) * stopping.clamp(min=0)
    return torch.stack([stopping, wet_mm, scattering, (residual_mm + LEAST_RESIDUAL_MM) * entering, residual_mm])


def example() -> tuple[Tensor | float, ...]:
    generator = torch.Generator().manual_seed(0)
    stopping = torch.randint(-3, 40, (19, 11, 7), generator=generator) / 16  # exact sums, so that no tie can differ
    tables = (30 * torch.rand(shape, generator=generator) for shape in [(11, 7), (2, 150), (17,)])
    return stopping, *tables, 2.0, 0.75, 4.0, 8.0
