"""Which maps a second run simulates. The transport is a stand-in whose dose is the number of its call."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.cases import CaseFolder
from beam3r.io.images import read_image, write_image
from beam3r.io.plans import write_plan
from beam3r.simulation.labels import Simulation, simulate_case

CT = Image(Grid((8, 8, 8), (4.0, 4.0, 4.0), (-14.0, -14.0, -14.0)), np.zeros((8, 8, 8), np.int16))
SIMULATION = Simulation(Path("g4"), "condensed", 10, False, 0)


@pytest.fixture(params=["photon", "proton"])
def beams(request, aim):
    """Two for the plan, and a third of another size."""
    return aim(request.param, 0), aim(request.param, 90), aim(request.param, 45, energy_mev=120.0, tips_mm=(-5, 5))


@pytest.fixture
def case(tmp_path, monkeypatch, beams):
    calls = count(1)

    @contextmanager
    def numbered(ct, *_):
        yield lambda *_: np.full(ct.grid.shape_zyx, next(calls), np.float32)

    monkeypatch.setattr("beam3r.simulation.labels.monte_carlo", numbered)
    case = CaseFolder(tmp_path / "case")
    write_image(case.ct_path, CT)
    write_plan(case.plan_path, beams[:2])
    assert run(case) == [1, 2]
    return case


def run(case, **changes):
    simulate_case(case.folder, replace(SIMULATION, **changes))
    return [read_image(path).values_zyx.max() for path in sorted(case.dose_folder.iterdir())]


def edit_machine(case, **keys):
    case.machine_path.write_text(json.dumps(json.loads(case.machine_path.read_text()) | keys))


def test_only_an_edited_beam_is_simulated_again(case, beams):
    write_plan(case.plan_path, [beams[0], beams[2]])
    with pytest.raises(InputError, match="other settings"):
        run(case, histories=11)
    assert run(case) == run(case) == [1, 3]


@pytest.mark.parametrize(
    "edit",
    [
        lambda case: write_image(case.ct_path, Image(CT.grid, CT.values_zyx + 1)),
        lambda case: write_image(case.ct_path, Image(replace(CT.grid, origin_xyz_mm=(0.0, 0.0, 0.0)), CT.values_zyx)),
        lambda case: edit_machine(case, upstream_air=False),
    ],
    ids=["voxels", "origin", "machine"],
)
def test_an_edited_ct_or_machine_makes_every_map_stale(case, edit):
    edit(case)
    assert run(case) == run(case) == [3, 4]


def test_what_changes_no_dose_keeps_the_maps(case, beams, tmp_path):
    copy = CaseFolder(shutil.copytree(case.folder, tmp_path / "elsewhere/case", copy_function=shutil.copy))
    write_plan(copy.plan_path, beams[:2], weights=[2, 3])
    write_image(copy.ct_path, Image(CT.grid, CT.values_zyx.astype(np.float32)))
    edit_machine(copy, name="renamed", notes="a remark")
    assert run(copy) == [1, 2]


def test_a_beam_that_is_removed_and_added_is_not_given_the_old_map(case, beams):
    write_plan(case.plan_path, beams[:1])
    run(case)
    write_plan(case.plan_path, [beams[0], beams[2]])
    assert run(case) == [1, 3]


def test_a_map_of_an_interrupted_run_does_not_outlive_an_undone_edit(case, beams, monkeypatch):
    write_plan(case.plan_path, [beams[0], beams[2]])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("beam3r.simulation.ledger.Ledger.finish", lambda *_: 1 / 0)
        run(case)
    write_plan(case.plan_path, beams[:2])
    assert run(case) == [1, 4]


def test_a_replaced_map_takes_its_noise_with_it(case, beams):
    shutil.rmtree(case.dose_folder)
    run(case, noise=True)
    write_plan(case.plan_path, [beams[0], beams[2]])
    assert run(case) == [3.5, 7]
    assert [path.name[:7] for path in case.noise_folder.iterdir()] == ["Dose_B0"]


def test_an_older_set_resumes_and_is_watched_from_then_on(case, beams):
    case.ledger_path.unlink()
    case.machine_path.unlink()
    assert run(case) == [1, 2]
    max(case.dose_folder.iterdir()).unlink()
    assert run(case) == run(case) == [1, 3]
    write_plan(case.plan_path, [beams[2], beams[1]])
    assert run(case) == [4, 3]


def test_maps_from_elsewhere_are_never_replaced(case, beams):
    for path in case.ledger_path, case.machine_path, case.record_path:
        path.unlink()
    max(case.dose_folder.iterdir()).unlink()
    assert run(case) == [1, 3]
    write_image(case.ct_path, Image(CT.grid, CT.values_zyx + 1))
    assert run(case) == [1, 4]
