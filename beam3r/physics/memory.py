"""Keeping what follows from a module's constants alone, so that a map does not compute it again."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
from torch import nn

MOST_RESULTS = 256


def remembered[Result](method: Callable[..., Result]) -> Callable[..., Result]:
    """For a method with hashable arguments. Results last until a parameter changes, and are not kept in training."""

    @wraps(method)
    def recall(module: nn.Module, *arguments: Hashable) -> Result:
        if torch.is_grad_enabled():
            return method(module, *arguments)
        results: dict[Any, Result] = module.__dict__.setdefault(f"_{method.__name__}_results", {})
        key = arguments, *((p.data_ptr(), p.is_inference() or p._version) for p in module.parameters())
        if (result := results.get(key)) is None:
            if len(results) >= MOST_RESULTS:
                results.clear()
            result = results[key] = method(module, *arguments)
        return result

    return recall
