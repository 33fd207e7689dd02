import logging
import signal

import numpy as np
import pytest

from beam3r.cli.signals import STOP_SIGNALS
from beam3r.engine import DoseEngine
from beam3r.plan.beams import Beamlet, ControlPoint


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


@pytest.fixture(scope="session")
def shipped():
    return {particle: DoseEngine.load(particle, device="cpu") for particle in ("photon", "proton")}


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
