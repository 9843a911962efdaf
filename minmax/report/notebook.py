"""What every notebook needs besides its analysis: checked parameters, saved outputs, and its verdicts."""

import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Image, Markdown
from matplotlib.figure import Figure

from minmax import files, shipped
from minmax.claims import ledger
from minmax.claims.evidence import format_count, format_range
from minmax.report import style
from minmax.report.parameters import find_changed_parameters, read_namespace
from minmax.report.readme import format_fields
from minmax.report.tables import Table
from minmax.results import Results
from minmax.runs import records

DISPLAY_WIDTH = round(style.WIDTH * 120)  # in pixels


class Notebook:
    """Applies the plot style, and saves a notebook's figures and tables with their provenance.

    Args:
        name: the notebook's file name, without its suffix.
        namespace: its `globals()`. The parameters in it are validated, and those given as text are parsed.

    Attributes:
        runs_directory: where the notebook's training keeps records and checkpoints.
        output_directory: where its figures and tables go.
    """

    def __init__(self, name: str, namespace: MutableMapping[str, Any]) -> None:
        parameters = read_namespace(name, namespace)
        namespace.update(parameters)
        self.name, self.dpi = name, parameters["dpi"]
        self.changed_parameters = find_changed_parameters(name, parameters)
        default_runs = shipped.ROOT / "runs" if shipped.IN_CHECKOUT else "runs"
        self.runs_directory = Path(os.environ.get("MINMAX_RUNS") or default_runs).expanduser()
        default_output = self.runs_directory / "notebooks"
        self.output_directory = Path(os.environ.get("MINMAX_OUTPUT") or default_output).expanduser()
        plt.style.use(["default", style.RC_PARAMS])

    def show_figure(self, figure: Figure) -> Image:
        """Close `figure`, and return it for display. Unlike `plt.show`, this never blocks a script."""
        style.freeze_layout(figure)
        plt.close(figure)
        return Image(style.encode_png(figure, self.dpi), width=DISPLAY_WIDTH)

    def save_figure(self, stem: str, figure: Figure, *results: Results) -> Image:
        """Write `figure` as PDF and PNG, and close it.

        Args:
            stem: the files' name, without a suffix.
            figure: gets a provenance footer.
            results: the runs that the footer describes.

        Returns:
            The figure, for display.
        """
        style.add_provenance_footer(figure, self._format_provenance(results))
        png = style.encode_png(figure, self.dpi)
        files.write_atomically(self.output_directory / f"{stem}.png", png)
        files.write_atomically(self.output_directory / f"{stem}.pdf", style.encode_pdf(figure, self.dpi))
        plt.close(figure)
        return Image(png, width=DISPLAY_WIDTH)

    def save_table(
        self, stem: str, frame: pd.DataFrame, *results: Results, label_count: int = 1, note: str = ""
    ) -> Markdown:
        """Write `frame` as CSV, Markdown and LaTeX, and show it.

        Args:
            stem: the files' name, without a suffix.
            frame: its columns are the table's. Its index is not written.
            results: the runs that the table's footer describes.
            label_count: the number of leading columns that are aligned left.
            note: text under the table.

        Returns:
            The table, for display.
        """
        cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        note = f"{note} Source: {self._format_provenance(results)}".strip()
        table = Table([str(column) for column in frame.columns], cells, label_count, note)
        for suffix, text in ("csv", table.to_csv()), ("md", table.to_markdown()), ("tex", table.to_latex()):
            files.write_atomically(self.output_directory / f"{stem}.{suffix}", text)
        return Markdown(table.to_markdown())

    def show_verdicts(self, results: Results, *claim_ids: str) -> Markdown:
        """Show claims with their verdicts on the shipped records.

        Args:
            results: if these are not the shipped runs, their measurement is shown too.
            claim_ids: keys of `minmax.claims.ledger.CLAIM_SPECS`.

        Returns:
            A list of fields for each claim, for display.
        """
        shipped_records = list(records.load_records(shipped.get_records_directory()).values())
        sections = []
        for claim_id in claim_ids:
            claim = ledger.evaluate_claim(claim_id, shipped_records)
            fields = ledger.list_claim_fields(claim)
            if results.scale != "shipped":
                fields = {"This notebook's runs": self._measure_claim(claim_id, results)} | {
                    "Shipped runs" if label == "Measured" else label: text for label, text in fields.items()
                }
            heading = f"**{claim_id}: {claim.verdict}**"
            if results.scale != "shipped" or self.changed_parameters:
                heading += " (on the shipped runs, with the default parameters)"
            sections += [heading, format_fields(fields)]
        return Markdown("\n\n".join(sections))

    def _measure_claim(self, claim_id: str, results: Results) -> str:
        """Return a claim's measurement on `results`, with a verdict only if they follow the protocol."""
        if results.changes or self.changed_parameters:
            remark = "changed settings, which decide no claim"
        elif results.is_reduced:
            remark = "reduced runs, which decide no claim"
        else:
            remark = ledger.evaluate_claim(claim_id, results.list_records()).verdict
        return f"{ledger.measure_claim(claim_id, results.records)} ({remark})"

    def _format_provenance(self, results: tuple[Results, ...]) -> str:
        groups = [group for result in results for group in result.records.values()]
        runs = [run for group in groups for run in group]
        fields = [f"notebooks/{self.name}.py", os.environ.get("MINMAX_NOTE", "")]
        if runs:
            fields.append(f"{format_count(format_range(map(len, groups), ','), 'seed')} per method")
            fields += dict.fromkeys(run["data"] for run in runs if run["data"] not in ("none", "synthetic"))
        if diverged_count := sum(run["status"] == "diverged" for run in runs):
            fields.append(f"{diverged_count} diverged")
        if crash_count := sum(len(result.crashes) for result in results):
            fields.append(f"{crash_count} crashed")
        if any(result.is_reduced for result in results):
            is_full_scale = all(result.scale in ("shipped", "full") for result in results)
            if not runs or (is_full_scale and all(run["protocol"] for run in runs)):
                fields.append("reduced, seeds missing")
            else:
                step_counts = [run["settings"]["steps"] for run in runs]
                fields.append(f"reduced, {format_range(step_counts, ',')} iterations")
        changes = {name: value for result in results for name, value in result.changes.items()}
        if changes := changes | self.changed_parameters:
            fields.append("changed: " + ", ".join(f"{name} = {value}" for name, value in changes.items()))
        return " · ".join(filter(None, fields))
