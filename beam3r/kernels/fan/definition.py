"""The definition, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional


@torch.no_grad()
def integrate_fan(density: Tensor, scale: Tensor, axis: tuple[float, float]) -> Tensor:
    """Sum `density` (depth, height, slice) from the source to the middle of each cell, in cells. No gradient.

    The rays are those through the nodes of a reference plane. Plane d is `scale[d]` times as far from the source,
    and the central ray passes through node `axis` of every plane. Interpolation is bilinear and holds edge values.
    """

    def magnified(planes: Tensor, factor: Tensor) -> Tensor:
        coordinates = []
        for count, centre in zip(planes.shape[1:], axis, strict=True):
            position = centre + (torch.arange(count, device=planes.device) - centre) * factor[:, None]
            coordinates.append(2 * position / (count - 1) - 1)
        points = torch.stack(torch.broadcast_tensors(coordinates[1][:, None], coordinates[0][:, :, None]), dim=-1)
        return functional.grid_sample(planes[:, None], points, padding_mode="border", align_corners=True)[:, 0]

    along_rays = magnified(density, scale)
    return magnified(along_rays.cumsum(0) - along_rays / 2, 1 / scale)


def example() -> tuple[Tensor, Tensor, tuple[float, float]]:
    return torch.rand(19, 11, 37, generator=torch.Generator().manual_seed(0)), torch.linspace(0.7, 1, 19), (-2.5, 20.2)
