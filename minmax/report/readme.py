"""The generated documentation: the README's findings, the claims page and the reviewers' guide."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.style

from minmax import files
from minmax.claims import ledger
from minmax.claims.cost import select_notebook_runs
from minmax.claims.evidence import VERDICTS, ClaimResult
from minmax.errors import UserError
from minmax.experiments import get_full_seeds
from minmax.experiments.suites import list_variant_names
from minmax.report import style
from minmax.report.findings import format_findings
from minmax.report.paper import collect_report_data
from minmax.report.summary import draw_summary
from minmax.report.tables import escape_markdown, format_markdown_table
from minmax.runs.estimates import RECORD_BYTES
from minmax.runs.records import Record, load_records

START_MARKER, END_MARKER = "<!-- ledger -->", "<!-- /ledger -->"
SUMMARY_DPI = 200


def update_documents(readme_path: Path) -> dict[str, Any]:
    """Write the files of `render_documents` and the summary figure, and return the report's data."""
    figures_directory = readme_path.parent / "figures"
    records = list(load_records(figures_directory / "records").values())
    results = ledger.evaluate_claims(records)
    report_data = collect_report_data(records, results)
    for path, content in render_documents(readme_path, records, results, report_data).items():
        files.write_atomically(path, content)
    with matplotlib.style.context(["default", style.RC_PARAMS]):
        figure = draw_summary(results)
        files.write_atomically(figures_directory / "summary.png", style.encode_png(figure, SUMMARY_DPI))
        files.write_atomically(figures_directory / "summary.pdf", style.encode_pdf(figure, SUMMARY_DPI))
    return report_data


def render_documents(
    readme_path: Path, records: list[Record], results: list[ClaimResult], report_data: dict[str, Any]
) -> dict[Path, str]:
    """Render the README, figures/ledger.md and docs/reviewers.md, by path."""
    root = readme_path.parent
    guide_path = root / "docs" / "reviewers.md"
    return {
        readme_path: _replace_block(readme_path, format_findings(report_data)),
        root / "figures" / "ledger.md": _format_ledger(results),
        guide_path: _replace_block(guide_path, _format_guide(results, records)),
    }


def format_fields(fields: dict[str, str]) -> str:
    """Format labelled fields, such as those of `list_claim_fields`, as a Markdown list."""
    return "\n".join(
        f"- **{label}:** {f'`{text}`' if label == 'Command' else escape_markdown(text)}"
        for label, text in fields.items()
    )


def _replace_block(path: Path, block: str) -> str:
    """Return the contents of `path`, with `block` between the markers."""
    prefix, _, remainder = path.read_text("utf-8").partition(START_MARKER)
    _, end_marker, suffix = remainder.partition(END_MARKER)
    if not end_marker:
        raise UserError(f"{path} has no ledger markers. Add the lines {START_MARKER} and {END_MARKER}.")
    return f"{prefix}{START_MARKER}\n{block}\n{END_MARKER}{suffix}"


def _format_ids(claim_ids: Iterable[str]) -> str:
    return ", ".join(f"`{claim_id}`" for claim_id in claim_ids)


def _format_ledger(results: list[ClaimResult]) -> str:
    rows = [
        [f"`{result.id}`", *map(escape_markdown, (result.paper, result.ours)), f"**{result.verdict}**"]
        for result in results
    ]
    paragraphs = [
        "# All claims",
        f"Of the papers' {len(results)} claims: {ledger.format_verdict_counts(results)}. "
        "`make paper` writes this page from [the records](records). Brackets hold 95% intervals. "
        "[The reviewers' guide](../docs/reviewers.md) defines the terms and the verdicts.",
        format_markdown_table(["Claim", "The paper says", "We measured", "Verdict"], rows),
    ]
    for result in results:
        paragraphs += [f"## `{result.id}`: {result.verdict}", format_fields(ledger.list_claim_fields(result))]
    return "\n\n".join(paragraphs) + "\n"


def _format_guide(results: list[ClaimResult], records: list[Record]) -> str:
    command_rows = []
    for command, group in groupby(results, lambda result: result.command):
        first, *others = group
        claim_ids = _format_ids(result.id for result in (first, *others))
        disk_usage = _format_disk_usage(records, first.experiment, ledger.CLAIM_SPECS[first.id].dataset)
        command_rows.append([claim_ids, f"`{command}`", escape_markdown(first.cost), disk_usage])
    verdict_rows = [[f"**{verdict}**", meaning] for verdict, meaning in VERDICTS.items()]
    rule_rows = [
        [_format_ids(claim_ids.split(", ")), escape_markdown(description)]
        for claim_ids, description in ledger.get_rule_descriptions().items()
    ]
    commands = format_markdown_table(["Claims", "Command", "Time", "Disk"], command_rows)
    verdicts = format_markdown_table(["Verdict", "Meaning"], verdict_rows)
    rules = format_markdown_table(["Claims", "Rule"], rule_rows)
    return "\n\n".join([commands, "## Verdicts", verdicts, rules])


def _format_disk_usage(records: list[Record], experiment: str, dataset: str) -> str:
    records_by_variant, byte_count = select_notebook_runs(records, experiment), 0.0
    for variant in list_variant_names(experiment):
        sizes = [len(json.dumps(run, separators=(",", ":"))) for run in records_by_variant.get(variant, [])]
        byte_count += fmean(sizes or [RECORD_BYTES]) * len(get_full_seeds(experiment, variant))
    return f"about {max(byte_count / 1e6, 0.1):.1f} MB" + (f", and {dataset}" if dataset else "")
