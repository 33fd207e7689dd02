"""Which driver library the entry point ends up with. Each is a stand-in that only tells its version."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ENTRY = Path(__file__).parents[2] / "inference.py"
PROGRAM = f"""
import ctypes, runpy, sys, beam3r.cli
def main(arguments):
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    print(version.value, *arguments)
beam3r.cli.main = main
runpy.run_path({str(ENTRY)!r}, run_name="__main__")
"""


def library(folder, version):
    folder.mkdir()
    source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    ("host", "compat", "used"),
    [(12_080, 13_020, 13_020), (13_000, 13_020, 13_000), (13_050, 13_020, 13_050), (12_020, 12_090, 12_090)],
)
def test_the_hosts_library_gives_way_only_if_it_is_too_old(tmp_path, host, compat, used):
    folders = {
        "LD_LIBRARY_PATH": library(tmp_path / "host", host),
        "BEAM3R_CUDA_COMPAT": library(tmp_path / "compat", compat),
    }
    command = [sys.executable, "-c", PROGRAM, "run", "job"]
    result = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True, timeout=60)
    *notes, last = result.stdout.splitlines()
    assert (last, len(notes), result.stderr) == (f"{used} run job", int(used != host), "")
