"""Converted models in two processes over gloo on the loopback interface, against one on the joined batch."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from support.conversion import assert_same, state_of, train
from support.families import FAMILIES, HandWritten
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tidnorm


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.blocks if isinstance(model, HandWritten) else model.bert.encoder.layer:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(model, family, wrap):
    alone = tidnorm.convert(copy.deepcopy(model), "bn", sync=False)
    wrapped = wrap(tidnorm.convert(model, "bn", sync=True))
    batch = family.batch((6, 6, 6, 2, 4))
    part = {name: tensor[:2] if dist.get_rank() == 0 else tensor[2:] for name, tensor in batch.items()}
    family.real_output(alone(**batch), batch).square().sum().backward()
    (2 * family.real_output(wrapped(**part), part).square().sum()).backward()
    state = {name: getattr(value, "full_tensor", value.clone)() for name, value in state_of(model).items()}
    assert_same(state, state_of(alone), 1e-3)


def main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    for wrap in (DistributedDataParallel, shard):
        for name in ("bert", "hand_written"):
            check(FAMILIES[name].build(), FAMILIES[name], wrap)
    model = train(tidnorm.convert(FAMILIES["bert"].build(), total_steps=10, sync=True), FAMILIES["bert"], 1)
    tidnorm.save(model, f"{store}-{rank}")
    loaded = tidnorm.load(f"{store}-{rank}")
    assert loaded.bert.embeddings.LayerNorm.sync is True
    frozen = tidnorm.convert(FAMILIES["bert"].build(), "bn")
    tidnorm.freeze(frozen)
    tidnorm.save(frozen, f"{store}-frozen-{rank}")
    for resumed in (loaded, tidnorm.load(f"{store}-frozen-{rank}")):
        train(DistributedDataParallel(resumed.train()), FAMILIES["bert"])
    with pytest.raises(tidnorm.InputError, match="before wrapping"):
        tidnorm.convert(DistributedDataParallel(HandWritten()), "bn")
    dist.destroy_process_group()


def test_ddp_and_fsdp_equal_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[1])}
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
