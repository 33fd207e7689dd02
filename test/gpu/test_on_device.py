"""Dose, gradients, synthetic CT and whole jobs on a device, against the CPU. No fallback may hide a failure."""

import logging
import runpy
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from beam3r.cli import main
from beam3r.devices import network_dtype
from beam3r.engine import DoseEngine, Patient
from beam3r.geometry.grid import Image
from beam3r.io.images import read_image
from beam3r.kernels.dispatch import Operation
from beam3r.mr import CtGenerator
from beam3r.nets.canvas import PLANES, SLICES
from beam3r.nets.config import preset
from beam3r.nets.model import DoseModel

TEST = Path(__file__).parents[1]
CPU = torch.device("cpu")
# Relative norms.
DOSE_TOLERANCE = 2e-3  # the network runs in half precision, and rounding can move a proton path by one node
BFLOAT16_TOLERANCE = 0.05  # eight bits, through some twenty layers
GRADIENT_TOLERANCE = 1e-2  # cuDNN convolves in TF32
MR_DOSE_TOLERANCE = 2e-2  # a voxel of skin can fall on either side of the outline
HU_TOLERANCE = 2.0  # mean, in the body; TF32 again

both = pytest.mark.parametrize("particle", ["photon", "proton"])


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    """A fallback gives the right dose, and shows only as a warning."""
    warning = logging.Logger.warning

    def fail_on_fallback(logger, message, *values, **options):
        if any(words in message for words in ("runs in PyTorch", "without CUDA graphs", "Running on the CPU")):
            pytest.fail(message % values)
        warning(logger, message, *values, **options)

    monkeypatch.setattr(logging.Logger, "warning", fail_on_fallback)


@contextmanager
def definitions_only():
    with patch.object(Operation, "chosen", lambda operation, device, backward: operation.plain):
        yield


def sample_image(case):
    return read_image(next(TEST.glob(f"cases/{case}/images/*-image-1/*.mha")))


def thorax_and_beams(aim, particle, count):
    ct = sample_image(f"{particle}-ct")
    centre_mm = tuple(ct.grid.to_mm((np.array(ct.grid.shape_zyx[::-1]) - 1) / 2).tolist())
    return ct, [aim(particle, 30 + 37 * n, centre_mm, 90.0 + 3 * n, (-9, 6 + 2 * n)) for n in range(count)]


def doses(engine, ct, beams):
    return [patch.expand(ct.grid) for patch in engine.maps(engine.prepare(ct), beams)]


def assert_close(found, expected, tolerance):
    for got, wanted in zip(found, expected, strict=True):
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)


@both
def test_dose_is_that_of_the_definitions_on_the_cpu(shipped, aim, particle, device):
    ct, beams = thorax_and_beams(aim, particle, 2 if device == CPU else 17)  # more than a GPU's batch
    with definitions_only():
        expected = doses(shipped[particle], ct, beams)
    engine = DoseEngine.load(particle, device=str(device))
    assert_close(doses(engine, ct, beams), expected, DOSE_TOLERANCE)

    engine.warm_up()
    if device != CPU:
        assert len(engine.canvas.graphs) == len(PLANES) * len(SLICES[particle])
        engine.canvas._run = lambda shape: pytest.fail(f"the graph of {shape} was not replayed")
    assert_close(doses(engine, ct, beams), expected, DOSE_TOLERANCE)
    total = engine.summed(engine.prepare(ct), beams, [0.5] * len(beams))
    assert_close([total.values_zyx], [0.5 * sum(expected)], DOSE_TOLERANCE)


@both
def test_training_gradients_are_those_of_the_definitions_on_the_cpu(shipped, aim, particle, device):
    ct, (beam,) = thorax_and_beams(aim, particle, 1)

    def gradients(on):
        model = deepcopy(shipped[particle].model).to(on).requires_grad_()
        with torch.no_grad():
            patient = Patient(ct, model, on)
        _, dose_gy = patient.dose(model(patient.anatomy, beam, model.config.beam_model))
        (dose_gy / model.config.dose_scale_gy).square().sum().backward()
        parts = model.physics, model.network
        return [torch.cat([p.grad.flatten() for p in part.parameters() if p.grad is not None]).cpu() for part in parts]

    with definitions_only():
        expected = gradients(CPU)
    assert_close(gradients(device), expected, GRADIENT_TOLERANCE)


@both
def test_paper_keeps_its_dose_in_bfloat16(aim, particle, device):
    config = preset("paper", particle)
    torch.manual_seed(0)
    model = DoseModel(replace(config, lattice=replace(config.lattice, nodes=(64, 16, 8))))
    ct, (beam,) = thorax_and_beams(aim, particle, 1)
    if particle == "proton":
        beam = replace(beam, energy_mev=config.beam_model.energy_mev[-1])
    expected = doses(DoseEngine(deepcopy(model), CPU), ct, [beam])
    engine = DoseEngine(model, device)
    assert model.network_dtype == network_dtype("paper", device)
    if device == CPU:
        model.network_dtype = torch.bfloat16
    assert_close(doses(engine, ct, [beam]), expected, BFLOAT16_TOLERANCE)


def test_synthetic_ct_is_that_of_the_cpu(device):
    mr = sample_image("photon-mri")
    mr = Image(mr.grid.crop((16, 0, 0), (8, *mr.grid.shape_zyx[1:])), mr.values_zyx[16:24])
    generator = CtGenerator.load(device=str(device))
    generator.warm_up()
    found, expected = (each(mr).values_zyx.astype(float) for each in (generator, CtGenerator.load(device="cpu")))
    assert {parameter.device.type for parameter in generator.models[0].parameters()} == {device.type}
    assert abs(found - expected)[expected > -1024].mean() < HU_TOLERANCE


@pytest.mark.parametrize(
    ("device", "case"),
    [("cpu", "proton-ct")]  # test/run_test.sh runs all four there
    + [pytest.param("cuda", f"{a}-{b}", marks=pytest.mark.gpu) for a in ("photon", "proton") for b in ("ct", "mri")],
    indirect=["device"],
)
def test_a_whole_job_is_valid_and_gives_the_dose_of_the_cpu(tmp_path, device, case):
    validate, sums = runpy.run_path(str(TEST / "support/validate_output.py"))["validate"], []
    for output, on in (tmp_path / "found", device), (tmp_path / "expected", CPU):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["run", str(TEST / "cases" / case), str(output), "--device", str(on)])
        peaks_gy = validate(TEST / "cases" / case, output)
        sums.append([np.array(peaks_gy), read_image(output / "summed-dose/image-1.mha").values_zyx])
    assert_close(*sums, MR_DOSE_TOLERANCE if case.endswith("mri") else DOSE_TOLERANCE)
