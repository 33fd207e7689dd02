"""The device that a network runs on."""

import torch

from beam3r.errors import InputError


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in known:
        raise InputError(f"device: this machine has {', '.join(known)}; got {name}")
    return torch.device(name or ("cuda" if gpus else "cpu"))
