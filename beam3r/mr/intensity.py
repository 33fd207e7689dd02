"""What an MR's voxel values may be, and the scale-free signal that generators work on."""

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.grid import Image

SAMPLE_STEPS = 48  # along each axis; enough for percentiles
NEGATIVE_SHARE = 0.05  # of the bright end; ringing and interpolation stay above this


def sample(values_zyx: np.ndarray) -> np.ndarray:
    return values_zyx[tuple(slice(None, None, max(1, n // SAMPLE_STEPS)) for n in values_zyx.shape)].astype(float)


def require_mr(image: Image) -> None:
    """Refuse a CT, whether in Hounsfield units or never rescaled to them."""
    values = sample(image.values_zyx)
    low, high = np.percentile(values, [2, 99])
    if low < min(-30, -NEGATIVE_SHARE * high):
        raise InputError(
            f"voxels: not an MR image; values go down to {values.min():g}, as in a CT in Hounsfield units"
            " (MR magnitudes are not negative)"
        )
    if _is_unscaled_ct(values[values > 300]):
        raise InputError(
            "voxels: not an MR image; fat is near 920 and muscle near 1060, as in a CT that was never rescaled"
        )


def _is_unscaled_ct(tissue: np.ndarray) -> bool:
    """Two close peaks, a tail of bone, and almost nothing below them. MR has more partial volume."""
    shares = np.histogram(tissue, [400, 800, 860, 970, 990, 1130, 1250, np.inf])[0] / max(tissue.size, 1)
    between, _, fat, _, muscle, _, bone = shares
    return bool(between < 0.125 and fat > 0.1 and muscle > 0.2 and 0.01 < bone < 0.25)


def magnitude(values_zyx: np.ndarray) -> np.ndarray:
    """A float32 copy with no signal at 0 and the brightest voxel at 1. An offset, as from z-scoring, is removed."""
    lowest, highest = float(values_zyx.min()), float(values_zyx.max())
    if not np.isfinite([lowest, highest]).all():
        raise InputError("voxels: the values are not all finite")
    low, high = np.percentile(sample(values_zyx), [2, 99])
    zero = float(low) if low < -NEGATIVE_SHARE * high else max(lowest, 0.0)
    if highest <= zero:
        raise InputError(f"voxels: no patient found; no voxel is brighter than {zero:g}")
    signal = np.subtract(values_zyx, zero, dtype=np.float32, order="C")
    signal /= highest - zero
    return signal.clip(0, out=signal)
