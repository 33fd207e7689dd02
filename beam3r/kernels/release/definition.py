"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

from beam3r.kernels.sweep import GROUPS


def release_energy(crossed: Tensor, aperture: Tensor, density: Tensor, spectrum: Tensor) -> Tensor:
    """The state that the electron streams start from: energy per volume in each group, then dose left on the spot.

    Each row of `spectrum` is the logarithm of a share, its attenuation and its hardening, per unit of `crossed`.
    """
    log_share, attenuation, hardening = spectrum[:, :, None].unbind(1)
    paths = torch.stack([crossed, crossed.square() / (crossed + 2)]).flatten(1)
    surviving = torch.addmm(log_share, torch.cat([-attenuation, hardening], dim=1), paths).exp_()
    return surviving.view(-1, *crossed.shape) * torch.stack([aperture * density] * GROUPS + [aperture])


def example() -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    volumes = 3 * torch.rand(3, 5, 19, 37, generator=generator)
    spectrum = torch.rand(GROUPS + 1, 3, generator=generator) * torch.tensor([-2, 2, 0.2])
    return tuple(tensor.requires_grad_() for tensor in (*volumes, spectrum))
