"""Write a table as CSV, Markdown and LaTeX, with its cells escaped for each format, and read it back."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from minmax.errors import UserError

Cell = str | int | float | None

LATEX_ESCAPES = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # after \\, they would parse as its arguments
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"},
    # pdfLaTeX has these characters only in math mode.
    **{"δ": r"$\delta$", "ε": r"$\varepsilon$", "λ": r"$\lambda$", "ω": r"$\omega$", "∇": r"$\nabla$"},
    **{"‖": r"$\|$", "≤": r"$\le$", "≥": r"$\ge$", "±": r"$\pm$", "−": "$-$", "²": "$^2$", "·": r"$\cdot$"},
}


@dataclass(frozen=True)
class Table:
    """A header, rows of cells, and a note that is printed below them."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    label_count: int = 1  # the number of leading columns that are aligned left; the others are aligned right
    note: str = ""

    def to_csv(self) -> str:
        """Return the header and rows as CSV."""
        stream = io.StringIO()
        csv.writer(stream, lineterminator="\n").writerows(self._format_rows(_escape_formula))
        return stream.getvalue()

    def to_markdown(self) -> str:
        """Return the table and its note as Markdown."""
        header, *rows = self._format_rows(escape_markdown)
        body = format_markdown_table(header, rows, self._get_alignments()) + "\n"
        return body + (f"\n{escape_markdown(self.note)}\n" if self.note else "")

    def to_latex(self) -> str:
        """Return a booktabs `tabular`, in a font size at which every shipped table fits 6.5 inches."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._format_rows(escape_latex, minus="$-$"))
        lines = [
            r"{\footnotesize\setlength{\tabcolsep}{3pt}%",
            r"\begin{tabular}{@{}" + self._get_alignments() + "@{}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
        ]
        if self.note:
            lines.append(rf"\par\smallskip\raggedright {escape_latex(self.note)}\par")
        return "\n".join(lines) + "}\n"

    def _get_alignments(self) -> str:
        return "l" * self.label_count + "r" * (len(self.header) - self.label_count)

    def _format_rows(self, escape: Callable[[str], str], minus: str = "-") -> list[list[str]]:
        def format_escaped(cell: Cell) -> str:
            if isinstance(cell, str):
                return escape(" ".join(cell.split()))
            return re.sub("^-", minus, format_cell(cell))

        return [[format_escaped(cell) for cell in row] for row in (self.header, *self.rows)]


def load_table(csv_path: Path) -> Table:
    """Read a saved table as text: its cells from `csv_path`, its alignment and note from the .md file."""
    if not (markdown_path := csv_path.with_suffix(".md")).is_file():
        raise UserError(f"{markdown_path} is missing. Write it from the records with: make redraw")
    body, _, note = markdown_path.read_text("utf-8").partition("\n\n")
    header, *rows = (
        [re.sub("^'(?=[-=+@])", "", cell) for cell in row]
        for row in csv.reader(csv_path.read_text("utf-8").splitlines())
    )
    return Table(header, rows, body.splitlines()[1].count(":--"), re.sub(r"\\(.)", r"\1", note.strip()))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: str = "") -> str:
    """Join Markdown cells into a table. `alignments` has "l" or "r" for each column, or is empty."""
    delimiters = [{"l": ":--", "r": "--:"}[side] for side in alignments] or ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiters, *rows))


def format_cell(value: float | None) -> str:
    """Format an integer exactly and a float to at least three significant digits. None and NaN are blank."""
    if value is None or math.isnan(value):
        return ""
    return f"{value:.0f}" if isinstance(value, int) or 100 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`, and collapse its whitespace."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", " ".join(text.split()))


def escape_latex(text: str) -> str:
    """Escape LaTeX syntax in `text`, and collapse its whitespace."""
    return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text
