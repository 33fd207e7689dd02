"""The GPU's transport against the driver's, which defines it. Triton's interpreter runs this file as a script."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine
from beam3r.plan.beams import ControlPoint
from beam3r.simulation.geant4 import monte_carlo

triton = pytest.importorskip("triton")

GEANT4 = os.environ.get("BEAM3R_GEANT4")
needs_geant4 = pytest.mark.skipif(not GEANT4, reason="set BEAM3R_GEANT4 to a Geant4 installation")
MACHINE = replace(challenge_machine("photon"), field_z_tesla=1.5, spectrum_edges_mev=(3, 12), spectrum_weights=(1,))
FIELD = ControlPoint(0, (0, 0, 0), 1000, *(tuple(tip * (pair in (39, 40)) for pair in range(80)) for tip in (-5, 5)))
LAYERS = np.broadcast_to(np.repeat([0, -750, 1000, 0], [12, 10, 5, 13])[:, None], (24, 40, 24))
PHANTOM = Image(Grid(LAYERS.shape, (2.0, 2.0, 2.0), (-23.0, -39.0, -23.0)), LAYERS)


def on_device(device, histories, **options):
    from beam3r.simulation.gpu.transport import GpuTransport

    return GpuTransport(PHANTOM, MACHINE, Path(GEANT4), device, **options)(FIELD, histories, np.random.default_rng(0))


def assert_as_the_driver(dose_gy, tolerance):
    """In 1 cm layers along the beam, and in 8 mm bands across it, as shares of the whole dose."""
    with monte_carlo(PHANTOM, MACHINE, "condensed", Path(GEANT4)) as simulate:
        expected_gy = simulate(FIELD, 2_000_000, np.random.default_rng(0))
    for axes, bins in ((0, 2), 8), ((0, 1), 6):
        found, expected = (values.sum(axes).reshape(bins, -1).sum(1) for values in (dose_gy, expected_gy))
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * expected.sum())


@needs_geant4
@pytest.mark.gpu
def test_a_gpu_gives_the_drivers_dose():
    assert_as_the_driver(on_device(torch.device("cuda"), 20_000_000), 0.003)  # three times the driver's noise


@needs_geant4
@pytest.mark.slow
def test_the_interpreter_gives_the_drivers_dose(tmp_path):
    subprocess.run(
        [sys.executable, __file__, tmp_path / "dose.npy"], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )
    assert_as_the_driver(np.load(tmp_path / "dose.npy"), 0.015)  # three times its own


@pytest.mark.parametrize("module, name", [("photons", "photon_kernel"), ("electrons", "electron_kernel")])
def test_the_kernels_compile(module, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(pytest.importorskip(f"beam3r.simulation.gpu.{module}"), name)
    integers = dict.fromkeys(["electron_count", "photon_count", "compositions", "media"], "*i32")
    types = {
        p.name: "constexpr" if p.is_constexpr else p.annotation_type or integers.get(p.name, "*fp32")
        for p in kernel.params
    }
    source, target = (
        triton.compiler.ASTSource(kernel, types, {"lanes": 32}),
        triton.backends.compiler.GPUTarget("cuda", 86, 32),
    )
    assert triton.compile(source, target, {"num_warps": 1}).asm["cubin"]


if __name__ == "__main__":
    np.save(sys.argv[1], on_device(torch.device("cpu"), 2**16, lanes=2**14))
