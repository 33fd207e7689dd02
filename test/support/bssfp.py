"""A 0.35 T balanced SSFP image simulated from a CT, by a recipe that training does not use.

It shares nothing with BEAM3R's simulator. Voxels are classified and not blended, signal comes from the steady-state
equation and assumed relaxation times, and resolution and noise are those of a truncated k-space.
"""

import numpy as np
from scipy import fft, ndimage

TR_MS, FLIP_DEG, RESOLUTION_MM = 3.4, 60.0, 3.0
# The upper limit in HU, then proton density, T1 and T2 in ms.
TISSUES = {
    "gas": (-950, 0.0, 1000, 100),
    "lung": (-500, 0.15, 950, 85),
    "dense lung": (-200, 0.55, 950, 85),
    "fat": (-30, 1.0, 190, 85),
    "fluid": (18, 1.0, 2200, 1100),
    "muscle": (65, 0.75, 500, 48),
    "organ": (160, 0.8, 350, 52),
    "marrow": (350, 0.55, 330, 70),
    "spongy bone": (600, 0.3, 330, 60),
    "cortical bone": (np.inf, 0.1, 200, 3),
}


def steady_state(density, t1_ms, t2_ms, phase):
    """The magnitude at half of TR, where `phase` is the precession in one TR; pi is on resonance."""
    e1, e2, flip = np.exp(-TR_MS / t1_ms), np.exp(-TR_MS / t2_ms), np.radians(FLIP_DEG)
    cos = np.cos(phase)
    below = (1 - e1 * np.cos(flip)) * (1 - e2 * cos) - e2 * (e1 - np.cos(flip)) * (e2 - cos)
    return density * np.sqrt(e2) * (1 - e1) * np.sin(flip) * np.sqrt(1 - 2 * e2 * cos + e2**2) / below


def simulate(hu_zyx, spacing_xyz_mm, seed=0, noise=0.03, masked=True):
    """Fat is about 1, and `noise` is its standard deviation. The CT must be -1024 outside the body."""
    rng, body = np.random.default_rng(seed), hu_zyx > -1024
    body = np.array([ndimage.binary_fill_holes(plane) for plane in body])
    limits, *properties = np.array(list(TISSUES.values()), np.float32).T
    tissue = np.digitize(ndimage.gaussian_filter(hu_zyx.astype(np.float32), (0, 0.5, 0.5)), limits)
    # The outline is tissue, however much air the smoothing mixed into it.
    tissue[body & ~ndimage.minimum_filter(body, (1, 3, 3)) & (tissue < 3)] = list(TISSUES).index("muscle")
    axes = zip(hu_zyx.shape, spacing_xyz_mm[::-1], strict=True)
    z, y, x = np.ix_(*(((np.arange(n) - n / 2) * mm / 200).astype(np.float32) for n, mm in axes))
    a, b, c, d = rng.uniform(-1, 1, 4).tolist()
    phase = np.pi + 2.6 * (x**2 - 0.6 * z**2) + a * y  # an imperfect shim puts a band at each flank
    signal = steady_state(*(values[tissue] for values in properties), phase) / steady_state(*TISSUES["fat"][1:], np.pi)
    signal = (signal * body * (1 + 0.35 * y**2 + 0.15 * (b * x + c * y + d * z))).astype(np.float32)

    k_y, k_x = (abs(fft.fftfreq(n, mm)) for n, mm in zip(hu_zyx.shape[1:], spacing_xyz_mm[1::-1], strict=True))
    sampled = np.maximum(k_y[:, None], k_x) <= 1 / (2 * RESOLUTION_MM)
    white = rng.standard_normal((*hu_zyx.shape, 2), np.float32).view(np.complex64)[..., 0]
    image = abs(fft.ifft2(fft.fft2(signal + float(noise / np.sqrt(sampled.mean())) * white) * sampled))
    return image * body if masked else image
