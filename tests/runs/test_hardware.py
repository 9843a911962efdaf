"""The selection of workers and devices, on simulated GPUs and cgroups."""

import os

import pytest
import torch

from minmax import files
from minmax.errors import UserError
from minmax.runs import hardware, scheduling
from minmax.runs.scheduling import Options, select_devices

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install_gpus(monkeypatch, tmp_path):
    """Simulate the CUDA 13 build of PyTorch, on GPUs of the given compute capabilities."""

    def simulate_devices(*capabilities, driver=580):
        rows = [f"{i}, GPU {a}{b}, {a}.{b}, {driver}.54.03" for i, (a, b) in enumerate(capabilities)]
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver >= 580)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_ARCHITECTURES)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"GPU {index}")

    hardware.probe_gpus.cache_clear(), scheduling._print_once.cache_clear()
    yield simulate_devices
    hardware.probe_gpus.cache_clear()


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (13, 0)])
def test_supported_gpu_is_used(install_gpus, capability, capsys):
    install_gpus(capability)
    assert select_devices(Options()) == ["cuda:0"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "driver", "message"),
    [
        ((7, 0), 580, r"no kernels .* 7\.0.*torch==[\d.]+\+cu126"),
        ((3, 7), 580, "No current build"),
        ((8, 0), 550, r"needs NVIDIA driver 580, and GPU 80 has 550.*\+cu126"),
        ((8, 0), 470, "Update the driver"),
        ((12, 0), 570, "Update the driver"),
    ],
)
def test_unusable_gpu_is_explained(install_gpus, capsys, capability, driver, message):
    install_gpus(capability, driver=driver)
    assert select_devices(Options(workers=1)) == select_devices(Options(workers=1)) == ["cpu"]
    assert capsys.readouterr().err.count("Using only the CPU") == 1
    with pytest.raises(UserError, match=message):
        select_devices(Options("cuda"))


def test_only_usable_gpus_get_workers(install_gpus):
    install_gpus((6, 1), (8, 6))
    assert select_devices(Options(workers=2)) == ["cuda:1", "cuda:1"]
    with pytest.raises(UserError, match="no kernels for GPU 0"):
        select_devices(Options("cuda:0"))


@pytest.mark.parametrize(
    ("membership", "limits", "worker_count"),
    [
        ("0::/", {"memory.max": 6 * 2**30}, 3),
        ("0::/", {"memory.max": 2**30}, 1),
        ("0::/job/step", {"job/memory.max": 4 * 2**30, "job/step/memory.max": "max"}, 2),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": 4 * 2**30}, 2),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 8),
    ],
)
def test_workers_fit_cgroup_memory(monkeypatch, tmp_path, membership, limits, worker_count):
    for name, limit in (limits | {"cgroup": membership}).items():
        files.write_atomically(tmp_path / name, f"{limit}\n")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(scheduling, "count_cores", lambda: 64)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 2**12, "SC_PHYS_PAGES": 2**22}.get)
    assert len(select_devices(Options("cpu"))) == worker_count


def test_workers_fit_cgroup_cpu_quota(monkeypatch, tmp_path):
    hardware.count_cores()  # imports joblib
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    redirects, exists, open_file = {"/sys/fs/cgroup/cpu.max": tmp_path / "cpu.max"}, os.path.exists, open
    monkeypatch.setattr(os.path, "exists", lambda path: exists(redirects.get(path, path)))
    monkeypatch.setattr("builtins.open", lambda path, *a, **k: open_file(redirects.get(path, path), *a, **k))
    assert select_devices(Options("cpu")) == ["cpu"]
