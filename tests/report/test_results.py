"""`run_experiment`, and what a `Notebook` makes of its results."""

import re

import pandas as pd
import pytest

from minmax import results as results_module
from minmax import shipped
from minmax.claims import comparison
from minmax.errors import UserError
from minmax.report.notebook import Notebook
from minmax.report.parameters import COMMON_DEFAULTS, NOTEBOOKS
from minmax.report.plot_utils import plot_sample_grids
from minmax.report.style import COLORS, LABELS
from minmax.results import run_experiment
from minmax.runs import records
from minmax.runs.job import Job
from minmax.runs.scheduling import Options


@pytest.fixture(autouse=True)
def trained_runs(tmp_path, monkeypatch):
    """Train in this process, which is faster than starting workers. Return the runs that were trained."""
    runs = []

    def run_jobs(jobs: list[Job], devices, report):
        for job in jobs:
            runs.extend(job.runs)
            job()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINMAX_OUTPUT", str(tmp_path))
    monkeypatch.setattr("minmax.runs.pool.run_jobs", run_jobs)
    return runs


def create_notebook(name, **values):
    return Notebook(name, NOTEBOOKS[name] | COMMON_DEFAULTS | {"dpi": 40} | values)


def test_documented_example(trained_runs):
    page = (shipped.ROOT / "docs/figures.md").read_text("utf-8")
    (example,), namespace = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    exec(example, namespace)
    assert [run.seed for run in trained_runs] == [0, 1]
    assert namespace["results"].metrics["F1.status"].tolist() == ["converged"] * 2


def test_shipped_scale_trains_nothing(trained_runs, tmp_path, capsys):
    results = run_experiment("mixture", "gda, stated", scale="shipped")
    assert not trained_runs and not list(tmp_path.iterdir())
    assert "120 loaded from the shipped records" in capsys.readouterr().out
    assert results.metrics.groupby("variant").size().to_dict() == {"gda": 60, "stated": 60}
    assert (results.scale, results.changes, results.is_reduced) == ("shipped", {}, False)

    record = records.read_record(next(shipped.RECORDS.glob("mixture/gda-seed007-*")))
    assert results.metrics.query("variant == 'gda' and seed == 7").modes.item() == record["metrics"]["modes"]
    curve = results.curves.query("variant == 'gda' and seed == 7 and metric == 'modes'")
    assert curve[["step", "value"]].to_numpy().tolist() == record["curves"]["modes"] != []
    assert (results.get_samples("gda") == results.get_samples("gda", 0, 1500)).all()


def test_second_call_trains_only_missing_seeds(trained_runs, capsys):
    first = run_experiment("mixture", "gda", 0, scale="tiny")
    second = run_experiment("mixture", "gda", range(2), scale="tiny")
    assert [run.seed for run in trained_runs] == [0, 1]
    assert "1 trained at the tiny scale, 1 already finished" in capsys.readouterr().out
    assert second.records["gda"][0] == first.records["gda"][0] and second.is_reduced


def test_changed_variant_is_trained_beside_shipped_ones(trained_runs):
    settings = {"gda.steps": 3, "steps": 400, "lr": 0.05, "start": None}
    results = run_experiment("toys", ["stated", "gda"], "0-1", settings, scale="shipped")
    assert [str(run) for run in trained_runs] == ["toys gda seed 0"]
    assert results.changes == {"steps": 3} and len(results.records["stated"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variants": "statd"}, "Did you mean 'stated'"),
        ({"seeds": "3-1"}, "seed list"),
        ({"settings": {"stated.detla": 1}}, "Did you mean 'delta'"),
        ({"settings": {"stated.delta": -1}}, "Bad setting for toys stated"),
        ({"variants": "gda", "settings": {"stated.delta": 1}}, "Unknown requested variant 'stated'"),
        ({"scale": "quik"}, "Did you mean 'quick'"),
    ],
)
def test_bad_argument_fails_before_training(trained_runs, arguments, message):
    with pytest.raises(UserError, match=message):
        run_experiment("toys", **arguments)
    assert not trained_runs


def test_time_limit_raises():
    with pytest.raises(UserError, match="0 of 1 runs"):
        run_experiment("mixture", "gda", 0, options=Options(engine="eager", minutes=0))


def test_divergence_is_a_result_and_crash_is_not(monkeypatch, capsys):
    def mock_training(runs, directory, options):
        outcomes = {"status": "diverged"}, {"status": "crashed", "error": "no memory"}
        return [records.create_record(run, outcomes[run.seed], {}) for run in runs]

    monkeypatch.setattr(results_module, "execute_runs", mock_training)
    results = run_experiment("mnist", "gda", "0-1", scale="tiny")
    assert results.metrics[["seed", "run_status"]].to_numpy().tolist() == [[0, "diverged"]]
    assert results.curves.empty and results.get_samples("gda") is None
    assert "gda seed 1 crashed: no memory" in capsys.readouterr().out
    notebook = create_notebook("mnist")
    assert "1 diverged · 1 crashed" in notebook.save_table("table", pd.DataFrame({"a": [1]}), results).data

    no_results = run_experiment("mnist", "gda", 1, scale="tiny")
    assert no_results.metrics.empty
    assert notebook.save_figure("grid", plot_sample_grids(no_results, 3), no_results).data[:4] == b"\x89PNG"


def test_changed_parameter_is_marked_and_decides_no_claim(monkeypatch):
    monkeypatch.setenv("MINMAX_NOTE", r"$\not{maths$")
    results = run_experiment("toys", seeds=0, settings={"stated.delta": 0.3}, scale="tiny")
    notebook = create_notebook("toys", delta=0.3, radius=0.1)
    footer = notebook.save_table("table", pd.DataFrame({"a": [1]}), results).data
    assert "changed: " in footer and "delta = 0.3" in footer and "radius = 0.1" in footer
    assert notebook.save_figure("grid", plot_sample_grids(results, 1), results).data[:4] == b"\x89PNG"
    verdicts = notebook.show_verdicts(results, "toy-f2").data
    assert "replicated" in verdicts and "changed settings, which decide no claim" in verdicts


def test_footer_marks_missing_seeds_as_reduced():
    notebook, frame = create_notebook("cesp-gan"), pd.DataFrame({"a": [1]})
    for seeds, is_reduced in ("0-2", False), ("0-1", True):
        results = run_experiment("cesp-gan", "gda", seeds, scale="shipped")
        footer = notebook.save_table("table", frame, results).data
        assert footer.count("reduced") == footer.count("reduced, seeds missing") == is_reduced


def test_variant_without_records_is_reduced(monkeypatch):
    variants = ["paper-gda", "paper-power"]
    assert not run_experiment("cesp-gan", variants, scale="shipped").is_reduced
    groups = comparison.load_shipped_variants("cesp-gan", ["paper-gda"])
    monkeypatch.setattr(comparison, "load_shipped_variants", lambda experiment, names: groups)
    results = run_experiment("cesp-gan", variants, scale="shipped")
    assert results.is_reduced and results.missing_variants == ["paper-power"]


def test_unknown_variant_has_label_and_color():
    assert (LABELS | {"control": "Control"})["my-method"] == "my-method"
    assert COLORS["my-method"].startswith("#") and COLORS["my-method"] not in COLORS.values()
