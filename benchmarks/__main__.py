"""python -m benchmarks [NAME ...] [--full]"""

import argparse
import os
import tempfile
from functools import partial

import torch

from benchmarks import eigen, gpu, small, solver, trainer, training
from benchmarks.implementation import DEVICE
from minmax.errors import UserError, resolve_name
from minmax.runs import records

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("names", nargs="*", help="default: all")
parser.add_argument(
    "--full", action="store_true", help="20 seeds at the papers' length, for mixture and mnist"
)
args = parser.parse_args()
cache_directory = tempfile.TemporaryDirectory()  # empty, so that an uncached compilation can be timed
os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory.name

environment = records.describe_environment(torch.device(DEVICE))
print("{hardware}, {threads} threads, torch {torch}".format(**environment))
print("Times in ms are per seed and iteration with all cores in use: median (min to max).")

benchmarks = {name: partial(training.compare_implementations, name, args.full) for name in training.WORKLOADS}
benchmarks |= {
    "scaling": training.measure_scaling,
    "toys": small.time_first_calls,
    "scorer": small.time_inception_score,
}
benchmarks |= {"solve": solver.main, "trainer": trainer.main, "eigen": eigen.main}
try:
    requested_names = [
        resolve_name("benchmark", name, benchmarks) for name in " ".join(args.names).replace(",", " ").split()
    ]
except UserError as error:
    parser.error(str(error))
names = requested_names or list(benchmarks)
if DEVICE == "cuda":
    gpu.compare_implementations([name for name in names if name in gpu.ROUND_SIZES])
    names = [name for name in names if name not in training.WORKLOADS]
for name in names:
    try:
        benchmarks[name]()
    except UserError as error:
        print(f"  {name} was not timed. {error}")
