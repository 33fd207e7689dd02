import gc
import shutil
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import uvicorn
from fastapi.testclient import TestClient

from beam3r.challenge.server import bind, create_app, serve_jobs

ONE_MAP = {0: [(10, 0, 0)]}


class Platform:
    """Repoints the input link and empties the output before each call, as Grand Challenge does."""

    def __init__(self, folder, engines):
        self.link, self.output, self.stopping = folder / "input", folder / "output", False
        app = create_app(list(engines.values()), self.link, self.output, is_stopping=lambda: self.stopping)
        self.client = TestClient(app, follow_redirects=False)

    def invoke(self, root):
        self.link.unlink(missing_ok=True)
        self.link.symlink_to(root)
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir()
        return self.client.post("/invoke")


@pytest.fixture
def platform(tmp_path, engines):
    platform = Platform(tmp_path, engines)
    with platform.client:
        yield platform


def test_each_call_reads_the_input_afresh(platform, make_input, validate, capfd):
    assert platform.client.get("/health").status_code == 200
    for particle, hu in ("proton", 1), ("proton", 2), ("photon", 3):
        root = make_input(ONE_MAP, particle, hu=hu)
        response = platform.invoke(root)
        assert (response.status_code, response.json()) == (201, {"task": f"{particle}-ct", "maps": 1})
        assert validate(root, platform.output) == [10 * hu]
    assert capfd.readouterr().err == ""


def test_a_bad_job_gets_its_cause_and_the_next_job_runs(platform, make_input, capfd):
    response = platform.invoke(make_input({0: [(300, 0, 0)]}))
    assert response.status_code == 422
    assert response.json()["error"].endswith("beamlets[0]: energy: too high")
    assert capfd.readouterr().err == f"error: {response.json()['error']}\n"
    assert not any(platform.output.iterdir())
    assert platform.invoke(make_input(ONE_MAP)).status_code == 201


def test_a_crash_in_the_engine_does_not_end_the_server(platform, make_input, engines):
    engines["proton"].before_map = lambda number: 1 / (number - 20)
    response = platform.invoke(make_input({0: [(10, 0, 0), (20, 1, 0)]}))
    assert response.status_code == 500
    assert response.json()["error"].startswith("ZeroDivisionError: ")
    assert not any(platform.output.iterdir())
    assert platform.invoke(make_input(ONE_MAP)).status_code == 201


def test_pytorch_running_out_of_memory_is_named_without_a_traceback(platform, make_input, engines, caplog):
    engines["proton"].before_map = lambda number: torch.empty(2**60, dtype=torch.uint8)
    assert platform.invoke(make_input(ONE_MAP)).json()["error"].startswith("out of memory: ")
    assert "Traceback" not in caplog.text


def test_a_stop_abandons_the_running_job(platform, make_input, engines):
    engines["proton"].before_map = lambda number: setattr(platform, "stopping", True)
    assert platform.invoke(make_input({0: [(10, 0, 0), (20, 0, 1)]})).status_code == 500
    assert engines["proton"].computed == [10]
    assert not any(platform.output.iterdir())


def test_overlapping_calls_run_in_turn_while_health_still_answers(platform, make_input, engines, validate):
    platform.link.symlink_to(root := make_input({0: [(10, 0, 0), (20, 0, 1)]}))
    running, release = threading.Event(), threading.Event()
    engines["proton"].before_map = lambda number: (running.set(), release.wait(30))
    with ThreadPoolExecutor() as callers:
        calls = [callers.submit(platform.client.post, "/invoke") for _ in range(2)]
        assert running.wait(30)
        assert platform.client.get("/health").status_code == 200
        time.sleep(0.1)  # time for the second call to start, if it could
        generators = engines["proton"].open_generators
        release.set()
    assert generators == 1
    assert [call.result().status_code for call in calls] == [201, 201]
    assert validate(root, platform.output) == [10, 20]


def test_200_jobs_leak_no_memory_files_or_threads(platform, make_input, caplog):
    caplog.set_level("WARNING", "beam3r")  # or pytest would keep the records of each job
    good, bad = make_input(ONE_MAP), make_input(ONE_MAP, hu=-1000)

    def in_use_after(jobs):
        for job in range(jobs):
            assert platform.invoke(good if job % 4 else bad).status_code == (201 if job % 4 else 422)
        gc.collect()
        return sys.getallocatedblocks(), len(list(Path("/dev/fd").iterdir())), threading.active_count()

    before, after = in_use_after(8), in_use_after(200)
    assert after[0] - before[0] < 200 * 10
    assert after[1] <= before[1]
    assert after[2] <= before[2]


def test_the_server_listens_only_once_it_is_warm(tmp_path, engines, monkeypatch):
    listening = []

    def note(*_):
        listening.append(bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)))

    monkeypatch.setattr(uvicorn.Server, "run", note)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    for engine in engines.values():
        engine.warm_up = note
    with bind("127.0.0.1", 0) as listener:
        serve_jobs(listener, list(engines.values()), tmp_path, tmp_path)
    assert listening == [False, False, True]


def test_a_port_in_use_is_named():
    with bind("127.0.0.1", 0) as first:
        first.listen()
        port = first.getsockname()[1]
        with pytest.raises(OSError, match=f"in use.*127.0.0.1:{port}"):
            bind("127.0.0.1", port)
