"""Choosing between an operation's plain PyTorch definition and its fast twins."""

import importlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
TOLERANCE = 1e-4  # relative norm; float32 sums taken in another order stay well within it

log = logging.getLogger("beam3r")


def wants_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)


class Operation(Generic[Arguments]):
    """Calls the twin for its first argument's device, or else the plain definition.

    `twins` maps a device type to a module of this package, whose function has the plain one's name and signature.
    `example` gives arguments of awkward sizes. A GPU twin is used only after it has matched the definition on them.
    """

    def __init__(
        self,
        plain: Callable[Arguments, Tensor],
        example: Callable[[], tuple[Any, ...]],
        twins: Mapping[str, str],
    ) -> None:
        self.plain, self.example, self.twins = plain, example, twins
        self._chosen: dict[torch.device, Callable[Arguments, Tensor]] = {}

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Tensor:
        first = arguments[0]
        assert isinstance(first, Tensor)
        if first.device not in self._chosen:
            self._chosen[first.device] = self._choose(first.device)
        return self._chosen[first.device](*arguments, **keywords)

    def twin(self, device_type: str) -> Callable[Arguments, Tensor]:
        return getattr(importlib.import_module(f"beam3r.kernels.{self.twins[device_type]}"), self.plain.__name__)

    def difference(self, twin: Callable[..., Tensor], device: torch.device) -> float:
        """The relative norm of the twin's error on the example."""
        arguments: Any = [a.detach().to(device) if isinstance(a, Tensor) else a for a in self.example()]
        expected = self.plain(*arguments)  # type: ignore[call-arg]
        return float((twin(*arguments) - expected).norm() / expected.norm())

    def _choose(self, device: torch.device) -> Callable[Arguments, Tensor]:
        if device.type not in self.twins:
            return self.plain
        if device.type == "cpu":
            return self.twin("cpu")
        try:
            twin = self.twin(device.type)
            if (difference := self.difference(twin, device)) < TOLERANCE:
                return twin
            cause = f"it differs by {difference:.2g}"
        except Exception as error:  # compilers and drivers fail in many ways, and PyTorch still gives the dose
            cause = f"{type(error).__name__}: {error}"
        log.warning("%s runs in PyTorch, not on its GPU kernel: %s", self.plain.__name__, " ".join(cause.split())[:300])
        return self.plain
