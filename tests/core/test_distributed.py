"""Two gloo ranks on the loopback interface, against one process on the joined batch.

This file is also the program of each rank. One pair of processes runs every case.
"""

import os
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import minmax
from minmax import CESP, GDA, OMD, AcceptReject, Adam, Extragradient, Lanczos, Trainer, Unrolled

OUTLIER = 4.0
BATCHES = torch.randn(4, 8, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
BATCHES[0, 0, 0] = BATCHES[1, -1, 0] = OUTLIER  # on rank 0, then on rank 1, then on neither
METHODS = {
    "gda": GDA(0.05, rule=Adam(), k=2, simultaneous=False, first_player="y"),
    "omd": OMD(0.05, rule=Adam()),
    "extragradient": Extragradient(0.05),
    "unrolled": Unrolled(0.05, k=2),
    "cesp": CESP(0.05, solver=Lanczos(products=5)),
    "recommended": minmax.recommended(10),
    "accept-reject": AcceptReject(0.05, rule=Adam(), compare="accepted"),
    "response": AcceptReject(0.05),
    "gaussian": AcceptReject(0.05, sigma=0.05),
}
CASES = [(name, "plain") for name in METHODS]
CASES += [(name, "optimizers") for name in METHODS if name != "unrolled"]
CASES += [("cesp", option) for option in ("accumulate", "process_group", "find_unused_parameters")]
CASES += [("gda", "static_graph"), ("response", "noise"), ("gda", "batch_norm")]


class Discriminator(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        self.rare = nn.Parameter(torch.ones(()))
        self.unused = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        is_rare = inputs[:, :1] == OUTLIER
        return super().forward(inputs) + (is_rare * self.rare.square() if is_rare.any() else 0)


def train_networks(name, option, rank=None):
    """Train as `rank`, or on the joined batch. Return the metrics and the state of the networks."""
    torch.manual_seed(rank or 0)  # the weights and the seed of rank 0 must be used
    G = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2) if option == "batch_norm" else nn.Tanh())
    players = modules = [G.double(), Discriminator().double()]
    method, options = METHODS[name], {"max_grad_norm": 0.5}
    if option == "optimizers":
        method = replace(method, lr=None, rule=minmax.SGD())
        options["optimizers"] = [torch.optim.AdamW(m.parameters(), 0.05, weight_decay=0.1) for m in modules]
    if rank is not None and option == "process_group":
        options["process_group"] = dist.group.WORLD
    elif rank is not None:
        settings = {option: True} if option in ("find_unused_parameters", "static_graph") else {}
        players = [DistributedDataParallel(module, **settings) for module in modules]

    def compute_value(G, D, real):
        fake, logits = G(torch.randn_like(real) if option == "noise" else real.flip(1)), D(real)
        return -(F.softplus(-logits).mean() + F.softplus(D(fake)).mean()), {"d_real": logits.mean()}

    # Each rank has its own noise, which one process reproduces with a micro-batch for each.
    accumulate = option == ("noise" if rank is None else "accumulate")
    trainer = Trainer(*players, compute_value, method, accumulate=accumulate, **options)
    batches = [batch if rank is None else batch.chunk(2)[rank] for batch in BATCHES]
    infos = [trainer.step(batch.chunk(2) if accumulate else batch) for batch in batches]
    assert all(getattr(player, "require_backward_grad_sync", True) for player in players)
    return infos, [module.state_dict() for module in modules]


def run_rank(rank, directory):
    store, timeout = (directory / "store").as_uri(), timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    torch.save({case: train_networks(*case, rank) for case in CASES}, directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    directory, environment = tmp_path_factory.mktemp("ranks"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([sys.executable, __file__, rank, directory], env=environment) for rank in "01"
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize(("name", "option"), CASES)
def test_two_ranks_equal_one_process(results_by_rank, name, option):
    first, second = (results[name, option] for results in results_by_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    if option != "batch_norm":  # it normalizes each rank's batch separately
        torch.testing.assert_close(first, train_networks(name, option))


def test_cases_include_a_rejection(results_by_rank):
    assert not all(info["accepted"] for info in results_by_rank[0]["accept-reject", "optimizers"][0])


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
