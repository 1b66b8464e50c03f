"""Two processes over gloo on the loopback interface, against one process on the joined batch."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.oracle import assert_same, error, random_batch, random_layer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tidnorm

# How many of six sequences the first rank gets; in the last two steps the balanced layers are frozen.
SPLITS = [2, 0, 6, 5, 1, 3]


class Net(nn.Module):
    def __init__(self, kind, sync):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(8, 8, bias=False)
        self.norms = nn.ModuleList(random_layer(kind, 8, seed, sync=sync) for seed in range(2))
        self.norms[0].num_batches_tracked.zero_()
        if kind == "balanced":
            for norm in self.norms:
                norm.schedule(8)

    def forward(self, x, mask):
        return self.norms[1](self.linear(self.norms[0](x, mask).tanh()), mask)


def check_against_one_process(kind, wrap, forwards=1):
    rank, alone, shared = dist.get_rank(), Net(kind, False), Net(kind, True)
    wrapped = wrap(shared)
    for index, split in enumerate(SPLITS):
        own = slice(0, split) if rank == 0 else slice(split, None)
        alone.zero_grad()
        shared.zero_grad()
        whole = part = 0
        inputs = []
        for extra in range(forwards):
            x, mask, dy = random_batch((6, 7, 8), index + 100 * extra)
            mask[5] = False  # With a split of 5, one rank has padding only.
            local = x[own].clone().requires_grad_()
            expected, y = alone(x.requires_grad_(), mask), wrapped(local, mask[own])
            torch.testing.assert_close(y, expected[own], rtol=1e-4, atol=1e-5)
            whole += (expected * dy)[mask].sum() / mask.sum()
            part += (y * dy[own])[mask[own]].sum() / mask.sum() * 2  # The wrappers average over ranks.
            inputs.append((x, local))
        (whole + tidnorm.penalty(alone)).backward()
        (part + tidnorm.penalty(shared)).backward()
        for x, local in inputs:
            torch.testing.assert_close(local.grad / 2, x.grad[own], rtol=1e-4, atol=1e-5)
        for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
            grad = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            assert error(grad, theirs.grad) < 1e-4
        assert_same(dict(shared.named_buffers()), dict(alone.named_buffers()))


def check_collectives_stop_at_the_freeze():
    net, calls, all_reduce = Net("balanced", True), [], dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: (calls.append(1), all_reduce(*args, **kwargs))
    counts = []
    for index in range(6):
        net(*random_batch((6, 7, 8), index)[:2]).square().sum().backward()
        counts.append(len(calls))
    dist.all_reduce = all_reduce
    assert counts == [4, 8, 12, 16, 16, 16]


def check_recalibrate_pools_uneven_ranks():
    x, mask, _ = random_batch((6, 7, 8))
    layer = copy.deepcopy(random_layer("bn", 8, sync=dist.new_group([0, 1])))
    tidnorm.recalibrate(layer, [(x[:2], mask[:2]), (x[2:], mask[2:])] if dist.get_rank() else [])
    assert error(layer.running_var, x[mask].double().var(0, correction=0)) < 1e-6


def shard(net):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(net.norms[1], mesh=mesh)
    return fully_shard(net, mesh=mesh)


def compile_under_ddp(net):
    return DistributedDataParallel(torch.compile(net, backend="aot_eager", fullgraph=True))


def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), 2, rank)
    with pytest.raises(tidnorm.TidnormError, match="sync is not set"):
        tidnorm.MaskedBatchNorm(8)(torch.randn(4, 8))
    for kind in ("bn", "rbn", "balanced", "unscheduled"):
        check_against_one_process(kind, DistributedDataParallel)
    check_against_one_process("balanced", DistributedDataParallel, forwards=2)
    check_against_one_process(
        "bn", lambda net: DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(net))
    )
    check_against_one_process("balanced", shard)
    check_against_one_process("balanced", compile_under_ddp)
    check_collectives_stop_at_the_freeze()
    check_recalibrate_pools_uneven_ranks()
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_processes_equal_one(tmp_path):
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"], env=env)
        for rank in (0, 1)
    ]
    assert [process.wait() for process in ranks] == [0, 0]


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
