import numpy as np
import pytest
import torch

from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import write_image
from beam3r.io.plans import read_plan, write_plan
from beam3r.machine import challenge_machine
from beam3r.plan.beams import Beamlet, ControlPoint

CASES = "ann--000", "ann--001", "bob--000", "bob--001"
GAIN = 1.15  # of the labels over the shipped engine, which leaves fine-tuning something to learn


def write_cases(root, grid, beam_at):
    """Blocks of tissue with one beam each."""
    engine = DoseEngine.load(beam_at(0).particle, device="cpu")
    for index, name in enumerate(CASES):
        case, hu = root / name, np.full(grid.shape_zyx, 10 * index, np.int16)
        hu[:, 4 + index : 9 + index] = -400
        ct = Image(grid, hu)
        for folder in "image", "dose":
            (case / folder).mkdir(parents=True)
        write_image(case / "image/ct.mha", ct)
        write_plan(case / f"{name}.json", [beam_at(index)])
        (planned,) = read_plan(case / f"{name}.json")
        write_image(case / "dose" / f"{planned.name}.mha", engine.summed(engine.prepare(ct), [planned.beam], [GAIN]))
    return root


@pytest.fixture(scope="session")
def proton_labels(tmp_path_factory):
    def beam_at(index):
        return Beamlet(
            (-1000.0, 40.0 * index, 1.0), (0.0, 0.0, 1.0), challenge_machine("proton").energy_mev[index], 4.0
        )

    grid = Grid((12, 24, 20), (1.0, 1.0, 3.0), (-8.0, -12.0, -18.0))
    return write_cases(tmp_path_factory.mktemp("proton"), grid, beam_at)


@pytest.fixture(scope="session")
def photon_labels(tmp_path_factory):
    def beam_at(index):
        tips_mm = (tuple(np.pad([tip_mm] * 2, 39).tolist()) for tip_mm in (-4.0, 3.0 + index))
        return ControlPoint(10.0 * index, (0.0, 0.0, 0.5), 1000.0, *tips_mm)

    grid = Grid((16, 14, 14), (2.0, 2.0, 2.0), (-13.0, -13.0, -15.0))
    return write_cases(tmp_path_factory.mktemp("photon"), grid, beam_at)


@pytest.fixture(autouse=True)
def denormals():
    """Training flushes them, and other tests must not inherit that."""
    yield
    torch.set_flush_denormal(False)
