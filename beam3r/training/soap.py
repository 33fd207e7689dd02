"""SOAP (Vyas et al., 2024, arXiv:2409.11321): Adam in the eigenbasis of the gradient's covariance.

Physical constants trade against each other along narrow valleys, and a CPU affords few steps. Both favour it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

BETAS, COVARIANCE_BETA = (0.9, 0.99), 0.995
REFRESH_STEPS = 20
LARGEST_AXIS = 400  # longer axes are left unrotated


def _rotated(values: Tensor, bases: list[Tensor | None], back: bool = False) -> Tensor:
    for basis in bases:  # each product moves its axis to the end, so after all of them the order is restored
        values = values.movedim(0, -1)
        if basis is not None:
            values = values @ (basis.T if back else basis)
    return values


def _folded(values: Tensor) -> Tensor:
    """At most three axes, and none of length one."""
    return (values.flatten(2) if values.ndim > 3 else values).squeeze()


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._update(self.state[parameter], _folded(parameter.grad))
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update.reshape(parameter.shape), alpha=group["lr"])

    def _update(self, state: dict[str, Any], gradient: Tensor) -> Tensor:
        if not state:
            covariances = [gradient.new_zeros(n, n) if n <= LARGEST_AXIS else None for n in gradient.shape]
            bases = [None if c is None else torch.eye(len(c)).to(c) for c in covariances]
            zeros = torch.zeros_like(gradient)
            state.update(steps=0, mean=zeros, square=zeros.clone(), covariances=covariances, bases=bases)
        state["steps"] = steps = state["steps"] + 1
        state["mean"].lerp_(gradient, 1 - BETAS[0])
        state["square"].lerp_(_rotated(gradient, state["bases"]).square(), 1 - BETAS[1])
        scale = (state["square"] / (1 - BETAS[1] ** steps)).sqrt_().add_(1e-10).mul_(1 - BETAS[0] ** steps)
        update = _rotated((_rotated(state["mean"], state["bases"]) / scale).clamp_(-3, 3), state["bases"], back=True)

        for axis, covariance in enumerate(state["covariances"]):
            if covariance is None:
                continue
            rows = gradient.movedim(axis, 0).reshape(len(covariance), -1)
            covariance.addmm_(rows, rows.T, beta=COVARIANCE_BETA, alpha=1 - COVARIANCE_BETA)
            if steps % REFRESH_STEPS == 0:
                old = state["bases"][axis]
                unit = covariance.double() / (covariance.trace() + 1e-30)
                new = state["bases"][axis] = torch.linalg.eigh(unit + 1e-12 * torch.eye(len(unit)).to(unit))[1].float()
                # Variances follow the basis, as they would for uncorrelated directions.
                square = state["square"].movedim(axis, -1) @ (old.T @ new).square()
                state["square"] = square.movedim(-1, axis)
        return update
