"""The Triton kernels, compiled for the GPUs that we support. That needs no GPU."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import beam3r.kernels

triton = pytest.importorskip("triton")

T4_SHARED_BYTES = 64 * 1024  # the A10G and the H100 have more
KERNELS = {
    path.parent.name + name: kernel
    for path in sorted(Path(beam3r.kernels.__file__).parent.glob("*/triton_twin.py"))
    for name, kernel in vars(import_module(f"beam3r.kernels.{path.parent.name}.triton_twin")).items()
    if name.endswith("_kernel")
}
assert {"sweep_adjoint_kernel", "paths_backward_kernel", "scan_scan_kernel"} < KERNELS.keys()
each_kernel = pytest.mark.parametrize("name", KERNELS)


def variants(name, capability):
    """The types of a kernel's pointers that are not to float32, with its constants."""
    if name.startswith("scan"):
        for dtype, state in ("*fp16", 16), ("*bf16" if capability >= 80 else "*fp32", 128):  # lean and paper
            yield dict.fromkeys(["value", "gate", "out"], dtype), {"padded_state": state}
    else:
        switches = [p.name for p in KERNELS[name].params if p.is_constexpr]
        for constants in [{switch: on} for switch in switches for on in (False, True)] or [{}]:
            yield {"shifts": "*i32"}, constants


def compiled(name, capability):
    for pointers, constants in variants(name, capability):
        signature = {
            p.name: "constexpr" if p.is_constexpr else p.annotation_type or pointers.get(p.name, "*fp32")
            for p in KERNELS[name].params
        }
        source = triton.compiler.ASTSource(KERNELS[name], signature, constants)
        yield triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton-cache"))


@each_kernel
def test_no_size_or_alignment_causes_a_new_compilation(name):
    assert all(p.is_constexpr or p.do_not_specialize for p in KERNELS[name].params)


@each_kernel
@pytest.mark.parametrize("capability", [75, 86, 90])
def test_kernel_compiles_and_fits_shared_memory(name, capability):
    for binary in compiled(name, capability):
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= T4_SHARED_BYTES


@each_kernel
def test_kernel_steps_through_its_volume_in_64_bits(name):
    """An overflow takes 8 GiB of GPU memory to provoke, so this reads the compiled kernel instead."""
    for binary in compiled(name, 86):
        code = binary.asm["ttir"]
        assert re.search(r"arith\.muli.*i64", code) and re.search(r"tt\.addptr.*ptr<f32>.*i64", code)
