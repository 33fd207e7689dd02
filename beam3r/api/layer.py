"""Dose as a PyTorch tensor, with gradients."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from beam3r.api.plans import Plan
from beam3r.engine import DoseEngine, Patient
from beam3r.engine.adjoint import Delivery
from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.machine import Linac
from beam3r.machine.collimator import collimated, rastered
from beam3r.plan.beams import ControlPoint


class DoseLayer(nn.Module):
    """The summed dose of a plan's beams in one patient. Make one with `DoseCalculator.layer`.

    `weights`, and for photons `left_mm` and `right_mm`, hold the plan's own values, to start an optimisation from.
    """

    weights: Tensor
    left_mm: Tensor
    right_mm: Tensor

    def __init__(self, engine: DoseEngine, patient: Patient, plan: Plan) -> None:
        super().__init__()
        self._plan, self._delivery = plan, Delivery(engine, patient, plan.beams)
        self._points = [beam for beam in plan.beams if isinstance(beam, ControlPoint)]
        self.register_buffer("weights", torch.tensor(plan.weights()))
        for bank in ("left_mm", "right_mm") if self._points else ():
            self.register_buffer(bank, torch.tensor([getattr(point, bank) for point in self._points]))

    def forward(
        self,
        weights: Tensor | None = None,
        *,
        left_mm: Tensor | None = None,
        right_mm: Tensor | None = None,
        jaws_mm: Tensor | None = None,
        fluence: Tensor | None = None,
        pixel_mm: float = 5.0,
    ) -> Tensor:
        """Gy in z, y, x order. Each argument has a row for each map, and takes the place of the plan's.

        `jaws_mm` are X1, X2, Y1 and Y2. `fluence` is a raster around the axis, with rows along the leaves' stacking
        and columns along their travel, and takes the place of the leaves.
        """
        delivery, count = self._delivery, len(self.weights)
        weights = _checked("weights", self.weights if weights is None else weights, (count,))
        if left_mm is None and right_mm is None and jaws_mm is None and fluence is None:
            return delivery.summed(weights)
        machine, config = delivery.engine.machine, delivery.engine.model.config
        if not isinstance(machine, Linac) or config.preset == "paper":
            raise InputError("weights: only they can vary for protons, and for the paper preset")
        if jaws_mm is None:
            jaws_mm = machine.jaw_mm * torch.tensor([-1.0, 1, -1, 1]).expand(count, 4)
        jaws_mm = _checked("jaws_mm", jaws_mm, (count, 4))
        if fluence is None:
            banks = self._leaves(left_mm, right_mm)
            return replace(delivery, shaping=partial(collimated, machine)).summed(weights, *banks, jaws_mm)
        if left_mm is not None or right_mm is not None:
            raise InputError("fluence: it takes the place of the leaves; give one or the other")
        if not config.linear:
            raise InputError("fluence: these weights know only apertures; use ones of the linear photon model")
        if not 0 < pixel_mm < float("inf"):
            raise InputError(f"pixel_mm: expected a positive size, got {pixel_mm}")
        fluence = _checked("fluence", fluence, (count, None, None))
        return replace(delivery, shaping=partial(rastered, machine, pixel_mm)).summed(weights, fluence, jaws_mm)

    def _leaves(self, left_mm: Tensor | None, right_mm: Tensor | None) -> tuple[Tensor, Tensor]:
        left_mm = _checked("left_mm", self.left_mm if left_mm is None else left_mm, self.left_mm.shape)
        right_mm = _checked("right_mm", self.right_mm if right_mm is None else right_mm, self.right_mm.shape)
        rows = zip(self._plan.located, self._points, left_mm.tolist(), right_mm.tolist(), strict=True)
        for location, point, left, right in rows:
            with naming(self._plan.source, location):
                self._delivery.engine.check(replace(point, left_mm=left, right_mm=right))
        return left_mm, right_mm


def _checked(name: str, values: object, shape: tuple[int | None, ...]) -> Tensor:
    if not isinstance(values, Tensor):
        raise InputError(f"{name}: expected a tensor, got {type(values).__name__}")
    if values.ndim != len(shape) or any(n not in (None, m) or m == 0 for n, m in zip(shape, values.shape, strict=True)):
        expected = ", ".join("any" if count is None else str(count) for count in shape)
        raise InputError(f"{name}: expected shape ({expected}), with a row for each map, got {tuple(values.shape)}")
    if not values.isfinite().all():
        raise InputError(f"{name}: the values are not all finite")
    return values
