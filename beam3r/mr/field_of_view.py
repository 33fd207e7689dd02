"""What exact zeros in an MR mean: air outside a body mask, or the ragged end of a scan, where the patient goes on."""

from typing import Literal

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from beam3r.geometry.grid import Vector

REACH_MM = 15.0  # anatomy changes little over this length
FADED_MM = 5.0  # interpolation has mixed zeros into the last slices
CLEAR_OF_SKIN_MM = 12.0  # a body mask may keep a narrower rim of air
LEAST_AIR_SHARE = 0.005  # of the body's volume
CUT_EDGE = 0.015  # of bright tissue; a mask ends on tissue or noise, and a blur fades to less
STRIDE = 3


def meaning_of_zeros(
    signal_zyx: Tensor, body_zyx: Tensor, spacing_xyz_mm: Vector
) -> Literal["unscanned", "mask"] | None:
    """Where air has noise, zeros were not scanned. The signal is in units of bright tissue."""
    scanned, body = (each[::STRIDE, ::STRIDE, ::STRIDE].cpu().numpy() for each in (signal_zyx > 0, body_zyx))
    if (scanned | body).all():
        return None
    width = 2 * np.ceil(CLEAR_OF_SKIN_MM / STRIDE / np.array(spacing_xyz_mm[::-1])).astype(int) + 1
    if (scanned & ~ndimage.maximum_filter(body, width)).sum() > LEAST_AIR_SHARE * body.sum():
        return "unscanned"
    rows = signal_zyx[::STRIDE, ::STRIDE]
    outermost = rows.gather(2, (rows > 0).byte().argmax(2, keepdim=True))[rows.amax(2) > 0]
    return "mask" if len(outermost) and outermost.median() > CUT_EDGE else None


def continued(signal_zyx: Tensor, slice_mm: float) -> Tensor:
    """Each column along z, with its last whole voxel repeated a short way into the zeros at either end."""
    scanned, count = (signal_zyx > 0).byte(), len(signal_zyx)
    first, last = scanned.argmax(0), count - 1 - scanned.flip(0).argmax(0)
    faded, reach, middle = round(FADED_MM / slice_mm), round(REACH_MM / slice_mm), (first + last) // 2
    low = torch.where(first > 0, (first + faded).minimum(middle), first)
    high = torch.where(last < count - 1, (last - faded).maximum(middle), last)
    below, above = (signal_zyx.gather(0, end[None]) for end in (low, high))
    z = torch.arange(count, device=signal_zyx.device)[:, None, None]
    signal_zyx = torch.where((z < low) & (z >= first - reach), below, signal_zyx)
    return torch.where((z > high) & (z <= last + reach), above, signal_zyx)
