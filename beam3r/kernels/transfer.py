"""Copies between the host and a device. On a GPU they go through pinned memory, and only `download` waits."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

HOST = torch.device("cpu")


def upload(values: ArrayLike | Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy from ordinary memory would first wait for all the work that the GPU has been given."""
    on_host = torch.as_tensor(values, dtype=dtype)
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(device, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def fetch(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start a copy to the host that overlaps with later kernels. Calling the result waits for it."""
    tensor = tensor.detach()
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    stream, on_host = _copy_stream(tensor.device), torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        on_host.copy_(tensor, non_blocking=True)
    tensor.record_stream(stream)
    copied = stream.record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return on_host.numpy()

    return wait


def download(vectors: Sequence[Tensor]) -> list[np.ndarray]:
    """Several short vectors, for the price of one wait."""
    if not vectors:
        return []
    return np.split(fetch(torch.cat(list(vectors)))(), np.cumsum([len(vector) for vector in vectors[:-1]], dtype=int))
