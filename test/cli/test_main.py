import os
import pty
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import typer

from beam3r.cli.commands import app

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)


def test_help_imports_no_heavy_library():
    result = python("-X", "importtime", "-m", "beam3r", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "serve" in result.stdout
    assert not imported & {"numpy", "torch", "numba", "SimpleITK", "pydantic", "fastapi"}


def test_the_version_is_the_projects(beam3r, capfd):
    assert beam3r("--version") == 0
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capfd.readouterr().out == f"beam3r {version}\n"


def test_a_refusal_is_one_line_on_stderr_and_status_1(tmp_path):
    result = python("inference.py", "run", tmp_path / "nothing", tmp_path / "output")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"error: {tmp_path / 'nothing'}: no such input folder\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_examples_that_parse(beam3r, capfd, name):
    assert beam3r(name, "--help") == 0
    lines = [line.strip() for line in capfd.readouterr().out.splitlines()]
    examples = [shlex.split(line, comments=True)[2:] for line in lines if line.startswith(f"beam3r {name} ")]
    assert examples
    for arguments in examples:
        COMMANDS[name].make_context(name, arguments)  # raises for an unknown option or a missing argument


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_log():
    script = (
        "from beam3r.cli import console\n"
        "console.log_to_stdout(); console.LOG_INTERVAL_S = 0\n"
        "with console.progress(2) as advance: advance(); advance()"
    )
    assert python("-c", script).stdout == "1 of 2 maps\n2 of 2 maps\n"

    screen, terminal = pty.openpty()
    shown, environment = b"", os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", script], stdout=terminal, env=environment, cwd=ROOT):
        os.close(terminal)
        with os.fdopen(screen, "rb", 0) as output, suppress(OSError):  # a closed terminal reads as an error
            while chunk := output.read(4096):
                shown += chunk
    assert "━" in shown.decode() and "2/2" in shown.decode()
