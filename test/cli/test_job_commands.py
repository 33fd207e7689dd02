import json
import runpy
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

TEST = Path(__file__).parents[1]
validate = runpy.run_path(TEST / "support/validate_output.py")["validate"]


def proton_job(folder, maps):
    """The sample job with its first beamlet repeated."""
    shutil.copytree(TEST / "cases/proton-ct", folder)
    path = folder / "stacked-proton-beam-level-metadata.json"
    (image,) = json.loads(path.read_text())
    ray = image["beams"][0]["rays"][0]
    first = ray["beamlets"][0]
    ray["beamlets"] = [first | {"output_info": first["output_info"] | {"idx_in_output": i}} for i in range(maps)]
    path.write_text(json.dumps([image | {"beams": [{"rays": [ray]}]}]))
    return folder


@contextmanager
def started(*arguments):
    command = [sys.executable, TEST.parent / "inference.py", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_a_stack_in_progress(process, output):
    deadline = time.monotonic() + 300
    while not any(output.glob("images/*-map-1/.*")) or not any(output.glob("images/*-map-10/.*")):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def test_run_without_the_sum(beam3r, tmp_path):
    assert beam3r("run", proton_job(tmp_path / "input", 2), tmp_path / "output", "--no-sum") == 0
    assert min(validate(tmp_path / "input", tmp_path / "output", summed=False)) > 0


@pytest.mark.parametrize(("case", "socket", "cause"), [("ct", "mri", "not an MR image"), ("mri", "ct", "an MR image")])
def test_an_image_in_the_other_modalitys_socket_is_refused(beam3r, tmp_path, case, socket, cause):
    shutil.copytree(TEST / f"cases/proton-{case}", root := tmp_path / "input")
    for folder in root.glob("images/*"):
        folder.rename(folder.with_name(folder.name.replace(f"-{case}-", f"-{socket}-")))
    message = beam3r("run", root, tmp_path / "output")
    assert f"{socket}-image-1/" in message and cause in message
    assert not (tmp_path / "output").exists()


def test_a_ct_job_does_not_import_monai(tmp_path):
    script = "import sys, pathlib, beam3r.cli.run as c; c.run(*map(pathlib.Path, sys.argv[1:])); print(*sys.modules)"
    command = [sys.executable, "-c", script, proton_job(tmp_path / "input", 1), tmp_path / "output"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "beam3r.engine" in imported and "monai" not in imported


def test_missing_weights_stop_the_server_from_starting(beam3r, tmp_path):
    assert "photon.safetensors" in beam3r("serve", "--port", 0, "--weights", tmp_path)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_run_leaves_nothing_however_often_it_is_signalled(tmp_path, stop):
    with started("run", proton_job(tmp_path / "input", 5000), tmp_path / "output") as process:
        wait_for_a_stack_in_progress(process, tmp_path / "output")
        while (tmp_path / "output").exists() and process.poll() is None:
            process.send_signal(stop)
            time.sleep(0.001)
        assert process.communicate(timeout=120)[1] == ""
    assert process.returncode == 128 + stop
    assert not (tmp_path / "output").exists()


def test_the_server_binds_loopback_and_stops_cleanly_in_mid_job(tmp_path):
    folders = "--input", proton_job(tmp_path / "input", 5000), "--output", tmp_path / "output"
    with ThreadPoolExecutor() as caller, started("serve", "--port", "0", *folders) as process:
        url = next(line for line in process.stdout if line.startswith("Ready on")).split()[-1]
        assert url.startswith("http://127.0.0.1:")
        assert httpx2.get(f"{url}/health", trust_env=False).status_code == 200
        call = caller.submit(httpx2.post, f"{url}/invoke", timeout=300, trust_env=False)
        wait_for_a_stack_in_progress(process, tmp_path / "output")
        process.terminate()
        assert call.result().status_code == 500
        assert process.communicate(timeout=120)[1] == "error: the server was asked to stop, so the job was abandoned\n"
    assert not (tmp_path / "output").exists()
