"""The cores, memory and GPUs that this process can use."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch

CGROUP_ROOT, CGROUP_MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # by major version of CUDA
CUDA_12_CAPABILITIES = range(5, 10)  # the major compute capabilities in PyTorch's CUDA 12.6 build


def count_cores() -> int:
    """Count the cores that this process may use, under its CPU affinity and its container's CPU quota."""
    import joblib  # which workers do not need

    return joblib.cpu_count()


def get_memory_bytes() -> int:
    """Return the physical memory, or the lowest limit of this process's cgroup and its ancestors."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    memberships = CGROUP_MEMBERSHIPS.read_text() if CGROUP_MEMBERSHIPS.exists() else ""
    # The controller is empty in cgroup version 2.
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", memberships, re.MULTILINE):
        for ancestor in Path(group), *Path(group).parents:
            file = (
                CGROUP_ROOT
                / controller
                / ancestor
                / ("memory.limit_in_bytes" if controller else "memory.max")
            )
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
                limits.append(int(limit))
    return min(limits)


@cache
def probe_gpus() -> dict[str, str]:
    """Return each GPU's device name, with the reason why PyTorch cannot use it, or "" if it can.

    The probe launches no kernel, since a CUDA context would take memory, or an exclusive GPU, from a worker.
    """
    if not torch.cuda.is_available():
        return _find_outdated_drivers()
    return {f"cuda:{index}": _describe_missing_kernels(index) for index in range(torch.cuda.device_count())}


def _describe_missing_kernels(index: int) -> str:
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not architectures:  # ROCm
        return ""
    major, minor = torch.cuda.get_device_capability(index)
    for kind, built_major, built_minor in architectures:
        # Machine code ("sm") runs within its major version. PTX ("compute") also runs on later ones.
        is_same_family = kind == "compute" or int(built_major) == major
        if is_same_family and (int(built_major), int(built_minor)) <= (major, minor):
            return ""
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(index)} "
        f"(compute capability {major}.{minor}). {_suggest_build(major)}"
    )


def _find_outdated_drivers() -> dict[str, str]:
    """Query nvidia-smi, since PyTorch reports no device if the driver is older than its CUDA version."""
    required_version = MIN_DRIVER_VERSIONS.get(int((torch.version.cuda or "0").partition(".")[0]))
    if not required_version or not shutil.which("nvidia-smi"):
        return {}
    command = ["nvidia-smi", "--query-gpu=index,name,compute_cap,driver_version", "--format=csv,noheader"]
    output, problems = subprocess.run(command, capture_output=True, text=True).stdout, {}
    for index, name, major, driver in re.findall(r"^(\d+), (.*), (\d+)\.\d+, (\d+)", output, re.MULTILINE):
        if int(driver) < required_version:
            problem = (
                f"torch {torch.__version__} needs NVIDIA driver {required_version}, and {name} has {driver}."
            )
            is_cuda_12_usable = int(major) in CUDA_12_CAPABILITIES and int(driver) >= MIN_DRIVER_VERSIONS[12]
            hint = _suggest_build(int(major)) if is_cuda_12_usable else "Update the driver."
            problems[f"cuda:{index}"] = f"{problem} {hint}"
    return problems


def _suggest_build(major_capability: int) -> str:
    if major_capability < CUDA_12_CAPABILITIES.start:
        return "No current build of PyTorch supports that GPU."
    if major_capability not in CUDA_12_CAPABILITIES:
        return "Install the latest CUDA build of torch and torchvision."
    return (
        f"Install the CUDA 12.6 build, torch=={torch.__version__.partition('+')[0]}+cu126, "
        "and its torchvision from PyTorch's own package index."
    )
