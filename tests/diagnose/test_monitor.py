import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tidnorm
from tidnorm import BalancedBatchNorm, InputError, MaskedBatchNorm, Monitor

NORMS = {
    "ours": lambda: MaskedBatchNorm(6),
    "stock": lambda: nn.BatchNorm1d(6),
    "cumulative": lambda: nn.BatchNorm1d(6, momentum=None),
}


def build(norm, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), norm(), nn.Linear(6, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step(model, optimizer, torch.randn(10, 4, device=device))
    return model, optimizer


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "norm, compiled", [*((norm, False) for norm in NORMS), ("ours", True), ("stock", True)]
)
def test_readings_average_the_tid_of_their_steps(norm, compiled):
    model, optimizer = build(NORMS[norm])
    expected = []
    with Monitor(model, every=3) as monitor:
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        for size in [10] * 5 if compiled else [10, 10, 7, 10, 10]:
            x = torch.randn(size, 4)
            alone = tidnorm.diagnose(model, [x], experiments=False)
            expected.append([alone.mean_tid, alone.var_tid])
            step(run, optimizer, x)
    assert [reading.step for reading in monitor.history] == [3, 5]
    for reading, tids in zip(monitor.history, torch.tensor(expected).split(3), strict=True):
        assert list(reading.layers["1"]) == pytest.approx(tids.mean(0).tolist(), rel=1e-3)
    assert not model[1]._forward_hooks and not model[1]._forward_pre_hooks


@pytest.mark.parametrize("norm", ["ours", "stock"])
def test_it_changes_no_result_and_reads_nothing_back(norm):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    (plain, plain_optimizer), (model, optimizer) = build(NORMS[norm]), build(NORMS[norm])
    with Monitor(model, every=None) as monitor:
        for x in torch.randn(70, 10, 4):
            step(plain, plain_optimizer, x)
            step(model, optimizer, x)
        with Watch():
            monitor.record()
    assert [reading.step for reading in monitor.history] == [70]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_latest_reading_is_from_before_the_freeze():
    model, optimizer = build(lambda: BalancedBatchNorm(6, total_steps=10))
    with Monitor(model, every=2) as monitor:
        for x in torch.randn(12, 10, 4):
            step(model, optimizer, x)
    assert model[1].frozen and monitor.latest.step == 8 and monitor.latest.mean_tid > 0


def test_eval_passes_overflows_and_copies_do_not_count():
    model, optimizer = build(NORMS["stock"])
    with Monitor(model) as monitor:
        copied = copy.deepcopy(model)
        step(copied, optimizer, torch.randn(10, 4))
        model.eval()(torch.randn(10, 4))
        step(model.train(), optimizer, torch.full((10, 4), torch.inf))
    assert monitor.history == [] and monitor.latest is None


def test_a_bad_interval_is_refused():
    with pytest.raises(InputError, match="every"):
        Monitor(nn.BatchNorm1d(2), every=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("norm", ["ours", "stock"])
def test_replayed_cuda_graphs_are_recorded_without_a_sync(norm):
    readings = []
    for captured in (False, True):
        with torch.cuda.stream(torch.cuda.Stream()):
            model, optimizer = build(NORMS[norm], "cuda")
            batches, x = torch.randn(4, 10, 4, device="cuda"), torch.zeros(10, 4, device="cuda")
        torch.cuda.synchronize()
        with Monitor(model, every=None) as monitor:
            if captured:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    step(model, optimizer, x)
            torch.cuda.set_sync_debug_mode("error")
            try:
                for batch in batches:
                    x.copy_(batch)
                    graph.replay() if captured else step(model, optimizer, x)
                monitor.record(4)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        readings.append(monitor.latest.layers["1"])
    assert readings[1] == pytest.approx(readings[0], rel=1e-3)
