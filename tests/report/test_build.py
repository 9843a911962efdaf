"""What a build writes. Training is mocked, and so is notebook execution, except in the tests of kernels."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from minmax import files, shipped
from minmax.errors import UserError
from minmax.experiments.cifar import Cifar
from minmax.experiments.data import Data, MissingData
from minmax.experiments.mnist import Mnist
from minmax.report import build, execute, publish, staging
from minmax.report.parameters import COMMON_DEFAULTS, NOTEBOOKS
from minmax.runs import records, scheduling
from minmax.runs.scheduling import Options
from minmax.runs.slurm import Slurm
from minmax.runs.spec import Run, plan_runs


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A checkout with one shipped result. `statuses` sets a variant's status; None leaves it unfinished."""
    state = SimpleNamespace(trainings=[], drawn=[], compared=[], statuses={}, results={}, during_draw=[])
    state.jobs = {}

    def mock_training(runs, directory, options):
        state.trainings.append((runs, options))
        return [
            records.create_record(run, {"status": status, "error": "no memory"} | state.results, {})
            for run in runs
            if (status := state.statuses.get(run.variant_name, "finished"))
        ]

    def mock_execution(jobs, directory, kernel_count):
        while state.during_draw:
            state.during_draw.pop()()
        for job in jobs:
            state.jobs[job.source.stem] = job
            state.shown = records.load_records(Path(job.environment["MINMAX_RECORDS"]))
            state.drawn.append(job.source.stem)
            (directory / f"{job.source.stem}.pdf").write_text("new")
        return {}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shipped, "RECORDS", tmp_path / "figures/records")
    monkeypatch.setattr(shipped, "NOTEBOOKS", shutil.copytree(shipped.NOTEBOOKS, tmp_path / "notebooks"))
    monkeypatch.setattr(scheduling, "probe_gpus", dict)
    monkeypatch.setattr(build, "execute_runs", mock_training)
    monkeypatch.setattr(staging, "execute_notebooks", mock_execution)
    monkeypatch.setattr(
        build, "compare_with_shipped", lambda new, baseline: state.compared.append(baseline) or "compared"
    )
    state.old = records.create_record(Run("dimension", "gradient", 99), {}, {})
    records.save_record(shipped.RECORDS, state.old)
    Path("figures/dimension.pdf").write_text("old")
    state.before = read_files("figures")
    return state


def edit_notebook(name, old, new):
    file = shipped.NOTEBOOKS / f"{name}.py"
    source = file.read_text("utf-8")
    assert old in source
    file.write_text(source.replace(old, new, 1), "utf-8")


def replace_notebook_body(name, body):
    """Keep a notebook's parameter cell, and replace everything after it."""
    assignments = (f"{key} = {value!r}" for key, value in (NOTEBOOKS[name] | COMMON_DEFAULTS).items())
    source = "\n".join(['# %% tags=["parameters"]', *assignments, "# %%", body])
    (shipped.NOTEBOOKS / f"{name}.py").write_text(source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scale": "quik"}, "Did you mean 'quick'"),
        ({"only": ["mixtrue"]}, "Did you mean 'mixture'"),
        ({"parameters": {"dip": 300}}, "Unknown notebook parameter 'dip'"),
        ({"parameters": {"out": "elsewhere"}}, "Unknown notebook parameter 'out'"),
        *(({"parameters": {"dpi": bad}}, "dpi must be an integer") for bad in ("fine", 0, 10**6, 1.5, True)),
        ({"output_directory": Path("figures/dimension.pdf/below")}, "Cannot write in"),
        ({"scale": "quick", "output_directory": Path("figures")}, "reserved for shipped results"),
        ({"scale": "quick", "output_directory": Path("link")}, "reserved for shipped results"),
        ({"scale": "quick", "output_directory": Path("copy")}, "reserved for shipped results"),
        (
            {"scale": "quick", "output_directory": Path("figures/records/dimension")},
            "reserved for shipped results",
        ),
        ({"scale": "tiny", "output_directory": Path("figures/quick")}, "reserved for shipped results"),
        ({"scale": "tiny", "runs_directory": Path("figures/runs")}, "reserved for shipped results"),
        *(
            ({"runs_directory": Path(runs)}, "never replace training")
            for runs in (".", "figures/records/dimension")
        ),
        ({"parameters": {"scale": "quick"}}, "with --scale"),
        ({"only": ["mnist"], "parameters": {"delta": 0.1}}, "Unknown notebook parameter 'delta'"),
        ({"parameters": {"delta": "small"}}, "delta must be"),
        ({"parameters": {"delta": 0.1}, "scale": "full", "output_directory": Path("figures")}, "reserved"),
        ({"scale": "tiny", "shipped_only": True}, "no tiny scale"),
    ],
)
def test_bad_input_fails_before_training(project, arguments, message):
    Path("link").symlink_to("figures")
    Path("copy/records").mkdir(parents=True)
    with pytest.raises(UserError, match=message):
        build.build_figures(**arguments)
    assert not project.trainings and read_files("figures") == project.before


def test_full_build_requires_data(project):
    with pytest.raises(MissingData, match="MINMAX_DATA"):
        build.build_figures("full", only=["dimension", "cifar"])
    assert not project.trainings


def test_default_build_is_quick_and_skips_cifar(project, capsys):
    assert build.build_figures(only=["toys", "cifar", "dimension", "equilibrium"]) == 0
    ((runs, options),) = project.trainings
    assert len({run.run_id for run in runs}) == len(runs) and options.engine == "traced"
    added = {f"quick/{name}.pdf": b"new" for name in ("toys", "dimension", "equilibrium")}
    assert read_files("figures") == project.before | added
    assert [job.parameters for job in project.jobs.values()] == [{"scale": "quick"}] * 3
    assert "cifar: not rerun" in capsys.readouterr().out


def test_cuda_build_is_full_and_publishes_records(project, monkeypatch):
    monkeypatch.setattr(scheduling, "probe_gpus", lambda: {"cuda:0": ""})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    project.statuses["gaussian"] = "diverged"
    assert build.build_figures(only=["dimension"], options=Options(engine="eager")) == 0
    ((runs, options),) = project.trainings
    assert set(records.load_records(shipped.RECORDS)) == {project.old["id"], *(run.run_id for run in runs)}
    assert options.engine == "eager"
    assert Path("figures/dimension.pdf").read_text() == "new"
    assert project.compared == [[project.old]]


def test_build_without_usable_gpu_is_quick(project, monkeypatch, capsys):
    problem = "torch has no kernels for Tesla V100."
    monkeypatch.setattr(scheduling, "probe_gpus", lambda: {"cuda:0": problem})
    assert build.build_figures(only=["dimension"]) == 0
    assert read_files("figures") == project.before | {"quick/dimension.pdf": b"new"}
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gpus", "options", "file"),
    [
        ({"cuda:0": ""}, Options("cpu"), "figures/dimension.pdf"),
        ({}, Options("cuda", slurm=Slurm()), "figures/quick/dimension.pdf"),
    ],
)
def test_default_scale_does_not_depend_on_device_option(project, monkeypatch, gpus, options, file):
    monkeypatch.setattr(scheduling, "probe_gpus", lambda: gpus)
    assert build.build_figures(only=["dimension"], options=options) == 0
    assert Path(file).read_text() == "new"


def test_full_build_prints_its_cost_before_training(project, monkeypatch, capsys):
    for run in plan_runs("dimension", seeds=[9]):
        environment = records.describe_environment(torch.device("cpu"))
        records.save_record(shipped.RECORDS, records.create_record(run, {"seconds": 600}, environment))
    outputs = []
    monkeypatch.setattr(build, "execute_runs", lambda *_: outputs.append(capsys.readouterr().err) or [])
    build.build_figures("full", only=["dimension"], options=Options("cpu", workers=2))
    assert "Time: about 30 min with 2 at a time" in outputs[0] and "Disk: about" in outputs[0]


def test_new_records_redraw_stale_notebooks(project):
    Path("figures/toys.ipynb").write_text("stale")
    edit_notebook("toys", "radius = 0.5", "radius = 0.1")
    assert build.build_figures("full", only=["equilibrium"]) == 0
    assert project.drawn == ["toys", "equilibrium"]
    assert [job.parameters for job in project.jobs.values()] == [{"radius": 0.5}, {}]
    assert project.before.items() < read_files("figures").items()


@pytest.mark.parametrize(
    ("status", "message"), [("crashed", "3 of 6 runs crashed (no memory)"), (None, "3 of 6 runs done")]
)
def test_incomplete_suite_replaces_nothing(project, capsys, status, message):
    project.statuses["gaussian"] = status
    assert build.build_figures("full", only=["dimension", "cesp-toy"]) == (1 if status else 3)
    assert project.drawn == ["cesp-toy"] and project.before.items() < read_files("figures").items()
    assert message in capsys.readouterr().out


def test_crashed_suite_is_drawn_without_records(project):
    project.statuses["gaussian"] = "crashed"
    assert build.build_figures("full", Path("other"), ["dimension"]) == 1
    assert read_files("other") == {"dimension.pdf": b"new"}


def test_suite_without_results_is_not_drawn(project, capsys):
    project.statuses = {"gaussian": "crashed", "gradient": "crashed"}
    assert build.build_figures("quick", only=["dimension"]) == 1
    assert not project.drawn and "dimension: not drawn: 2 of 2 runs crashed" in capsys.readouterr().out


def test_redraw_trains_nothing(project, capsys):
    assert build.build_figures(shipped_only=True) == 0
    assert not project.trainings and read_files("figures") == project.before | {"dimension.pdf": b"new"}
    assert "mnist: not run" in capsys.readouterr().out


def test_full_disk_preserves_results(project, monkeypatch):
    write = files.write_atomically

    def write_to_full_disk(path, content):
        if ".incoming" in path.parts and path.suffix == ".json":
            raise UserError("No space left on device")
        write(path, content)

    monkeypatch.setattr(files, "write_atomically", write_to_full_disk)
    with pytest.raises(UserError, match="No space"):
        build.build_figures("full", only=["dimension"])
    assert read_files("figures") == project.before


@pytest.mark.parametrize("output_directory", ["figures", "other"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_build_replaces_only_retrained_runs(project, output_directory, is_linked):
    directory = Path(output_directory, "records")
    (run,) = plan_runs("dimension", ["gradient"], [0])
    replaced_file = records.save_record(
        directory, records.create_record(run, {"code": "older", "id": "older"}, {})
    )
    if is_linked:
        (directory / "dimension").rename("disk")
        (directory / "dimension").symlink_to(Path("disk").absolute())
    extra_record = records.create_record(Run("dimension", "gaussian", 7), {}, {})
    retained_files = [
        records.save_record(directory, extra_record),
        records.save_record(
            directory, records.create_record(Run("dimension", "gradient", 0, {"steps": 5}), {}, {})
        ),
        records.save_record(directory / "dimension/backup", records.read_record(replaced_file)),
    ]
    for name in "notes.txt", "best-seeds.json", "plots/a.png":
        retained_files.append(directory / "dimension" / name)
        files.write_atomically(retained_files[-1], "the user's")
    expected = {file: file.read_bytes() for file in retained_files}
    assert build.build_figures("full", Path(output_directory), ["dimension"]) == 0
    assert {file: file.read_bytes() for file in retained_files} == expected
    assert not replaced_file.exists() and run.run_id in records.load_records(directory)
    assert project.shown == records.load_records(directory) and extra_record["id"] in project.shown
    assert (directory / "dimension").is_symlink() == is_linked


def test_build_killed_at_any_rename_leaves_one_record_of_each_run(project, monkeypatch):
    assert build.build_figures("full", only=["dimension"]) == 0
    run_ids, rename, states = set(records.load_records(shipped.RECORDS)), Path.replace, []

    def rename_and_inspect(source, target):
        rename(source, target)
        stored = records.load_records(shipped.RECORDS)
        assert set(stored) == run_ids and len(records.read_all_records(shipped.RECORDS)) == len(run_ids)
        states.append(sum(bool(record["metrics"]) for record in stored.values()))

    project.results = {"metrics": {"value": 1}}  # the same ids, as on other hardware
    monkeypatch.setattr(Path, "replace", rename_and_inspect)
    assert build.build_figures("full", only=["dimension"]) == 0
    assert set(states) == set(range(7))


def test_build_removes_staging_files_of_killed_build(project):
    for directory in "figures", "figures/records/dimension":
        files.write_atomically(
            Path(directory, publish.STAGING_DIRECTORY, "gradient-seed000-0123abcd.json"), "{"
        )
    assert build.build_figures("full", only=["dimension"]) == 0
    assert not list(Path().rglob(publish.STAGING_DIRECTORY))


def test_concurrent_build_keeps_and_shows_other_builds_records(project, monkeypatch):
    """The two suites share an experiment, and the second build finishes while the first one draws."""
    monkeypatch.setattr(Mnist, "load", lambda *_: Data(torch.zeros(1), "MNIST"))
    project.during_draw.append(lambda: build.build_figures("full", only=["ablation"]))
    assert build.build_figures("full", only=["mixture"]) == 0
    stored = records.read_all_records(shipped.RECORDS)
    trained_ids = {run.run_id for runs, _ in project.trainings for run in runs}
    assert sorted(record["id"] for record in stored.values()) == sorted([project.old["id"], *trained_ids])


def test_build_redraws_if_records_change_while_it_draws(project):
    extra_record = records.create_record(Run("dimension", "gaussian", 7), {}, {})
    project.during_draw.append(lambda: records.save_record(shipped.RECORDS, extra_record))
    assert build.build_figures("full", only=["dimension"]) == 0
    assert project.drawn == ["dimension"] * 2 and project.shown == records.load_records(shipped.RECORDS)


def test_build_keeps_directory_named_like_figure(project):
    files.write_atomically(Path("other/dimension.pdf/notes.txt"), "the user's")
    with pytest.raises(UserError, match="is a directory"):
        build.build_figures("full", Path("other"), ["dimension"])
    assert read_files("other") == {"dimension.pdf/notes.txt": b"the user's"}


def test_link_to_shipped_records_does_not_replace_training(project):
    Path("runs").mkdir()
    Path("runs/dimension").symlink_to(shipped.RECORDS / "dimension")
    with pytest.raises(UserError, match="never replace training"):
        build.build_figures("full", only=["dimension"])


def test_other_inception_weights_replace_no_shipped_result(project, monkeypatch):
    monkeypatch.setattr(Cifar, "load", lambda *_: Data(torch.zeros(1), "CIFAR-10, Inception weights 0123"))
    with pytest.raises(UserError, match="Inception weights 0123"):
        build.build_figures("full", only=["cifar"])
    assert not project.trainings and read_files("figures") == project.before
    assert build.build_figures("full", Path("other"), ["cifar"]) == 0
    assert read_files("other") == {"cifar.pdf": b"new"}


@pytest.fixture
def real_kernel(project, monkeypatch):
    monkeypatch.setattr(staging, "execute_notebooks", execute.execute_notebooks)
    monkeypatch.setattr(staging, "count_cores", lambda: 1)


def test_failed_notebook_changes_nothing(project, real_kernel, capsys):
    replace_notebook_body("toys", "leaked = open('toys.pdf', 'w').write('new')")
    replace_notebook_body("dimension", "open('dimension.pdf', 'w').write('half')\nleaked")
    replace_notebook_body("equilibrium", "import os\nos._exit(1)")
    assert build.build_figures("full", only=["toys", "dimension", "equilibrium"]) == 1
    assert read_files("figures") == project.before
    stderr = capsys.readouterr().err
    assert "toys failed" not in stderr and "'leaked' is not defined" in stderr and "kernel died" in stderr
    assert not re.search(r"\[[\d;]+m", stderr)  # no color codes


def test_dpi_is_not_a_changed_setting(project):
    assert build.build_figures(shipped_only=True, parameters={"dpi": "300"}) == 0
    assert project.jobs["dimension"].parameters == {"dpi": 300}
    assert read_files("figures") == project.before | {"dimension.pdf": b"new"}


@pytest.mark.parametrize("arguments", [{"scale": "full"}, {"shipped_only": True}])
def test_edited_parameter_cell_replaces_nothing(project, capsys, arguments):
    edit_notebook("dimension", "sigma = 0.3", "sigma = 0.1")
    assert build.build_figures(only=["dimension"], **arguments) == 0
    assert read_files("figures") == project.before | {"custom/dimension.pdf": b"new"}
    assert "decide no claim: sigma = 0.1" in capsys.readouterr().out


def test_misspelt_name_in_parameter_cell_fails(project):
    edit_notebook("dimension", "sigma = 0.3", "sigma = 0.3\nsimga = 0.1")
    with pytest.raises(UserError, match="Did you mean 'sigma'"):
        build.build_figures(only=["dimension"])
    assert not project.trainings


TWO_REQUESTS = """
from minmax.report.notebook import Notebook
from minmax.results import run_experiment
notebook = Notebook("toys", globals())
for variant, settings in ("stated", {"delta": delta}), ("deltas", {"deltas": deltas, "sigma": sigma}):
    run_experiment("toys", variant, seeds, settings, scale=scale, directory=notebook.runs_directory)
"""


def test_changed_build_trains_only_requested_runs(project, real_kernel):
    replace_notebook_body("toys", TWO_REQUESTS)
    replace_notebook_body("cesp-toy", "print(scale)")
    options, parameters = Options("cpu", 3, "eager"), {"delta": "0.003", "seeds": "4-5", "deltas": "0.1,0.2"}
    assert build.build_figures("full", only=["toys", "cesp-toy"], options=options, parameters=parameters) == 0
    ((runs, used_options),) = project.trainings
    expected = plan_runs("toys", ["stated"], [4, 5], {"delta": 0.003})
    expected += plan_runs("toys", ["deltas"], [4, 5], {"deltas": (0.1, 0.2)}) + plan_runs("cesp-toy")
    assert [run.run_id for run in runs] == [run.run_id for run in expected] and used_options == options
    assert read_files("figures").keys() - project.before.keys() == {
        "custom/toys.ipynb",
        "custom/cesp-toy.ipynb",
    }


def test_bad_setting_of_later_request_fails_before_training(project, real_kernel):
    replace_notebook_body("toys", TWO_REQUESTS)
    with pytest.raises(UserError, match="Bad setting for toys deltas: sigma"):
        build.build_figures(only=["toys"], parameters={"sigma": 0})
    assert not project.trainings


def test_redraw_rejects_unplanned_runs(project, real_kernel, capsys):
    call = "run_experiment('dimension', settings={'delta': delta + 1}, scale=scale, directory='none')"
    replace_notebook_body("dimension", f"from minmax.results import run_experiment\n{call}")
    assert build.build_figures(shipped_only=True, only=["dimension"]) == 1
    assert "did not plan" in capsys.readouterr().err and read_files("figures") == project.before
    with pytest.raises(UserError, match="Leave out --shipped"):
        build.build_figures(shipped_only=True, only=["dimension"], parameters={"delta": 0.1})
    assert not project.trainings


SLEEPING_NOTEBOOK = """# %%
import time, filelock
with filelock.FileLock("alive"):
    open("started", "w").close()
    time.sleep(120)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_kernel_exits_with_command(tmp_path, signal_number):
    (tmp_path / "sleep.py").write_text(SLEEPING_NOTEBOOK)
    script = (
        "import signal; from pathlib import Path; from minmax.report import execute; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "execute.execute_notebooks([execute.NotebookJob(Path('sleep.py'), {}, {})], Path(), 1)"
    )
    env = os.environ | {"JUPYTER_PATH": str(tmp_path), "TMPDIR": str(tmp_path)}
    # A kernelspec of the user's own, which must not be the one that starts.
    files.write_atomically(
        tmp_path / "kernels/python3/kernel.json", '{"argv": ["false"], "language": "python"}'
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=env) as command:
        try:
            while not (tmp_path / "started").exists():
                assert command.poll() is None
                time.sleep(0.05)
            command.send_signal(signal_number)
            command.wait(60)
        finally:
            command.kill()
    with FileLock(tmp_path / "alive", timeout=60) as lock:  # released early only by the kernel's exit
        assert lock.is_locked
