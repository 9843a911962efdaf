"""Records, checkpoints, and when a finished run is reused."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from minmax import files
from minmax.errors import UserError
from minmax.experiments.mixture import Mixture
from minmax.runs import checkpoints, fingerprint, job, pool, records, spec
from minmax.runs.execute import execute_runs, find_pending_runs
from minmax.runs.job import Job
from minmax.runs.loop import Loop
from minmax.runs.scheduling import Options, create_jobs, select_engine
from minmax.runs.seeds import format_seeds, parse_seeds
from minmax.runs.spec import plan_runs

FIXTURES = Path(__file__).parent / "fixtures"
SMALL_OVERRIDES = {"steps": 6, "batch": 8, "every": 3}


def plan_small_runs(seeds=(0,), method="gda", **overrides):
    return plan_runs("mixture", [method], seeds, SMALL_OVERRIDES | overrides)


def train_runs(runs, output_directory, **job_options):
    Job(tuple(runs), output_directory, **job_options)()
    results = records.load_records(output_directory)
    return [results.get(run.run_id) for run in runs]


def test_record_fields(tmp_path):
    (record,) = train_runs(plan_small_runs(method="released"), tmp_path)
    assert (record["format"], record["status"], record["protocol"]) == (1, "finished", False)
    assert record["settings"]["method"]["reverse"] is True
    assert record["calls"] == {"value": 0, "gradient": 6 * 7, "hessian": 0}
    assert record["environment"]["torch"] == torch.__version__
    assert records.get_curve(record, "modes")[0].tolist() == [0, 3, 6]
    assert records.array(record["samples"]["6"]).shape == (256, 2)
    assert records.get_record_path(tmp_path, record).parent == tmp_path / "custom" / "mixture"


def test_observation_interval_does_not_affect_results(tmp_path):
    (frequent,), (infrequent,) = (
        train_runs(plan_small_runs(every=1), tmp_path),
        train_runs(plan_small_runs(every=6), tmp_path),
    )
    assert frequent["metrics"] == infrequent["metrics"]
    assert frequent["samples"]["6"] == infrequent["samples"]["6"]


def test_only_new_seeds_and_changed_settings_are_pending(tmp_path):
    train_runs(plan_small_runs([0, 1]), tmp_path)
    assert [run.seed for run in find_pending_runs(plan_small_runs([0, 1, 2]), tmp_path)] == [2]
    assert len(find_pending_runs(plan_small_runs([0, 1], batch=9), tmp_path)) == 2
    assert (
        len(find_pending_runs([spec.Run("mixture", "gda", 0, SMALL_OVERRIDES, "other data")], tmp_path)) == 1
    )


def test_code_edit_invalidates_only_dependent_runs(monkeypatch):
    def get_run_ids(edit=None, text=""):
        read_bytes = Path.read_bytes
        with monkeypatch.context() as patch:
            patch.setattr(
                Path, "read_bytes", lambda p: read_bytes(p) + (text.encode() if p.match(edit or "-") else b"")
            )
            fingerprint._hash_modules.cache_clear(), fingerprint._parse_module.cache_clear()
            results = {
                method: plan_small_runs(method=method)[0].run_id
                for method in ("gda", "released", "coin", "recommended")
            }
        fingerprint._hash_modules.cache_clear(), fingerprint._parse_module.cache_clear()
        return results

    def find_changed_variants(*edit):
        before, after = get_run_ids(), get_run_ids(*edit)
        return {method for method in before if before[method] != after[method]}

    assert find_changed_variants("methods/accept_reject.py", "\nBOUND = 1") == {"released", "coin"}
    assert find_changed_variants("minmax/rules.py", "\nA = 1") == set(get_run_ids())
    assert find_changed_variants("experiments/networks.py", "\nA = 1") == set(get_run_ids())
    assert find_changed_variants("minmax/rules.py", "\n# a comment") == set()
    assert find_changed_variants("report/*.py", "\nA = 1") == set()
    assert find_changed_variants("experiments/mnist.py", "\nA = 1") == set()
    assert find_changed_variants("experiments/mixture.py", "\nA = 1") == set(get_run_ids())
    assert find_changed_variants("experiments/controls.py", "\nA = 1") == {"coin"}
    assert find_changed_variants("methods/graduated.py", "\nA = 1") == {"recommended"}


def test_diverged_run_stops_early_with_strict_json(tmp_path):
    (record,) = train_runs(plan_small_runs(lr=1e30, steps=10_000), tmp_path)
    assert (record["status"], record["metrics"]) == ("diverged", {"steps": 3})
    json.loads(records.get_record_path(tmp_path, record).read_text(), parse_constant=pytest.fail)
    assert find_pending_runs(plan_small_runs(lr=1e30, steps=10_000), tmp_path) == []


def test_job_retries_crashed_seed(tmp_path, monkeypatch):
    start_run = Loop.start_run
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "start_run", lambda self, seed: 1 / 0 if seed == 1 else start_run(self, seed))
        results = train_runs(plan_small_runs([0, 1, 2]), tmp_path)
    assert [record["status"] for record in results] == ["finished", "crashed", "finished"]
    assert "ZeroDivisionError" in results[1]["error"]
    assert [run.seed for run in find_pending_runs(plan_small_runs([0, 1, 2]), tmp_path)] == [1]
    assert train_runs(plan_small_runs([1]), tmp_path)[0]["status"] == "finished"
    assert len(list(tmp_path.rglob("*.json"))) == 3


def test_out_of_memory_halves_group(tmp_path, monkeypatch):
    prepare_stepper = Loop._prepare_stepper

    def prepare_with_memory_limit(self, seeds, runs):
        if len(seeds) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return prepare_stepper(self, seeds, runs)

    monkeypatch.setattr(Loop, "_prepare_stepper", prepare_with_memory_limit)
    results = train_runs(plan_small_runs(range(5)), tmp_path)
    assert [record["status"] for record in results] == ["finished"] * 5
    assert max(record["environment"]["seeds_at_once"] for record in results) == 2


def test_seeds_are_split_across_gpus(tmp_path):
    runs = plan_runs("mixture", ["gda"], range(10))
    jobs = create_jobs(runs, runs, tmp_path, ["cuda:0", "cuda:1"], Options())
    assert [len(planned_job.runs) for planned_job in jobs] == [5, 5]
    resumed = create_jobs(runs, runs[6:], tmp_path, ["cuda:0", "cuda:1"], Options())
    assert resumed == jobs[1:]


def test_group_resumes_with_diverged_seed(tmp_path, monkeypatch):
    start_run = Loop.start_run

    def start_with_overflow(self, seed):
        run = start_run(self, seed)
        run.state.x.mul_(1e30 if seed == 0 else 1)
        return run

    monkeypatch.setattr(Loop, "start_run", start_with_overflow)
    assert train_runs(plan_small_runs([0, 1]), tmp_path / "a", deadline=0)[1] is None
    resumed, uninterrupted = (
        train_runs(plan_small_runs([0, 1]), tmp_path / "a"),
        train_runs(plan_small_runs([0, 1]), tmp_path / "b"),
    )
    assert [record["status"] for record in resumed] == ["diverged", "finished"]
    assert (resumed[1]["samples"], resumed[1]["environment"]) == (
        uninterrupted[1]["samples"],
        uninterrupted[1]["environment"],
    )


def test_missing_compiler_selects_traced_engine(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    runs = plan_runs("mixture", None, [0, 1])
    assert {select_engine(run.variant_config) for run in runs} == {"compiled"}
    assert {planned_job.engine for planned_job in create_jobs(runs, runs, tmp_path, ["cpu"], Options())} == {
        "traced"
    }
    assert capsys.readouterr().err.count("No C++ compiler") == 1
    assert select_engine(plan_small_runs()[0].variant_config) == "eager"


@pytest.mark.parametrize("method", ["released", "stated", "omd", "unrolled"])
def test_resumed_run_equals_uninterrupted_run(tmp_path, method):
    runs, interruption_count = plan_small_runs(method=method, steps=9), 0
    while not (resumed := train_runs(runs, tmp_path / "resumed", deadline=0)[0]):
        interruption_count += 1
    (uninterrupted,) = train_runs(runs, tmp_path / "uninterrupted")
    assert interruption_count == 2
    assert all(
        resumed[part] == uninterrupted[part] for part in ("metrics", "curves", "samples", "opening", "calls")
    )
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize("corrupt", [lambda b: b[: len(b) // 2], lambda b: b[:9000] + b"xxxx" + b[9004:]])
def test_corrupt_checkpoint_restarts_run(tmp_path, corrupt):
    train_runs(plan_small_runs(), tmp_path / "a", deadline=0)
    (file,) = tmp_path.rglob("*.pt")
    file.write_bytes(corrupt(file.read_bytes()))
    assert (
        train_runs(plan_small_runs(), tmp_path / "a")[0]["samples"]
        == train_runs(plan_small_runs(), tmp_path / "b")[0]["samples"]
    )


@pytest.fixture
def run_in_process(monkeypatch):
    monkeypatch.setattr(pool, "run_jobs", lambda jobs, *_: [planned_job() for planned_job in jobs])


def test_regrouped_checkpoint_is_removed_after_its_last_run(tmp_path, run_in_process):
    runs = plan_small_runs(range(3))
    group, other = Job(tuple(runs[:2]), tmp_path, deadline=0), Job((runs[2],), tmp_path, deadline=0)
    group(), other()
    group.checkpoint_path.with_name(f".{group.checkpoint_path.name}.1.part").touch()
    execute_runs(runs[:1], tmp_path, Options("cpu"))
    Job((runs[1],), tmp_path).record_lost_runs("killed", "")
    execute_runs(runs[:1], tmp_path, Options("cpu"))
    assert checkpoints.read_run_ids(group.checkpoint_path) == {run.run_id for run in runs[:2]}
    execute_runs(runs[1:2], tmp_path, Options("cpu"))
    assert list(tmp_path.glob(".work/*.pt*")) == [other.checkpoint_path]


def test_job_lists_no_directory(tmp_path, monkeypatch):
    """Otherwise the time of a run would grow with the number of records."""
    runs = tuple(plan_small_runs())
    train_runs(plan_small_runs([1]), tmp_path)  # completes the lazy imports
    with monkeypatch.context() as patch:
        for name in "scandir", "listdir":
            patch.setattr(os, name, lambda *_: pytest.fail("a directory was listed"))
        Job(runs, tmp_path)()
        Job(runs, tmp_path)()
    assert [record["status"] for record in records.read_all_records(tmp_path).values()] == ["finished"] * 2


def test_command_reads_only_records_of_requested_runs(tmp_path, monkeypatch):
    runs = plan_small_runs([0, 1]) + plan_small_runs(method="omd")
    paths = [records.save_record(tmp_path, records.create_record(run, {}, {})) for run in runs]
    read_record, read_paths = records.read_record, []
    monkeypatch.setattr(records, "read_record", lambda file: read_paths.append(file) or read_record(file))
    assert len(execute_runs(runs[:1], tmp_path, Options("cpu"))) == 1
    assert read_paths == paths[:1]


def test_job_uses_records_that_were_copied_in(tmp_path, run_in_process):
    runs = plan_small_runs([0, 1])
    finished_file, crash_file = (
        records.save_record(tmp_path / "laptop", records.create_record(run, {"status": status}, {}))
        for run, status in zip(runs, ("finished", "crashed"), strict=True)
    )
    results = execute_runs(runs, tmp_path, Options("cpu", seeds_at_once=2))
    assert results[0] == records.read_record(finished_file) and results[1]["status"] == "finished"
    assert len(records.read_all_records(tmp_path)) == 2 and not crash_file.exists()


def test_checkpoint_executes_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"format": 1, "state": Marker()}, tmp_path / "c.pt", pickle_module=pickle)
    assert checkpoints.load_checkpoint(tmp_path / "c.pt", torch.device("cpu")) is None
    assert not (tmp_path / "ran").exists()


def test_full_disk_preserves_files(tmp_path, monkeypatch):
    (first,) = train_runs(plan_small_runs([0]), tmp_path)
    train_runs(plan_small_runs([1]), tmp_path, deadline=0)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.suffix in (".json", ".pt")}

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", raise_disk_full)
        with pytest.raises(UserError, match="No space left"):
            train_runs(plan_small_runs([1]), tmp_path, deadline=0)
    assert before == {file: file.read_bytes() for file in before}
    assert not list(tmp_path.rglob("*.part"))
    assert train_runs(plan_small_runs([0, 1]), tmp_path)[0] == first


def test_format_1_still_opens():
    record = records.read_record(FIXTURES / "record-1.json")
    assert (record["experiment"], record["metrics"]["steps"]) == ("mixture", 6)
    assert records.array(record["samples"]["6"]).shape == (256, 2)
    progress = checkpoints.load_checkpoint(FIXTURES / "checkpoint-1.pt", torch.device("cpu"))[
        "0123456789abcdef"
    ]
    assert (progress.step_count, progress.state.x.tolist()) == (3, [1.0, 2.0])
    assert set(progress.state.memory_x) == {"m", "v", "c1", "c2"}
    assert progress.results["curves"] == {"modes": [[0, 0.0], [3, 1.0]]}


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text('{"format": 99}')
    torch.save({"format": 99}, tmp_path / "a.pt")
    with pytest.raises(UserError, match=r"a\.json has format version 99"):
        records.read_record(tmp_path / "a.json")
    with pytest.raises(UserError, match=r"a\.pt has format version 99"):
        checkpoints.load_checkpoint(tmp_path / "a.pt", torch.device("cpu"))


def test_checksum_detects_edits_and_ignores_formatting(tmp_path):
    record, file = records.read_record(FIXTURES / "record-1.json"), tmp_path / "r.json"
    file.write_text(json.dumps(record, indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert records.read_record(file) == record
    file.write_text(json.dumps(record | {"metrics": record["metrics"] | {"modes": 4}}))
    with pytest.raises(UserError, match="damaged or was edited"):
        records.read_record(file)


def test_copied_records_merge_or_report_conflict(tmp_path, monkeypatch):
    train_runs(plan_small_runs([0, 1]), tmp_path / "target")
    train_runs(plan_small_runs([1, 2]), tmp_path / "source")
    shutil.copytree(tmp_path / "source", tmp_path / "target", dirs_exist_ok=True)
    assert find_pending_runs(plan_small_runs([0, 1, 2]), tmp_path / "target") == []

    weights = Mixture.weights
    monkeypatch.setattr(Mixture, "weights", lambda self, key: [2 * w for w in weights(self, key)])
    job._create_loop.cache_clear()
    (conflicting,) = train_runs(plan_small_runs([2]), tmp_path / "conflicting")
    shutil.copytree(tmp_path / "conflicting", tmp_path / "target", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"seed002-.* and .*seed002-.* are different records") as error:
        records.load_records(tmp_path / "target")
    assert conflicting["checksum"][:8] in str(error.value)


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        ("0-3", [0, 1, 2, 3]),
        ("0,3,7", [0, 3, 7]),
        ("0-2, 9", [0, 1, 2, 9]),
        (" 1 – 2 2 5,", [1, 2, 5]),
        ("0,100,200", [0, 100, 200]),
        ("1,100,200", [1, 100, 200]),
        ("42,123", [42, 123]),
        ("1, 500", [1, 500]),
        ("0-1,100-101", [0, 1, 100, 101]),
        ("008,009,010", [8, 9, 10]),
        ("1,1000", [1, 1000]),
    ],
)
def test_seed_lists(text, seeds):
    assert parse_seeds(text) == seeds == parse_seeds(format_seeds(seeds))
