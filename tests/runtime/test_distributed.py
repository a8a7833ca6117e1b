"""Two processes, joined by gloo on loopback, train with DDP and FSDP2, and run a tensor-parallel MLP."""

import copy
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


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


def train_with_fsdp(rank, target):
    """Each block's weights are gathered into storage that is freed after its forward, and again after its backward."""
    ranks, blocks = dist.get_world_size(), [Residual() for _ in range(3)]
    reference = nn.Sequential(*blocks).to(target.device)
    model, mesh = copy.deepcopy(reference), init_device_mesh(target.device, (ranks,))
    for block in model:
        block.compile(backend="fxpasses", options=target.options(options={"templates": ["aten"]}))
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01) for m in (model, reference)]
    counts, clutter = [], []
    for step in range(20):
        batches = torch.randn(ranks, 3, 8, device=target.device)
        for m, x, optimizer in zip((model, reference), (batches[rank], batches), optimizers):
            m(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        clutter += [torch.empty(size, device=target.device) for size in (8, 16, 128)]  # so that no address comes again
        same([p.full_tensor() for p in model.parameters()], list(reference.parameters()), f"step {step}", atol=1e-4)
        counts.append((target.count("captures"), target.count("uncaptured_runs")))
    assert counts[-1] == counts[12], counts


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


def run_rank(rank, program, target, rendezvous, ranks=RANKS, transport="gloo"):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(transport, rendezvous, timedelta(minutes=3), ranks, rank)
    try:
        target = type(target)(target.name)  # counts from this process's start
        program(rank, target)
        target.assert_replayed()
    finally:
        dist.destroy_process_group()


@pytest.fixture
def rendezvous(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    for transport in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{transport}_SOCKET_IFNAME", loopback)
    return (tmp_path / "rendezvous").as_uri()


@pytest.mark.slow
@pytest.mark.parametrize("program", [train_with_ddp, run_tensor_parallel_mlp])
def test_two_processes_match_eager(target, program, rendezvous):
    torch.multiprocessing.spawn(run_rank, (program, target, rendezvous), RANKS)


@pytest.mark.slow
def test_fsdp_matches_eager_and_settles(kernel_target, rendezvous):
    ranks, transport = (1, "nccl") if kernel_target.device == "cuda" else (RANKS, "gloo")
    torch.multiprocessing.spawn(run_rank, (train_with_fsdp, kernel_target, rendezvous, ranks, transport), ranks)
