"""The subcommands. Each imports its own dependencies, so that `run` works without Jupyter."""

import json
import re
import shlex
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from minmax import files, shipped
from minmax.engine.stepper import ENGINES
from minmax.errors import FAILED, UNFINISHED, UserError, resolve_name
from minmax.runs import estimates, records, summary
from minmax.runs.execute import execute_runs
from minmax.runs.scheduling import Options
from minmax.runs.seeds import parse_seeds
from minmax.runs.slurm import Slurm
from minmax.runs.spec import Run, plan_runs, remove_duplicate_runs


def train_runs(args: Namespace) -> int:
    """Handle `minmax run`."""
    overrides = _merge_assignments(args.set + ([] if args.steps is None else [("steps", args.steps)]))
    seeds = None if args.seeds is None else parse_seeds(" ".join(args.seeds))
    options = _create_options(args)
    runs = remove_duplicate_runs(plan_runs(args.experiment, " ".join(args.method or ()), seeds, overrides))
    if args.dry_run:
        print(estimates.format_dry_run(runs, args.out, options))
        return 0
    results = execute_runs(runs, args.out, options)
    print(summary.format_run_summary(runs, results, args.out))
    if any(run.user_variant for run in runs):
        _print_comparison(runs, results)
    if any(record["status"] == "crashed" for record in results):
        return FAILED
    return UNFINISHED if len(results) < len(runs) else 0


def _print_comparison(runs: list[Run], results: list[records.Record]) -> None:
    from minmax.claims.comparison import format_comparison

    groups = summary.group_results(runs, [record for record in results if record["status"] != "crashed"])
    if measured := {variant_name: group for (_, variant_name), group in groups.items()}:
        print(f"\n{format_comparison(runs[0].variant_key[0], measured)}")


def build_figures(args: Namespace) -> int:
    """Handle `minmax figures`."""
    from minmax.report import build

    return build.build_figures(
        scale=args.scale,
        output_directory=args.out,
        only=_split_names(args.only),
        runs_directory=args.runs,
        options=_create_options(args),
        shipped_only=args.shipped,
        parameters=_merge_assignments(args.param),
    )


def print_claims(args: Namespace) -> int:
    """Handle `minmax claims`."""
    from minmax.claims import ledger

    if not args.records.is_dir():
        raise UserError(f"{args.records} is not a directory. Name one that holds records, such as runs.")
    stored = list(records.load_records(args.records).values())
    results, counts = ledger.evaluate_claims(stored), ledger.count_outdated_records(stored)
    if args.json:
        entries = [asdict(claim) | {"records_of_other_code": counts[claim.id][0]} for claim in results]
        print(json.dumps(entries, indent=1))
    else:
        option = "" if args.records == shipped.RECORDS else f" --records {shlex.quote(str(args.records))}"
        print(ledger.format_claims(results, counts, f"minmax verify{option}"))
    return 0


def verify_records(args: Namespace) -> int:
    """Handle `minmax verify`."""
    from minmax.report import verify

    return verify.verify_records(args.records)


def build_report(args: Namespace) -> int:
    """Handle `minmax paper`."""
    from minmax.report import paper, readme

    if not shipped.IN_CHECKOUT:
        raise UserError("The report is built in a checkout of the repository: run `make paper` there.")
    report_data = readme.update_documents(shipped.ROOT / "README.md")
    files.write_atomically(paper.REPORT_PATH, paper.compile_report(report_data, shipped.RECORDS.parent))
    print(f"Wrote {paper.REPORT_PATH}")
    return 0


def _create_options(args: Namespace) -> Options:
    slurm_arguments = {"partition": args.partition, "minutes": args.time, "gpus": args.gpus}
    slurm_arguments = {name: value for name, value in slurm_arguments.items() if value is not None}
    if slurm_arguments and not args.slurm:
        raise UserError("--partition, --time and --gpus are for Slurm. Add --slurm, or leave them out.")
    if args.slurm and (args.minutes is not None or args.workers or args.device):
        raise UserError(
            "--minutes, --workers and --device are for local runs. With --slurm use --time and --gpus."
        )
    engine: Any = args.engine and resolve_name("engine", args.engine, ENGINES)
    slurm = Slurm(**slurm_arguments) if args.slurm else None
    return Options(
        args.device, args.workers, engine, args.seeds_at_once, args.minutes, args.checkpoint_seconds, slurm
    )


def _merge_assignments(assignments: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in assignments:
        if values.setdefault(name.lower().replace("-", "_"), value) != value:
            raise UserError(f"{name} is given twice, with different values. Give it once.")
    return values


def _split_names(arguments: list[str] | None) -> list[str] | None:
    return re.findall(r"[^,\s]+", " ".join(arguments or ())) or None
