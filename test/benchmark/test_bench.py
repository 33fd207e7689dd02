import json
from pathlib import Path

import pytest

from beam3r.benchmark.invoke import Call, fit_runtime
from beam3r.benchmark.jobs import from_ct, from_job, write_job
from beam3r.cli import main
from beam3r.io.images import read_ct
from beam3r.machine import challenge_machine

CASES = Path(__file__).parents[1] / "cases"


def test_the_runtime_model_is_recovered_and_never_negative():
    sizes = [(1, 1), (3, 3), (1, 40), (1, 181)]
    costs = fit_runtime([Call(images, maps, 0.5 + 2 * images + 0.1 * maps) for images, maps in sizes])
    assert list(costs.values()) == pytest.approx([0.5, 2, 0.1])
    assert min(fit_runtime([Call(images, maps, 5 - images + maps) for images, maps in sizes]).values()) == 0


def test_a_ct_becomes_the_reference_job_which_the_challenge_reader_accepts(tmp_path):
    ct_path = from_job(CASES / "photon-ct").ct_path
    workload = from_ct(ct_path, challenge_machine("photon"), CASES / "photon-plan.json", tmp_path)
    assert read_ct(workload.ct_path).grid.shape_zyx == (150, 250, 250) and len(workload.beams) == 181
    write_job(tmp_path / "job", workload, images=1)
    assert from_job(tmp_path / "job").beams == workload.beams


def test_bench_reports_every_call_and_stage_of_a_job_folder(tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", str(CASES / "proton-ct"), "--maps", "5", "--no-peer", "--json", str(tmp_path / "bench.json")])
    record = json.loads((tmp_path / "bench.json").read_text())
    assert [(call["images"], call["maps"]) for call in record["calls"]] == [(1, 1), (3, 3), (1, 2), (1, 5)]
    assert [stage["name"] for stage in record["stages"]] == [
        "read",
        "prepare",
        "physics",
        "network",
        "resample",
        "write",
    ]
    assert "1 image, 500 maps" in capsys.readouterr().out


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_the_peer_is_timed_on_work_that_gives_a_dose(particle):
    pytest.importorskip("pydosert")
    from beam3r.benchmark import peer

    workload = from_job(CASES / f"{particle}-ct")
    ct, beams = read_ct(workload.ct_path), workload.beams[:1]
    (compute,) = getattr(peer, f"_{particle}s")(ct, beams)
    dose = compute() if particle == "photon" else compute()[0].dose
    assert dose.isfinite().all() and dose.max() > 0
    assert peer.seconds_per_map(ct, beams) > 0
