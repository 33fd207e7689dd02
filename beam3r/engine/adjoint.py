"""The summed dose as a differentiable function. Backwards, each map is computed again, so memory holds only a few."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from beam3r.engine.dose_engine import DoseEngine
from beam3r.engine.patient import Box, Patient
from beam3r.geometry.grid import box_at
from beam3r.kernels.transfer import HOST
from beam3r.plan.beams import Beam
from beam3r.plan.fluence import Fluence

Shaping = Callable[..., Fluence]  # from one map's row of each tensor


@dataclass(frozen=True, eq=False)
class Delivery:
    """Checked beams in one patient. Without `shaping`, each has its own leaves or spot."""

    engine: DoseEngine
    patient: Patient
    beams: Sequence[Beam]
    shaping: Shaping | None = None

    def summed(self, weights: Tensor, *shapes: Tensor) -> Tensor:
        """On the image's grid and the engine's device. Each of `shapes` has a row for each beam."""
        upright = _Summed.apply(self, *(tensor.to(HOST, torch.float32) for tensor in (weights, *shapes)))
        return self.patient.as_stored(upright)

    def each(
        self, shapes: Sequence[Tensor], wanted: Sequence[bool], work: Callable[..., Any], grad: bool
    ) -> Iterator[Any]:
        """`work` gets each map's index, its rows of `shapes`, and its dose."""
        model, turned = self.engine.model, self.patient.into_plane(self.beams)

        def compute(index: int) -> Any:
            rows = [shape[index].detach().requires_grad_(flag) for shape, flag in zip(shapes, wanted, strict=True)]
            patient, beam = self.patient.turned(turned[index][0]), turned[index][1]
            with torch.set_grad_enabled(grad):
                fluence = (self.shaping(*rows),) if self.shaping else ()
                view = model.physics(patient.anatomy, beam, self.engine.machine, *fluence)
                return work(index, rows, patient.dose(model.terms(view)))

        return self.engine.in_parallel(compute, range(len(turned)))


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, delivery: Delivery, weights: Tensor, *shapes: Tensor) -> Tensor:
        ctx.delivery = delivery
        ctx.save_for_backward(weights, *shapes)
        total = delivery.patient.no_dose()
        boxes = delivery.each(shapes, ctx.needs_input_grad[2:], lambda _, __, box: box, grad=False)
        for weight, box in zip(weights.tolist(), boxes, strict=True):
            if box is not None:
                total[box_at(box[0], box[1].shape)].add_(box[1], alpha=weight)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *by_dose: Tensor) -> tuple[Tensor | None, ...]:
        (weights, *shapes), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        by_weight, by_shape = torch.zeros_like(weights), [torch.zeros_like(shape) for shape in shapes]
        # Doses are tiny, and would vanish in the half precision of a GPU's network.
        scale = float(by_dose[0].abs().max()) * ctx.delivery.engine.model.config.dose_scale_gy or 1.0
        scaled = by_dose[0] / scale

        def pull_back(index: int, rows: list[Tensor], box: Box | None) -> None:
            if box is None:
                return
            product = (box[1] * scaled[box_at(box[0], box[1].shape)]).sum()
            by_weight[index] = float(product.detach()) * scale
            if product.requires_grad:
                inputs = {place: row for place, row in enumerate(rows) if row.requires_grad}
                found = torch.autograd.grad(product, list(inputs.values()), materialize_grads=True)
                for place, gradient in zip(inputs, found, strict=True):
                    by_shape[place][index] = gradient * (scale * float(weights[index].detach()))

        list(ctx.delivery.each(shapes, wanted, pull_back, grad=any(wanted)))
        return None, by_weight, *by_shape
