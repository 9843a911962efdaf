"""Which files are records, when a record is reused, and which of several records counts."""

import importlib
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minmax import experiments, shipped
from minmax.claims.selection import (
    group_by_variant,
    is_eligible_record,
    select_eligible_records,
)
from minmax.errors import UserError
from minmax.experiments import inception
from minmax.experiments.data import Data
from minmax.experiments.mixture import Mixture
from minmax.report import verify
from minmax.runs import fingerprint, records
from minmax.runs.checksums import add_checksum
from minmax.runs.execute import execute_runs, find_pending_runs
from minmax.runs.job import Job
from minmax.runs.scales import SCALES, plan_suite
from minmax.runs.spec import Run, plan_runs

EXPERIMENT_SOURCE = """
from dataclasses import dataclass
from pathlib import Path

import torch

import minmax
from minmax.experiments.base import AnalyticExperiment
from minmax.experiments.data import Data
{import_statement}

@dataclass(frozen=True, kw_only=True)
class Own(AnalyticExperiment):
    def load(self, stand_in=False):
        return Data(torch.tensor(float(Path(__file__).with_name("value.txt").read_text())), "own data")

    def seconds(self):
        return 1

    def run_seed(self, seed):
        return {{"value": float(self.load().rows)}}

ROWS = {{"gda": Own(method=minmax.GDA(0.1), steps=1)}}
"""


def clear_fingerprints():
    fingerprint._hash_modules.cache_clear()
    fingerprint._parse_module.cache_clear()


@pytest.fixture
def create_experiment(tmp_path, monkeypatch):
    """Register the experiment "own", whose module, helpers and data are in `tmp_path`."""
    monkeypatch.setattr(experiments, "__path__", [*experiments.__path__, str(tmp_path)])
    monkeypatch.setitem(experiments.EXPERIMENTS, "own", 1)
    monkeypatch.syspath_prepend(tmp_path)

    def write_module(import_statement=""):
        (tmp_path / "value.txt").write_text("1")
        (tmp_path / "own.py").write_text(EXPERIMENT_SOURCE.format(import_statement=import_statement))
        importlib.invalidate_caches()
        clear_fingerprints()

    yield write_module
    clear_fingerprints()
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")):
            del sys.modules[name]
            vars(experiments).pop(name.rpartition(".")[2], None)


def create_record(run, **changes):
    record = records.create_record(run, {}, {}) | changes
    return add_checksum({k: v for k, v in record.items() if k not in ("checksum", "number_types")})


def test_data_file_content_decides_reuse(create_experiment, tmp_path):
    create_experiment()
    output_directory, original_runs = tmp_path / "runs", plan_runs("own")
    Job(tuple(original_runs), output_directory)()
    (tmp_path / "value.txt").write_text("1.0\n")
    assert not find_pending_runs(plan_runs("own"), output_directory)
    (tmp_path / "value.txt").write_text("2")
    assert find_pending_runs(plan_runs("own"), output_directory)
    with pytest.raises(UserError, match="other data than when the command started"):
        Job(tuple(original_runs), tmp_path / "other")()


@pytest.mark.parametrize(
    ("import_statement", "helper"),
    [
        ("from .helper import A", "helper.py"),
        ("from . import helper", "helper.py"),
        ("import minmax.experiments.helper", "helper.py"),
        ("from minmax.experiments.tools import A", "tools/__init__.py"),
        ("from .tools.data import A", "tools/data.py"),
        ("import own_helper as other_name", "own_helper.py"),
        ("import indirect_helper", "own_helper.py"),
        ("def f():\n    from own_tools.checks import A", "own_tools/checks.py"),
        ("import importlib\nimportlib.import_module('own_helper')", "own_helper.py"),
    ],
)
def test_helper_module_is_part_of_fingerprint(create_experiment, tmp_path, import_statement, helper):
    def get_run_id(source):
        (tmp_path / helper).write_text(source)
        create_experiment(import_statement)
        return plan_runs("own")[0].run_id

    (tmp_path / helper).parent.mkdir(exist_ok=True)
    (tmp_path / "indirect_helper.py").write_text("import own_helper")
    assert get_run_id("A = 1") == get_run_id('"""Text."""\nA = (1)  # text') != get_run_id("A = 2")


@pytest.mark.parametrize(
    ("import_statement", "module", "is_dependency"),
    [
        ("from minmax import solve", "minmax/solver.py", True),
        ("import minmax as mm\nmm.diagnose", "minmax/diagnosis.py", True),
        ("def f():\n    minmax.Unrolled(0.1)", "methods/unrolled.py", True),
        ("from minmax.experiments.data import load_mnist", "experiments/data.py", True),
        ("", "experiments/data.py", False),
    ],
)
def test_package_module_is_part_of_fingerprint_if_used(
    create_experiment, monkeypatch, import_statement, module, is_dependency
):
    create_experiment(import_statement)
    original_id, read_bytes = plan_runs("own")[0].run_id, Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"\nA = 1" * path.match(module))
    clear_fingerprints()
    assert (plan_runs("own")[0].run_id != original_id) == is_dependency


@pytest.mark.parametrize(
    ("template", "is_dependency"),
    [
        ("REDUCED_SCALES = dict(quick={})", False),
        ("class Derived:\n    replay_tolerance: float = {}", False),
        ("class Derived:\n    def check_record(self, record):\n        yield 'parts', {}", False),
        ("class Derived:\n    def observe(self, record):\n        yield 'parts', {}", True),
        ("SCALES = {}", True),
    ],
)
def test_verification_code_is_not_part_of_fingerprint(create_experiment, template, is_dependency):
    run_ids = set()
    for value in 1, 2:
        create_experiment(template.format(value))
        run_ids.add(plan_runs("own")[0].run_id)
    assert (len(run_ids) == 2) == is_dependency


def test_module_with_only_rows_gets_defaults(create_experiment, tmp_path, run_command):
    create_experiment()
    for scale in SCALES:
        assert plan_suite(scale, "own") == plan_runs("own")
    Job(tuple(plan_runs("own")), tmp_path / "runs")()
    assert "1 to run" in run_command("run", "own", "--seeds", "0-1", "--dry-run")[1]
    assert verify.verify_records(tmp_path / "runs") == 0


def test_job_refuses_code_edited_after_planning(create_experiment, tmp_path):
    create_experiment()
    job = Job(tuple(plan_runs("own")), tmp_path)
    job.check_code()
    create_experiment("A = 1")
    with pytest.raises(UserError, match="changed after the command started"):
        job.check_code()


def test_selection_prefers_current_code_then_most_recent():
    runs = plan_runs("mixture", ["gda"], range(8))
    current = [create_record(run) for run in runs]
    older, newer = ([create_record(run, code=code, id=code) for run in runs] for code in ("older", "newer"))
    assert select_eligible_records(older + current + newer, "mixture") == {"gda": current}
    assert (
        select_eligible_records(newer + older, "mixture")
        == select_eligible_records(older + newer, "mixture")
        == {"gda": newer}
    )


def test_selection_prefers_current_code_among_reduced_runs():
    runs = plan_runs("mixture", ["gda"], range(8), {"steps": 5})
    current, other = [create_record(run) for run in runs], [create_record(run, code="other") for run in runs]
    assert (
        group_by_variant(current + other, "mixture")
        == group_by_variant(other + current, "mixture")
        == {"gda": current}
    )


def test_selection_prefers_current_data(monkeypatch):
    original = [create_record(run) for run in plan_runs("mixture", ["gda"], range(8))]
    with monkeypatch.context() as patch:
        patch.setattr(Mixture, "load", lambda *_: Data(torch.ones(5, 2), "synthetic"))
        changed = [create_record(run) for run in plan_runs("mixture", ["gda"], range(8))]
        assert select_eligible_records(original + changed, "mixture") == {"gda": changed}
    assert select_eligible_records(original + changed, "mixture") == {"gda": original}


def test_claims_command_names_records_of_other_code(run_command):
    def save_records(code_by_variant):
        shutil.rmtree("runs", ignore_errors=True)
        for file in [*shipped.RECORDS.glob("dimension/*.json"), *shipped.RECORDS.glob("cesp-toy/*.json")]:
            record = records.read_record(file)
            run = Run(record["experiment"], record["method"], record["seed"])
            code = code_by_variant.get(run.variant_name, run.code_hash)
            results = {name: record[name] for name in ("metrics", "samples", "environment")}
            records.save_record(Path("runs"), create_record(run, code=code, **results))
        return run_command("claims", "--records", "runs")[1]

    assert "other code" not in save_records({})
    output = save_records({"gaussian": "older"})
    assert (
        output.count("records are of other code") == output.count("3 of its 6 records are of other code") == 1
    )
    entries = json.loads(run_command("claims", "--records", "runs", "--json")[1])
    assert [entry["id"] for entry in entries if entry["records_of_other_code"]] == ["dimension"]
    output = save_records(
        dict.fromkeys(
            [*experiments.get_paper_variants("dimension"), *experiments.get_paper_variants("cesp-toy")],
            "older",
        )
    )
    (line,) = (line for line in output.splitlines() if "other code" in line)
    assert line.startswith("All verdicts") and "minmax verify --records runs" in line


@pytest.mark.parametrize("overrides", [{}, {"images": 5000}, {"images": 5000, "steps": 5000}])
def test_other_inception_weights_are_not_pooled(overrides):
    standard = Run("cifar", "gda", 0, overrides, f"CIFAR-10, Inception weights {inception.SHA256[:12]}")
    other = replace(standard, seed=1, source="CIFAR-10, Inception weights 0123456789ab")
    assert standard.source.endswith("9c452c63a67f") and is_eligible_record(create_record(standard))
    assert not other.is_protocol
    # Version 0.2.0 marked such a record as a protocol run.
    others = [
        create_record(replace(other, variant_name=name), protocol=not overrides) for name in ("gda", "omd")
    ]
    assert not any(map(is_eligible_record, others))
    stored = [create_record(standard), *others]
    assert group_by_variant(stored, "cifar") == {"gda": stored[:1]}
    assert group_by_variant(others, "cifar") == {"gda": others[:1], "omd": others[1:]}


@pytest.fixture
def saved_record(tmp_path):
    (run,) = plan_runs("toys", ["gda"], [0], {"steps": 3})
    Job((run,), tmp_path / "runs")()
    ((file, record),) = records.read_all_records(tmp_path / "runs").items()
    return file, record


def test_other_files_are_ignored(saved_record, tmp_path):
    file, record = saved_record
    analysis = tmp_path / "runs/analysis"
    (analysis / "gda-seed001-0123abcd.json").mkdir(parents=True)
    (analysis / "gda-seed002-0123abcd.json").symlink_to("missing")
    os.mkfifo(analysis / "gda-seed003-0123abcd.json")
    (analysis / file.name).write_text('{"mean": 1}')
    (analysis / "gda-seed0-slim.json").write_text(json.dumps(record | {"samples": {}}))
    contents = ["[1, 2]", '{"format": 2}', '{"format": "csv"}', "", "null", "\0"]
    for index, content in enumerate(contents):
        for directory in analysis, file.parent:
            (directory / f"best-seeds{index}.json").write_text(content)
    (file.parent / "best-seed001-20270108.json").write_text("[1]")
    (file.parent / f"._{file.name}").write_text("a resource fork")
    (file.parent / ".trash").mkdir()
    (file.parent / ".trash" / file.name).write_text("{")
    assert records.load_records(tmp_path / "runs") == {record["id"]: record}
    assert verify.verify_records(tmp_path / "runs") == 0


@pytest.mark.parametrize("content", ["", "{}", "[]", '{"format": 1, "experiment": "to'])
def test_damaged_record_is_rejected(saved_record, tmp_path, content):
    saved_record[0].write_text(content)
    with pytest.raises(UserError, match="damaged or was edited"):
        records.load_records(tmp_path / "runs")
    assert verify.verify_records(tmp_path / "runs") == 1


@pytest.mark.parametrize(
    ("link", "target"),
    [(name, "disk") for name in ("runs", "runs/custom", "runs/custom/toys", "runs/.work")]
    + [("runs/custom", "."), ("runs/custom/toys", ".")],
)
def test_symlinked_directory_holds_records(tmp_path, link, target, capsys):
    (tmp_path / "disk").mkdir()
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "disk/cycle").symlink_to(tmp_path / "runs")
    (tmp_path / "runs/self").symlink_to("self")
    (tmp_path / "runs/parent").symlink_to(tmp_path)
    records.save_record(tmp_path / "unrelated", create_record(Run("toys", "omd", 0)))
    runs = plan_runs("toys", ["gda"], [0], {"steps": 3})
    Job(tuple(runs), tmp_path / "runs")()
    assert list(records.load_records(tmp_path / "runs")) == [runs[0].run_id]
    assert verify.verify_records(tmp_path / "runs") == 0
    assert "All 1 records" in capsys.readouterr().out


@pytest.mark.parametrize("name", [".work", "toys"])
def test_unwritable_subdirectory_is_reported_before_training(tmp_path, name):
    (tmp_path / name).symlink_to("missing")
    with pytest.raises(UserError, match=f"Cannot write in .*{name}: .*broken link"):
        execute_runs(plan_runs("toys", ["gda"]), tmp_path)
