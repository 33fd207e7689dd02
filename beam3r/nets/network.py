"""The dose network: convolutions within depth planes around Mamba-3 along depth.

Tensors are (plane, channel, row, column) with channels last in memory, so that the depth layers need no copy.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from beam3r.errors import InputError
from beam3r.kernels.packing import PHASES
from beam3r.machine.nozzle import ENERGY_TOLERANCE_MEV
from beam3r.nets.config import Layer, NetworkConfig
from beam3r.nets.layout import Layout
from beam3r.nets.mamba3 import Mamba3
from beam3r.physics.bragg import scaled_energy

SLOPE = 0.2
DEPTH_KERNEL = 5
BRAGG_GATE_WIDTH = 0.025  # of the normalised remaining range: 7.5 mm of water


def _across_planes(convolution: nn.Module, x: Tensor) -> Tensor:
    """Apply a 2-D convolution to (plane, pixel) in place of (row, column)."""
    planes, _, rows, columns = x.shape
    result = convolution(x.permute(0, 2, 3, 1).reshape(1, planes, rows * columns, -1).permute(0, 3, 1, 2))
    return result.permute(0, 2, 3, 1).reshape(planes, rows, columns, -1).permute(0, 3, 1, 2)


class Convolution(nn.Module):
    def __init__(self, inputs: int, layer: Layer) -> None:
        super().__init__()
        self.layer, half = layer, (layer.kernel - 1) // 2
        self.conv: nn.Conv2d | nn.ConvTranspose2d
        if layer.kind == "up":
            self.conv = nn.ConvTranspose2d(inputs, layer.width, layer.kernel, 2, half)
        elif layer.kind == "depth":
            self.conv = nn.Conv2d(inputs, layer.width, (layer.kernel, 1), padding=(half, 0))
        else:
            self.conv = nn.Conv2d(inputs, layer.width, layer.kernel, 2 if layer.kind == "down" else 1, half)

    def forward(self, x: Tensor, size: Sequence[int] | None = None) -> Tensor:
        kind, slope = self.layer.kind, self.layer.slope
        y = _across_planes(self.conv, x) if kind == "depth" else self.conv(x, size) if kind == "up" else self.conv(x)
        y = y if slope == 1 else functional.leaky_relu(y, slope, inplace=True)
        return y + x if kind == "depth" else y


class SpatialMix(nn.Sequential):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__(nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width), nn.Conv2d(width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + functional.leaky_relu(super().forward(x), SLOPE)


class Block(nn.Module):
    def __init__(self, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(config.dropout)
        self.core = Mamba3(width, config.d_state, config.headdim)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.dropout(self.core(self.norm(tokens)))


class DepthPass(nn.Module):
    """Every pixel is one sequence, from the source outwards. A gate that starts shut adds the reverse direction."""

    def __init__(self, width: int, config: NetworkConfig) -> None:
        super().__init__()
        self.outward = nn.Sequential(*(Block(width, config) for _ in range(config.blocks)))
        self.inward = None
        if config.bidirectional:
            self.inward = nn.Sequential(*(Block(width, config) for _ in range(config.blocks)))
            self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, prefix: Tensor | None, layout: Layout | None = None) -> Tensor:
        planes, _, rows, columns = x.shape
        tokens = x.permute(2, 3, 0, 1).flatten(0, 1).contiguous()
        if prefix is not None:
            tokens = torch.cat([prefix.to(tokens.dtype).expand(len(tokens), -1, -1), tokens], dim=1)
        mixed = self.outward(tokens)
        if self.inward is not None:
            backwards = layout.reversed if layout else lambda sequences: sequences.flip(1)
            mixed = mixed + self.gate * (backwards(self.inward(backwards(tokens))) - tokens)
        mixed = mixed[:, -planes:].unflatten(0, (rows, columns)).permute(2, 3, 0, 1)
        return mixed.contiguous(memory_format=torch.channels_last)


class Prefix(nn.Module):
    """The tokens that tell each sequence its energy."""

    def __init__(self, width: int, config: NetworkConfig, energies_mev: Sequence[float]) -> None:
        super().__init__()
        self.energies_mev = np.array(energies_mev)
        self.constants = nn.Parameter(torch.zeros(config.constant_prefix, width))
        self.energy: nn.Embedding | nn.Sequential
        if config.energy_prefix == "table":
            self.energy = nn.Embedding(len(energies_mev), width)
            nn.init.normal_(self.energy.weight, std=0.02)
        else:
            self.energy = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))

    def key(self, energy_mev: float) -> int | list[float]:
        if not isinstance(self.energy, nn.Embedding):
            return [float(scaled_energy(energy_mev))]
        row = int(abs(self.energies_mev - energy_mev).argmin())
        if abs(self.energies_mev[row] - energy_mev) > ENERGY_TOLERANCE_MEV:
            nearest = self.energies_mev[row]
            raise InputError(f"energy: these weights know only tabulated energies, such as {nearest}; got {energy_mev}")
        return row

    def forward(self, energy_mev: float) -> Tensor:
        return self.tokens(torch.tensor([self.key(energy_mev)], device=self.constants.device))[0]

    def tokens(self, keys: Tensor) -> Tensor:
        """The prefix of one sequence for each key."""
        first = self.energy(keys)[:, None]
        return torch.cat([first, self.constants.to(first.dtype).expand(len(first), -1, -1)], dim=1)


def _starting_at_zero(*layers: nn.Module) -> nn.Sequential:
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(*layers)


def _chain(inputs: int, layers: Sequence[Layer]) -> nn.ModuleList:
    widths = [inputs, *(layer.width for layer in layers)]
    return nn.ModuleList(Convolution(width, layer) for width, layer in zip(widths, layers, strict=False))


class DoseNetwork(nn.Module):
    """From packed inputs to packed outputs of the same size."""

    def __init__(self, config: NetworkConfig, energies_mev: Sequence[float] = ()) -> None:
        super().__init__()
        self.config, width = config, config.encoder[-1].width
        self.encoder, self.decoder = _chain(PHASES * config.inputs, config.encoder), _chain(width, config.decoder)
        self.mixes = nn.ModuleList(SpatialMix(width, config.mix_kernel) for _ in range(config.passes + 1))
        self.passes = nn.ModuleList(DepthPass(width, config) for _ in range(config.passes))
        padding = DEPTH_KERNEL // 2, 0
        self.depth_conv = nn.Conv2d(width, width, (DEPTH_KERNEL, 1), 1, padding, groups=width, padding_mode="replicate")
        self.prefix = Prefix(width, config, energies_mev) if config.energy_prefix != "none" else None
        self.plane_gain = self.bragg_head = None
        if config.plane_gain:
            hidden = nn.Linear(width, width // 4), nn.GELU(), nn.Linear(width // 4, width // 8), nn.GELU()
            self.plane_gain = _starting_at_zero(*hidden, nn.Linear(width // 8, 1))
        if config.bragg_head:
            self.bragg_head = _starting_at_zero(
                nn.Conv2d(2 * PHASES, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, PHASES, 1)
            )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, packed: Tensor, energy_mev: float = 0.0, layout: Layout | None = None) -> Tensor:
        """With a `layout`, `packed` holds several maps of the lean preset, and the layout has their energies."""
        x, levels, cleared = packed, [], layout.cleared if layout else lambda values: values
        for layer, convolution in zip(self.config.encoder, self.encoder, strict=True):
            if layer.kind == "down":
                levels.append(x)
            x = cleared(convolution(x))
        prefix = None
        if self.prefix is not None:
            prefix = self.prefix.tokens(layout.energies[:, None]) if layout else self.prefix(energy_mev)
        for mix, depth_pass in zip(self.mixes, self.passes, strict=False):
            x = cleared(depth_pass(mix(x), prefix, layout))
        x = cleared(x + _across_planes(self.depth_conv, layout.extended(x) if layout else x))
        x = latent = cleared(self.mixes[-1](x))
        for layer, convolution in zip(self.config.decoder, self.decoder, strict=True):
            level = levels.pop() if layer.kind == "up" else x
            x = cleared(convolution(x, level.shape[2:]))
            if self.config.skips and layer.kind == "up" and level is not packed:
                x = x + level

        if self.plane_gain is not None:
            x = x * (1 + torch.tanh(self.plane_gain(latent.amax((2, 3)))))[..., None, None]
        if self.bragg_head is not None:
            _, fluence, _, remaining = packed.split(PHASES, dim=1)
            closeness = remaining / BRAGG_GATE_WIDTH
            gate = torch.exp(-0.5 * closeness**2) + 0.2 * torch.sigmoid(closeness)
            x = x + gate * self.bragg_head(torch.cat([x, fluence], dim=1))
        return x
