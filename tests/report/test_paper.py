"""The report and the README's findings, on the shipped records and on results that contradict them."""

import copy
import re
import shutil
import subprocess

import pytest

from minmax import shipped
from minmax.claims import ledger
from minmax.claims.evidence import ClaimResult, Estimate
from minmax.errors import UserError
from minmax.report import findings, paper, readme, summary
from minmax.report.tables import Table
from minmax.runs.records import load_records

pytest.importorskip("typst")

FIGURES = shipped.RECORDS.parent
# For each of the README's findings, a change of the results under which it would be false.
CONTRADICTIONS = [
    ("claims/toy-f3/estimates/control_distance/value", 2.0),
    ("claims/mixture-released/estimates/lead/low", 0.1),
    ("comparisons/mnist coin gda success/corrected_p_value", 0.5),
    ("claims/cesp-escapes/verdict", "not replicated"),
    ("gan/paper-power/accuracy", 0.6),
    ("gan/text-power/min_eig_x", -0.01),
    ("gan/paper-gda/max_eig_y", -40.0),
]


@pytest.fixture(scope="module")
def report_data():
    records = list(load_records(shipped.RECORDS).values())
    return paper.collect_report_data(records, ledger.evaluate_claims(records))


@pytest.fixture
def figures_directory(tmp_path):
    ignore = shutil.ignore_patterns("records", "quick", "custom", "*.png", "*.ipynb")
    return shutil.copytree(FIGURES, tmp_path / "a é", ignore=ignore)


def replace_value(data, path, value):
    *parents, name = path.split("/")
    target = data = copy.deepcopy(data)
    for parent in parents:
        target = target[parent]
    assert name in target
    target[name] = value
    return data


def extract_text(pdf):
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not installed")
    output = subprocess.run(["pdftotext", "-raw", "-", "-"], input=pdf, capture_output=True, check=True)
    return " ".join(output.stdout.decode().split())


def test_shipped_report_follows_from_records(report_data, figures_directory):
    expected = (shipped.ROOT / "paper/minmax-replication.pdf").read_bytes()
    assert paper.compile_report(report_data, figures_directory) == expected, "run make paper"


@pytest.mark.parametrize(("path", "value"), CONTRADICTIONS)
def test_contradicted_conclusion_is_an_error(report_data, path, value):
    data = replace_value(report_data, path, value)
    with pytest.raises(UserError, match="no longer follows from the records"):
        findings.format_findings(data)
    with pytest.raises(UserError, match="no longer follows from the records"):
        paper.compile_report(data, FIGURES)


def test_no_semicolon_follows_typst_call():
    """Typst consumes a semicolon after an embedded expression, so the text would lose it."""
    for path in paper.SOURCE_DIRECTORY.glob("*.typ"):
        assert not re.findall(r"#[\w.-]+(?:\([^#\n]*\))?;", path.read_text("utf-8")), path.name


def test_report_checks_every_verdict():
    sources = " ".join(path.read_text("utf-8") for path in paper.SOURCE_DIRECTORY.glob("*.typ"))
    arguments = " ".join(re.findall(r'#state-verdict\("[a-z ]+",([^)]+)\)', sources))
    assert set(re.findall(r'"([\w-]+)"', arguments)) == set(ledger.CLAIM_SPECS)


def test_numbers_come_from_records(report_data):
    data = replace_value(report_data, "claims/mnist-released/estimates/headline/value", 0.6789)
    assert "digits in 68% of 20 runs" in " ".join(findings.format_findings(data).split())
    assert "has them in 68%" in extract_text(paper.compile_report(data, FIGURES))


def test_record_text_is_not_evaluated(report_data):
    pdf = paper.compile_report(report_data | {"machines": ['#panic("x")*$@a']}, FIGURES)
    assert '#panic("x")*$@a' in extract_text(pdf)


def test_reduced_runs_are_counted_separately(report_data):
    assert re.match(r"released has \d+ of 20 \(and \d+ reduced\), gda", report_data["missing_runs"]["cifar"])


def test_missing_screening_run_is_listed():
    records = load_records(shipped.RECORDS / "cesp-gan").values()
    remaining_records = [record for record in records if record["method"] != "lanczos-rho-x10"]
    assert "lanczos-rho-x10 has 0 of 1" in paper._describe_missing_runs(remaining_records)["cesp-gan"]


@pytest.mark.parametrize("name", ["mnist-ones.pdf", "mixture-modes.csv", "mixture-modes.md"])
def test_missing_notebook_output_is_named(report_data, figures_directory, name):
    (figures_directory / name).unlink()
    with pytest.raises(UserError, match=rf"{name} is missing.*make redraw"):
        paper.compile_report(report_data, figures_directory)


def test_report_reads_tables_from_figures_directory(report_data, figures_directory):
    table = Table(["Label", "Value"], [["+gda", -0.125]], note="A [note]. Source: provenance")
    (figures_directory / "mixture-modes.csv").write_text(table.to_csv(), "utf-8")
    (figures_directory / "mixture-modes.md").write_text(table.to_markdown(), "utf-8")
    text = extract_text(paper.compile_report(report_data, figures_directory))
    assert "A [note]. Label Value +gda −0.125" in text


def test_summary_shows_every_claim():
    estimates = {"headline": Estimate(0.5, 0.25, 0.75, 1.0)}
    results = [ClaimResult("partly", "", id=name, estimates=estimates) for name in ledger.CLAIM_SPECS]
    texts = [text.get_text() for text in summary.draw_summary(results).axes[0].texts]
    assert texts.count("partly") == len(results)
    assert texts.count("50 [25, 75]") + texts.count("0.5 [0.25, 0.75]") == len(results)


@pytest.fixture
def readme_path(tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/records").symlink_to(shipped.RECORDS)
    (tmp_path / "docs").mkdir()
    shutil.copy(shipped.ROOT / "docs/reviewers.md", tmp_path / "docs")
    return tmp_path / "README.md"


def test_update_replaces_only_marked_block(readme_path):
    readme_path.write_text(f"Before\n{readme.START_MARKER}\nstale\n{readme.END_MARKER}\nAfter\n")
    readme.update_documents(readme_path)
    text = readme_path.read_text("utf-8")
    assert text.startswith(f"Before\n{readme.START_MARKER}\n1. ") and "stale" not in text
    assert text.endswith(f"\n{readme.END_MARKER}\nAfter\n")
    written_names = {path.name for path in (readme_path.parent / "figures").iterdir()}
    assert written_names == {"records", "ledger.md", "summary.png", "summary.pdf"}


def test_readme_without_markers_is_unchanged(readme_path):
    readme_path.write_text(readme.START_MARKER)
    with pytest.raises(UserError, match="no ledger markers"):
        readme.update_documents(readme_path)
    assert readme_path.read_text() == readme.START_MARKER
    assert not (readme_path.parent / "figures/ledger.md").exists()
