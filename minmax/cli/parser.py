"""The options of each subcommand, and the parsers of their values. `minmax --help` does not load torch."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from minmax import __version__, shipped
from minmax.errors import UNFINISHED, resolve_name
from minmax.experiments import EXPERIMENTS
from minmax.runs.literals import parse_literal

LIST_OPTION: dict[str, Any] = {"action": "extend", "nargs": "+"}
ASSIGNMENT_OPTION: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=VALUE"}


def parse_arguments(argv: list[str]) -> Namespace:
    """Return the options in `argv`, with the subcommand's function as `handler`."""
    parser = ArgumentParser("minmax", description="Replicate two min-max optimisation papers.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler_name: str, description: str) -> ArgumentParser:
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.set_defaults(handler_name=handler_name)
        return subparser

    figures = add_command("figures", "build_figures", "train, and write every figure and table")
    run = add_command("run", "train_runs", "train without Jupyter, and write one JSON record per run")
    claims = add_command("claims", "print_claims", "print each claim of the papers with its verdict")
    verify = add_command("verify", "verify_records", "replay the initial steps of stored runs")
    add_command("paper", "build_report", "build the report and the README's ledger")

    if argv and not argv[0].startswith("-"):
        argv = [resolve_name("command", argv[0], subparsers.choices), *argv[1:]]

    _add_figure_options(figures)
    _add_run_options(run)
    for subparser in figures, run:
        _add_execution_options(subparser)
    claims.add_argument("--json", action="store_true")
    for subparser in claims, verify:
        subparser.add_argument(
            "--records", type=_parse_path, default=shipped.RECORDS, help="default: the shipped ones"
        )

    args = parser.parse_args(argv or ["--help"])
    from minmax.cli import commands

    args.handler = getattr(commands, args.handler_name)
    return args


def _add_figure_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--scale", help="full (the default with a GPU) or quick")
    add("--only", **LIST_OPTION, metavar="NOTEBOOK", help="default: all notebooks")
    add("--out", type=_parse_path, help="default: figures, figures/quick, or figures/custom with --param")
    add("--runs", type=_parse_path, default="runs", help="for records and checkpoints (default: runs)")
    add("--shipped", action="store_true", help="redraw the shipped records; train nothing")
    add("--param", type=_split_assignment, **ASSIGNMENT_OPTION, help="such as delta=0.003 or dpi=300")


def _add_run_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("experiment", help=f"{', '.join(EXPERIMENTS)}, or FILE.py")
    add("--method", **LIST_OPTION, help="variants, or FILE.py:NAME (default: those of the paper)")
    add("--seeds", **LIST_OPTION, help="such as 0-19 or 0,3,7 (default: those of a full run)")
    add("--steps", type=_parse_count, help="iterations (default: the paper's)")
    add("--set", type=_parse_setting, **ASSIGNMENT_OPTION, help="override a setting; runs go to OUT/custom")
    add("--out", type=_parse_path, default="runs", help="default: runs")
    add("--dry-run", action="store_true", help="list the pending runs, with their time and disk space")


def _add_execution_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("execution").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: all GPUs, else the CPU)")
    add("--workers", type=_parse_count, help="default: one per GPU, or one per core")
    add("--engine", help="eager, traced or compiled (default: the fastest for the run's length)")
    add("--seeds-at-once", type=_parse_count, metavar="N", help="seeds batched in one step")
    add("--minutes", type=_parse_duration, help=f"then save, and exit with status {UNFINISHED}")
    add("--checkpoint-seconds", type=_parse_duration, default=20, metavar="S", help="default: 20")

    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit a job array, and wait for it")
    add("--partition")
    add("--time", type=_parse_slurm_minutes, help="of one allocation, as for sbatch (default: 60 minutes)")
    add("--gpus", type=int, choices=(0, 1), help="for each task that trains networks (default: 1)")


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_count(text: str) -> int:
    """Parse a positive integer, also in the forms 50,000, 50_000 and 5e4."""
    match = re.fullmatch(r"(\d+(?:_\d+)*|[1-9]\d{0,2}(?:,\d{3})+)(?:[eE](\d{1,2}))?", text.strip())
    count = int(match[1].replace(",", "")) * 10 ** int(match[2] or 0) if match else 0
    if count < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return count


def _parse_duration(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not a duration, such as 5 or 0.5")
    return float(text)


def _parse_slurm_minutes(text: str) -> int:
    """Parse sbatch's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, and round up to minutes as Slurm does."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match and not re.search("[:-]", text):
        return _parse_count(text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not of the form M, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
    fields = [int(field) for field in match[2].split(":")]
    if match[1] is None and len(fields) < 3:
        fields.insert(0, 0)
    hours, minutes, seconds = [*fields, 0, 0][:3]
    return (24 * int(match[1] or 0) + hours) * 60 + minutes + math.ceil(seconds / 60)


def _split_assignment(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _parse_setting(text: str) -> tuple[str, Any]:
    name, value = _split_assignment(text)
    try:
        return name, parse_literal(value)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from error
