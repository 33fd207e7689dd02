"""Wall time of whole /invoke calls to a real server, and the organisers' runtime model."""

import http.client
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from beam3r.benchmark.jobs import Workload, write_job
from beam3r.errors import InputError


@dataclass(frozen=True)
class Call:
    images: int
    maps: int
    seconds: float


@dataclass(frozen=True)
class ServerTimes:
    start_up_s: float
    calls: list[Call]
    peak_memory_mib: int | None


def fit_runtime(calls: Sequence[Call]) -> dict[str, float]:
    """Non-negative least squares of seconds = fixed + per image x images + per map x maps."""
    costs, _ = nnls(np.array([[1.0, call.images, call.maps] for call in calls]), [call.seconds for call in calls])
    return dict(zip(("fixed_s", "per_image_s", "per_map_s"), costs.tolist(), strict=True))


def time_server(workload: Workload, maps: int, scratch: Path, options: Sequence[str]) -> ServerTimes:
    """One server takes jobs from one map up to `maps`. `options` are passed to `beam3r serve`."""
    folders = ["--input", str(scratch / "input"), "--output", str(scratch / "output")]
    started = time.perf_counter()
    command = [sys.executable, "-m", "beam3r", "serve", "--port", "0", *folders, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="ascii", errors="replace") as server:
        try:
            assert server.stdout
            ports = (found[1] for line in server.stdout if (found := re.match(r"Ready on .*:(\d+)", line)))
            if (port := next(ports, None)) is None:
                raise InputError("the server did not start")
            start_up_s, calls = time.perf_counter() - started, []
            for images, count in (1, 1), (3, 3), (1, -(-maps // 4)), (1, maps):
                write_job(scratch / "input", workload.resized(count), images)
                calls.append(Call(images, count, _invoke(int(port))))
            return ServerTimes(start_up_s, calls, _peak_memory_mib(server.pid))
        finally:
            server.terminate()


def _peak_memory_mib(pid: int) -> int | None:
    try:
        peak = re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes())
    except FileNotFoundError:  # only Linux has it
        return None
    return int(peak[1]) // 1024 if peak else None


def _invoke(port: int) -> float:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        started = time.perf_counter()
        connection.request("POST", "/invoke")
        response = connection.getresponse()
        if response.status != http.client.CREATED:
            raise InputError(f"/invoke answered {response.status}: {response.read().decode()}")
        return time.perf_counter() - started
