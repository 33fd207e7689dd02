"""Keeping a linear model's gains the same wherever its lattice ends, since the ends would give the field away."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from beam3r.kernels.packing import unpack
from beam3r.nets.model import CORRECTION_UNIT, DoseModel
from beam3r.physics.electrons import HEIGHT, SLICE
from beam3r.physics.field_box import LEAST_NODES
from beam3r.physics.scatter import POOL
from beam3r.physics.view import BeamView

CELL_NODES = {HEIGHT: 2 * POOL, SLICE: POOL}  # lattices end on whole cells
UNUSED_NODES = {HEIGHT: 6, SLICE: 4}  # so near to its end, a lattice holds little dose
WEIGHT = 12.0


def dependence_on_ends(
    model: DoseModel, view: BeamView, outputs: Tensor, mirrored_axes: tuple[int, ...], rng: np.random.Generator
) -> Tensor:
    """The mean squared change of the gains when one side of the lattice is cut off, weighted by dose."""
    assert view.analytic is not None
    axis = int(rng.choice(list(CELL_NODES)))
    count, cell, unused = view.lattice.shape[axis], CELL_NODES[axis], UNUSED_NODES[axis]
    if (spare_cells := (count - LEAST_NODES) // cell) < 1:
        return outputs.new_zeros(())
    kept = count - cell * int(rng.integers(1, spare_cells + 1))
    start, inner = (0, 0) if rng.random() < 0.5 else (count - kept, unused)
    cut = replace(view, inputs=[each.narrow(axis, start, kept).contiguous() for each in view.inputs])
    own = unpack(model.outputs(cut, mirrored_axes)).narrow(axis + 1, inner, kept - unused)
    whole = unpack(outputs).narrow(axis + 1, start + inner, kept - unused)
    weights = (view.analytic.detach() / view.analytic.detach().max().clamp(min=torch.finfo().tiny)).square()
    squares = (CORRECTION_UNIT * (own - whole)).square().sum(0) * weights.narrow(axis, start + inner, kept - unused)
    return WEIGHT * squares.sum() / weights.sum().clamp(min=1)
