import os
import signal
import subprocess
import sys

import pytest
import torch

from minmax import cli
from minmax.experiments import data
from minmax.experiments.data import MissingData

REAL_DATA_DIRECTORY = str(data.get_data_directory())
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # as in the workers, whose results some tests compare bitwise
torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False


@pytest.fixture(autouse=True, scope="session")
def isolate_from_data_and_network(tmp_path_factory):
    """Give every test an empty data directory, and forbid downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINMAX_DATA", str(tmp_path_factory.mktemp("no-data")))
        patch.setenv("MINMAX_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture
def load_or_skip(monkeypatch, tmp_path):
    """Call a loader on the user's data directory, and skip the test if its data is missing."""
    monkeypatch.setenv("MINMAX_DATA", REAL_DATA_DIRECTORY)
    monkeypatch.setattr(data, "get_cache_directory", lambda: tmp_path)

    def call_loader(loader):
        try:
            return loader()
        except MissingData as error:
            pytest.skip(str(error))

    return call_loader


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """Run the command in this process and in `tmp_path`, and return its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call_main(*argv):
        try:
            status = cli.main(argv)
        except SystemExit as error:
            status = error.code
        return status, "".join(capsys.readouterr())

    return call_main


@pytest.fixture
def spawn_command():
    """Start the command in a subprocess."""
    processes = []
    # A shell's background job ignores Ctrl-C, and the command would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def start_process(*argv, env=None):
        command = [sys.executable, "-m", "minmax", *map(str, argv)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | (env or {}), **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()
