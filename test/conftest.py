import logging
import os
import signal

import numpy as np
import pytest
import torch

from beam3r.cli.signals import STOP_SIGNALS
from beam3r.devices import choose_device, describe_device
from beam3r.engine import DoseEngine
from beam3r.errors import InputError
from beam3r.machine.catalogue import vacuum_machine
from beam3r.plan.beams import Beamlet, ControlPoint

GPU = pytest.StashKey[torch.device | InputError]()


def pytest_configure(config):
    """Only tests that are marked `gpu` see one. The others expect the CPU's numbers from the default device."""
    config.addinivalue_line("markers", "gpu: runs on a GPU, and is skipped without one")
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        config.stash[GPU] = choose_device("cuda")
    except InputError as error:
        config.stash[GPU] = error
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # for subprocesses; CUDA has read it here already


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, because those of a wider scope would be made before it."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu"):
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setattr(torch.cuda, "is_available", lambda: False)
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and isinstance(gpu := item.config.stash[GPU], InputError):
        pytest.skip(str(gpu))


def pytest_terminal_summary(terminalreporter, config):
    gpu = config.stash[GPU]
    found = f"skipped ({gpu})" if isinstance(gpu, InputError) else describe_device(gpu)
    terminalreporter.write_line(f"GPU tests with PyTorch {torch.__version__}: {found}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this runs on the CPU too, so that it is kept working where there is no GPU."""
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _undo_main(monkeypatch):
    """The command line's main() takes over logging and signals, and many tests call it in this process."""
    for name in "handlers", "propagate":
        monkeypatch.setattr(logging.getLogger("beam3r"), name, getattr(logging.getLogger("beam3r"), name))
    # A background job or nohup ignores signals, and the commands that tests start would inherit that.
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def pymedphys(monkeypatch):
    """Its gamma as in 0.41, which the challenge calls, but which does not install on this Python.

    0.40 differs only in its default interpolator, which extrapolates. Its other one stops at the grid, as 0.41 does.
    """
    shell = pytest.importorskip("pymedphys._gamma.implementation.shell")
    monkeypatch.setattr(shell, "_run_interp_with_econforge", shell._run_interp_with_scipy, raising=False)
    return pytest.importorskip("pymedphys")


@pytest.fixture(scope="session")
def shipped():
    return {particle: DoseEngine.load(particle, device="cpu") for particle in ("photon", "proton")}


@pytest.fixture(scope="session")
def in_vacuum(shipped):
    return {name: DoseEngine(each.model, each.device, machine=vacuum_machine(name)) for name, each in shipped.items()}


@pytest.fixture(scope="session")
def aim():
    """A rectangular control point or a beamlet, from a gantry angle."""

    def beam(particle, gantry_deg, target_mm=(0.0, 0.0, 0.0), energy_mev=90.0, tips_mm=(-15, 15), pairs=range(37, 43)):
        if particle == "photon":
            left, right = (tuple(float(tip * (pair in pairs)) for pair in range(80)) for tip in tips_mm)
            return ControlPoint(gantry_deg, target_mm, 1000.0, left, right)
        angle = np.radians(gantry_deg)
        source_mm = np.add(target_mm, [1000 * np.sin(angle), -1000 * np.cos(angle), 0])
        return Beamlet(tuple(source_mm), target_mm, energy_mev)

    return beam
