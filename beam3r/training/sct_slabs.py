"""Training samples for the lean generator: a few axial slices of MR, deformed at random, and the middle one's CT."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beam3r.mr.config import GeneratorConfig
from beam3r.physics.tissue import AIR_HU
from beam3r.simulation.fields import Sampling, log_uniform, ramp
from beam3r.simulation.mr_contrast import OUTSIDE, tissue_signal
from beam3r.simulation.mr_scanner import acquire
from beam3r.training.sct_subjects import Volumes

NARROW_PIXELS = 128  # limbs and crops, but no trunk
REAL_HARM = 0.35  # a real MR has artefacts already
MIRRORED_SHARE = 0.35  # the liver's side is a clue worth keeping
SHIFTS = 4  # of each slice's CT, in opposite pairs; one alone would make the gradient noisy
TISSUE_HU = -175
LUNG_SPREAD = 0.2  # of the logarithm of its density, as from breathing in to breathing out


def draw_slab(
    volumes: Volumes,
    config: GeneratorConfig,
    shape_yx: tuple[int, int],
    rng: np.random.Generator,
    shift_mm: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The MR's context slices in units of bright tissue, and HU. A narrow subject is drawn twice, side by side.

    The HU come `SHIFTS` times over, each with a registration error whose deviation along every axis is `shift_mm`.
    """
    copies = 1 if volumes.hu_zyx[volumes.box].shape[2] > NARROW_PIXELS else 2
    part_yx = shape_yx[0], shape_yx[1] // copies
    signal, hu = zip(*(_draw(volumes, config, part_yx, rng, shift_mm) for _ in range(copies)), strict=True)
    return torch.cat(signal, -1), torch.cat(hu, -1)


def _draw(
    volumes: Volumes, config: GeneratorConfig, shape_yx: tuple[int, int], rng: np.random.Generator, shift_mm: float
) -> tuple[Tensor, Tensor]:
    pixel_mm, middle = config.voxel_xyz_mm[0], config.context_slices.index(0)
    slices_mm = torch.tensor(config.context_slices) * config.voxel_xyz_mm[2] * rng.uniform(0.8, 1.2)
    source = Sampling.of(slices_mm, volumes.hu_zyx[volumes.box].shape[1:], pixel_mm)
    depth = _bent_slices(volumes, source, rng)
    hu = _slices(volumes.hu_zyx[volumes.box], depth)
    if volumes.signal_zyx is not None:
        signal, body = _slices(volumes.signal_zyx[volumes.box], depth), (hu > AIR_HU).float()
        signal = signal.pow_(log_uniform(rng, 0.8, 1.25))
    else:
        assert volumes.parts_zyx is not None
        parts = volumes.parts_zyx[volumes.box].gather(0, depth.round().long())
        hu += ramp(hu, -400, -700) * (hu + 1000).clamp_(min=0) * float(np.expm1(rng.normal(0, LUNG_SPREAD)))
        signal, body = tissue_signal(hu, parts, source, rng), (parts != OUTSIDE).float()

    target = Sampling.of(slices_mm, shape_yx, pixel_mm)
    points = _warp(source, target, rng)
    above_air = _read(hu[middle, None] - AIR_HU, points, "bicubic").clamp_(min=0).repeat(SHIFTS, 1, 1)
    if shift_mm:  # within tissue only, for the skin is where the MR shows it
        shifted = _shifted(volumes, depth[middle], points, rng.normal(0, shift_mm, (SHIFTS // 2, 3)))
        above_air = torch.where(shifted.minimum(above_air) > TISSUE_HU - AIR_HU, shifted, above_air)
    signal, body = _read(signal, points, "bicubic").clamp_(min=0), _read(body, points, "bilinear")
    signal = acquire(signal, body, target, rng, 1.0 if volumes.signal_zyx is None else REAL_HARM)
    if rng.random() < 0.2:  # the field of view ends, perhaps within the patient
        for axis, count in enumerate(shape_yx):
            low, high = (int(rng.uniform(-0.25, 0.25) * count) for _ in range(2))
            for values in signal.movedim(axis + 1, 0), above_air.movedim(axis + 1, 0):
                values[: max(low, 0)] = values[count - max(high, 0) :] = 0
    if volumes.signal_zyx is None:  # as the generator will scale it, give or take what the other slices would change
        inside = signal[middle, ::3, ::3][body[middle, ::3, ::3] > 0.5]
        signal /= float(inside.quantile(0.9).clamp(min=0.3)) if len(inside) else 1.0
    return signal.mul_(float(np.exp(rng.normal(0, 0.15)))), above_air.add_(AIR_HU)


def _bent_slices(volumes: Volumes, at: Sampling, rng: np.random.Generator) -> Tensor:
    """The fractional slice of each voxel of a tilted and bent slab. It stops at the ends, as the generator's does."""
    slices_mm, y_mm, x_mm = at.axes_mm
    count, weights = len(volumes.slice_weights), volumes.slice_weights
    surface_mm = Sampling((slices_mm[:1], y_mm, x_mm)).field(rng, 120) * rng.uniform(0, 7)
    surface_mm += rng.normal(0, 0.1) * (y_mm - y_mm.mean())[:, None] + rng.normal(0, 0.05) * (x_mm - x_mm.mean())
    if rng.random() < 0.08:  # the first or last slices of an image
        slices_mm = slices_mm.clamp(min=0) if rng.random() < 0.5 else slices_mm.clamp(max=0)
    centre = rng.choice(count, p=weights / weights.sum()) + rng.uniform(-0.5, 0.5)
    return ((surface_mm + slices_mm[:, None, None]) / volumes.grid.spacing_xyz_mm[2] + centre).clamp_(0, count - 1)


def _shifted(volumes: Volumes, depth_yx: Tensor, points: Tensor, shifts_xyz_mm: np.ndarray) -> Tensor:
    """A slice's HU above air, moved by each shift and by its opposite."""
    hu = volumes.hu_zyx[volumes.box]
    voxels = torch.from_numpy(np.vstack([shifts_xyz_mm, -shifts_xyz_mm]) / volumes.grid.spacing_xyz_mm).float()
    planes = _slices(hu, (depth_yx + voxels[:, 2, None, None]).clamp_(0, len(hu) - 1)) - AIR_HU
    points = points + 2 * voxels[:, None, None, :2] / torch.tensor(hu.shape[:0:-1])
    return functional.grid_sample(planes[:, None], points, align_corners=True)[:, 0]


def _slices(values_zyx: Tensor, depth: Tensor) -> Tensor:
    below = depth.long()
    first, second = (values_zyx.gather(0, z).float() for z in (below, (below + 1).clamp_(max=len(values_zyx) - 1)))
    return first.lerp_(second, ramp(depth - below, 0.25, 0.75))  # nearer to the nearest slice, so as to blur less


def _warp(source: Sampling, target: Sampling, rng: np.random.Generator) -> Tensor:
    """Where each target pixel reads the source, for `grid_sample`: turned, scaled, mirrored and deformed."""
    _, y_mm, x_mm = target.axes_mm
    angle = rng.normal(0, 0.12)
    scale = log_uniform(rng, 0.85, 1.2) * np.exp(rng.normal(0, 0.07, 2)) * [1 - 2 * (rng.random() < MIRRORED_SHARE), 1]
    matrix = torch.tensor(np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * scale).float()
    points_mm = torch.stack(torch.meshgrid(x_mm - x_mm.mean(), y_mm - y_mm.mean(), indexing="xy"), -1) @ matrix
    two_planes = Sampling((torch.tensor([0.0, 400.0]), y_mm, x_mm))  # far enough apart to be independent
    for scale_mm, most_mm in (110, 9), (35, 2.5):
        points_mm += two_planes.field(rng, scale_mm).movedim(0, -1) * rng.uniform(0, most_mm)
    size_mm = torch.stack([source.axes_mm[2][-1], source.axes_mm[1][-1]])
    room_mm = (size_mm - torch.stack([x_mm[-1], y_mm[-1]])).abs() / 2 + 10
    return (points_mm + room_mm * torch.from_numpy(rng.uniform(-1, 1, 2)).float()) / (size_mm / 2)


def _read(values_zyx: Tensor, points: Tensor, mode: str) -> Tensor:
    return functional.grid_sample(values_zyx[None], points[None], mode, align_corners=True)[0]
