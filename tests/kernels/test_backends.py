import os
import random
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from support.backends import DEVICES, INTERPRETED, needs_gpu
from support.oracle import KINDS, assert_same, error, expected_step, random_batch, random_layer, step

from tidnorm.kernels import backend_for, dispatch, moments, reference


@pytest.mark.parametrize("kind", KINDS)
def test_each_rule_matches_its_definition_over_several_steps(kind, device):
    layer = random_layer(kind, 37, device=device)
    for seed in range(4):
        batch = random_batch((9, 30, 37), seed, device=device)
        expected = expected_step(layer, *batch)
        assert_same(step(layer, *batch), expected)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_masks_and_options(seed, device):
    choose = random.Random(seed).choice
    width = choose([1, 3, 64, 130, 1100])
    shape = (*choose([(5,), (3, 11), (2, 3, 7), (4, 90)]), width)
    options = choose(
        [{}, {"affine": False}, {"bias": False}, {"weight_offset": 1.0}, {"eps": 0.1, "momentum": 1}]
    )
    layer = random_layer(choose(list(KINDS)), width, seed, device, **options)
    layer.num_batches_tracked.fill_(choose([0, 5]) + layer.frozen)
    x, mask, dy = random_batch(shape, seed, choose([0.0, 0.6]), device=device)
    mask = choose([mask, mask, None])
    expected = expected_step(layer, x, mask, dy)
    assert_same(step(layer, x, mask, dy), expected, 5e-5)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ],
    ids=["wide rows", "odd stride", "sequence first", "channels first", "odd address"],
)
def test_strided_input_and_gradient(view, device):
    layer = random_layer("balanced", 32, device=device)
    x, mask, dy = random_batch((6, 20, 32), device=device)
    for batch in ((x, mask, dy), (view(x), mask, dy), (x, mask.T.contiguous().T, view(dy))):
        expected = expected_step(layer, x, mask, dy)
        assert_same(step(layer, *batch), expected)


@pytest.mark.parametrize("kind", ["balanced", "rbn"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("where", DEVICES)
def test_error_is_at_most_twice_that_of_plain_pytorch(kind, dtype, where, monkeypatch):
    batch = random_batch((24, 100, 200), dtype=dtype, device=where)
    name = "gpu" if where == "cuda" else "reference" if dtype == torch.float16 else "cpu"
    assert backend_for(batch[0]) is import_module(f"tidnorm.kernels.{name}")
    expected = expected_step(random_layer(kind, 200, device=where), *batch)
    fused = step(random_layer(kind, 200, device=where), *batch)
    monkeypatch.setattr(dispatch, "backend_for", lambda *_: reference)
    plain = step(random_layer(kind, 200, device=where), *batch)
    assert fused["y"].dtype == fused["dx"].dtype == dtype
    for key, value in expected.items():
        # A single number can be right by luck, so half a unit of rounding is the least that we allow.
        assert error(fused[key], value) <= 2 * max(error(plain[key], value), 6e-8 * (value.numel() == 1)), key


def test_results_repeat_bit_for_bit(device):
    batch = random_batch((4, 100, 96) if INTERPRETED else (32, 100, 96), device=device)
    assert_same(*(step(random_layer("balanced", 96, device=device), *batch) for _ in range(2)), tolerance=0)


def test_only_the_input_and_small_tensors_are_saved(device):
    layer = random_layer("rbn", 16, device=device)
    x, mask, _ = random_batch((8, 50, 16), device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        layer(x.requires_grad_(), mask)
    assert {tensor.data_ptr() for tensor in saved} == {x.data_ptr(), mask.data_ptr(), layer.weight.data_ptr()}


@pytest.mark.parametrize("where", DEVICES)
def test_moments_survive_an_outlier_in_the_first_row(where):
    x, mask, _ = random_batch((40, 200, 16), device=where)
    x[0, 0] = 3000
    count, mean, var = moments(x, mask)
    assert count == mask.sum()
    assert error(mean, x[mask].double().mean(0)) < 1e-6
    assert error(var, x[mask].double().var(0, correction=0)) < 1e-6


@pytest.mark.parametrize("threads", [2, 3])
def test_rows_shared_between_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, (x, mask, dy) = random_layer("balanced", 70), random_batch((3, 701, 70))
    mask[0] = False  # With three threads, the first has padding only.
    assert len(backend_for(x).forward_sums(x, mask, None)) == threads
    expected = expected_step(layer, x, mask, dy)
    assert_same(step(layer, x, mask, dy), expected)


def test_the_cpu_back_end_leaves_the_thread_count_alone():
    script = """
import numba, torch, tidnorm
torch.set_num_threads(2)
tidnorm.MaskedBatchNorm(256)(torch.randn(1024, 256)).sum().backward()
print(torch.get_num_threads(), numba.get_num_threads())
"""
    env = os.environ | {"NUMBA_NUM_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split() == ["2", "3"]


@needs_gpu
@pytest.mark.parametrize("kind", ["balanced", "rbn"])
def test_new_token_counts_neither_compile_nor_wait_for_the_gpu(kind, monkeypatch):
    from tidnorm.kernels import gpu_rows

    layer = random_layer(kind, 96, device="cuda")
    batches = [random_batch((rows, 96), device="cuda") for rows in (64, 1, 2, 17, 4096, 100_003)]
    step(layer, *batches[0])
    monkeypatch.setattr(type(gpu_rows.forward_sums), "run", lambda *_, **__: pytest.fail("compiled again"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step(layer, *batch) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result["dx"].isfinite().all() for result in results)


@needs_gpu
def test_a_cuda_graph_runs_through_the_freeze():
    eager, graphed = (random_layer("balanced", 64, device="cuda") for _ in range(2))
    inputs = random_batch((8, 32, 64), device="cuda")
    for layer in (eager, graphed):
        layer.schedule(8)
        step(layer, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(graphed, *inputs)
    for seed in range(6):
        batch = random_batch((8, 32, 64), seed, device="cuda")
        torch._foreach_copy_(list(inputs[::2]), list(batch[::2]))
        inputs[1].copy_(batch[1])
        graph.replay()
        assert_same(results, step(eager, *batch), tolerance=0)
    assert graphed.frozen


@needs_gpu
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB")
    x, mask, dy = random_batch((1000, 1024), dtype=torch.bfloat16, device="cuda")
    expected = expected_step(random_layer("balanced", 1024, device="cuda"), x, mask, dy)
    layer, copies = random_layer("balanced", 1024, device="cuda"), 2200
    large = x.repeat(copies, 1).requires_grad_()
    y = layer(large, mask.repeat(copies))
    (dx,) = torch.autograd.grad(y, large, dy.repeat(copies, 1))
    assert large.numel() > 2**31
    assert_same({"y": y[-1000:], "dx": dx[-1000:]}, {"y": expected["y"], "dx": expected["dx"]}, 4e-3)
    assert error(layer.running_var, expected["var"]) < 1e-5
