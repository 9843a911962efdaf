"""A user's method or experiment, in a file outside the package."""

import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from minmax import GDA, shipped
from minmax.claims import ledger
from minmax.claims.comparison import format_comparison, format_mean
from minmax.claims.selection import is_eligible_record
from minmax.engine.stepper import CompileWarning, Stepper
from minmax.errors import UserError
from minmax.experiments import resolve_variants
from minmax.results import run_experiment
from minmax.runs import loop, records
from minmax.runs.checksums import add_checksum
from minmax.runs.job import Job
from minmax.runs.scheduling import Options, select_engine
from minmax.runs.slurm import Slurm
from minmax.runs.spec import Run, plan_runs

METHOD_SOURCE = """
from dataclasses import dataclass

import minmax

@dataclass(frozen=True, kw_only=True)
class Damped(minmax.GDA):
    eps: float = 0.5

    def move(self, game, state, key):
        state, info = super().move(game, state, key)
        return state._replace(x=self.eps * state.x), info

METHOD = Damped(0.01)
"""
HELPER_USER_SOURCE = "import minmax\nimport helper\nMETHOD = minmax.GDA(helper.LR)\n"
(EXPERIMENT_SOURCE,) = re.findall(
    r"```python\n(.*?)```", (shipped.ROOT / "docs/experiments.md").read_text("utf-8"), re.DOTALL
)
PACKAGE_PATH = {"PYTHONPATH": str(shipped.ROOT)}
TINY_OVERRIDES = {"steps": 4, "batch": 8}
TINY_ARGV = "--seeds", "0-1", "--steps", "4", "--set", "batch=8"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained_runs(monkeypatch):
    """Run pickled jobs in this process, which is faster than starting workers. Return their runs."""
    runs = []

    def run_jobs(jobs, devices, report_progress):
        for job in jobs:
            runs.extend(job.runs)
            pickle.loads(pickle.dumps(job))()

    monkeypatch.setattr("minmax.runs.pool.run_jobs", run_jobs)
    return runs


def write_file(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source, encoding="utf-8")


def plan_run(reference, experiment="mixture"):
    (run,) = plan_runs(experiment, reference, [0], TINY_OVERRIDES)
    return run


def split_row(output, name):
    (line,) = (line for line in output.splitlines() if line.startswith(f"{name}  "))
    return re.split(r" {2,}", line)[1:]


@pytest.mark.parametrize(
    "path",
    [
        *("my_file.py", "./my-file.v2.py", "my dir/a b, c.py", "gda tuned.py", "a/../é.py", "~/in home.py"),
        *("minmax.py", "torch.py", "dataclasses.py", "mixture.py", "a:b/c.py", "site-packages/__init__.py"),
    ],
)
def test_path_as_typed(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_file(Path(path).expanduser(), "\ufeff" + METHOD_SOURCE.replace("\n", "\r\n"))
    original_path = list(sys.path)
    runs = plan_runs("mixture", f"GDA_k6,{path}:METHOD omd\r\n", [0])
    assert [run.variant_key[1] for run in runs] == ["gda-k6", f"{path}:METHOD", "omd"]
    assert runs[1].variant_config.method.eps == 0.5 and sys.path == original_path
    assert re.fullmatch(r"user-[\w.-]+-METHOD", runs[1].variant_name)

    write_file(Path(path).expanduser(), METHOD_SOURCE)
    assert plan_runs("mixture", f"{path}:METHOD", [0])[0].run_id == runs[1].run_id
    write_file(Path(path).expanduser(), METHOD_SOURCE.replace("self.eps *", "self.eps +"))
    assert plan_runs("mixture", f"{path}:METHOD", [0])[0].run_id != runs[1].run_id


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        (METHOD_SOURCE, "other.py:METHOD", "There is no file .*other.py"),
        (METHOD_SOURCE, "no such/own.py:METHOD", "There is no file .*no such/own.py"),
        (METHOD_SOURCE, "own:METHOD", "with its suffix .py"),
        (METHOD_SOURCE, ".:METHOD", "is not a Python file"),
        (METHOD_SOURCE, "own.py", "FILE.py:NAME.*: METHOD"),
        (METHOD_SOURCE, "own.py:method", "defines no 'method'.*: METHOD"),
        (METHOD_SOURCE, "own.py:Damped", "is a class, not an instance"),
        ("A = 1", "own.py:A", "has the type int, not minmax.Method"),
        ("import minmax\nA = minmax.GDA()", "own.py:A", "lr must be set"),
        (
            "A = 1\nB = A / 0",
            "own.py:A",
            r'failed:\nTraceback.*\n  File ".*own.py", line 2(?s:.*)ZeroDivision',
        ),
        ("import absent_module", "own.py:A", "No module named 'absent_module'"),
        ("def f(:", "own.py:A", "SyntaxError"),
        ("raise SystemExit(0)", "own.py:A", "SystemExit"),
        (METHOD_SOURCE + "def f():\n    import invalid", "own.py:METHOD", "invalid.py, line 1"),
        (METHOD_SOURCE + "METHOD = Damped(0.1, eps=[1])", "own.py:METHOD", "settings must be numbers"),
        (METHOD_SOURCE + "METHOD = Damped(0.1, eps=object())", "own.py:METHOD", "settings must be numbers"),
        (
            "import minmax\nclass B(minmax.GDA):\n    def __init__(self): super().__init__(1)\nA = B()",
            "own.py:A",
            "B defines __init__",
        ),
        (
            "from minmax.results import run_experiment\nrun_experiment('mixture', 'own.py:A')",
            "own.py:A",
            "runs itself",
        ),
    ],
)
def test_bad_method_is_reported(run_command, source, reference, message):
    write_file("own.py", source)
    write_file("invalid.py", "def f(:")
    status, output = run_command("run", "mixture", "--method", reference)
    assert status == 2 and re.search(message, output), output
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("addition", "reference", "message"),
    [
        ("", "other.py", "There is no file"),
        ("", "own.py:ROWS", "--method FILE.py:NAME"),
        ("del ROWS", "own.py", "defines no ROWS"),
        ("ROWS = [*ROWS.values()]", "own.py", "must be dictionaries"),
        ("ROWS['a'] = Shift", "own.py", "must be an instance of Training"),
        ("ROWS['a'] = Shift(method=GDA)", "own.py", "method must be a method with settings"),
        ("ROWS['../a'] = ROWS['gda']", "own.py", "The variant name '../a'"),
    ],
)
def test_bad_experiment_is_reported(run_command, addition, reference, message):
    write_file("own.py", EXPERIMENT_SOURCE + addition)
    status, output = run_command("run", reference)
    assert status == 2 and message in output, output


def test_method_object_is_rejected():
    with pytest.raises(UserError, match=r"FILE\.py:NAME"):
        run_experiment("mixture", GDA(0.1))


def test_method_that_experiment_cannot_take_is_reported():
    write_file("own.py", METHOD_SOURCE)
    with pytest.raises(UserError, match=r"dimension own\.py:METHOD.*delta"):
        plan_runs("dimension", "own.py:METHOD")


@pytest.mark.parametrize(
    ("statement", "helper"),
    [
        ("from helper import get_rate", "helper.py"),
        ("from .helper import get_rate", "helper.py"),
        ("from indirect import get_rate", "helper.py"),
        ("import tools.rates\nget_rate = tools.rates.get_rate", "tools/rates.py"),
        ("from tools import get_rate", "tools/__init__.py"),
        ("def get_rate(t):\n    import helper\n    return helper.get_rate(t)", "helper.py"),
        ("import functools, helper\nget_rate = functools.partial(helper.get_rate)", "helper.py"),
    ],
)
def test_edited_helper_changes_run(statement, helper):
    write_file("code/own.py", f"import minmax\n{statement}\nMETHOD = minmax.GDA(get_rate)")
    write_file("code/indirect.py", "from helper import get_rate")
    run_ids = []
    for rate in 1, 2, 1:
        write_file(f"code/{helper}", f"def get_rate(t):\n    return {rate}")
        run = plan_run("code/own.py:METHOD")
        assert run.variant_config.method.lr(0) == rate
        run_ids.append(run.run_id)
    assert run_ids[0] == run_ids[2] != run_ids[1]


def test_directory_does_not_shadow_installed_package():
    write_file("own.py", "import filelock, minmax\nfilelock.FileLock\nMETHOD = minmax.GDA(0.1)")
    Path("filelock").mkdir()
    assert plan_run("own.py:METHOD").variant_config.method == GDA(0.1)


def test_one_file_is_imported_once_per_request():
    write_file("own.py", EXPERIMENT_SOURCE + "METHOD = GDA(0.1)")
    experiment, (method,) = resolve_variants("own.py", "./own.py:METHOD", "method")
    assert experiment.import_module() is method.import_module()


def test_edit_retrains_and_move_does_not(trained_runs):
    def train_method(reference):
        trained_runs.clear()
        results = run_experiment("toys", reference, 0, {"steps": 2})
        return len(trained_runs), results.settings[reference]["method"]["lr"]

    write_file("a/own.py", HELPER_USER_SOURCE)
    write_file("a/helper.py", "LR = 0.1")
    assert [train_method("a/own.py:METHOD") for _ in range(2)] == [(1, 0.1), (0, 0.1)]
    write_file("a/helper.py", "LR = 0.2")
    assert train_method("a/own.py:METHOD") == (1, 0.2)
    shutil.move("a", "b")
    assert train_method("b/own.py:METHOD") == (0, 0.2)


def test_files_with_equal_names_stay_apart(trained_runs):
    for directory, lr in ("a", 0.1), ("b", 0.2), ("copy", 0.2):
        write_file(f"{directory}/own.py", HELPER_USER_SOURCE)
        write_file(f"{directory}/helper.py", f"LR = {lr}")
    names = ["a/own.py:METHOD", "b/own.py:METHOD", "copy/own.py:METHOD"]
    results = run_experiment("mixture", names, 0, {"a/own.py:METHOD.k": 2}, scale="tiny")
    assert [(s["method"]["lr"], s["method"]["k"]) for s in results.settings.values()] == [
        (0.1, 2),
        (0.2, 1),
        (0.2, 1),
    ]
    assert len(trained_runs) == 2 and results.metrics.variant.tolist() == names
    assert results.get_samples(names[0]).shape == (256, 2)
    assert split_row(results.format_comparison(), names[0])[:3] == ["1", "4", "12"]


def test_shipped_scale_trains_only_the_users_method(trained_runs):
    write_file("own.py", METHOD_SOURCE)
    results = run_experiment("toys", "gda, own.py:METHOD", 0, scale="shipped")
    assert [str(run) for run in trained_runs] == ["toys own.py:METHOD seed 0"]
    assert list(results.records) == ["gda", "own.py:METHOD"]
    assert "2,400" in split_row(results.format_comparison(), "gda (shipped)")  # 3 functions, 400 steps


def test_experiment_file_runs_with_its_own_and_other_methods(trained_runs, run_command):
    write_file("my shift.py", EXPERIMENT_SOURCE)
    write_file("own.py", METHOD_SOURCE)
    status, output = run_command("run", "my shift.py", "--seeds", "0-1")
    assert status == 0 and "shipped" not in output and "runs/custom/user-my_shift" in output
    errors = {name: float(split_row(output, name)[-1].split()[0]) for name in ("gda", "omd")}
    assert errors["omd"] < 0.2 < 2 < errors["gda"]
    results = run_experiment(Path("my shift.py"), ["omd", "own.py:METHOD"], "0-1")
    assert len(trained_runs) == 6 and len(results.metrics) == 4 and not results.curves.empty
    assert len(plan_runs("my shift.py")) == 10


def test_tutorial_is_traced_once_and_compared_with_shipped_variants(trained_runs, run_command, monkeypatch):
    steppers = []
    monkeypatch.setattr(loop, "Stepper", lambda *a, **k: steppers.append(Stepper(*a, **k)) or steppers[-1])
    shutil.copytree(shipped.ROOT / "tutorials", "tutorials")
    tutorial = Path("tutorials/lookahead.py").read_text()
    argv = shlex.split(re.search(r"minmax (run .*)", tutorial)[1])
    assert select_engine(plan_runs(argv[1], argv[3], [0])[0].variant_config) == "compiled"
    options = "--steps", "6", "--set", "batch=8", "--set", "k=1", "--engine", "traced"
    status, output = run_command(*argv, *options)
    assert status == 0 and [stepper.engine for stepper in steppers] == ["traced"]
    assert split_row(output, argv[3])[:3] == ["5", "6", "12"]
    assert f"{argv[3]} has batch = 8 instead of 512." in output
    assert "omd (shipped) has loss = wasserstein instead of gan." in output

    modes = [records.read_record(f)["metrics"]["modes"] for f in shipped.RECORDS.glob("mixture/gda-seed*")]
    expected = [str(len(modes)), "1,500", "3,000", format_mean(modes)]
    cells = split_row(output, "gda (shipped)")
    assert [*cells[:3], cells[-2]] == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3], "2 [-0.484, 4.48]"),  # t = 4.303 with 2 degrees of freedom
        ([True] * 8 + [False] * 2, "8/10 = 80% [49, 94]"),
        ([0.5], "0.5"),
        ([1.0, None], "not finite"),
    ],
)
def test_interval(values, expected):
    assert format_mean(values) == expected


def test_comparison_counts_diverged_runs():
    write_file("own.py", EXPERIMENT_SOURCE + "SUMMARY_METRICS = ('a.b',)")
    run = plan_run("gda", "own.py")
    finished = records.create_record(run, {"metrics": {"c": 1, "a": {"b": 7}}, "calls": {"gradient": 8}}, {})
    diverged = records.create_record(run, {"status": "diverged", "calls": {"gradient": 2}}, {})
    table = format_comparison(run.variant_key[0], {"none": [diverged], "some": [finished, diverged]})
    assert split_row(table, "variant") == ["seeds", "diverged", "steps", "gradients", "a.b"]
    assert split_row(table, "some") == ["2", "1", "4", "8", "7"]
    assert split_row(table, "none") == ["1", "1", "4"]


def test_comparison_omits_extra_variants_on_other_data(tmp_path, monkeypatch):
    monkeypatch.setenv("MINMAX_RECORDS", str(tmp_path))
    for run in plan_runs("ring", ["recommended", "recommended-large"], [0]):
        records.save_record(tmp_path, record := records.create_record(run, {}, {}))
    table = format_comparison("ring", {"own": [record]})
    assert "recommended (shipped)" in table and "recommended-large" not in table
    assert "own has std = 0.1 instead of 0.02, data_scale = 5.0 instead of 1.0." in table


def test_untraceable_step_runs_eagerly_and_says_so(trained_runs, run_command):
    write_file("own.py", METHOD_SOURCE.replace("self.eps *", "(1 if info['value'] > 0 else self.eps) *"))
    with pytest.warns(CompileWarning, match="Tracing failed"):
        status, output = run_command(
            "run", "mixture", "--method", "own.py:METHOD", *TINY_ARGV, "--engine", "traced"
        )
    assert status == 0 and "could not be traced, so 2 of 2 runs used the slower eager engine" in output
    output = run_command("run", "mixture", "--method", "own.py:METHOD", *TINY_ARGV, "--out", "eager")[1]
    assert "could not be traced" not in output


def test_checkpoint_resumes_with_the_methods_carry(tmp_path):
    def create_job(directory):
        reference = f"{shipped.ROOT}/tutorials/lookahead.py:METHOD"
        return Job(
            tuple(plan_runs("mixture", reference, [0], {"steps": 6, "batch": 8})), tmp_path / directory
        )

    replace(create_job("resumed"), deadline=0)()
    assert create_job("resumed").checkpoint_path.exists() and not records.load_records(tmp_path)
    create_job("resumed")()
    create_job("whole")()
    resumed, whole = records.read_all_records(tmp_path).values()
    assert resumed["samples"] == whole["samples"] != {}


def test_user_records_decide_no_claim():
    write_file("toys.py", "from minmax.experiments.toys import ROWS\ngda = ROWS['gda'].method")
    shipped_records = list(records.load_records(shipped.RECORDS / "toys").values())
    runs = [*plan_runs("toys.py", seeds=[0]), *plan_runs("toys", "toys.py:gda", [0])]
    user_records = [records.create_record(run, {}, {}) for run in runs]
    assert not any(map(is_eligible_record, user_records))
    assert ledger.evaluate_claims(shipped_records + user_records) == ledger.evaluate_claims(shipped_records)
    for record in user_records:
        path = records.get_record_path(shipped.RECORDS, record).relative_to(shipped.RECORDS)
        assert path.parts[0] == "custom" and "user-" in str(path)


def test_reading_records_executes_no_file(trained_runs, run_command, tmp_path):
    write_file("own.py", EXPERIMENT_SOURCE + "METHOD = GDA(0.1)")
    assert run_command("run", "own.py", *TINY_ARGV)[0] == 0
    assert run_command("run", "mixture", "--method", "own.py:METHOD", *TINY_ARGV)[0] == 0
    write_file("own.py", "open('executed', 'w').close()")
    status, output = run_command("verify", "--records", "runs")
    assert status == 0 and "All 6 records are intact. 0 of 3 variants were replayed" in output

    body = records.create_record(Run("mixture", "gda", 0), {"status": "diverged"}, {})
    del body["checksum"], body["number_types"]
    for index, names in enumerate([{"experiment": str(tmp_path / "own.py")}, {"method": "own.py:METHOD"}]):
        record = add_checksum(body | names | {"id": str(index)})
        Path(f"runs/own-seed00{index}-00000000.json").write_bytes(records.encode_record(record))
    assert run_command("verify", "--records", "runs")[0] == 1
    assert run_command("claims", "--records", "runs")[0] == 0
    assert not Path("executed").exists()


def test_job_refuses_file_edited_after_planning(tmp_path):
    write_file("own.py", HELPER_USER_SOURCE)
    write_file("helper.py", "LR = 0.1")
    Path("job.pickle").write_bytes(pickle.dumps(Job((plan_run("own.py:METHOD"),), tmp_path)))
    write_file("helper.py", "LR = 0.2")
    script = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')).check_code()"
    command = [sys.executable, "-c", script, tmp_path / "job.pickle"]
    process = subprocess.run(command, cwd=shipped.ROOT, capture_output=True, text=True)
    assert "own.py:METHOD seed 0 changed after the command started" in process.stderr


def test_worker_of_a_users_file_runs_no_shipped_variant():
    source = "import minmax, minmax.experiments.toys as toys\ntoys.FUNCTIONS.pop('F3', None)\n"
    write_file("own.py", source + "METHOD = minmax.GDA(lambda t: 0.1)")
    argv = "run", "toys", "--method", "own.py:METHOD", "gda", "--seeds", "0", "--steps", "2", "--workers", "1"
    subprocess.run([sys.executable, "-m", "minmax", *argv], check=True, env=os.environ | PACKAGE_PATH)
    stored = sorted(records.load_records(Path("runs")).values(), key=lambda record: record["created"])
    assert [(r["method"], "F3" in r["metrics"]) for r in stored] == [
        ("user-own-METHOD", False),
        ("gda", True),
    ]


def test_wheel_compares_users_method_with_shipped_records(tmp_path):
    (wheel,) = WheelBuilder(str(shipped.ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    write_file("my code/own.py", METHOD_SOURCE)
    command = [sys.executable, "-m", "minmax", "run", "mixture", "--method", "my code/own.py:METHOD"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([*command, *TINY_ARGV, "--workers", "1"], env=env, text=True)
    assert split_row(output, "my code/own.py:METHOD")[:3] == ["2", "4", "8"]
    assert split_row(output, "released (shipped)")[1:3] == ["1,500", "10,500"]


@pytest.mark.skipif("MINMAX_TEST_PARTITION" not in os.environ, reason="needs a Slurm partition")
def test_slurm_runs_users_files(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PACKAGE_PATH["PYTHONPATH"])
    write_file("my code/shift.py", EXPERIMENT_SOURCE)
    write_file("other/own.py", HELPER_USER_SOURCE)
    write_file("other/helper.py", "LR = 0.1")
    options = Options(slurm=Slurm(partition=os.environ["MINMAX_TEST_PARTITION"], gpus=0))
    results = run_experiment("my code/shift.py", "other/own.py:METHOD", 0, options=options)
    assert results.metrics.run_status.tolist() == ["finished"]
