"""Choosing between an operation's plain PyTorch definition and its fast twins."""

import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from beam3r.errors import is_out_of_memory
from beam3r.kernels.transfer import HOST

TOLERANCE = 1e-4  # relative norm; float32 sums taken in another order stay well within it
NUMBA, TRITON = {"cpu": "numba_twin"}, {"cuda": "triton_twin"}

log = logging.getLogger("beam3r")


def wants_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)


class Operation[**Arguments]:
    """Calls the twin for its first argument's device, or else the plain definition.

    `twins` maps a device type to a module beside the definition's, whose function has the same name and signature.
    If they are `forward_only`, the definition runs whenever a gradient is wanted.
    `example` gives arguments of awkward sizes, of which those that can have a gradient require one. A GPU twin is used
    only after it has matched the definition on them, and its backward pass only after that has too.
    """

    def __init__(
        self,
        plain: Callable[Arguments, Tensor],
        example: Callable[..., tuple[Any, ...]],
        twins: Mapping[str, str],
        forward_only: bool = False,
        tolerance: float = TOLERANCE,
    ) -> None:
        self.plain, self.example, self.twins = plain, example, twins
        self.forward_only, self.tolerance = forward_only, tolerance
        self._chosen: dict[tuple[torch.device, bool], Callable[Arguments, Tensor]] = {}

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Tensor:
        first = arguments[0]
        assert isinstance(first, Tensor)
        return self.chosen(first.device, wants_gradient(*arguments, *keywords.values()))(*arguments, **keywords)

    def chosen(self, device: torch.device, backward: bool) -> Callable[Arguments, Tensor]:
        """The function that runs on a device, with or without a backward pass."""
        if (device, backward) not in self._chosen:
            self._chosen[device, backward] = self._choose(device, backward)
        return self._chosen[device, backward]

    def twin(self, device_type: str) -> Callable[Arguments, Tensor]:
        folder = self.plain.__module__.rpartition(".")[0]
        return getattr(importlib.import_module(f"{folder}.{self.twins[device_type]}"), self.plain.__name__)

    def _choose(self, device: torch.device, backward: bool) -> Callable[Arguments, Tensor]:
        if device.type not in self.twins or (backward and self.forward_only):
            return self.plain
        if device.type == "cpu":
            return self.twin("cpu")
        try:
            twin = self.twin(device.type)
            if (difference := self._difference(twin, device, backward)) < self.tolerance:
                return twin
            cause = f"it differs by {difference:.2g}"
        except Exception as error:  # compilers and drivers fail in many ways, and PyTorch still gives the dose
            if is_out_of_memory(error):  # no fault of the twin's, and the definition needs more; try again next time
                raise
            cause = f"{type(error).__name__}: {error}"
        name = self.plain.__name__ + " with gradients" * backward
        log.warning("%s runs in PyTorch, not on its GPU kernel: %s", name, " ".join(cause.split())[:300])
        return self.plain

    def _difference(self, twin: Callable[..., Tensor], device: torch.device, backward: bool) -> float:
        """The twin's largest relative error on the example. The definition runs on the CPU, out of TF32's reach."""
        found = value_and_gradients(twin, self.example(), device, backward)
        expected = value_and_gradients(self.plain, self.example(), HOST, backward)
        return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max())


def value_and_gradients(
    function: Callable[..., Tensor], arguments: Sequence[Any], device: torch.device, backward: bool
) -> list[Tensor]:
    """Call a function on a device. With `backward`, its gradients for a fixed random cotangent follow the value."""
    copies = [
        a.detach().to(device, copy=True).requires_grad_(backward and a.requires_grad) if isinstance(a, Tensor) else a
        for a in arguments
    ]
    results = [value := function(*copies)]
    if inputs := [a for a in copies if wants_gradient(a)]:
        cotangent = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
        results += torch.autograd.grad(value, inputs, cotangent.to(value))
    return [result.detach().to(HOST) for result in results]
