"""Time the import, the toy problems and the Inception score."""

import subprocess
import sys
import time
from statistics import median

import torch

from minmax.experiments import data, inception

TOY_IMPORTS = "import minmax; from minmax.experiments import cesp_toy, toys"
CASES = {
    "minmax.solve, after torch": ("import torch", "import minmax; minmax.solve"),
    "import minmax": ("import sys", "import minmax"),
    "solve, GDA on F3, 400 steps": (TOY_IMPORTS, "minmax.solve(toys.f3, 5.5, 5.5, minmax.GDA(0.05), 400)"),
    "solve, CESP, 400 steps": (TOY_IMPORTS, "minmax.solve(cesp_toy.f, -3, -1, minmax.CESP(0.01), 400)"),
    "solve, accept/reject on F1": (TOY_IMPORTS, "minmax.solve(toys.f1, 5.5, 5.5, toys.STATED, 400)"),
    "basins, GDA, 200 × 200 × 5,000": (TOY_IMPORTS, "cesp_toy.compute_basins(minmax.GDA(0.01), 200, 5000)"),
    "basins, CESP, 200 × 200 × 5,000": (TOY_IMPORTS, "cesp_toy.compute_basins(minmax.CESP(0.01), 200, 5000)"),
}


def time_first_calls() -> None:
    print("\nFirst call in a fresh process, median of 3")
    for name, (imports, statement) in CASES.items():
        code = f"import time; {imports}; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
        print(f"  {name:34}{median(times):7.3f} s ({min(times):.3f} to {max(times):.3f})", flush=True)


def time_inception_score() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = data.load_cifar10().rows[:200].to(device).permute(0, 3, 1, 2) / 255
    inception.compute_score(lambda i, j: images[i:j], 10, 10)
    start_time = time.perf_counter()
    inception.compute_score(lambda i, j: images[i:j], len(images), 100)
    print(f"\nInception score: {len(images) / (time.perf_counter() - start_time):.0f} images a second")
