"""The shipped notebooks run as they are, and the shipped results follow from the shipped records."""

import os
import runpy
import subprocess
import sys

import jupytext
import pytest

from minmax import shipped
from minmax.claims import ledger
from minmax.claims.selection import select_suite_records
from minmax.report import paper, readme
from minmax.report.parameters import NOTEBOOKS
from minmax.runs import audit, records
from minmax.runs.provenance import restore_run

FIGURES, TUTORIALS = shipped.RECORDS.parent, shipped.ROOT / "tutorials"
SHIPPED_NOTEBOOKS = sorted(file.stem for file in FIGURES.glob("*.ipynb"))
# An IPython startup file that logs the size of every text that a figure draws.
FONT_LOGGER = """
def log_font_sizes():
    import os
    from matplotlib.text import Text

    draw = Text.draw

    def draw_and_log(text, renderer):
        if text.get_visible() and text.get_text():
            with open(os.environ["FONT_LOG"], "a") as log:
                print(text.get_fontsize(), file=log)
        draw(text, renderer)

    Text.draw = draw_and_log

log_font_sizes()
"""


@pytest.fixture(scope="module")
def shipped_records():
    stored = list(records.load_records(shipped.RECORDS).values())
    assert stored, f"{shipped.RECORDS} holds no records"
    return stored


def test_records_are_valid(shipped_records):
    for record in shipped_records:
        run = restore_run(record)  # raises if the variant's settings have changed
        assert not audit.validate_record(record), run


def test_documents_follow_from_records(shipped_records):
    results = ledger.evaluate_claims(shipped_records)
    report_data = paper.collect_report_data(shipped_records, results)
    documents = readme.render_documents(shipped.ROOT / "README.md", shipped_records, results, report_data)
    for file, text in documents.items():
        assert file.read_text("utf-8") == text, f"{file.name} is out of date: run make paper"


def list_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.iterdir() if path.is_file()}


def run_all_cells(file, temporary_directory):
    """Execute a notebook in its own directory, as Run All does, on this environment's kernel."""
    startup = temporary_directory / "ipython/profile_default/startup"
    startup.mkdir(parents=True)
    (startup / "font_logger.py").write_text(FONT_LOGGER)
    environment = os.environ | {
        "JUPYTER_PATH": f"{sys.prefix}/share/jupyter",
        "IPYTHONDIR": str(temporary_directory / "ipython"),
        "FONT_LOG": str(temporary_directory / "fonts.log"),
        "MINMAX_RUNS": str(temporary_directory / "runs"),
    }
    modification_times = list_modification_times(file.parent)
    command = [sys.executable, "-m", "jupyter", "execute", file.name]
    subprocess.run(command, cwd=file.parent, env=environment, check=True, timeout=900)
    assert list_modification_times(file.parent) == modification_times


def test_notebooks_with_records_are_shipped(shipped_records):
    expected = sorted(name for name in NOTEBOOKS if select_suite_records(shipped_records, name))
    assert expected == SHIPPED_NOTEBOOKS


@pytest.mark.parametrize("name", SHIPPED_NOTEBOOKS)
def test_notebook_runs_and_reproduces_tables(name, tmp_path):
    source, executed = (
        jupytext.read(shipped.NOTEBOOKS / f"{name}.py"),
        jupytext.read(FIGURES / f"{name}.ipynb"),
    )
    assert [cell.source for cell in executed.cells] == [cell.source for cell in source.cells], (
        "run make redraw"
    )

    run_all_cells(FIGURES / f"{name}.ipynb", tmp_path)
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["notebooks"]  # nothing was trained
    outputs = {path.name: path for path in (tmp_path / "runs/notebooks").iterdir()}
    assert outputs.keys() == {path.name for path in FIGURES.glob(f"{name}*") if path.suffix != ".ipynb"}
    for file_name, path in outputs.items():
        if path.suffix in (".csv", ".md", ".tex"):
            assert path.read_text("utf-8") == (FIGURES / file_name).read_text("utf-8"), "run make redraw"
    assert min(map(float, (tmp_path / "fonts.log").read_text().split())) >= 7


@pytest.mark.parametrize("file", sorted(TUTORIALS.glob("*.ipynb")), ids=lambda file: file.stem)
def test_tutorial_runs(file, tmp_path):
    run_all_cells(file, tmp_path)


def test_notebook_runs_as_script(tmp_path, monkeypatch):
    monkeypatch.setenv("MINMAX_OUTPUT", str(tmp_path))
    runpy.run_path(str(shipped.NOTEBOOKS / "equilibrium.py"))
    assert (tmp_path / "equilibrium-table.csv").read_bytes() == (
        FIGURES / "equilibrium-table.csv"
    ).read_bytes()
