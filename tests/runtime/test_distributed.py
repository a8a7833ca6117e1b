"""Two processes, joined by gloo on loopback, train with DDP and run a tensor-parallel MLP."""

import copy
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.nn.parallel import DistributedDataParallel

from tests.comparing import same, same_grads
from tests.runtime.custom_ops import MIX, Block

RANKS = 2


class TwoBuckets(Block):
    """Its table fills a bucket of gradients, so Dynamo splits it into two graphs, as it does with a large model."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(1 << 17, 2))

    def forward(self, x):
        return super().forward(x) * self.table[0]


def train_with_ddp(rank, target):
    reference = TwoBuckets().to(target.device)
    model = DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=1)
    compiled = target.compile(model, split_ops=MIX)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference)]
    for _ in range(5):
        batches = torch.randn(RANKS, 3, 4, device=target.device)
        compiled(batches[rank]).square().mean().backward()
        reference(batches).square().mean().backward()
        same_grads(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def run_tensor_parallel_mlp(rank, target):
    def sharded(x, up, down):
        x = x + collectives.all_reduce(F.gelu(x @ up) @ down, "sum", dist.group.WORLD)
        partial = F.gelu(x @ up) @ down
        dist.all_reduce(partial)
        return x + partial

    def whole(x, up, down):
        for _ in range(2):
            x = x + F.gelu(x @ up) @ down
        return x

    up, down = torch.randn(8, 16, device=target.device) / 4, torch.randn(16, 8, device=target.device) / 4
    shards = up.chunk(RANKS, 1)[rank].contiguous(), down.chunk(RANKS, 0)[rank].contiguous()
    inputs = torch.randn(5, 3, 8, device=target.device)
    compiled = target.compile(sharded, fullgraph=True)
    same([compiled(x, *shards) for x in inputs], [whole(x, up, down) for x in inputs])

    (plan,) = target.explain(sharded)(inputs[0], *shards).plans
    assert sum(partition.capturable for partition in plan.partitions) == 3


def run_rank(rank, program, target, rendezvous):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=3), RANKS, rank)
    try:
        target = type(target)(target.name)  # counts from this process's start
        program(rank, target)
        target.assert_replayed()
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("program", [train_with_ddp, run_tensor_parallel_mlp])
def test_two_processes_match_eager(target, program, tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(run_rank, (program, target, (tmp_path / "rendezvous").as_uri()), RANKS)
