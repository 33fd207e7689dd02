"""The loss of one dose map, on the CT's grid."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from beam3r.evaluation.map_metrics import HIGH_DOSE
from beam3r.plan.beams import Beam

AIR_WEIGHT = {"photon": 0.02, "proton": 0.2}  # Monte Carlo dose in air is far noisier than in tissue
DEPTH_BIN_VOXELS = 2
REGION_VOXELS = 6
NEGATIVE_WEIGHT = 40.0
REGION_WEIGHT, DEPTH_DOSE_WEIGHT, TOTAL_WEIGHT = 3.0, 1.5, 0.25


@dataclass(frozen=True, eq=False)
class Comparison:
    """A prediction and its label in the prediction's box (z, y, x), in Gy."""

    beam: Beam
    predicted: Tensor
    label: Tensor
    tissue: Tensor  # 1 in tissue and 0 in air
    label_total: float | None  # over all tissue, if the box is meant to hold the whole dose
    slice_voxels: float = 1.0  # a slice's thickness over a voxel's width


def _square_sum(values: Tensor) -> Tensor:
    return values.flatten() @ values.flatten()


def _region_sums(values: Tensor) -> Tensor:
    for _ in range(values.ndim):  # each round sums along the first axis and moves it to the end
        whole = functional.pad(values, (0, 0, 0, 0, 0, -len(values) % REGION_VOXELS))
        values = whole.unflatten(0, (-1, REGION_VOXELS)).sum(1).movedim(0, -1)
    return values


def lean_loss(pair: Comparison) -> Tensor:
    """The root of a sum of squared errors: by voxel, by region, along the depth dose, and in total.

    Squares leave the fit unbiased by label noise. Scales come from the prediction, which has none.
    """
    predicted, error = pair.predicted.detach() * pair.tissue, pair.predicted - pair.label
    peak = torch.maximum(predicted.max(), 0.05 * pair.predicted.detach().max() + 1e-12)
    high = (predicted >= HIGH_DOSE * peak).count_nonzero().clamp(min=500)
    in_tissue, air_weight = error * pair.tissue, AIR_WEIGHT[pair.beam.particle]
    squares = (1 - air_weight) * _square_sum(in_tissue) + air_weight * _square_sum(error)
    squares = squares + REGION_WEIGHT * _square_sum(_region_sums(in_tissue)) / REGION_VOXELS**3
    # Users get no negative dose, and cutting it off would keep a field from being the sum of its parts.
    squares = squares + NEGATIVE_WEIGHT * _square_sum(pair.predicted.clamp(max=0))
    along_x, along_y, along_z = pair.beam.direction.tolist()
    volumes = [values if along_z else values.sum(0, keepdim=True) for values in (predicted, in_tissue)]
    z, y, x = (torch.arange(count, device=error.device) for count in volumes[0].shape)
    depth = (x * along_x + y[:, None] * along_y + z[:, None, None] * (along_z * pair.slice_voxels)).flatten()
    bins = ((depth - depth.min()) / DEPTH_BIN_VOXELS).long()
    # Counted on the host, so that a GPU is not waited for.
    reach = np.abs([along_z * pair.slice_voxels, along_y, along_x]) @ np.subtract(volumes[0].shape, 1)
    count = int(reach / DEPTH_BIN_VOXELS + 0.01) + 1
    curve, curve_error = (error.new_zeros(count).index_add(0, bins, values.flatten()) for values in volumes)
    least = 30 * peak  # a beam that only brushes the patient has no depth dose to speak of
    depth_dose = (curve_error / curve.max().clamp(min=least)).square().mean()
    missing = curve_error.sum()
    if pair.label_total is not None:
        missing = missing - (pair.label_total - pair.label.flatten() @ pair.tissue.flatten())
    total = (missing / curve.sum().clamp(min=20 * least)).square()
    return (squares / (high * peak**2) + DEPTH_DOSE_WEIGHT * depth_dose + TOTAL_WEIGHT * total).sqrt()


def published_loss(pair: Comparison, valid: Tensor, dose_scale_gy: float) -> Tensor:
    """The losses of arXiv:2609.04747. `valid` marks the voxels of the box that the cuboid covers."""
    predicted, label = (values * valid / dose_scale_gy for values in (pair.predicted, pair.label))
    error, peak = predicted - label, label.max().clamp(min=torch.finfo(label.dtype).tiny)
    mae = error[label >= HIGH_DOSE * peak].abs().mean().nan_to_num() / peak
    if pair.beam.particle == "photon":
        return error.square().mean() + 2e-4 * mae
    negative = predicted.clamp(max=0).square().sum()
    return (error.square().sum() + 1e-2 * negative) / valid.sum().clamp(min=1) + 1e-4 * mae
