"""The suite on the lowest versions that pyproject.toml allows. It downloads about 4 GB, most of it for PyTorch.

LOWEST_TESTS holds arguments for the inner pytest, such as "test/io -x".
"""

import os
import shlex
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = "train", "paper", "cluster"  # the others only prepare for a package that is installed apart
REQUIREMENTS = PROJECT["dependencies"] + [each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra]]


def test_every_requirement_has_a_lower_bound():
    assert [requirement for requirement in REQUIREMENTS if ">=" not in requirement] == []


@pytest.mark.slow
def test_the_suite_passes_on_the_lowest_versions(tmp_path):
    venv.create(tmp_path, with_pip=True)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def python(*arguments):
        return subprocess.run([tmp_path / "bin/python", "-m", *arguments], cwd=ROOT, env=environment).returncode

    pins = [requirement.replace(">=", "==", 1) for requirement in REQUIREMENTS]
    assert python("pip", "install", "--quiet", "uv") == 0  # its cache makes a second install take seconds
    assert python("uv", "pip", "install", "--quiet", "--editable", ".[dev]", *pins) == 0
    assert python("pytest", "--quiet", *shlex.split(os.environ.get("LOWEST_TESTS", ""))) == 0
