"""What a scanner adds to tissue signal, drawn at random: shading, bands, ghosts, resolution and noise."""

import numpy as np
import torch
from torch import Tensor

from beam3r.simulation.fields import Sampling, log_uniform, ramp, white_noise

# Slices are thick along z, y or x, or not at all.
THICK_AXES, THICK_SHARES = (0, 1, 2, None), (0.27, 0.1, 0.02, 0.61)


def acquire(signal_zyx: Tensor, body_zyx: Tensor, at: Sampling, rng: np.random.Generator, harm: float = 1.0) -> Tensor:
    """The magnitude image. `body_zyx` runs from 0 to 1. `harm` scales most artefacts, for an image with its own."""
    shading = at.field(rng, rng.uniform(90, 300)) * (harm * rng.uniform(0, 0.3))
    if rng.random() < 0.4:  # surface coils see less of the middle
        shading -= rng.uniform(0.3, 1.3) * ramp(at.blur(body_zyx, 40.0), 0.55, 1.0)
    if rng.random() < 0.3 * harm:  # slices from different breath-holds differ in brightness
        z_mm, y_mm, x_mm = at.axes_mm
        shading += Sampling((z_mm, y_mm[:1], x_mm[:1])).field(rng, 6) * rng.uniform(0, 0.3)
    signal = signal_zyx * shading.exp_()
    if rng.random() < 0.35 * harm:  # balanced SSFP is dark wherever the off-resonance phase passes an odd half turn
        turns = at.field(rng, rng.uniform(120, 300)) * rng.uniform(0.1, 0.6) + rng.uniform(-0.3, 0.3)
        from_band = (turns.remainder_(1) - 0.5) / rng.uniform(0.02, 0.1)
        signal *= 1 - rng.uniform(0.3, 0.9) / (1 + from_band.square_()).square_()
    if rng.random() < 0.2 * harm:  # breathing
        signal += rng.uniform(0, 0.07) * signal.roll(
            int(rng.integers(6, 50) * rng.choice([-1, 1])), int(rng.integers(1, 3))
        )

    signal = _resolved(signal, at, rng, harm)
    noise = white_noise(rng, 2, *signal.shape) * (harm * log_uniform(rng, 0.004, 0.075))
    real, imaginary = signal + noise[0], noise[1]
    if rng.random() < 0.4:  # the image was interpolated from a coarser one
        sigma_mm = rng.uniform(0.7, 1.2)
        real, imaginary = at.blur(real, sigma_mm), at.blur(imaginary, sigma_mm)
    signal = torch.sqrt(real.square_().add_(imaginary.square_()))
    axis = THICK_AXES[rng.choice(len(THICK_AXES), p=THICK_SHARES)]
    if axis is not None and rng.random() < harm:
        signal = at.thicken(signal, axis, rng.uniform(3.5, 10), rng.random() if rng.random() < 0.7 else None)
    elif rng.random() < 0.45 * harm:  # masked, as in the challenge: tightly, or with a rim of air
        signal *= body_zyx > 0.5 if rng.random() < 0.6 else at.blur(body_zyx, rng.uniform(1, 4)) > 0.1
    return signal


def _resolved(signal_zyx: Tensor, at: Sampling, rng: np.random.Generator, harm: float) -> Tensor:
    kind = rng.random()
    if kind < 0.3:  # sharper than the CT, with ringing
        return torch.lerp(at.blur(signal_zyx, 1.8), signal_zyx, rng.uniform(1, 1 + harm))
    if kind < 0.3 + 0.45 * harm:
        signal_zyx = at.thicken(signal_zyx, 0, rng.uniform(2, 5), None)
        return at.blur(signal_zyx, rng.uniform(0.7, 1.9))
    return signal_zyx
