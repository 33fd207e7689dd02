"""Where and how the program runs: read-only folders, NumPy numbers, and too little memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import beam3r
from beam3r import cli
from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image


def test_compiled_code_loads_where_neither_the_package_nor_home_is_writable(tmp_path):
    """A file in the way of each cache folder stops root as well."""
    package = shutil.copytree(Path(beam3r.__file__).parent, tmp_path / "beam3r", ignore=lambda *_: ["__pycache__"])
    for folder in package / "io", package / "kernels/fan":
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", "import beam3r.io.runs, beam3r.kernels.fan.numba_twin"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-200:]


def test_an_energy_from_numpy_gives_the_same_dose(shipped, aim):
    engine, grid = shipped["proton"], Grid((10, 30, 30), (2.0, 2.0, 3.0), (-29.0, -29.0, -13.5))
    patient = engine.prepare(Image(grid, np.zeros(grid.shape_zyx, np.int16)))
    plain, from_numpy = engine.maps(patient, [aim("proton", 0, energy_mev=mev) for mev in (60.0, np.float64(60))])
    np.testing.assert_array_equal(plain.values_zyx, from_numpy.values_zyx)


def test_pytorch_running_out_of_memory_is_one_line(monkeypatch):
    monkeypatch.setattr("beam3r.cli.commands.app", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="out of memory"):
        cli.main([])


def test_an_engine_works_inside_a_callers_inference_mode(aim):
    grid = Grid((10, 30, 30), (2.0, 2.0, 3.0), (-29.0, -29.0, -13.5))
    with torch.inference_mode():
        engine = DoseEngine.load("proton", device="cpu")
        dose = engine.summed(engine.prepare(Image(grid, np.zeros(grid.shape_zyx))), [aim("proton", 0)], [1.0])
    assert dose.values_zyx.max() > 0
