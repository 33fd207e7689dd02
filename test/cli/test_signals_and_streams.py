import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from beam3r.cli.signals import stopping_cleanly

ROOT = Path(__file__).parents[2]
# A command that reports in every way that ours do, and then writes its result.
CHATTY = """
import os, sys, pathlib, rich.console
from beam3r.cli import commands, console, main
from beam3r.io.files import Staging

@commands.app.command()
def chatty(path: pathlib.Path):
    with Staging() as staging, staging.add(path).open("wb") as file, console.progress(1) as advance:
        advance()
        console.log.info("\\u9752")
        print("\\u9752")
        rich.console.Console().print("\\u9752")
        if os.environ.get("LIBRARY_PRINTS"):
            os.write(1, b"noise")
        file.write(b"dose")

main(["chatty", sys.argv[1]])
"""


def chatty(folder, redirection="", stdout=subprocess.PIPE, **environment):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", CHATTY, folder / "result"]
    result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, cwd=ROOT, env=os.environ | environment)
    assert (folder / "result").read_bytes() == b"dose"
    return result


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_cost_no_result(tmp_path, redirection):
    result = chatty(tmp_path, redirection, LIBRARY_PRINTS="1")
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_pipe_without_a_reader_costs_no_result(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = chatty(tmp_path, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_behind_stdout_is_one_line_at_the_end(tmp_path):
    result = chatty(tmp_path, ">/dev/full")
    assert (result.returncode, result.stderr) == (1, b"error: stdout: No space left on device\n")


def test_a_letter_that_the_console_lacks_is_escaped(tmp_path):
    result = chatty(tmp_path, PYTHONIOENCODING="cp1252")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"\\u9752\n" * 3, b"")


@pytest.mark.parametrize("module", ["typer", "numpy", "SimpleITK"])
def test_ctrl_c_during_an_import_is_quiet(tmp_path, module):
    script = (
        "import signal, sys\n"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == '{module}' and signal.raise_signal(signal.SIGINT))\n"
        "from beam3r.cli import main\n"
        "main()"
    )
    command = [sys.executable, "-c", script, "sct", "mr.mha", "-o", tmp_path / "ct.mha"]
    result = subprocess.run(command, capture_output=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (130, b"")


def test_a_second_signal_does_not_stop_the_clean_up():
    cleaned = False
    with pytest.raises(SystemExit, match="130"), stopping_cleanly():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned = True
    assert cleaned


def test_a_signal_that_a_library_swallowed_does_not_block_the_next():
    with pytest.raises(SystemExit, match="143"), stopping_cleanly():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_that_a_library_turned_into_an_error_is_still_a_signal():
    with pytest.raises(SystemExit, match="130"), stopping_cleanly():
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException as error:
            raise ImportError("initialization failed") from error


def test_nohup_is_respected():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with stopping_cleanly():
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
