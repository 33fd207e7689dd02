"""The generators of both presets, and the published discriminator."""

from abc import ABC, abstractmethod
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional

from beam3r.errors import InputError
from beam3r.mr.config import GeneratorConfig

PACKING = 2  # lean folds each 2 x 2 pixels into channels, which a CPU convolves far faster
PLANE_MULTIPLE = 16 * PACKING
BORDER_VOXELS = 4
PIXELS_AT_ONCE = {"cpu": 2**17, "cuda": 2**22}  # the first keeps activations in cache
BRIGHTEST = 4.0  # times bright tissue
WINDOW_OVERLAP = 0.5


class GeneratorModel(nn.Module, ABC):
    """`forward` gives normalised HU."""

    network: nn.Module

    def __init__(self, config: GeneratorConfig) -> None:
        super().__init__()
        self.config = config

    def to_hu(self, output: Tensor) -> Tensor:
        return output.float() * self.config.hu_std + self.config.hu_mean

    @abstractmethod
    def translate(self, signal_zyx: Tensor, body_zyx: Tensor, box: tuple[slice, ...]) -> Tensor:
        """HU in `box`, valid within the body. The signal is on the working grid, in units of bright tissue."""


class LeanModel(GeneratorModel):
    """A 2D U-Net that sees a whole axial slice, and a few slices around it."""

    def __init__(self, config: GeneratorConfig) -> None:
        from beam3r.mr.monai_parts import BasicUNet

        super().__init__(config)
        inputs = len(config.context_slices) * PACKING**2
        # Batch norm, unlike instance norm, makes a voxel's HU independent of how much air the image includes.
        self.network = BasicUNet(2, inputs, PACKING**2, config.features, ("relu", {"inplace": True}), "batch", False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, signal_ncyx: Tensor) -> Tensor:
        # The root spreads out the dark end, where lung, gas, bone and muscle have to be told apart.
        packed = functional.pixel_unshuffle(2 * signal_ncyx.clamp(0, BRIGHTEST).sqrt(), PACKING)
        return functional.pixel_shuffle(self.network(packed.contiguous(memory_format=torch.channels_last)), PACKING)

    def translate(self, signal_zyx: Tensor, body_zyx: Tensor, box: tuple[slice, ...]) -> Tensor:
        depth, height, width = (signal := signal_zyx[box]).shape
        extra_y, extra_x = (_padding(box[axis], signal_zyx.shape[axis]) for axis in (1, 2))
        top, left = extra_y // 2, extra_x // 2
        signal = functional.pad(signal, (left, extra_x - left, top, extra_y - top))
        shown = (torch.arange(depth)[:, None] + torch.tensor(self.config.context_slices)).clamp(0, depth - 1)
        shown, output = shown.to(signal.device), torch.empty_like(signal)
        # Every other slice is seen mirrored, so averaging neighbours gives two opinions for the time of one.
        for first, flipped in [(0, []), (1, [-1])][:depth]:
            output[first::2] = self._slices(signal, shown[first::2], flipped)
        return self.to_hu(_averaged_along_z(output, signal > 0)[:, top : top + height, left : left + width])

    def _slices(self, signal_zyx: Tensor, shown_nc: Tensor, flipped: list[int]) -> Tensor:
        batches = shown_nc.split(max(PIXELS_AT_ONCE[signal_zyx.device.type] // signal_zyx[0].numel(), 1))
        return torch.cat([self(signal_zyx[batch].flip(flipped))[:, 0].flip(flipped) for batch in batches])


def _averaged_along_z(values_zyx: Tensor, scanned_zyx: Tensor) -> Tensor:
    """With a quarter of each neighbour, but never across the end of a mask or of the image."""
    steps = values_zyx.diff(dim=0).mul_(scanned_zyx[1:] & scanned_zyx[:-1]).div_(4)
    values_zyx[:-1] += steps
    values_zyx[1:] -= steps
    return values_zyx


def _padding(span: slice, count: int) -> int:
    """The zeros to add along an axis, at both ends. Tissue is translated less well at the network's very edge."""
    start, stop, _ = span.indices(count)
    least = 2 * BORDER_VOXELS if start == 0 or stop == count else 0
    return least + -(stop - start + least) % PLANE_MULTIPLE


class PaperModel(GeneratorModel):
    """The SwinUNETR of arXiv:2609.04747, run in sliding windows."""

    def __init__(self, config: GeneratorConfig) -> None:
        if not find_spec("einops"):
            raise InputError("generators of the paper preset need the paper extra: pip install '.[paper]'")
        from beam3r.mr.monai_parts import SwinUNETR

        super().__init__(config)
        self.network = SwinUNETR(in_channels=1, out_channels=1, feature_size=config.features[0], use_v2=True)

    def forward(self, z_scores_n1zyx: Tensor) -> Tensor:
        return self.network(z_scores_n1zyx)

    def translate(self, signal_zyx: Tensor, body_zyx: Tensor, box: tuple[slice, ...]) -> Tensor:
        from beam3r.mr.monai_parts import sliding_window_inference

        def window(both: Tensor) -> Tensor:  # skipping the empty ones changes no voxel of the body
            return self(both[:, :1]) if both[:, 1].any() else torch.zeros_like(both[:, :1])

        both = torch.stack([z_scores(signal_zyx), body_zyx.to(signal_zyx)])[None]
        output = sliding_window_inference(both, self.config.window_zyx, 1, window, WINDOW_OVERLAP)
        assert isinstance(output, Tensor)
        return self.to_hu(output[0, 0][box])


def z_scores(signal_zyx: Tensor) -> Tensor:
    """Over the whole volume, background included, as the published weights expect."""
    return (signal_zyx - signal_zyx.mean()) / signal_zyx.std().clamp(min=1e-8)


def build_model(config: GeneratorConfig) -> GeneratorModel:
    return {"lean": LeanModel, "paper": PaperModel}[config.preset](config)


def patch_discriminator() -> nn.Sequential:
    """The published 3D PatchGAN. It sees the CT alone."""
    layers: list[nn.Module] = [nn.Conv3d(1, 64, 4, 2, 1), nn.LeakyReLU(0.2)]
    for inputs, outputs, stride in (64, 128, 2), (128, 256, 1):
        layers += nn.Conv3d(inputs, outputs, 4, stride, 1), nn.BatchNorm3d(outputs), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Conv3d(256, 1, 4, 1, 1))
