"""The choice of a device and a precision, with stand-ins for the GPU."""

import logging
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from beam3r.devices import choose_device, describe_device, has_bfloat16, network_dtype
from beam3r.errors import InputError

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
# PyTorch's words for cards that it counts and cannot use.
FAULTS = [
    "The NVIDIA driver on your system is too old (found version 12040).",
    "CUDA error: no kernel image is available for execution on the device",
    "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
]


@pytest.fixture
def use_card(monkeypatch):
    """Two cards are counted. This stands in for the first use of one."""
    ones, use = torch.ones, Mock()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", lambda size, device: use() if device.type == "cuda" else ones(size))
    return use


def test_a_gpu_that_works_is_the_default(use_card):
    assert [str(choose_device(name)) for name in (None, "cuda:1", "cpu")] == ["cuda", "cuda:1", "cpu"]
    with pytest.raises(InputError, match="this machine has cpu, cuda, cuda:0, cuda:1; got cuda:2"):
        choose_device("cuda:2")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gpu_that_cannot_be_used_gives_way_to_the_cpu_unless_it_was_named(use_card, caplog, fault):
    use_card.side_effect = RuntimeError(f"{fault}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
    with caplog.at_level(logging.INFO, "beam3r"):
        assert choose_device("cpu") == choose_device(None) == CPU
    assert caplog.messages == [f"Running on the CPU, because PyTorch {torch.__version__} cannot use the GPU: {fault}"]
    with pytest.raises(InputError) as caught:
        choose_device("cuda")
    assert str(caught.value) == f"device: PyTorch {torch.__version__} cannot use cuda: {fault}"


def test_a_device_is_described_by_its_index_and_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["NVIDIA A10G", "Tesla T4"].__getitem__)
    found = [describe_device(torch.device(name)) for name in ("cpu", "cuda", "cuda:1")]
    assert found == ["cpu", "cuda:0 (NVIDIA A10G)", "cuda:1 (Tesla T4)"]


@pytest.mark.parametrize(("capability", "paper"), [((7, 5), torch.float32), ((8, 6), torch.bfloat16)])
def test_bfloat16_is_chosen_by_compute_capability(monkeypatch, capability, paper):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)  # as a T4 answers
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert has_bfloat16(CUDA) == (paper == torch.bfloat16)
    assert network_dtype("paper", CUDA) == network_dtype("paper", CUDA, training=True) == paper
    assert (network_dtype("lean", CUDA), network_dtype("lean", CUDA, training=True)) == (torch.float16, torch.float32)
    assert network_dtype("paper", CPU) == network_dtype("lean", CPU) == torch.float32


def test_the_image_asks_for_the_hosts_gpus():
    recipe = (Path(__file__).parents[2] / "Dockerfile").read_text()
    assert {"NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"} <= set(recipe.split())


def test_ordinary_tests_and_their_subprocesses_see_no_gpu():
    assert choose_device(None) == CPU
    command = [sys.executable, "-c", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"]
    assert subprocess.check_output(command, text=True).strip() == "-1"
