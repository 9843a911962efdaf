"""The Makefile's creation of .venv, with shell scripts in place of interpreters."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()
INTERPRETER = """#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p .venv/bin; [ -e .venv/bin/python ] || cp "$0" .venv/bin/python;;
  "-m pip") [ ! -e .venv/lacks-pip ] && echo {version} > .venv/pip-version;;
  "-m ensurepip") rm .venv/lacks-pip;;
  "-c import pip"*) [ ! -e .venv/lacks-pip ];;
  *) exec "{python}" -c "import sys; sys.version_info = {version_info}; $2";;
esac
"""


def write_interpreter(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    version_info = (*map(int, version.split(".")), 0)
    path.write_text(INTERPRETER.format(version=version, version_info=version_info, python=sys.executable))
    path.chmod(0o755)


@pytest.fixture
def run_setup(tmp_path):
    for name in "Makefile", "pyproject.toml", "constraints.txt", ".python-version":
        shutil.copy(ROOT / name, tmp_path)
    write_interpreter(tmp_path / "bin/python3", "3.12")
    for name in "cat", "cp", "echo", "mkdir", "rm", "touch":
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    command, environment = [shutil.which("make"), ".venv/installed"], {"PATH": str(tmp_path / "bin")}
    return lambda: subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


def test_old_python_creates_no_environment(run_setup, tmp_path):
    result = run_setup()
    assert result.returncode and f"needs Python {REQUIRED_VERSION}" in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("name", ["python3", f"python{REQUIRED_VERSION}"])
def test_environment_of_old_python_is_replaced(run_setup, tmp_path, name):
    write_interpreter(tmp_path / ".venv/bin/python", "3.12")
    write_interpreter(tmp_path / "bin" / name, REQUIRED_VERSION)
    assert run_setup().returncode == 0
    assert (tmp_path / ".venv/pip-version").read_text().strip() == REQUIRED_VERSION


@pytest.mark.parametrize("has_pip", [True, False])
def test_valid_environment_keeps_its_packages(run_setup, tmp_path, has_pip):
    write_interpreter(tmp_path / ".venv/bin/python", REQUIRED_VERSION)
    if not has_pip:  # as `uv venv` creates it
        (tmp_path / ".venv/lacks-pip").touch()
    (tmp_path / ".venv/torch").touch()
    assert run_setup().returncode == 0
    assert (tmp_path / ".venv/torch").exists()
