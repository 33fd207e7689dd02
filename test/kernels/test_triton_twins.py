"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for the GPUs that we support.

Triton reads TRITON_INTERPRET when it is imported, so this file runs itself as a script for the first part.
"""

import importlib
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from beam3r.kernels.fan import fan_depth
from beam3r.kernels.paths import path_dose
from beam3r.kernels.rays import trace
from beam3r.kernels.release import release
from beam3r.kernels.scan import scanned
from beam3r.kernels.slices import to_slices
from beam3r.kernels.spline import sample
from beam3r.kernels.sweep import sweep

triton = pytest.importorskip("triton")

T4_SHARED_BYTES = 64 * 1024  # the A10G and the H100 have more


def rand(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def detached(example):
    return [a.detach() if isinstance(a, torch.Tensor) else a for a in example()]


def spline_case(size, affine, shape, first_slice):
    """As the resampler calls it: on a view, with NumPy's integers."""
    coefficients = rand(*size[::-1]).permute(2, 1, 0).requires_grad_()
    return coefficients, np.array(affine), tuple(np.array(shape)), np.int64(first_slice)


def sweep_case(shape, axis, ups):
    """Small losses, so that flow carries from one tile into the next."""
    return rand(4, *shape), rand(*shape), rand(3), 0.1 * rand(12, 3).T, axis, ups


def paths_past_the_table():
    thickness, fluence, shifts, table = detached(path_dose.example)
    return 3 * thickness - 4, fluence[:1, 2:3], 4 * shifts, table[:9]


CASES = {
    "spline": (sample, lambda: spline_case((13, 9, 37), [[1.6, -0.4, 2.3], [0.4, 1.5, -1.7]], (9, 7, 41), -2)),
    "spline on axes of 1 and 2": (sample, lambda: spline_case((1, 2, 3), [[0, 0, 0], [0.25, 0, 0]], (6, 1, 2), 1)),
    "spline on axes of 2 and 3": (sample, lambda: spline_case((2, 3, 1), [[0.5, 0, 0], [0, 0.5, 0]], (3, 5, 1), 0)),
    "spline just past its end": (sample, lambda: spline_case((999, 2, 1), [[1e-6, 0, 998], [0, 1, 0]], (2, 2, 1), 0)),
    "fan": (fan_depth, fan_depth.example),
    "fan, magnified": (fan_depth, lambda: (rand(9, 2, 3), torch.linspace(0.5, 2, 9), (np.float64(0.3), 1))),
    "paths": (path_dose, partial(detached, path_dose.example)),
    "paths past the table": (path_dose, paths_past_the_table),
    "paths with gradients": (path_dose, path_dose.example),
    "rays": (trace, trace.example),
    "release": (release, release.example),
    "scan": (scanned, partial(scanned.example, 16, 19)),
    "scan with an odd state": (scanned, partial(scanned.example, 9, 3)),
    "slices": (to_slices, partial(detached, to_slices.example)),
    "slices without a far field": (to_slices, lambda: (rand(9, 8, 0), rand(35, 0), rand(8, 7, 33), (2, 1, 0))),
    "slices without a near field": (to_slices, lambda: (rand(9, 8, 2), rand(3, 2), rand(0, 0, 0), (0, 0, 0))),
    "sweep along depth": (sweep, lambda: sweep_case((35, 3, 6), 0, 3)),
    "sweep along height": (sweep, lambda: sweep_case((3, 33, 5), 1, 2)),
    "sweep along slices": (sweep, lambda: sweep_case((2, 3, 37), 2, 1)),
    "sweep with gradients": (sweep, sweep.example),
}


def value_and_gradients(function, arguments):
    value = function(*arguments)
    inputs = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
    upstream = rand(*value.shape[::-1]).permute(*reversed(range(value.ndim))) - 0.5
    return [value.detach(), *(torch.autograd.grad(value, inputs, upstream) if inputs else [])]


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    path = tmp_path_factory.mktemp("triton") / "results.pt"
    subprocess.run([sys.executable, __file__, path], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return torch.load(path)


@pytest.mark.parametrize("name", CASES)
def test_twin_matches_its_definition_in_the_interpreter(name, interpreted):
    operation, example = CASES[name]
    for found, wanted in zip(interpreted[name], value_and_gradients(operation.plain, example()), strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).norm() < 2e-5 * wanted.norm()  # float32 sums in another order


def kernels(operation):
    module = importlib.import_module(f"beam3r.kernels.{operation.twins['cuda']}")
    found = [kernel for name, kernel in vars(module).items() if name.endswith("_kernel")]
    assert found
    return found


OPERATIONS = pytest.mark.parametrize(
    "operation",
    [sample, fan_depth, path_dose, sweep, trace, release, scanned, to_slices],
    ids=lambda o: o.plain.__name__,
)


@OPERATIONS
def test_no_size_or_alignment_causes_a_new_compilation(operation):
    assert all(p.is_constexpr or p.do_not_specialize for kernel in kernels(operation) for p in kernel.params)


@OPERATIONS
@pytest.mark.parametrize("capability", [75, 86, 90])
def test_kernel_compiles_and_fits_shared_memory(operation, capability, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pointers = dict.fromkeys(["value", "gate", "out"], "*fp16") if operation is scanned else {"shifts": "*i32"}
    settings = (16, 128) if operation is scanned else (False, True)
    for kernel in kernels(operation):
        signature = {
            p.name: "constexpr" if p.is_constexpr else p.annotation_type or pointers.get(p.name, "*fp32")
            for p in kernel.params
        }
        switches = [p.name for p in kernel.params if p.is_constexpr]
        for constants in [{name: on} for name in switches for on in settings] or [{}]:
            compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32))
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= T4_SHARED_BYTES


if __name__ == "__main__":
    # Fills new tensors with NaN, which exposes any element that a kernel leaves unwritten.
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch._C._set_deterministic_algorithms(True)  # the public call would import the whole compiler
    results = {name: value_and_gradients(op.twin("cuda"), example()) for name, (op, example) in CASES.items()}
    torch.save(results, sys.argv[1])
