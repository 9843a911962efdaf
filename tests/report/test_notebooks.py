"""Every notebook, executed once at the tiny scale with no data, and on diverged and crashed runs."""

import contextlib
import csv
import io
import os
import runpy
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import nbformat
import pytest
import torch
from PIL import Image

from minmax import shipped
from minmax.claims.selection import group_by_variant
from minmax.experiments.data import STAND_IN
from minmax.report import build, staging, style
from minmax.report.parameters import COMMON_DEFAULTS, NOTEBOOKS
from minmax.runs import records
from minmax.runs.scales import plan_suite
from minmax.runs.scheduling import Options
from minmax.runs.spec import Run

FIGURES = """ablation cesp-gan-curvature cesp-gan-outcome cesp-gan-rho cesp-gan-samples cesp-gan-saturation
cesp-gan-sensitivity cesp-noise cesp-one-step cesp-robust cesp-toy cesp-toy-basins cesp-two-loss-curvature
cesp-two-loss-outcome cesp-two-loss-samples cifar-curves cifar-samples dimension equilibrium mixture-histogram
mixture-profile mixture-samples mnist-ones mnist-profile mnist-samples recommended-curves recommended-digits
recommended-samples toys toys-delta"""
TABLES = """ablation-table cesp-gan-outcome-table cesp-gan-rho-table cesp-gan-saturation-table cesp-gan-table
cesp-noise-table cesp-one-step-table cesp-robust-table cesp-toy-points cesp-two-loss-table cifar-scores
equilibrium-table mixture-modes mixture-thresholds mnist-collapse recommended-mixtures recommended-mnist
recommended-scales recommended-search toys-table"""
DPI = 40


def create_record(experiment, variant, seed=0, overrides=None, **results):
    return records.create_record(
        Run(experiment, variant, seed, overrides or {}, "test data"), results, {"device": "cpu"}
    )


def create_cifar_record(variant, seed, score):
    scores = {"score_released": score, "score_standard": 2 * score, "real_score_released": 7, "fid": 90}
    curves = {name: [[5000, value]] for name, value in scores.items()}
    samples = {"5000": torch.arange(25 * 32 * 32 * 3).view(25, 32, 32, 3).to(torch.uint8)}
    return create_record("cifar", variant, seed, {"steps": 5000}, curves=curves, samples=samples)


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode())))


@pytest.fixture(scope="module")
def tiny_build(tmp_path_factory):
    root, stdout = tmp_path_factory.mktemp("build") / "mes données {0}", io.StringIO()
    for record in (
        create_cifar_record("released", 0, 2.0),
        create_cifar_record("released", 1, 3.0),
        create_cifar_record("gda", 0, 2.25),
    ):
        records.save_record(root / "shipped/records", record)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(stdout):
        patch.setattr(shipped, "RECORDS", root / "shipped/records")
        exit_status = build.build_figures(
            "Tiny", runs_directory=root / "runs", options=Options("cpu"), parameters={"dpi": DPI}
        )
    return SimpleNamespace(
        exit_status=exit_status, stdout=stdout.getvalue(), root=root, output=root / "runs/tiny-figures"
    )


def test_every_artifact_is_written(tiny_build):
    expected = {f"{name}.ipynb" for name in NOTEBOOKS}
    expected |= {f"{stem}.{kind}" for stem in FIGURES.split() for kind in ("pdf", "png")}
    expected |= {f"{stem}.{kind}" for stem in TABLES.split() for kind in ("csv", "md", "tex")}
    assert tiny_build.exit_status == 0
    assert {path.name for path in tiny_build.output.iterdir()} - {".lock"} == expected
    assert {path.stem for path in shipped.NOTEBOOKS.glob("*.py")} == set(NOTEBOOKS)
    assert all(stem in tiny_build.stdout for stem in (FIGURES + " " + TABLES).split())
    assert {Image.open(path).width for path in tiny_build.output.glob("*.png")} == {style.WIDTH * DPI}
    assert all(path.read_text(encoding="utf-8").isascii() for path in tiny_build.output.glob("*.tex"))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_executed_notebook_has_verdict_and_no_paths(tiny_build, name):
    text = (tiny_build.output / f"{name}.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(text, 4)
    nbformat.validate(notebook)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert all(set(cell.metadata) <= {"tags"} for cell in notebook.cells)
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)
    assert "not run**" in text and "replicated**" not in text
    assert ("This notebook's runs" in text) == (name not in ("cifar", "ablation", "recommended"))
    assert "no record of gda" not in text.partition("This notebook's runs")[2].partition("\n")[0]
    for path in tiny_build.root, shipped.ROOT, sys.prefix, f"{tempfile.gettempdir()}/minmax-":
        assert str(path) not in text


def test_stand_ins_are_named(tiny_build):
    footer = (tiny_build.output / "mnist-collapse.md").read_text(encoding="utf-8")
    assert all(
        field in footer for field in ("notebooks/mnist.py", "1 seed", "2 iterations", STAND_IN, "reduced")
    )
    assert build.NOT_RERUN not in footer
    assert build.NOT_RERUN in (tiny_build.output / "cifar-scores.md").read_text(encoding="utf-8")
    assert "cifar: not rerun" in tiny_build.stdout and "cifar-10-python.tar.gz" in tiny_build.stdout
    assert not records.select_records(records.load_records(tiny_build.root / "runs").values(), "cifar")


def test_cifar_marks_missing_iterations(tiny_build):
    table = parse_csv((tiny_build.output / "cifar-scores.csv").read_bytes())
    assert ["Released", "Accept/reject, released", "2", "2.50 ± 0.71", "not run", "not run", "7.00"] in table
    assert ["Standard", "GDA", "1", "4.50", "not run", "not run", ""] in table
    assert ["Released", "OMD", "0", "not run", "not run", "not run", ""] in table
    notebook = (tiny_build.output / "cifar.ipynb").read_text(encoding="utf-8")
    assert notebook.count(": not run**") == 3 and "minmax figures --scale full --only cifar" in notebook
    assert "cifar-5000: inconclusive" in notebook


def test_build_is_reproducible(tiny_build, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "RECORDS", tiny_build.root / "shipped/records")
    assert (
        build.build_figures(
            "tiny", tmp_path, ["Equilibrium"], tiny_build.root / "runs", parameters={"dpi": DPI}
        )
        == 0
    )
    paths = list(tmp_path.glob("[!.]*"))
    assert len(paths) == 6
    assert [
        path.name for path in paths if path.read_bytes() != (tiny_build.output / path.name).read_bytes()
    ] == []


def draw_runs(get_results, *names):
    """Execute notebooks on the runs of the tiny scale, with the results that `get_results(run)` returns."""
    inputs = {}
    for name in names:
        parameters = NOTEBOOKS[name] | COMMON_DEFAULTS | {"scale": "tiny", "dpi": DPI}
        parameters |= {"live_steps": 5} if "live_steps" in parameters else {}
        trained = [records.create_record(run, get_results(run), {}) for run in plan_suite("tiny", name)]
        inputs[name] = staging.NotebookInputs(parameters, [], trained)
    contents, errors, missing_runs = staging.stage_notebooks(inputs)
    assert not errors and not missing_runs, "\n".join(error.traceback[-1500:] for error in errors.values())
    return contents


def test_notebooks_draw_diverged_and_crashed_runs():
    def get_results(run):
        has_result = run.variant_name in ("gda", "paper-gda") and run.seed == 0
        return {"status": "diverged"} if has_result else {"status": "crashed", "error": "no memory"}

    cesp_names = "cesp-robust", "cesp-gan", "cesp-two-loss"
    contents = draw_runs(get_results, "mixture", "mnist", *cesp_names, "ablation", "recommended")
    stems = ["mixture-modes", "mnist-collapse", "ablation-table", "recommended-mnist"]
    for stem in stems + [f"{name}-table" for name in cesp_names]:
        assert b"1 diverged" in contents[f"{stem}.md"] and b"crashed" in contents[f"{stem}.md"]
    assert b"decide no claim" in contents["mixture.ipynb"]
    # A divergence counts against its method, and a crash does not count.
    modes = {row[0]: row[1:7] for row in parse_csv(contents["mixture-modes.csv"])}
    assert modes["GDA"] == ["1", "1", "0", "0", "0", "0"] and modes["OMD"][0] == "0"
    assert [cell[:3] for cell in parse_csv(contents["mnist-collapse.csv"])[-1][1:4]] == ["0/1"] * 3


def test_notebook_without_records_names_command(tmp_path, monkeypatch):
    monkeypatch.setenv("MINMAX_RECORDS", str(tmp_path / "none"))
    monkeypatch.setenv("MINMAX_OUTPUT", str(tmp_path))
    for name, stem in ("cesp-gan", "cesp-gan-outcome-table"), ("cesp-two-loss", "cesp-two-loss-table"):
        runpy.run_path(str(shipped.NOTEBOOKS / f"{name}.py"))
        assert {row[1] for row in parse_csv((tmp_path / f"{stem}.csv").read_bytes())} == {"Runs", "0"}
        assert f"minmax figures --scale full --only {name}" in (tmp_path / f"{stem}.md").read_text("utf-8")


def test_threshold_is_inclusive_despite_rounding():
    contents = draw_runs(
        lambda run: {"metrics": {"ones": 0.9, "both_digits": True}}, "mnist"
    )  # 1 - 0.9 < 0.1
    assert [cell[:3] for cell in parse_csv(contents["mnist-collapse.csv"])[-1][1:4]] == ["1/1"] * 3


def test_papermill_passes_list_as_text(tmp_path):
    command = [
        sys.executable,
        "-m",
        "papermill",
        shipped.RECORDS.parent / "equilibrium.ipynb",
        tmp_path / "a.ipynb",
    ]
    for name, value in {"start": "2,-1", "seeds": "0-1", "proposals": "5", "dpi": "40"}.items():
        command += ["-p", name, value]
    environment = os.environ | {"MINMAX_RUNS": str(tmp_path), "JUPYTER_PATH": f"{sys.prefix}/share/jupyter"}
    subprocess.run(command, env=environment, check=True, timeout=900)
    assert [record["settings"]["start"] for record in records.load_records(tmp_path).values()] == [
        [2, -1]
    ] * 2
    assert "start = (2.0, -1.0)" in (tmp_path / "notebooks/equilibrium-table.md").read_text(encoding="utf-8")


def test_different_settings_are_not_pooled():
    short = [create_record("mixture", "gda", seed, {"steps": 5}) for seed in range(3)]
    longer, full = create_record("mixture", "gda", 7, {"steps": 6}), create_record("mixture", "gda", 8)
    assert group_by_variant([*short, longer], "mixture") == {"gda": [longer]}
    assert group_by_variant([*short, longer, full], "mixture") == {"gda": [full]}
