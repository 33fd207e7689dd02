"""Every twin against its definition: Numba's, Triton's in its interpreter, and Triton's on a GPU.

Twins are called directly, because the dispatcher would hide a failure by falling back. Triton reads TRITON_INTERPRET
when it is imported, so this file runs itself as a script for the interpreter.
"""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from beam3r.kernels.accumulate import accumulate
from beam3r.kernels.dispatch import TOLERANCE, value_and_gradients
from beam3r.kernels.fan import fan_depth
from beam3r.kernels.packing import corrected, pack
from beam3r.kernels.paths import path_dose
from beam3r.kernels.rays import trace
from beam3r.kernels.refine import refined
from beam3r.kernels.release import release
from beam3r.kernels.scan import scanned
from beam3r.kernels.slices import to_slices
from beam3r.kernels.spline import sample
from beam3r.kernels.sweep import sweep

CPU = torch.device("cpu")
ROUNDING = 2e-5  # relative norm; float32 sums in another order
LATTICE = 140, 96, 80  # of a typical photon map


def rand(*shape):
    """Never contiguous, since callers pass views."""
    values = torch.rand(shape[::-1], generator=torch.Generator().manual_seed(sum(shape)))
    return values.permute(*reversed(range(len(shape))))


def spline_case(size, affine, shape, first_slice):
    """As the resampler calls it, with NumPy's integers."""
    return rand(*size), np.array(affine), tuple(np.array(shape)), np.int64(first_slice)


def sweep_case(shape, axis, ups, streams=3):
    """Small losses, so that flow carries from one tile into the next."""
    return rand(4, *shape), rand(*shape), rand(3), 0.1 * rand(streams, 12), axis, ups


def paths_past_the_table():
    thickness, fluence, shifts, table = path_dose.example()
    return 3 * thickness - 4, fluence[:1, 2:3], 4 * shifts, table[:9]


def paths_through_vacuum():
    """The first cells lie exactly on the table's first entry."""
    thickness, fluence, shifts, table = path_dose.example()
    return thickness * (torch.arange(len(thickness)) > 9)[:, None, None], fluence, shifts[:2], table


def paths_of_a_map():
    """In sixteenths, as the example is."""
    shifts = ((1.4 * rand(128, 130, 2) - 0.7).cumsum(1).round() + torch.tensor([8, 3])).int()
    return (128 * rand(130, 56, 20)).floor() / 16, rand(40, 14), shifts, torch.linspace(0, 9, 1000).sin()


def rays_of_a_map():
    stopping = (30 * rand(130, 56, 20)).floor() / 16
    return stopping, rand(56, 20), rand(2, 999), rand(141), 2.0, 0.0, 4.0, 32.0


AWKWARD = {
    "accumulate": (accumulate, accumulate.example),
    "corrected": (corrected, corrected.example),
    "fan": (fan_depth, fan_depth.example),
    "fan, magnified": (fan_depth, lambda: (rand(9, 2, 3), torch.linspace(0.5, 2, 9), (np.float64(0.3), 1))),
    "pack": (pack, pack.example),
    "paths": (path_dose, path_dose.example),
    "paths past the table": (path_dose, paths_past_the_table),
    "paths through vacuum": (path_dose, paths_through_vacuum),
    "rays": (trace, trace.example),
    "refine": (refined, refined.example),
    "release": (release, release.example),
    "scan": (scanned, partial(scanned.example, 16, 19)),
    "scan with an odd state": (scanned, partial(scanned.example, 9, 3)),
    "slices": (to_slices, to_slices.example),
    "slices from many nodes": (to_slices, lambda: (rand(5, 13, 33), rand(7, 33), rand(1, 1, 1), (6, 4, 12))),
    "slices without a far field": (to_slices, lambda: (rand(9, 8, 0), rand(35, 0), rand(8, 7, 33), (2, 1, 0))),
    "slices without a near field": (to_slices, lambda: (rand(9, 8, 2), rand(3, 2), rand(0, 0, 0), (0, 0, 0))),
    "spline": (sample, partial(spline_case, (13, 9, 37), [[1.6, -0.4, 2.3], [0.4, 1.5, -1.7]], (9, 7, 41), -2)),
    "spline on axes of 1 and 2": (sample, partial(spline_case, (1, 2, 3), [[0, 0, 0], [0.25, 0, 0]], (6, 1, 2), 1)),
    "spline on axes of 2 and 3": (sample, partial(spline_case, (2, 3, 1), [[0.5, 0, 0], [0, 0.5, 0]], (3, 5, 1), 0)),
    "spline past its end": (sample, partial(spline_case, (999, 2, 1), [[1e-6, 0, 998], [0, 1, 0]], (2, 2, 1), 0)),
    "sweep along depth": (sweep, partial(sweep_case, (59, 3, 6), 0, 1, 2)),
    "sweep along height": (sweep, partial(sweep_case, (3, 33, 5), 1, 2, 4)),
    "sweep along slices": (sweep, partial(sweep_case, (2, 3, 65), 2, 1, 2)),
    "sweep down one cell": (sweep, partial(sweep_case, (1, 1, 1), 0, 0, 1)),
    "sweep up one tile": (sweep, partial(sweep_case, (32, 4, 4), 0, 1, 1)),
}
# Enough programs to fill a GPU, which a race needs to show itself. Too slow for the interpreter.
MAP_SIZED = {
    "fan of a map": (fan_depth, lambda: (rand(*LATTICE), torch.linspace(0.75, 1, LATTICE[0]), (47.5, 40.2))),
    "paths of a map": (path_dose, paths_of_a_map),
    "rays of a map": (trace, rays_of_a_map),
    "release of a map": (release, lambda: (*rand(3, *LATTICE), rand(4, 3))),
    "scan of a map": (scanned, partial(scanned.example, 16, 64, (768, 96, 1), 16)),
    "slices of a map": (to_slices, lambda: (rand(130, 180, 28), rand(150, 28), rand(120, 140, 80), (30, 5, 20))),
    "spline of a map": (sample, partial(spline_case, (258, 258, 99), [[0.8, -0.5, 90], [0.6, 0.6, 50]], LATTICE, 9)),
    **{f"sweep of a map along {axis}": (sweep, partial(sweep_case, LATTICE, axis, 1, 2)) for axis in range(3)},
}
CASES = AWKWARD | MAP_SIZED
OWN_BACKWARD = path_dose, to_slices, sample, sweep


def arguments_of(name):
    """Those that have gradients are the same as in the operation's example."""
    operation, case = CASES[name]
    return [
        argument.detach().requires_grad_(model.requires_grad) if isinstance(argument, torch.Tensor) else argument
        for argument, model in zip(case(), operation.example(), strict=True)
    ]


def runs(cases, device_type):
    return [
        (name, passes)
        for name, (operation, _) in cases.items()
        for passes in ("forward", "backward")[: 1 + (operation in OWN_BACKWARD)]
        if device_type in operation.twins
    ]


@contextmanager
def new_tensors_full_of_nan():
    """Exposes any element that a twin leaves unwritten."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public call would import the whole compiler
    try:
        assert torch.empty(1).isnan()
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def by_twin(name, passes, device_type, device):
    twin = CASES[name][0].twin(device_type)

    def with_own_backward(*arguments):
        value = twin(*arguments)
        if passes == "backward":
            assert value.grad_fn._forward_cls.__module__ == twin.__module__
        return value

    with new_tensors_full_of_nan():
        return value_and_gradients(with_own_backward, arguments_of(name), device, passes == "backward")


def assert_matches_definition(found, name, passes):
    expected = value_and_gradients(CASES[name][0].plain, arguments_of(name), CPU, passes == "backward")
    assert (len(expected) > 1) == (passes == "backward")
    for index, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        assert got.shape == wanted.shape
        assert (got - wanted).norm() <= (TOLERANCE if name in MAP_SIZED else ROUNDING) * wanted.norm(), index


@pytest.mark.parametrize(
    ("device", "name", "passes"),
    [("cpu", *run) for run in runs(CASES, "cpu")]
    + [pytest.param("cuda", *run, marks=pytest.mark.gpu) for run in runs(CASES, "cuda")],
    indirect=["device"],
)
@pytest.mark.filterwarnings("ignore:.*[dD]eterministic")
def test_twin_matches_its_definition(device, name, passes):
    assert_matches_definition(by_twin(name, passes, device.type, device), name, passes)


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    pytest.importorskip("triton")
    path = tmp_path_factory.mktemp("triton") / "results.pt"
    subprocess.run([sys.executable, Path(__file__).parents[1] / "support/interpret.py", __file__, path], check=True)
    return torch.load(path)


@pytest.mark.parametrize(("name", "passes"), runs(AWKWARD, "cuda"))
def test_triton_twin_matches_its_definition_in_the_interpreter(interpreted, name, passes):
    assert_matches_definition(interpreted[name, passes], name, passes)


OPERATIONS = pytest.mark.parametrize(
    "operation", list(dict.fromkeys(operation for operation, _ in CASES.values())), ids=lambda o: o.plain.__name__
)


@OPERATIONS
def test_the_dispatcher_gives_each_twin_its_work(operation, device):
    twin = operation.twin(device.type) if device.type in operation.twins else operation.plain
    assert operation.chosen(device, backward=False) is twin
    assert operation.chosen(device, backward=True) is (operation.plain if operation.forward_only else twin)


@OPERATIONS
def test_the_example_asks_for_every_gradient_that_the_definition_has(operation):
    """So that the tests above leave none out, and no twin drops one unnoticed."""
    example = operation.example()
    for index, argument in enumerate(example):
        if isinstance(argument, torch.Tensor) and argument.is_floating_point():
            alone = [a.detach().clone() if isinstance(a, torch.Tensor) else a for a in example]
            alone[index].requires_grad_()
            value = operation.plain(*alone)
            assert (value.grad_fn is not None) == argument.requires_grad, index
            assert not argument.requires_grad or operation.forward_only or operation in OWN_BACKWARD


def test_a_twin_refuses_a_second_derivative(device):
    state, *others = (a.to(device) if isinstance(a, torch.Tensor) else a for a in sweep.example())
    (gradient,) = torch.autograd.grad(sweep(state, *others).square().sum(), state, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


if __name__ == "__main__":
    torch.save({run: by_twin(*run, "cuda", CPU) for run in runs(AWKWARD, "cuda")}, sys.argv[1])
