"""`minmax figures`: validate, train, execute the notebooks, and only then publish the results."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minmax import files, shipped
from minmax.claims.selection import select_suite_records
from minmax.errors import FAILED, UNFINISHED, UserError, resolve_name
from minmax.experiments.data import MissingData
from minmax.experiments.suites import list_suite_variants
from minmax.locks import hold_lock
from minmax.report import publish
from minmax.report.parameters import (
    COMMON_DEFAULTS,
    NOTEBOOKS,
    Parameters,
    find_changed_parameters,
    resolve_parameters,
)
from minmax.report.staging import NotebookInputs, stage_notebooks
from minmax.report.verify import compare_with_shipped
from minmax.runs import records
from minmax.runs.estimates import format_dry_run
from minmax.runs.execute import execute_runs
from minmax.runs.records import Record
from minmax.runs.scales import ENGINE, SCALES, plan_suite
from minmax.runs.scheduling import Options, select_devices
from minmax.runs.spec import Run

NOT_RERUN = "drawn from shipped records, not rerun here"
FATAL_EXCEPTIONS = ("UserError", "MissingData", "DeadKernelError")


def build_figures(
    scale: str | None = None,
    output_directory: Path | None = None,
    only: list[str] | None = None,
    runs_directory: Path = Path("runs"),
    options: Options | None = None,
    shipped_only: bool = False,
    parameters: Mapping[str, Any] | None = None,
) -> int:
    """Train the runs that the notebooks need, execute the notebooks, and publish their files.

    The arguments are the options of `minmax figures`, which cli/parser.py describes: `shipped_only` is
    --shipped, and `parameters` holds the values of --param. The result is the exit status.
    """
    options = options or Options()
    # The default depends on the machine's usable GPUs, and not on --device.
    scale = scale or ("full" if shipped_only or select_devices(Options())[0] != "cpu" else "quick")
    scale = resolve_name("scale", scale, SCALES)
    if shipped_only and scale != "full":
        raise UserError(f"The shipped records have no {scale} scale. Leave out either --shipped or --scale.")
    requested = {resolve_name("notebook", name, NOTEBOOKS) for name in only or NOTEBOOKS}
    values = resolve_parameters([name for name in NOTEBOOKS if name in requested], parameters or {})
    changes = {name: changed for name in values if (changed := find_changed_parameters(name, values[name]))}

    kind = "custom" if changes and scale != "tiny" else scale
    runs_directory = runs_directory.expanduser()
    default_directories = {"full": publish.FIGURES, "tiny": runs_directory / "tiny-figures"}
    output_directory = output_directory or default_directories.get(kind, publish.FIGURES / kind)
    output_directory = output_directory.expanduser()
    publish.validate_output_directory(output_directory, kind)
    if not shipped_only:
        publish.validate_runs_directory(runs_directory, output_directory)
    files.require_writable(output_directory)

    build = Build(scale, output_directory, values, changes, shipped_only)
    plans = build.plan_runs()
    trained = build.train_runs(plans, runs_directory, options) if plans else []
    file_names = build.draw_and_publish()

    if trained and not changes:
        print(compare_with_shipped(trained, build.shipped_records))
    for name, changed in changes.items():
        assignments = ", ".join(f"{key} = {value}" for key, value in changed.items())
        print(f"{name}: changed parameters, which decide no claim: {assignments}.")
    for name, remark in build.remarks.items():
        print(f"{name}: {remark}")
    print(_format_summary(file_names, output_directory, {r["experiment"] for r in build.new_records}))
    if file_names and scale != "full":
        print(f"This is the {scale} scale. For the papers' settings, run: make figures SCALE=full")
    return FAILED if file_names is None else build.exit_status


def _load_shipped_records() -> list[Record]:
    return list(records.load_records(shipped.RECORDS).values())


@dataclass
class Build:
    """The state of one `minmax figures` command. Each dict is keyed by notebook."""

    scale: str
    output_directory: Path
    parameters: dict[str, Parameters]  # of the requested notebooks
    changes: dict[str, Parameters]
    shipped_only: bool
    shipped_records: list[Record] = field(default_factory=_load_shipped_records)  # at the start
    inputs: dict[str, NotebookInputs] = field(default_factory=dict)  # of the notebooks that can be drawn
    remarks: dict[str, str] = field(default_factory=dict)
    publishable: set[str] = field(default_factory=set)  # trained in full under the protocol, with no crash
    new_records: list[Record] = field(default_factory=list)  # those of the publishable notebooks
    exit_status: int = 0

    def plan_runs(self) -> dict[str, list[Run]]:
        """Return the runs of each notebook that does not use the shipped records. Bad input raises here."""
        plans = {}
        for name in self.parameters:
            if self.shipped_only:
                if not self._use_shipped_records(name):
                    self.remarks[name] = "not run: no records of it are shipped."
                continue
            try:
                plans[name] = plan_suite(self.scale, name)
            except MissingData as error:
                if self.scale == "full":
                    raise
                self.remarks[name] = f"not rerun. {error}"
                if self._use_shipped_records(name, NOT_RERUN):
                    self.remarks[name] += " Its figures are drawn from shipped records, and say so."

        changed_inputs = {name: self._create_inputs(name, self.scale) for name in plans} | self.inputs
        changed_inputs = {name: inputs for name, inputs in changed_inputs.items() if name in self.changes}
        for name, runs in _collect_requests(changed_inputs).items():
            if name in plans:
                plans[name] = _remove_duplicates(runs)
            elif runs:
                raise UserError(f"These parameters of {name} need {len(runs)} new runs. Leave out --shipped.")
        return plans

    def train_runs(self, plans: dict[str, list[Run]], directory: Path, options: Options) -> list[Record]:
        """Train the runs of all `plans` in parallel, in `directory`, and return their records."""
        runs = _remove_duplicates(run for plan in plans.values() for run in plan)  # suites share runs
        overwrites_results = publish.holds_results(self.output_directory)
        if overwrites_results and (custom_run := next((run for run in runs if not run.is_protocol), None)):
            raise UserError(
                f"{self.output_directory} is reserved for results under the protocol, and "
                f"{custom_run.experiment} would use {custom_run.source}. Choose another directory with --out."
            )
        if self.scale == "full":
            print(format_dry_run(runs, directory, options, list_variants=False), file=sys.stderr)
        trained = execute_runs(runs, directory, replace(options, engine=options.engine or ENGINE[self.scale]))
        records_by_id = {record["id"]: record for record in trained}

        for name, plan in plans.items():
            results = [records_by_id[run.run_id] for run in plan if run.run_id in records_by_id]
            crashes = [record for record in results if record["status"] == "crashed"]
            if len(results) < len(plan):
                self.remarks[name] = (
                    f"not drawn: training stopped with {len(results)} of {len(plan)} runs done. "
                    "The same command resumes it."
                )
                continue
            is_drawn = not crashes or (len(crashes) < len(plan) and not overwrites_results)
            if crashes:
                self.remarks[name] = (
                    f"{'drawn' if is_drawn else 'not drawn'}: {len(crashes)} of {len(plan)} runs "
                    f"crashed ({crashes[0]['error']}). See {records.get_record_path(directory, crashes[0])}. "
                    "The same command retries them."
                )
            elif self.scale == "full" and not self.changes and all(run.is_protocol for run in plan):
                self.publishable.add(name)
            if is_drawn:
                self.inputs[name] = replace(self._create_inputs(name, self.scale), trained_records=results)

        publishable_ids = {run.run_id for name in self.publishable for run in plans[name]}
        self.new_records = [record for record in trained if record["id"] in publishable_ids]
        if any(record["status"] == "crashed" for record in trained):
            self.exit_status = FAILED
        elif len(trained) < len(runs):
            self.exit_status = UNFINISHED
        return trained

    def draw_and_publish(self) -> list[str] | None:
        """Return the names of the figures, tables and notebooks written, or None if a notebook failed.

        The notebooks execute without the lock. If another build changes their records meanwhile, they execute
        again, so that the published figures always show the published records.
        """
        directory = self.output_directory / "records"
        drawn_inputs: dict[str, NotebookInputs] | None = None
        outputs: dict[str, bytes] | None = {}
        while outputs is not None:
            with hold_lock(self.output_directory / ".lock", "the output directory"):
                stored = records.read_all_records(directory) if self.new_records else {}
                replaced_files = publish.find_replaced_files(stored, self.new_records, directory)
                obsolete_files = {file for group in replaced_files.values() for file in group}
                inputs = self._select_inputs([stored[file] for file in stored if file not in obsolete_files])
                if inputs == drawn_inputs:
                    contents = {
                        records.get_record_path(directory, record): records.encode_record(record)
                        for record in self.new_records
                    }
                    contents |= {self.output_directory / name: content for name, content in outputs.items()}
                    publish.publish_files(contents, replaced_files)
                    return list(outputs)
            drawn_inputs, outputs = inputs, _draw_notebooks(inputs)
        return None

    def _create_inputs(self, name: str, scale: str, source: list[Record] | None = None) -> NotebookInputs:
        """Create a notebook's inputs, with `source` as the shipped records if it is given."""
        # A notebook that was not requested gets its defaults, even if its parameter cell was edited.
        dpi = next(iter(self.parameters.values()))["dpi"]
        parameters = self.parameters.get(name, NOTEBOOKS[name] | COMMON_DEFAULTS | {"dpi": dpi})
        source = self.shipped_records if source is None else source
        return NotebookInputs(parameters | {"scale": scale}, select_suite_records(source, name))

    def _use_shipped_records(self, name: str, note: str = "") -> bool:
        """Draw a notebook from the shipped records, and return whether it has any."""
        inputs = self._create_inputs(name, "shipped")
        if inputs.shipped_records:
            self.inputs[name] = replace(inputs, note=note)
        return name in self.inputs

    def _select_inputs(self, retained_records: list[Record]) -> dict[str, NotebookInputs]:
        """Return the inputs of each notebook that was requested, or that the new records make stale."""
        if self.shipped_only:
            current_records = _load_shipped_records()
            return {name: self._create_inputs(name, "shipped", current_records) for name in self.inputs}
        merged = list({record["checksum"]: record for record in retained_records + self.new_records}.values())
        retrained_variants = {(record["experiment"], record["method"]) for record in self.new_records}
        selected = {}
        for name in NOTEBOOKS:
            shows_new_records = retrained_variants.intersection(list_suite_variants(name))
            is_stale = shows_new_records and (self.output_directory / f"{name}.ipynb").exists()
            if name in self.publishable or (is_stale and name not in self.inputs):
                selected[name] = self._create_inputs(name, "shipped", merged)
            elif name in self.inputs:
                selected[name] = self.inputs[name]
        return selected


def _remove_duplicates(runs: Iterable[Run]) -> list[Run]:
    return list({run.run_id: run for run in runs}.values())


def _collect_requests(inputs: dict[str, NotebookInputs]) -> dict[str, list[Run]]:
    """Execute notebooks without training, to validate their parameters and list the runs that they need."""
    if not inputs:
        return {}
    print(f"Checking the parameters of {', '.join(inputs)}", file=sys.stderr)
    _, errors, missing_runs = stage_notebooks(inputs)
    for name, error in errors.items():
        # After a request the analysis gets the shipped runs, whose shapes need not match the parameters.
        if name not in missing_runs or error.exception_name in FATAL_EXCEPTIONS:
            raise UserError(f"{name} fails with these parameters. {error.exception_name}: {error.message}")
    return {name: missing_runs.get(name, []) for name in inputs}


def _draw_notebooks(inputs: dict[str, NotebookInputs]) -> dict[str, bytes] | None:
    """Return the contents of the files that the notebooks write, by name, or None if one failed."""
    if not inputs:
        return {}
    print(f"Executing {', '.join(inputs)}", file=sys.stderr)
    contents, errors, missing_runs = stage_notebooks(inputs)
    messages = {name: error.traceback for name, error in errors.items()}
    for name, runs in missing_runs.items():
        messages[name] = (
            f"It requests runs that the build did not plan, such as {runs[0]}. "
            "Change settings in its parameter cell, or execute it in Jupyter."
        )
    for name, message in messages.items():
        print(f"The notebook {name} failed.\n{message}", file=sys.stderr)
    return None if messages else contents


def _format_summary(file_names: list[str] | None, directory: Path, experiments: Iterable[str]) -> str:
    if not file_names:
        return f"Nothing in {directory} was changed."
    kinds = {"pdf": "figures (.pdf, .png)", "csv": "tables (.csv, .md, .tex)", "ipynb": "notebooks (.ipynb)"}
    paths = [Path(name) for name in file_names]
    stems = {kind: [p.stem for p in paths if p.suffix == f".{suffix}"] for suffix, kind in kinds.items()}
    stems["records (records/)"] = list(experiments)
    lines = (f"  {kind}: {', '.join(sorted(group))}" for kind, group in stems.items() if group)
    return "\n".join([f"Wrote to {directory}:", *lines])
