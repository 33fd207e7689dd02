"""The GPU path on the CPU: batches on a canvas, half precision, and how little it waits for the device."""

import runpy
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image
from beam3r.nets import canvas
from beam3r.nets.config import preset
from beam3r.nets.model import DoseModel

CPU = torch.device("cpu")
both = pytest.mark.parametrize("particle", ["photon", "proton"])


@pytest.fixture(autouse=True)
def _small_canvas(monkeypatch):
    monkeypatch.setattr(canvas, "ROWS", 96)
    monkeypatch.setattr(canvas, "PLANES", (40,))
    monkeypatch.setattr(canvas, "SLICES", {"photon": (32, 48), "proton": (24,)})


def lumpy(particle):
    spacing_mm = preset("lean", particle).lattice.voxel_xyz_mm
    count = np.rint(np.array([110, 70, 90]) / spacing_mm).astype(int)
    grid = Grid(tuple(count[::-1].tolist()), spacing_mm, tuple(-(count - 1) / 2 * spacing_mm))
    z, y, x = np.ix_(*(np.arange(n) * step for n, step in zip(grid.shape_zyx, spacing_mm[::-1], strict=True)))
    return Image(grid, (700 * np.sin(x / 9) * np.sin(y / 7) * np.sin(z / 11) - 150).astype(np.int16))


def unlike_beams(aim, particle):
    """Of different sizes along every axis. One misses, and among the photons one is too tall for the canvas."""
    return [
        aim(particle, 0, energy_mev=45.0, tips_mm=(-3, 4), pairs=range(39, 41)),
        aim(particle, 90, energy_mev=150.0, tips_mm=(-12, 15)),
        aim(particle, 10, target_mm=(400.0, 0.0, 0.0)),
        aim(particle, 200, energy_mev=70.0, tips_mm=(2, 20), pairs=range(38, 41)),
        aim(particle, 180, energy_mev=33.0, tips_mm=(0, 5), pairs=range(32, 48)),
        aim(particle, 300, energy_mev=101.5, tips_mm=(-8, 0), pairs=range(36, 42)),
    ]


def doses(engine, ct, beams):
    return np.array([patch.expand(ct.grid) for patch in engine.maps(engine.prepare(ct), beams)])


@both
@pytest.mark.parametrize("batch", [2, 6])
def test_dose_does_not_depend_on_the_batch(shipped, aim, particle, batch):
    ct, beams = lumpy(particle), unlike_beams(aim, particle)
    engine = DoseEngine(deepcopy(shipped[particle].model), CPU, batch)
    for memory in engine.canvas._memory:
        memory.fill_(torch.nan)
    alone, together = doses(shipped[particle], ct, beams), doses(engine, ct, beams)
    assert (abs(together - alone).max((1, 2, 3)) <= 1e-5 * alone.max((1, 2, 3))).all()


@both
def test_half_precision_moves_no_voxel_by_a_thousandth_of_the_peak(shipped, aim, particle):
    ct, beams, model = lumpy(particle), unlike_beams(aim, particle)[:2], deepcopy(shipped[particle].model)
    model.network_dtype = torch.float16
    single, half = doses(shipped[particle], ct, beams), doses(DoseEngine(model, CPU, 2), ct, beams)
    assert 0 < (abs(half - single).max((1, 2, 3)) / single.max((1, 2, 3))).max() < 1e-3


@both
def test_a_batch_waits_for_the_device_at_most_twice(shipped, aim, particle):
    count = runpy.run_path(str(Path(__file__).parents[1] / "count_gpu_work.py"))["count"]
    counts = count(shipped[particle].model, lumpy(particle), unlike_beams(aim, particle)[:2], 1e-7, graphs=False)
    assert 2 * counts["waits"] == {"photon": 1, "proton": 2}[particle]
    assert counts["downloads"] == counts["waits"] + 1


def test_published_proton_model_stops_past_the_range_and_keeps_the_dose_before(aim):
    config = preset("paper", "proton")
    torch.manual_seed(0)
    model = DoseModel(replace(config, lattice=replace(config.lattice, nodes=(256, 16, 8))))
    engine = DoseEngine(model, CPU)
    patient = engine.prepare(Image(Grid((8, 140, 12), (1.0, 1.0, 3.0), (-5.5, -69.5, -10.5)), np.zeros((8, 140, 12))))
    beam = aim("proton", 0, energy_mev=config.beam_model.energy_mev[0])
    with torch.inference_mode():
        (whole,), (short,) = (
            model(patient.anatomy, beam, engine.machine),
            model.terms(model.physics.views(patient.anatomy, [beam], engine.machine)[0]),
        )
    planes = len(short.coefficients)
    assert 2 * 20 < planes <= 96  # the fastest of these protons cross 20 mm of water
    torch.testing.assert_close(short.coefficients[:-4], whole.coefficients[: planes - 4], atol=1e-8, rtol=1e-4)
