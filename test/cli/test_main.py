import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
