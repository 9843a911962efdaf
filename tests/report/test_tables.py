import csv
import io
import math
import shutil
import subprocess
from pathlib import Path

import pytest

from minmax.report.tables import LATEX_ESCAPES, Table, escape_latex, escape_markdown, format_cell, load_table

TABLE = Table(["Method", "λ"], [["GDA, k = 6", -0.02346], ["OMD", None]], note="5% of runs")


def test_csv_markdown_and_latex_output():
    assert TABLE.to_csv() == 'Method,λ\n"GDA, k = 6",-0.0235\nOMD,\n'
    assert TABLE.to_markdown().splitlines()[:2] == ["| Method | λ |", "| :-- | --: |"]
    assert TABLE.to_markdown().endswith("| OMD |  |\n\n5% of runs\n")
    assert TABLE.to_latex().splitlines()[1:6] == [
        r"\begin{tabular}{@{}lr@{}}",
        r"\toprule",
        r"Method & $\lambda$ \\",
        r"\midrule",
        r"GDA, k = 6 & $-$0.0235 \\",
    ]
    assert r"5\% of runs" in TABLE.to_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_latex_fits_text_width(tmp_path):
    shipped_tables = [
        path.read_text("utf-8") for path in (Path(__file__).parents[2] / "figures").glob("*.tex")
    ]
    assert shipped_tables
    symbol_table = Table(["Sign"], [[char] for char in LATEX_ESCAPES], note=" ".join(LATEX_ESCAPES))
    tables = "\n".join([*shipped_tables, symbol_table.to_latex(), Table(["No note"], [[1]]).to_latex()])
    preamble = r"\documentclass{article}\usepackage{booktabs}\textwidth=6.5in\parindent=0pt\begin{document}"
    (tmp_path / "tables.tex").write_text(preamble + tables + r"\end{document}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "tables.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False
    )
    assert process.returncode == 0, process.stdout
    assert r"Overfull \hbox" not in process.stdout


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (123456789, "123456789"),
        (1685.0, "1685"),
        (0.12345, "0.123"),
        (2.8e17, "2.8e+17"),
        (-0.0, "0"),
        (math.nan, ""),
    ],
)
def test_format_cell(value, text):
    assert format_cell(value) == text


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", " \n=1"])
def test_csv_escapes_formulas(text):
    _, row = csv.reader(io.StringIO(Table(["a", "b"], [[text, -1]]).to_csv()))
    assert row == ["'" + text.strip(), "-1"]


def test_csv_preserves_quotes_and_commas():
    _, row = csv.reader(io.StringIO(Table(["a"], [['é, "b"']]).to_csv()))
    assert row == ['é, "b"']


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        (r"\input{a}", r"\textbackslash{}input\{a\}"),
        ("50% & #1_$", r"50\% \& \#1\_\$"),
        ("~^<|", r"\textasciitilde{}\textasciicircum{}\textless{}\textbar{}"),
        ("[1]\n\nnext", "{[}1{]} next"),
    ],
)
def test_escape_latex(text, escaped):
    assert escape_latex(text) == escaped
    assert Table(["a"], [[text]], note=text).to_latex().count(escaped) == 2


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("a|b\nc", r"a\|b c"),
        ("<b>&amp;", r"\<b\>\&amp;"),
        ("[a](b) *c* `d` $e$", r"\[a\](b) \*c\* \`d\` \$e\$"),
    ],
)
def test_escape_markdown(text, escaped):
    assert escape_markdown(text) == escaped
    assert Table(["a"], [[text]], note=text).to_markdown().count(escaped) == 2


@pytest.mark.parametrize("note", ["", r"In [0, 1], with \\ and *."])
def test_load_table_round_trip(tmp_path, note):
    table = Table(["a|b", "=λ", "c"], [["'quoted', é", "-1+2", ""]], label_count=2, note=note)
    (tmp_path / "table.csv").write_text(table.to_csv(), "utf-8")
    (tmp_path / "table.md").write_text(table.to_markdown(), "utf-8")
    assert load_table(tmp_path / "table.csv") == table
