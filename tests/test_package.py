"""The built wheel, and the examples in the README and in the guide to new experiments."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from minmax import experiments
from minmax.runs import records
from minmax.runs.job import Job
from minmax.runs.spec import plan_runs

ROOT = Path(__file__).parent.parent


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_readme_example_output(capsys):
    (code,) = extract_examples("README.md")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_example_experiment_trains(tmp_path, monkeypatch):
    (code,) = extract_examples("docs/experiments.md")
    (tmp_path / "shift.py").write_text(code)
    monkeypatch.setattr(experiments, "__path__", [*experiments.__path__, str(tmp_path)])
    monkeypatch.setitem(experiments.EXPERIMENTS, "shift", 1)
    for run in plan_runs("shift"):
        Job((run,), tmp_path, "traced")()
    errors = {r["method"]: r["metrics"]["error"] for r in records.load_records(tmp_path).values()}
    assert errors["omd"] < 0.2 < 2 < errors["gda"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_wheel_works_outside_repository(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site é"
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "minmax/py.typed").exists()

    def run_python(*argv):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *argv], cwd=tmp_path, env=env, text=True)

    records_directory = run_python("-c", "from minmax import shipped; print(shipped.RECORDS, end='')")
    assert Path(records_directory).is_relative_to(site)
    assert (
        records.load_records(Path(records_directory)) == records.load_records(ROOT / "figures/records") != {}
    )
    run_python("-m", "minmax", "figures", "--shipped", "--only", "dimension")
    assert (tmp_path / "figures/dimension.pdf").exists()
