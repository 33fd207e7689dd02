"""The device that a network runs on, and its precision there."""

import logging

import torch

from beam3r.errors import InputError

log = logging.getLogger("beam3r")


def choose_device(name: str | None) -> torch.device:
    """The named device; by default a GPU if there is one that works, and else the CPU."""
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in known:
        raise InputError(f"device: this machine has {', '.join(known)}; got {name}")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    try:
        # A card is counted even if its driver is too old, or PyTorch has no code for it. Only using it tells.
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        if name is not None:
            raise InputError(f"device: PyTorch {torch.__version__} cannot use {name}: {cause}") from error
        log.warning("Running on the CPU, because PyTorch %s cannot use the GPU: %s", torch.__version__, cause)
        return torch.device("cpu")
    return device


def describe_device(device: torch.device) -> str:
    """Such as "cpu" or "cuda:0 (NVIDIA A10G)"."""
    if device.type != "cuda":
        return str(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    return f"cuda:{index} ({torch.cuda.get_device_name(index)})"


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. PyTorch also claims it for a T4, and for most CPUs, where it is emulated."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def network_dtype(preset: str, device: torch.device, training: bool = False) -> torch.dtype:
    """The precision of a dose network. The physics is always in float32."""
    if device.type != "cuda":
        return torch.float32
    if preset == "paper":  # its authors train and run it in bfloat16, so its activations may exceed float16's range
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    # Every GPU has float16, which is eight times finer than bfloat16. Gradients would underflow in it.
    return torch.float32 if training else torch.float16
