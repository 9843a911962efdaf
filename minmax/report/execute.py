"""Execute notebooks with papermill, in kernels of this interpreter that never outlive the command."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import jupytext
import nbformat
import papermill
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient.exceptions import DeadKernelError

from minmax import files
from minmax.runs.fingerprint import PACKAGE

KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
PAPERMILL_OPTIONS = {"kernel_name": "python3", "language": "python", "progress_bar": False}
# The kernel's standard input reaches end-of-file when the command exits.
KERNEL_SCRIPT = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()
"""


class NotebookJob(NamedTuple):
    source: Path  # a jupytext percent file
    parameters: Mapping[str, Any]  # saved in the executed notebook
    environment: Mapping[str, str]  # not saved in it


class NotebookError(NamedTuple):
    exception_name: str
    message: str
    traceback: str


class Kernel(KernelManager):
    """A kernel that is reused for several notebooks, because importing PyTorch takes seconds."""

    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, "-P", "-c", KERNEL_SCRIPT, "-f", "{connection_file}"]
        argv += ["--HistoryManager.enabled=False", "--InteractiveShell.colors=nocolor"]
        return KernelSpec(argv=argv, **KERNELSPEC)

    def start_in(self, working_directory: Path, runtime_directory: Path) -> None:
        """Start the process. `runtime_directory` holds its sockets and an empty IPython profile."""
        self.transport, self.ip = "ipc", str(runtime_directory / "s")
        self.connection_file = str(runtime_directory / "kernel.json")
        self.client_class = "jupyter_client.asynchronous.AsyncKernelClient"
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")])),
            "IPYTHONDIR": str(runtime_directory),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            "OMP_NUM_THREADS": "1",
        }
        self.start_kernel(cwd=str(working_directory), env=environment, stdin=subprocess.PIPE)

    def client(self, **options: Any) -> Any:
        self.last_client = super().client(**options)
        return self.last_client

    def execute_job(self, job: NotebookJob) -> nbformat.NotebookNode:
        """Execute a notebook in an empty namespace, and return it with its outputs."""
        notebook = jupytext.reads(job.source.read_text(encoding="utf-8"), "py:percent")
        preamble = f"import os; os.environ.update({dict(job.environment)!r}); get_ipython().reset()"
        notebook.cells.insert(0, nbformat.v4.new_code_cell(preamble))
        try:
            executed = papermill.execute_notebook(
                notebook, None, dict(job.parameters), km=self, start_timeout=300, **PAPERMILL_OPTIONS
            )
        finally:
            with contextlib.suppress(AttributeError):
                self.last_client.stop_channels()  # papermill does so only for a kernel that it started
        return _normalize_notebook(executed.cells[1:])


def execute_notebooks(
    jobs: list[NotebookJob], directory: Path, kernel_count: int
) -> dict[str, NotebookError]:
    """Execute `jobs` in parallel in `directory`, save each there as NAME.ipynb, and return errors by name."""
    idle_kernels: SimpleQueue[Kernel] = SimpleQueue()
    kernel_died = threading.Event()

    def run_job(job: NotebookJob) -> NotebookError | None:
        if kernel_died.is_set():  # the remaining jobs would report the same dead kernel
            return None
        kernel = idle_kernels.get()
        try:
            executed = kernel.execute_job(job)
        except papermill.PapermillExecutionError as error:
            return NotebookError(error.ename, error.evalue, "\n".join(error.traceback))
        except (DeadKernelError, RuntimeError) as error:
            kernel_died.set()
            return NotebookError("DeadKernelError", str(error), f"Its kernel died: {error}")
        finally:
            idle_kernels.put(kernel)
        files.write_atomically(directory / f"{job.source.stem}.ipynb", nbformat.writes(executed) + "\n")
        return None

    # The path of a Unix socket is limited to about 100 bytes.
    socket_root = None if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    kernel_count = max(1, min(kernel_count, len(jobs)))
    with contextlib.ExitStack() as stack:
        executor = stack.enter_context(ThreadPoolExecutor(kernel_count))
        for _ in range(kernel_count):
            kernel, runtime_directory = Kernel(), tempfile.TemporaryDirectory(dir=socket_root)
            kernel.start_in(directory, Path(stack.enter_context(runtime_directory)))
            stack.callback(kernel.shutdown_kernel, now=True)
            idle_kernels.put(kernel)
        errors = list(executor.map(run_job, jobs))
    return {job.source.stem: error for job, error in zip(jobs, errors, strict=True) if error}


def _normalize_notebook(cells: list[nbformat.NotebookNode]) -> nbformat.NotebookNode:
    """Remove what differs between executions: timings, random ids and the kernel's execution counter."""
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
        cell.metadata = {"tags": tags} if (tags := cell.metadata.get("tags")) else {}
    for count, cell in enumerate((cell for cell in cells if cell.cell_type == "code"), 1):
        cell.execution_count = count
        outputs: list[nbformat.NotebookNode] = []
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = count
            if output.get("name") == "stderr":  # warnings contain paths
                print(output.text, end="", file=sys.stderr)
            elif output.get("name") == "stdout" and outputs and outputs[-1].get("name") == "stdout":
                outputs[-1].text += output.text  # the kernel splits a stream on a timer
            else:
                outputs.append(output)
        cell.outputs = outputs
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNELSPEC})
