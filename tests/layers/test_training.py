"""Ways of running a layer: schedules, checkpointing, compiling, copies, several forwards."""

import copy
import io
import pickle

import pytest
import torch
from support.backends import DEVICES
from support.oracle import assert_same, error, expected_step, random_batch, random_layer, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import tidnorm
from tidnorm.layers import align_clocks, batch_statistics


class Net(nn.Module):
    def __init__(self, kind, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.linears = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(2))
        self.norms = nn.ModuleList(random_layer(kind, 8, seed) for seed in range(2))
        if kind == "balanced":
            for norm in self.norms:
                norm.schedule(7)  # Frozen after three more passes.

    def forward(self, x, mask):
        for linear, norm in zip(self.linears, self.norms, strict=True):

            def block(x, linear=linear, norm=norm):
                return norm(linear(x), mask).tanh()

            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def train(net, forwards=1, run=None, device="cpu", lengths=(9,) * 5):
    """The gradients and buffers after each of some steps."""
    seen = {}
    net.to(device)
    run = net if run is None else run
    for index, length in enumerate(lengths):
        net.zero_grad()
        batches = [random_batch((4, length, 8), 10 * index + k, device=device) for k in range(forwards)]
        loss = sum((run(x.requires_grad_(), mask) * dy).sum() for x, mask, dy in batches)
        (loss + 3 * tidnorm.penalty(net)).backward()
        seen |= {f"{index} dx {k}": batch[0].grad for k, batch in enumerate(batches)}
        seen |= {f"{index} {name}": value.grad.clone() for name, value in net.named_parameters()}
        seen |= {f"{index} {name}": value.clone() for name, value in net.named_buffers()}
    return seen


@pytest.mark.parametrize("kind", ["rbn", "balanced", "unscheduled"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forwards", [1, 2])
def test_checkpointing_gives_the_gradients_and_buffers_of_the_plain_run(kind, reentrant, forwards, device):
    plain = train(Net(kind), forwards, device=device)
    assert_same(train(Net(kind, reentrant), forwards, device=device), plain, 1e-6)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("kind", "backend", "forwards", "reentrant"),
    [
        ("balanced", "inductor", 1, None),
        ("rbn", "aot_eager", 2, None),
        ("unscheduled", "aot_eager", 1, False),
        pytest.param("rbn", "inductor", 1, None, marks=pytest.mark.slow),
        pytest.param("unscheduled", "inductor", 2, None, marks=pytest.mark.slow),
        pytest.param("balanced", "inductor", 1, False, marks=pytest.mark.slow),
    ],
)
def test_compiled_equals_eager_over_several_steps(kind, backend, forwards, reentrant, where):
    torch.compiler.reset()
    net = Net(kind, reentrant)
    compiled = torch.compile(net, fullgraph=True, backend=backend)
    assert_same(train(net, forwards, compiled, where), train(Net(kind), forwards, device=where), 2e-5)


def test_compiled_with_changing_lengths():
    torch.compiler.reset()
    net, lengths = Net("balanced"), range(5, 17)
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(train(net, run=compiled, lengths=lengths), train(Net("balanced"), lengths=lengths), 2e-5)


@pytest.mark.parametrize("kind", ["rbn", "balanced"])
def test_two_forwards_keep_their_own_mask_and_statistics(kind, device):
    layer = random_layer(kind, 8, device=device)
    batches = [random_batch((4, 5 + seed, 8), seed, device=device) for seed in range(2)]
    expected = [expected_step(layer, *batch) for batch in batches]
    loss = sum((layer(x.requires_grad_(), mask) * dy).sum() for x, mask, dy in batches)
    (loss + tidnorm.penalty(layer)).backward()
    assert all(error(batch[0].grad, one["dx"]) < 1e-5 for batch, one in zip(batches, expected, strict=True))
    assert layer.num_batches_tracked == 4


def test_a_forward_and_its_backward_update_once(device):
    layer = random_layer("bn", 8, device=device)
    x, mask, dy = random_batch((4, 9, 8), device=device)
    with torch.no_grad():
        layer(x, mask)
    y = layer(x, mask)
    y.backward(dy, retain_graph=True)
    y.backward(dy)
    assert layer.num_batches_tracked == 3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_that_no_gradient_reaches_still_learns_its_statistics(compiled):
    layer = random_layer("bn", 8).requires_grad_(False)
    x, mask, dy = random_batch((4, 9, 8))
    expected = expected_step(layer, x, mask, dy)
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x, mask)
    assert error(y, expected["y"]) < 1e-6
    assert error(layer.running_var, expected["var"]) < 1e-6


def test_a_second_derivative_is_refused():
    x = torch.randn(6, 4, requires_grad=True)
    with pytest.raises(tidnorm.TidnormError, match="second derivative"):
        torch.autograd.grad(tidnorm.MaskedBatchNorm(4)(x).square().sum(), x, create_graph=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_in_mid_step_holds_nothing_of_the_call(duplicate):
    layer = random_layer("rbn", 8)
    size = len(pickle.dumps(layer))
    layer(*random_batch((40, 90, 8))[:2])
    assert len(pickle.dumps(layer)) < size + 100
    assert tidnorm.penalty(duplicate(layer)) == 0
    assert tidnorm.penalty(layer) > 0


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_forgotten_penalty_is_an_error_within_a_few_steps(reentrant):
    net = Net("rbn", reentrant)
    x, mask, _ = random_batch((4, 9, 8))
    with pytest.raises(tidnorm.TidnormError, match=r"tidnorm\.penalty"):
        for _ in range(4):
            net(x.requires_grad_(), mask).sum().backward()


def test_a_forgotten_penalty_is_an_error_when_compiled():
    torch.compiler.reset()
    net = torch.compile(Net("rbn"), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=r"tidnorm\.penalty"):
        for _ in range(7):
            net(*random_batch((4, 9, 8))[:2]).sum().backward()


def test_the_freeze_comes_after_80_percent_of_the_passes_and_survives_a_resume(device):
    layer = tidnorm.BalancedBatchNorm(8, total_steps=5, passes_per_step=2).to(device)
    for index in range(10):
        assert layer.frozen == (index >= 8)
        batch = random_batch((4, 9, 8), index, device=device)
        expected = expected_step(layer, *batch)
        assert_same(step(layer, *batch), expected)
        file = io.BytesIO()
        torch.save(layer.state_dict(), file)
        layer = tidnorm.BalancedBatchNorm(8, total_steps=5, passes_per_step=2).to(device)
        layer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert layer.num_batches_tracked == 8
    assert error(layer(*batch[:2]), layer.eval()(batch[0])) < 1e-6


@pytest.mark.parametrize(("freeze_at", "passes"), [(0.29, 29), (0, 1), (1, 100)])
def test_the_freeze_can_be_moved(freeze_at, passes):
    assert tidnorm.BalancedBatchNorm(8, total_steps=100, freeze_at=freeze_at).freeze_after == passes


def test_a_skipped_layer_keeps_the_models_clock():
    layers = [tidnorm.BalancedBatchNorm(8, total_steps=10) for _ in range(2)]
    for index in range(9):
        align_clocks(layers)
        for layer in layers[: 2 - index % 2]:
            step(layer, *random_batch((4, 9, 8)))
    assert all(layer.frozen for layer in layers)


@pytest.mark.parametrize("cuts", [[40], [1, 2, 37], [20, 0, 20]])
def test_recalibrate_does_not_depend_on_the_batching(cuts):
    layer = random_layer("bn", 8)
    x, mask, _ = random_batch((40, 9, 8))
    x += torch.arange(40.0)[:, None, None]
    mask[0, 1:] = False
    tidnorm.recalibrate(layer, zip(x.split(cuts), mask.split(cuts), strict=True))
    assert error(layer.running_mean, x[mask].double().mean(0)) < 1e-6
    assert error(layer.running_var, x[mask].double().var(0, correction=0)) < 1e-6
    assert layer.training


def test_recalibrate_serves_stock_layers_with_dropout_off_and_labels_left_out():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm2d(3)), torch.randn(6, 3, 4, 5) + 2
    tidnorm.recalibrate(model, [(part, torch.zeros(2)) for part in x.split(2)])
    assert error(model[1].running_var, x.double().var((0, 2, 3), correction=0)) < 1e-6


@pytest.mark.parametrize(
    ("kind", "batches", "message"),
    [
        ("bn", [], "two or more real tokens"),
        ("bn", [torch.randn(5, 8), torch.full((5, 8), torch.nan)], "non-finite"),
        ("bn", [torch.randn(5, 8), "text"], "A batch is"),
        ("bn", torch.randn(5, 8), "iterable of batches"),
        ("frozen", [torch.randn(5, 8)], "Frozen layers keep"),
    ],
)
def test_a_failed_recalibration_changes_nothing(kind, batches, message):
    layer = random_layer(kind, 8)
    with pytest.raises(tidnorm.InputError, match=message):
        tidnorm.recalibrate(layer, batches)
    assert_same(layer.state_dict(), random_layer(kind, 8).state_dict(), tolerance=0)
    assert not layer._forward_pre_hooks


@pytest.mark.parametrize("stock", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_batch_statistics_leaves_a_stock_layer_untouched(stock):
    layer, x = stock(8).eval(), torch.randn(30, 8) + 5
    with batch_statistics(layer):
        assert layer(x).mean().abs() < 1e-5
    assert_same(layer.state_dict(), stock(8).state_dict(), tolerance=0)
    assert not layer.training
