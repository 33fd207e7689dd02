"""The typed configuration of a synthetic-CT generator, and its presets."""

from dataclasses import dataclass
from math import log

from beam3r.geometry.grid import Index, Vector
from beam3r.nets.config import Preset

PUBLISHED_FEATURES = 48
PUBLISHED_WINDOW_ZYX = (64, 160, 160)


@dataclass(frozen=True)
class GeneratorConfig:
    preset: Preset
    region: str | None  # None serves any region
    voxel_xyz_mm: Vector  # images are brought to this spacing
    features: tuple[int, ...]  # lean: of each level of the U-Net; paper: SwinUNETR's one feature size
    hu_mean: float  # the network's output is (HU - mean) / std
    hu_std: float
    context_slices: tuple[int, ...] = ()  # lean: the slices shown, counted from the one that it translates
    window_zyx: Index = PUBLISHED_WINDOW_ZYX  # paper

    def mismatch(self, spacing_xyz_mm: Vector) -> float:
        """How far an image's voxels are from the generator's."""
        return sum(abs(log(theirs / ours)) for theirs, ours in zip(spacing_xyz_mm, self.voxel_xyz_mm, strict=True))


def lean_preset(region: str | None = None) -> GeneratorConfig:
    return GeneratorConfig("lean", region, (2.0, 2.0, 2.5), (32, 48, 64, 96, 128, 32), 0.0, 500.0, (-4, -1, 0, 1, 4))


def paper_preset(region: str | None, voxel_xyz_mm: Vector, hu_mean: float, hu_std: float) -> GeneratorConfig:
    return GeneratorConfig("paper", region, voxel_xyz_mm, (PUBLISHED_FEATURES,), hu_mean, hu_std)
