import inspect
import math
import os
import re
import site
import subprocess
import venv
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.functional import silu

from beam3r.kernels.scan import ScanInputs, mamba_ssm_twin, scan, scanned_by_mamba_ssm
from beam3r.kernels.scan.definition import scan_chunked
from beam3r.nets.config import preset
from beam3r.nets.mamba3 import Mamba3
from beam3r.nets.model import DoseModel


def random_inputs(length, heads=3, headdim=5, state=10, rate=1.0, dtype=torch.float64, device="cpu"):
    torch.manual_seed(length)
    step = 0.01 + 0.5 * torch.rand(heads, 2, length)
    tensors = ScanInputs(
        value=torch.randn(2, length, heads, headdim),
        gate=torch.randn(2, length, heads, headdim),
        key_query=torch.randn(2, state, 2, length),
        key_query_bias=torch.randn(2, heads, state),
        step=step,
        log_decay=-rate * torch.rand(heads, 2, length) * step,
        trapezoid_logit=torch.randn(heads, 2, length),
        turn=torch.randn(state // 4, 2, length),
        skip=torch.randn(heads),
    )
    return ScanInputs(*(tensor.to(device, dtype).requires_grad_() for tensor in tensors))


def recurrence(inputs):
    """The definition, one token at a time, with rotations as complex products."""
    sequences, length, heads, headdim = inputs.value.shape
    pairs = len(inputs.turn)
    state = previous = inputs.value.new_zeros(sequences, heads, headdim, inputs.key_query.shape[1])
    angle, outputs = 0, []
    for t in range(length):
        step, decay = inputs.step[..., t].T[..., None, None], inputs.log_decay[..., t].T[..., None, None].exp()
        trapezoid = inputs.trapezoid_logit[..., t].T[..., None, None].sigmoid()
        angle = angle + math.pi * inputs.turn[..., t].T[:, None].tanh() * step[..., 0]
        both = inputs.key_query[..., t].mT[:, :, None] + inputs.key_query_bias[:, None]
        turned = torch.complex(both[..., 0 : 2 * pairs : 2], both[..., 1 : 2 * pairs : 2]) * torch.exp(1j * angle)
        key, query = torch.cat([torch.view_as_real(turned).flatten(-2), both[..., 2 * pairs :]], -1)
        value = inputs.value[:, t]
        current = value[..., None] * key[:, :, None]
        state = decay * state + (1 - trapezoid) * step * decay * previous + trapezoid * step * current
        previous = current
        outputs.append(((state @ query[..., None])[..., 0] + inputs.skip[:, None] * value) * silu(inputs.gate[:, t]))
    return torch.stack(outputs, 1)


def assert_same_values_and_gradients(actual, expected, inputs, tolerance):
    cotangent = torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, inputs, cotangent)) for y in (actual, expected)]
    for name, got, wanted in zip(("output", *inputs._fields), *results, strict=True):
        assert (got - wanted).norm() <= tolerance * wanted.norm() + 1e-12, name


@pytest.mark.parametrize(("length", "chunk_size"), [(1, 16), (2, 1), (15, 16), (16, 16), (17, 16), (63, 8), (50, 7)])
def test_chunks_give_the_recurrence(length, chunk_size):
    inputs = random_inputs(length)
    assert_same_values_and_gradients(scan(inputs, chunk_size), recurrence(inputs), inputs, 1e-11)


def test_fast_decay_does_not_overflow_float32():
    inputs = random_inputs(70, rate=100.0, dtype=torch.float32)
    assert inputs.log_decay[..., :16].sum(-1).max() < -89  # exp(89) is infinite in float32
    assert_same_values_and_gradients(scan(inputs, 16), recurrence(inputs), inputs, 1e-3)


def test_mamba_ssm_gets_its_arguments_in_its_documented_layout(monkeypatch):
    def documented_kernel(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, chunk_size):
        assert Q.shape == K.shape == (2, 9, 1, 10)
        assert ADT.shape == DT.shape == Trap.shape == (2, 3, 9)
        assert Angles.shape == (2, 9, 3, 2)
        key_query = torch.einsum("iblgn->inbl", torch.stack([K, Q]))
        per_head = [torch.einsum("bhl->hbl", values) for values in (DT, ADT, Trap)]
        turn = torch.einsum("blr->rbl", Angles[:, :, -1])
        return recurrence(ScanInputs(V, Z, key_query, torch.stack([K_bias, Q_bias]), *per_head, turn, D))

    monkeypatch.setattr(mamba_ssm_twin, "_kernel", lambda: documented_kernel)
    inputs = random_inputs(9, dtype=torch.float32)
    assert_same_values_and_gradients(mamba_ssm_twin.scan_tensors(*inputs, 16), scan_chunked(inputs, 4), inputs, 1e-5)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """mamba-ssm as it is when built without nvcc: its top level fails, and its Mamba-3 kernels do not need that."""
    (folder := tmp_path / "mamba_ssm/ops/triton/mamba3").mkdir(parents=True)
    (tmp_path / "mamba_ssm/__init__.py").write_text("import selective_scan_cuda")
    (folder / "utils.py").write_text("NAME = 'the kernel'")
    (folder / "mamba3_siso_combined.py").write_text(
        "from mamba_ssm.ops.triton.mamba3.utils import NAME as mamba3_siso_combined"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_mamba_ssm_needs_no_compiled_extension(installed):
    assert mamba_ssm_twin._kernel.__wrapped__() == "the kernel"
    with pytest.raises(ImportError, match="selective_scan_cuda"):  # no hollow package is left behind
        import_module("mamba_ssm")


@pytest.mark.parametrize("particle", ["photon", "proton"])
@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("paper", (8, 6), True),
        ("paper", (9, 0), True),
        ("paper", (7, 5), False),
        ("paper", (12, 0), False),
        ("lean", (8, 6), False),
    ],
)
def test_mamba_ssm_applies_to_paper_from_ampere_to_hopper(installed, monkeypatch, particle, name, capability, expected):
    block = next(module for module in DoseModel(preset(name, particle)).modules() if isinstance(module, Mamba3))
    inputs = block.project(torch.zeros(1, 2, block.in_proj.in_features))
    assert not mamba_ssm_twin.applies(inputs, block.chunk_size)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert mamba_ssm_twin.applies(inputs, block.chunk_size) is expected


@pytest.mark.slow
def test_mamba_ssm_installs_as_documented_and_takes_our_arguments(tmp_path):
    """Into an environment that borrows this one's packages. It needs PyPI."""
    pytest.importorskip("triton")
    root = Path(__file__).parents[2]
    venv.create(tmp_path, with_pip=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    (commands,) = re.findall(r"## mamba-ssm.*?```sh(.*?)```", (root / "docs/paper-preset.md").read_text(), re.S)
    commands += 'python -c "from beam3r.kernels.scan.mamba_ssm_twin import _kernel; help(_kernel())"'
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    shown = subprocess.check_output(["sh", "-ec", commands], cwd=root, env=environment, text=True)
    signature = re.search(r"^mamba3_siso_combined\((.*)", shown, re.M)[1]
    assert set(re.findall(r"(\w+)=", inspect.getsource(mamba_ssm_twin.scan_tensors))) <= set(
        re.findall(r"(\w+):", signature)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_size", [16, 64])
def test_mamba_ssm_agrees_to_bfloat16_precision(chunk_size):
    inputs = random_inputs(131, headdim=64, state=128, dtype=torch.float32, device="cuda")
    if not mamba_ssm_twin.applies(inputs, chunk_size):
        pytest.skip("mamba-ssm is not installed, or not for this GPU")
    found = mamba_ssm_twin.scan_tensors(*inputs, chunk_size)
    assert_same_values_and_gradients(found, scan_chunked(inputs, chunk_size), inputs, 0.05)
    assert scanned_by_mamba_ssm.chosen(found.device, backward=True) is mamba_ssm_twin.scan_tensors
