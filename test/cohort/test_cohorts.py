import json
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import sparse

from beam3r import DoseCalculator
from beam3r.cli import main
from beam3r.cohort import runner
from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import write_image
from beam3r.io.plans import write_plan

GRID = Grid((9, 40, 40), (1.0, 1.0, 3.0), (-20.0, -20.0, -12.0))
ENERGIES_MEV = {"a": 40.0, "b é": 50.0, "c": 60.0}


def command(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments.split())
    return caught.value.code


def values(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def states(capfd):
    """The first word that each case's line has for it."""
    lines = (line.split("] ", 1)[1].split(": ", 1) for line in capfd.readouterr().out.splitlines() if line[:1] == "[")
    return {name: state.split()[0].strip(",:;") for name, state in lines}


@pytest.fixture(autouse=True)
def cases(tmp_path, monkeypatch, aim):
    monkeypatch.chdir(tmp_path)
    for name, energy_mev in ENERGIES_MEV.items():
        write_image(f"cases/{name}/image/ct.mha", Image(GRID, np.zeros(GRID.shape_zyx, np.int16)))
        write_plan(f"cases/{name}/{name}.json", [aim("proton", 0, energy_mev=energy_mev)])


def assert_own_dose(name):
    expected = sitk.GetArrayFromImage(DoseCalculator(f"cases/{name}/image/ct.mha").dose(f"cases/{name}/{name}.json"))
    assert expected.max() > 0
    np.testing.assert_allclose(values(f"out/{name}.mha"), expected, atol=1e-5 * expected.max())


def test_a_failed_case_spares_the_others_and_alone_is_done_again(capfd):
    ct = Path("cases/b é/image/ct.mha")
    whole = ct.read_bytes()
    ct.write_bytes(whole[:-20])
    line = command(arguments := "dose cases -o out --per-map maps --influence matrices")
    assert line.startswith("error: 1 of 3 cases failed; b é: ") and "truncated" in line
    assert states(capfd) == {"a": "1", "b é": "failed", "c": "1"}
    assert sorted(path.name for path in Path("out").glob("*.mha")) == ["a.mha", "c.mha"]

    ct.write_bytes(whole)
    assert command(arguments) == 0
    assert states(capfd) == {"a": "skipped", "b é": "1", "c": "skipped"}
    for name in ENERGIES_MEV:
        assert_own_dose(name)
        dose = values(f"out/{name}.mha")
        assert np.array_equal(values(f"maps/{name}/Dose_B0_R0_L0.mha"), dose)
        assert np.array_equal(sparse.load_npz(f"matrices/{name}.npz").toarray().ravel(), dose.ravel())


def test_a_stale_or_damaged_result_does_not_count_as_finished(capfd, aim):
    assert command("dose cases -o out") == 0
    write_plan("cases/a/a.json", [aim("proton", 90, energy_mev=45.0)])
    Path("out/c.mha").write_text("cut")
    capfd.readouterr()
    assert command("dose cases -o out") == 0
    assert states(capfd) == {"a": "1", "b é": "skipped", "c": "1"}
    assert_own_dose("a")
    assert_own_dose("c")
    assert command("dose cases/a -o out --influence out") == 0
    assert states(capfd) == {"a": "1"}
    Path("weights").mkdir()
    Path("weights/proton.safetensors").write_text("other")
    assert "weight bundle" in command("dose cases/a -o out --influence out --weights weights")


def test_a_plan_that_shrinks_leaves_no_stale_map(aim):
    for count in 3, 1:
        write_plan("cases/a/a.json", [aim("proton", 0, energy_mev=40.0)] * count)
        assert command("dose cases/a -o out --per-map maps") == 0
        assert len(list(Path("maps/a").iterdir())) == count


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_run_and_keeps_the_finished_cases(monkeypatch, number, status):
    prepare = DoseEngine.prepare

    def interrupted(engine, ct):
        if Path("out/a.mha").exists():
            signal.raise_signal(number)
        return prepare(engine, ct)

    monkeypatch.setattr(DoseEngine, "prepare", interrupted)
    assert command("dose cases -o out --per-map out") == status
    assert {str(path) for path in Path("out").rglob("*") if path.is_file()} == {
        "out/a.mha",
        "out/a/Dose_B0_R0_L0.mha",
        "out/.beam3r/a.mha.json",
    }


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **options) as cluster:
        yield cluster


def test_a_cluster_computes_scores_and_skips_as_this_process_does(scheduler, capfd):
    def done_by_workers():
        return sum(worker.state.executed_count for worker in scheduler.workers.values())

    option, before = f"--scheduler {scheduler.scheduler_address}", done_by_workers()
    Path("cases/c/c.json").write_text("{")
    assert "c.json: not valid JSON" in command(f"dose cases -o out --per-map maps {option}")
    assert states(capfd) == {"a": "1", "b é": "1", "c": "failed"}
    for name in "a", "b é":
        assert_own_dose(name)
        write_image(f"cases/{name}/dose/Dose_B0_R0_L0.mha", Image(GRID, 2 * values(f"out/{name}.mha")))
    for state in "scored", "skipped":
        assert "1 of 3 cases failed" in command(f"evaluate cases --json scores.json --no-gamma {option}")
        assert states(capfd) == {"a": state, "b é": state, "c": "failed"}
        assert json.loads(Path("scores.json").read_text())["mean"]["total"] == pytest.approx(0.5)
    assert done_by_workers() - before == 9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("dose cases -o dose.mha", "dose.mha: expected a folder"),
        ("dose cases -o out --influence matrix.npz", "matrix.npz: expected a folder"),
        ("dose cases/a/image -o out", "expected a case"),
        ("dose cases/a/image/ct.mha -o dose.mha", "needs a PLAN"),
        ("dose cases/a/image/ct.mha cases/a/a.json -o dose.mha --scheduler x", "only to a folder of cases"),
        ("dose cases -o out --modality mr", "image/mr.mha: no such file"),
    ],
)
def test_bad_arguments_write_nothing(arguments, cause):
    assert cause in command(arguments)
    assert [path.name for path in Path().iterdir()] == ["cases"]


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(runner, "CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as held:  # bound and not listening, so nothing else can be there
        held.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{held.getsockname()[1]}"
        assert f"no Dask scheduler answers at {address}" in command(f"dose cases -o out --scheduler {address}")
