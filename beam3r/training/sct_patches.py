"""Training samples for the published generator: patches of a pair, augmented as in arXiv:2609.04747."""

import numpy as np
import torch
from torch import Tensor

from beam3r.geometry.grid import Index
from beam3r.mr.monai_parts import transforms
from beam3r.mr.networks import z_scores
from beam3r.physics.tissue import AIR_HU
from beam3r.training.sct_subjects import Volumes

PATCHES = 2  # from one patient
INSIDE_SHARE = 0.75  # of the patches' centres


def draw_patches(volumes: Volumes, window_zyx: Index, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Z-scored MR, HU and the body mask, each as (patch, 1, z, y, x)."""
    assert volumes.signal_zyx is not None
    mr = z_scores(volumes.signal_zyx.float())
    whole = (mr, float(mr.min())), (volumes.hu_zyx, AIR_HU), (volumes.body_zyx, 0)
    augment = _augmentation().set_random_state(int(rng.integers(2**32)))
    patches = []
    for _ in range(PATCHES):
        box = _box(volumes.body_zyx, window_zyx, rng)
        mirrored = [axis for axis in (1, 2, 3) if rng.random() < 0.5]
        signal, hu, body = (
            _plain(transforms.SpatialPad(window_zyx, value=fill)(values[box][None].float())).flip(mirrored)
            for values, fill in whole
        )
        patches.append((_plain(augment(signal)), hu, body))
    signal, hu, body = map(torch.stack, zip(*patches, strict=True))
    return signal, hu, body


def _augmentation() -> transforms.Compose:
    sigma = (0.5, 1.5)
    return transforms.Compose(
        [
            transforms.RandGaussianNoise(prob=0.1, std=0.1),
            transforms.RandGaussianSmooth(sigma, sigma, sigma, prob=0.2),
            transforms.RandAdjustContrast(prob=0.15, gamma=(0.7, 1.5)),
            transforms.RandScaleIntensity(0.25, prob=0.15),
        ]
    )


def _plain(values: Tensor) -> Tensor:
    return values.as_subclass(Tensor)  # MONAI's own tensors would carry their history through the network


def _box(body_zyx: Tensor, window_zyx: Index, rng: np.random.Generator) -> tuple[slice, ...]:
    wanted = body_zyx if rng.random() < INSIDE_SHARE or body_zyx.all() else ~body_zyx
    centre = np.unravel_index(rng.choice(np.flatnonzero(wanted.numpy())), body_zyx.shape)
    starts = np.subtract(centre, np.array(window_zyx) // 2).clip(0, np.subtract(body_zyx.shape, window_zyx).clip(0))
    return tuple(slice(start, start + count) for start, count in zip(starts, window_zyx, strict=True))
