"""Photon fluence in the isocentre plane: the input of the transport, whatever has shaped it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

PIXEL_MM = 1.0  # of the raster that takes a field whose edges lie askew
SAMPLES = 2  # along each side of such a pixel
# Sampling, turning, pooling and reading pixels as flat add (1 + 2 + 3 + 4) / 48 mm2. This takes that variance out.
SHARPENING = 10 / 48 / 2


@dataclass(frozen=True, eq=False)
class Fluence:
    """A raster of flat cells, in multiples of the machine's photons per cm2. Cells may have any width, even none.

    `values` (u, v) lies between the rising edges `u_mm` and `v_mm`. Gradients reach all three.
    """

    values: Tensor
    u_mm: Tensor
    v_mm: Tensor

    def bounds_mm(self, turn: np.ndarray) -> np.ndarray | None:
        """The lowest and the highest corner of what is lit or wants a gradient, after `turned`."""
        u_mm, v_mm = (edges.detach().numpy() for edges in (self.u_mm, self.v_mm))
        lit = np.outer(np.diff(u_mm) > 0, np.diff(v_mm) > 0)
        if not self.values.requires_grad:
            lit &= self.values.numpy() != 0
        if len(bands := np.flatnonzero(lit.any(0))) == 0:
            return None
        ends = lit[:, bands].argmax(0), len(lit) - lit[::-1, bands].argmax(0)
        corners_mm = np.concatenate([np.c_[u_mm[end], v_mm[bands + side]] for end in ends for side in (0, 1)]) @ turn
        return np.array([corners_mm.min(0), corners_mm.max(0)], float)

    def turned(self, turn: np.ndarray) -> "Fluence":
        """On other axes, in which the rows of `turn` are this one's. Right angles and mirrors are exact."""
        if turn[0, 0] == 0:
            return Fluence(self.values.T, self.v_mm, self.u_mm).turned(turn[::-1])
        if turn[0, 1] != 0:
            return self._resampled(turn)
        flipped = [axis for axis in (0, 1) if turn[axis, axis] < 0]
        edges = (-mm.flip(0) if axis in flipped else mm for axis, mm in enumerate((self.u_mm, self.v_mm)))
        return Fluence(self.values.flip(flipped), *edges)

    def _resampled(self, turn: np.ndarray) -> "Fluence":
        """Both rasters lie on whole multiples of their pixels, so the result is linear in the fluence."""
        own_bounds_mm, bounds_mm = self.bounds_mm(np.eye(2)), self.bounds_mm(turn)
        assert own_bounds_mm is not None and bounds_mm is not None
        step_mm = PIXEL_MM / SAMPLES
        own_u, own_v = (_pixel_edges_mm(span_mm, step_mm) for span_mm in own_bounds_mm.T)
        own = _overlaps(own_u, self.u_mm) @ self.values @ _overlaps(own_v, self.v_mm).T

        u_mm, v_mm = (_pixel_edges_mm(span_mm, step_mm) for span_mm in bounds_mm.T)
        centres_mm = torch.cartesian_prod(u_mm[1:], v_mm[1:]).view(len(u_mm) - 1, -1, 2) - step_mm / 2
        first_mm, last_mm = (torch.stack([own_u[end], own_v[end]]) for end in (0, -1))
        places = 2 * (centres_mm @ torch.tensor(turn.T.copy()).float() - first_mm) / (last_mm - first_mm) - 1
        sampled = functional.grid_sample(own[None, None], places.flip(-1)[None], align_corners=False)
        values = functional.avg_pool2d(sampled, SAMPLES)[0, 0]
        for axis in 0, 1:  # the outermost pixels are dark, so nothing wraps round
            values = values - SHARPENING * (values.roll(1, axis) - 2 * values + values.roll(-1, axis))
        return Fluence(values, u_mm[::SAMPLES], v_mm[::SAMPLES])


def _pixel_edges_mm(span_mm: np.ndarray, step_mm: float) -> Tensor:
    """Whole pixels around a span, with two dark ones on each side."""
    first, last = math.floor(span_mm[0] / PIXEL_MM) - 2, math.ceil(span_mm[1] / PIXEL_MM) + 2
    return first * PIXEL_MM + step_mm * torch.arange(round((last - first) * PIXEL_MM / step_mm) + 1)


def _overlaps(pixel_edges_mm: Tensor, cell_edges_mm: Tensor) -> Tensor:
    """The share of each pixel that each cell covers. An edge on a pixel's border gives its gradient to one pixel."""
    below = (cell_edges_mm - pixel_edges_mm[:-1, None]) / pixel_edges_mm.diff()[:, None]
    return torch.where((below >= 0) & (below < 1), below, below.detach().clamp(0, 1)).diff(dim=1)
