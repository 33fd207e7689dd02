"""The choice of a GPU twin. A CPU tensor that claims another device stands in for one on a GPU."""

import logging
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from beam3r.kernels.dispatch import Operation, wants_gradient


class OnGpu(torch.Tensor):
    device = torch.device("cuda")


class Example(torch.Tensor):
    def to(self, *_, **__):
        return self


def doubled(values):
    return 2 * values


def operation(monkeypatch, twin, **options):
    monkeypatch.setattr(doubled, "__module__", "beam3r.kernels.definition")
    if twin:
        monkeypatch.setitem(sys.modules, "beam3r.kernels.stand_in", SimpleNamespace(doubled=twin))
    example = torch.arange(5.0).as_subclass(Example).requires_grad_()
    return Operation(doubled, lambda: (example,), {"cuda": "stand_in"}, **options)


def on_gpu(learning=False):
    return torch.ones(3).as_subclass(OnGpu).requires_grad_(learning)


@pytest.fixture
def lines(caplog, monkeypatch):
    log = logging.getLogger("beam3r")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    return lambda: caplog.messages


def fails(values):
    raise RuntimeError("no compiler\nwas found")


@pytest.mark.parametrize(
    ("twin", "cause"),
    [
        (fails, "RuntimeError: no compiler was found"),
        (lambda values: 2.002 * values, "it differs by 0.001"),
        (lambda values: values * torch.nan, "it differs by nan"),
        (lambda values: values[:2], "RuntimeError"),
        (None, "ModuleNotFoundError"),
    ],
)
def test_twin_that_fails_or_differs_gives_way_with_one_log_line(monkeypatch, lines, twin, cause):
    double = operation(monkeypatch, twin)
    for _ in range(2):
        assert double(on_gpu()).tolist() == [2, 2, 2]
    (line,) = lines()
    assert line.startswith(f"doubled runs in PyTorch, not on its GPU kernel: {cause}")


def test_matching_twin_is_checked_once_and_used_only_on_its_device(monkeypatch, lines):
    lengths = []
    double = operation(monkeypatch, lambda values: lengths.append(len(values)) or values + values)
    for values in torch.ones(3).as_subclass(OnGpu), torch.ones(4), torch.ones(2).as_subclass(OnGpu):
        assert double(values).tolist() == [2] * len(values)
    assert lengths == [5, 3, 2]
    assert not lines()


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("Triton Error [CUDA]: out of memory"), MemoryError()],
)
def test_twin_that_runs_out_of_memory_once_is_used_afterwards(monkeypatch, lines, error):
    twin = Mock(side_effect=error)
    double = operation(monkeypatch, twin)
    with pytest.raises(type(error)):
        double(on_gpu())
    twin.side_effect = doubled
    assert double(on_gpu()).tolist() == [2, 2, 2]
    assert double.chosen(OnGpu.device, backward=False) is twin
    assert not lines()


def test_twin_with_a_wrong_gradient_gives_way_only_when_one_is_wanted(monkeypatch, lines):
    def halves_the_gradient(values):
        return values + values.detach()

    double = operation(monkeypatch, halves_the_gradient)
    assert double.chosen(OnGpu.device, backward=False) is halves_the_gradient
    assert torch.autograd.grad(double(values := on_gpu(learning=True)).sum(), values)[0].tolist() == [2, 2, 2]
    assert lines() == ["doubled with gradients runs in PyTorch, not on its GPU kernel: it differs by 0.5"]


def test_forward_only_twin_is_not_asked_for_a_gradient(monkeypatch, lines):
    double = operation(monkeypatch, fails, forward_only=True)
    assert double(on_gpu(learning=True)).requires_grad
    assert not lines()


def test_gradient_is_wanted_only_while_it_is_recorded():
    learning = torch.ones(1, requires_grad=True)
    assert wants_gradient(3, learning)
    assert not wants_gradient(3, learning.detach())
    with torch.no_grad():
        assert not wants_gradient(learning)
