"""MR tissue signal from a CT, with a random contrast that is centred on balanced SSFP and reaches to T1 and T2.

Signal is in units of fat. Lung, gas and cortical bone each draw a dark level of their own from one range, and soft
tissue varies from organ to organ, so a generator has to learn anatomy and cannot invert a curve.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from beam3r.geometry.grid import Vector
from beam3r.simulation.fields import Sampling, log_uniform, ramp

OUTSIDE, OTHER, BONE, PART_COUNT = 0, 1, 2, 256  # the labels after BONE are organs
ORGAN_RADII_MM = 22.0, 13.0, 8.0, 4.5
SOFT_HU = (-5, 190)
BONE_HU, LOWEST_MARROW_HU = 150, -150
CORTEX_GAP_MM, WIDEST_MARROW_MM2 = 6.0, 2500.0
DARKEST = 0.13


def find_parts(hu_zyx: np.ndarray, body_zyx: np.ndarray, spacing_xyz_mm: Vector) -> np.ndarray:
    """Bones, and regions shaped like organs without naming them: what balls of each radius can sweep in soft tissue."""
    smooth = ndimage.uniform_filter(hu_zyx.astype(np.float32), (1, 3, 3))[::2]
    free, spacing_mm = (smooth > SOFT_HU[0]) & (smooth < SOFT_HU[1]), np.multiply(spacing_xyz_mm[::-1], (2, 1, 1))
    parts, used = np.full(free.shape, OTHER, np.uint8), 0
    for radius_mm in ORGAN_RADII_MM:
        cores, count = ndimage.label(ndimage.distance_transform_edt(free, spacing_mm) > radius_mm)
        if count:
            distance_mm, nearest = ndimage.distance_transform_edt(cores == 0, spacing_mm, return_indices=True)
            swept = (distance_mm < 1.2 * radius_mm + 2) & (parts == OTHER)
            parts[swept] = BONE + 1 + (cores[tuple(nearest[:, swept])] + used) % (PART_COUNT - BONE - 1)
            free, used = free & ~swept, used + count
    parts = parts.repeat(2, 0)[: len(hu_zyx)]
    parts[_whole_bones(hu_zyx, spacing_xyz_mm[0])] = BONE
    return parts * body_zyx


def _whole_bones(hu_zyx: np.ndarray, pixel_mm: float) -> np.ndarray:
    """With their marrow, whose HU can be those of fat or muscle. The rib cage and the pelvic ring stay open."""
    window = 1, *[2 * round(CORTEX_GAP_MM / pixel_mm / 2) + 1] * 2
    grown = ndimage.maximum_filter(hu_zyx > BONE_HU, window)
    for plane in grown:
        holes, _ = ndimage.label(~plane)
        plane |= (np.bincount(holes.ravel()) * pixel_mm**2 < WIDEST_MARROW_MM2)[holes]
    return ndimage.minimum_filter(grown, window) & (hu_zyx > LOWEST_MARROW_HU)


def tissue_signal(hu_zyx: Tensor, parts_zyx: Tensor, at: Sampling, rng: np.random.Generator) -> Tensor:
    smooth_hu = at.blur(hu_zyx, 2.0)
    hu = torch.lerp(hu_zyx, smooth_hu, rng.uniform(0, 0.5))  # MR does not share the CT's noise
    # A CT's edges pass through the HU of fat beside air, and of marrow beside bone. Real MR has no such rims.
    rimless = rng.random() < 0.65
    muscle = log_uniform(rng, 0.06, 0.4) if rng.random() < 0.4 else rng.uniform(0.22, 0.6)
    soft = _soft_tissue(smooth_hu, parts_zyx, muscle, at, rng)

    middle_hu, half_hu = rng.uniform(-50, -10), rng.uniform(10, 70)
    fat = ramp(hu, middle_hu + half_hu, middle_hu - half_hu)
    if rimless:
        fat *= ramp(at.blur(ramp(hu_zyx, -200, -400), 1.5), rng.uniform(0.2, 0.5), 0.05)
    signal = torch.lerp(soft, soft.new_tensor(1.0 if rng.random() < 0.85 else rng.uniform(0.6, 1)), fat)
    if rng.random() < 0.35:  # fat and water cancel where they share a voxel
        mixed = at.blur(fat, rng.uniform(0.8, 1.4)) * ramp(smooth_hu, -250, -120)
        signal *= 1 - rng.uniform(1, 3.8) * mixed * (1 - mixed) * ramp(smooth_hu, -250, -120)

    _add_marrow(signal, hu, hu_zyx, parts_zyx, rimless, at, rng)
    cortex_hu = rng.uniform(180, 480)
    signal.lerp_(signal.new_tensor(_dark(rng)), ramp(hu, cortex_hu, cortex_hu + log_uniform(rng, 80, 900)))
    if rng.random() < 0.6:  # the dermis has a short T2
        signal *= 1 - rng.uniform(0, 0.9) * ramp(at.blur((parts_zyx == OUTSIDE).float(), 1.5), 0.03, 0.3)
    return _aerated(signal, hu, rng) * (parts_zyx != OUTSIDE)


def _add_marrow(
    signal: Tensor, hu: Tensor, sharp_hu: Tensor, parts: Tensor, rimless: bool, at: Sampling, rng: np.random.Generator
) -> None:
    """It fills either whole bones, or whatever is dense. MR also shows a cortex that is too thin to reach high HU."""
    outline: Tensor | None
    if rimless and rng.random() < 0.6:
        outline = at.blur((parts == BONE).float(), 1.6)
        marrow = ramp(outline, 0.5, 0.85)
    else:
        outline = at.blur(ramp(sharp_hu, 110, 200), 1.6) if rimless and rng.random() < 0.6 else None
        marrow_hu = rng.uniform(85, 190)
        marrow = ramp(hu, marrow_hu, marrow_hu + rng.uniform(20, 120))
        marrow = ramp(at.blur(marrow, 2.5), 0.35, 0.75) if rimless else marrow
    signal.lerp_(rng.uniform(0.12, 0.95) * at.field(rng, 90).mul_(0.25).exp_(), marrow)
    if outline is not None:
        signal *= 1 - rng.uniform(1.5, 3.8) * outline * (1 - outline)


def _dark(rng: np.random.Generator) -> float:
    return DARKEST * rng.random() ** 2


def _soft_tissue(smooth_hu: Tensor, parts_zyx: Tensor, muscle: float, at: Sampling, rng: np.random.Generator) -> Tensor:
    variety = min(rng.uniform(0, 1.6), 1.0)
    levels = muscle * np.exp(variety * rng.normal(rng.uniform(0, 0.45), rng.uniform(0.1, 0.55), PART_COUNT))
    fluid, void = rng.uniform(0.75, 1.5), rng.uniform(0.02, 0.12)
    kind, dark_blood = rng.random(PART_COUNT), rng.random() < 0.3 * variety
    levels[kind < variety * rng.uniform(0, 0.2)] = fluid
    levels[kind > 1 - 0.3 * dark_blood] = void
    levels[: BONE + 1] = muscle
    soft = at.blur(torch.from_numpy(levels.clip(max=1.5)).float().take(parts_zyx.long()), rng.uniform(1, 3))
    # What the CT does show, such as vessels and the renal cortex, is as likely brighter as darker.
    pivot_hu = rng.uniform(10, 110)
    shading = (ramp(smooth_hu, pivot_hu - 25, pivot_hu + 25) - 0.5) * rng.normal(0, 0.45)
    shading += at.field(rng, log_uniform(rng, 4, 40)) * (variety * rng.uniform(0, 0.25))
    soft *= shading.exp_()
    if rng.random() < 0.6 * variety:  # bowel contents, cysts and the chambers of the heart
        edge = rng.uniform(0.3, 1.8)
        blobs = ramp(at.field(rng, log_uniform(rng, 7, 35)), edge, edge + rng.uniform(0.1, 0.8)) * (parts_zyx > BONE)
        soft.lerp_(soft.new_tensor(void if dark_blood and rng.random() < 0.6 else fluid * rng.uniform(0.6, 1)), blobs)
    if rng.random() < 0.35:  # small vessels and ducts
        edge = rng.uniform(1.2, 2.2)
        specks = ramp(at.field(rng, rng.uniform(3, 6)), edge, edge + 1) * (parts_zyx > BONE)
        soft.lerp_(soft.new_tensor(fluid * rng.uniform(0.5, 1) if rng.random() < 0.7 else void), specks)
    return soft


def _aerated(signal: Tensor, hu: Tensor, rng: np.random.Generator) -> Tensor:
    """Lung keeps anything from none to all of the signal that its tissue would give."""
    solid_hu = rng.uniform(-300, -110)
    solid = ramp(hu, rng.uniform(-750, solid_hu - 100), solid_hu)
    kept = torch.lerp(solid, ramp(hu, -1000, solid_hu), float(np.clip(rng.uniform(-0.3, 1.1), 0, 1)))
    gas, lung = _dark(rng) * (rng.random() < 0.5), _dark(rng)
    lung_hu = rng.uniform(-990, -930)
    floor = ramp(hu, lung_hu, lung_hu + rng.uniform(20, 150)).mul_(lung - gas).add_(gas)
    return floor.lerp_(signal, kept)
