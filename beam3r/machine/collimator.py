"""Ideal leaves and jaws, as fluence along leaf travel (u) and leaf stacking (v)."""

import torch
from torch import Tensor

from beam3r.machine.linac import Linac
from beam3r.plan.fluence import Fluence


def collimated(machine: Linac, left_mm: Tensor, right_mm: Tensor, jaws_mm: Tensor | None = None) -> Fluence:
    """`jaws_mm` are the low and high jaw along u, then along v. A closed pair passes nothing, and has no gradient."""
    sides_mm = (torch.arange(machine.leaf_pairs + 1) - machine.leaf_pairs / 2) * machine.leaf_width_mm
    tips_mm, sides_mm = _within_jaws(machine, torch.stack([left_mm, right_mm]), sides_mm, jaws_mm)
    (pairs,) = ((tips_mm[1] > tips_mm[0]) & (sides_mm.diff() > 0)).nonzero(as_tuple=True)
    if len(pairs) == 0:
        return Fluence(torch.zeros(1, 1), torch.zeros(2), torch.zeros(2))
    # Every tip is an edge of its own, also where two coincide, so that each has its own gradient.
    u_mm, order = tips_mm[:, pairs].flatten().sort(stable=True)
    first, last = order.argsort().view(2, -1)
    cell = torch.arange(len(u_mm) - 1)[:, None]
    values = torch.zeros(len(cell), int(pairs[-1] - pairs[0]) + 1)
    values[:, pairs - pairs[0]] = ((first <= cell) & (cell < last)).float()
    return Fluence(values, u_mm, sides_mm[pairs[0] : pairs[-1] + 2])


def rastered(machine: Linac, pixel_mm: float, values_vu: Tensor, jaws_mm: Tensor) -> Fluence:
    """Square pixels around the axis."""
    u_mm, v_mm = (pixel_mm * (torch.arange(count + 1) - count / 2) for count in values_vu.shape[::-1])
    return Fluence(values_vu.T, *_within_jaws(machine, u_mm, v_mm, jaws_mm))


def _within_jaws(machine: Linac, u_mm: Tensor, v_mm: Tensor, jaws_mm: Tensor | None) -> tuple[Tensor, Tensor]:
    if jaws_mm is not None:
        # A jaw that lies exactly on an edge takes its gradient, since it may close further.
        u_mm, v_mm = (
            torch.where(mm >= high, high, torch.where(mm <= low, low.minimum(high), mm))
            for mm, (low, high) in zip((u_mm, v_mm), jaws_mm.view(2, 2), strict=True)
        )
    return u_mm.clamp(-machine.jaw_mm, machine.jaw_mm), v_mm.clamp(-machine.jaw_mm, machine.jaw_mm)
