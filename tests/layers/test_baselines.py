import copy
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tidnorm import InputError
from tidnorm.layers import DynamicTanh, MovingAverageBatchNorm, PowerNorm, make_norm

GOLDEN = Path(__file__).parents[1] / "golden"
OPTIONS = {"powernorm": {"warmup": 2, "groups": 2}, "mabn": {"warmup": 2, "window": 2}, "dyt": {}}
STATEFUL = ["powernorm", "mabn"]
MASK = torch.arange(5) < torch.tensor([[5], [2], [3]])


def random_layer(name, **options):
    torch.manual_seed(0)
    layer = make_norm(name, 6, **OPTIONS[name] | options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.uniform_(0.5, 1.5)
    return layer


def step(layer, x, dy, mask=None, run=None):
    """The output, the input's gradient and the parameters' gradients."""
    layer.zero_grad()
    x = x.clone().requires_grad_()
    y = (layer if run is None else run)(x, mask)
    y.backward(dy)
    return y.detach(), x.grad, [parameter.grad for parameter in layer.parameters()]


@pytest.mark.parametrize("name", STATEFUL)
def test_matches_the_authors_values(name):
    golden = json.loads((GOLDEN / f"{name}.json").read_text())
    layer = make_norm(name, 4, **{key: golden[key] for key in OPTIONS[name]})
    layer.weight.data, layer.bias.data = torch.tensor(golden["weight"]), torch.tensor(golden["bias"])
    for record in golden["steps"]:
        x = torch.tensor(record["x"])
        y, dx, (dweight, _) = step(layer, x, torch.tensor(record["grad_y"]))
        for got, key in ((y, "y"), (dx, "grad_x"), (dweight, "grad_weight")):
            assert_close(got, torch.tensor(record[key]), rtol=1e-4, atol=1e-6)
    assert_close(layer.eval()(x), torch.tensor(golden["y_eval"]), rtol=1e-4, atol=1e-6)


def test_dynamic_tanh_is_its_formula():
    assert DynamicTanh(6).alpha.item() == 0.5
    layer, x = random_layer("dyt", weight_offset=1.0), torch.randn(3, 6)
    assert_close(layer(x), (layer.weight + 1) * torch.tanh(layer.alpha * x) + layer.bias)


def test_mabn_is_renormalised_after_a_thousand_passes_within_limits():
    layer = MovingAverageBatchNorm(2, window=1)
    layer.num_batches_tracked.fill_(1000)
    x = torch.tensor([[2.0, 10.0], [-2.0, -10.0]])
    y, dx, _ = step(layer, x, torch.tensor([[1.0, 1.0], [0.0, 0.0]]))
    assert_close(y[0], torch.tensor([2.0, 5.0]), rtol=1e-4, atol=0)
    assert_close(dx[0], torch.tensor([0.5, 0.25]), rtol=1e-4, atol=0)


def test_only_mabn_folds():
    layer, x = random_layer("mabn"), torch.randn(4, 6)
    step(layer, 3 * x, x)
    scale, shift = layer.scale_shift()
    assert_close(layer.eval()(x), scale * x + shift)
    assert PowerNorm(6).scale_shift() is None and DynamicTanh(6).scale_shift() is None


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("filler", [float("nan"), float("inf"), 1e4])
def test_padding_changes_nothing(name, filler):
    padded, packed = random_layer(name), random_layer(name)
    for _ in range(5):
        x, dy = torch.randn(3, 5, 6), torch.randn(3, 5, 6) * MASK[..., None]
        y, dx, grads = step(padded, x.masked_fill(~MASK[..., None], filler), dy, MASK)
        assert_close((y[MASK], dx[MASK], grads), step(packed, x[MASK], dy[MASK]))
        assert y.isfinite().all() and not dx[~MASK].any()
    assert_close(padded.state_dict(), packed.state_dict())


@pytest.mark.parametrize("name", STATEFUL)
def test_empty_unrecorded_and_non_finite_batches_leave_the_statistics(name):
    layer, x = random_layer(name), torch.randn(3, 5, 6)
    step(layer, x, x)
    before = copy.deepcopy(layer.state_dict())
    y, dx, grads = step(layer, x, x, torch.zeros_like(MASK))
    assert all(tensor.isfinite().all() for tensor in (y, dx, *grads))
    step(layer, x[:0], x[:0])
    with torch.no_grad():
        layer(x)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    step(layer, x.index_fill(0, torch.tensor(0), float("inf")), x)
    step(layer, x, x * float("inf"))
    assert_close(layer.state_dict(), before | {"num_batches_skipped": torch.tensor(2)}, rtol=0, atol=0)


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize(
    "how", ["reentrant", "checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_checkpointed_and_compiled_steps_equal_plain_ones(name, how):
    plain, other = random_layer(name), random_layer(name)
    if how in ("reentrant", "checkpoint"):

        def run(x, mask):
            return checkpoint(other, x, mask, use_reentrant=how == "reentrant")
    else:
        run = torch.compile(other, fullgraph=True, backend=how)
    for _ in range(5):
        x, dy = torch.randn(2, 3, 5, 6)
        assert_close(step(other, x, dy, MASK, run), step(plain, x, dy, MASK))
    assert_close(other.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", STATEFUL)
def test_statistics_move_when_nothing_needs_a_gradient(name):
    layer = random_layer(name, affine=False)
    layer(torch.randn(8, 6))
    assert layer.num_batches_tracked == 1 and (layer.running_var != 1).all()


@pytest.mark.parametrize("name", STATEFUL)
def test_a_retained_graph_counts_once(name):
    layer = random_layer(name)
    loss = layer(torch.randn(8, 6)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("name", OPTIONS)
def test_half_precision_and_options(name):
    layer = random_layer(name, bias=False).to(torch.bfloat16)
    x = torch.randn(3, 5, 6, dtype=torch.bfloat16)
    assert step(layer, x, x, MASK)[0].dtype == torch.bfloat16
    assert all(buffer.dtype != torch.bfloat16 for buffer in layer.buffers())
    rebuilt = type(layer)(6, **layer.options()).to(torch.bfloat16)
    rebuilt.load_state_dict(layer.state_dict())
    assert torch.equal(rebuilt(x, MASK), layer(x, MASK))


def test_groups_must_divide_the_channels():
    with pytest.raises(InputError, match="groups must be a divisor of 6"):
        PowerNorm(6, groups=4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", STATEFUL)
def test_replayed_cuda_graph_equals_eager_steps(name):
    eager, captured = random_layer(name).cuda(), random_layer(name).cuda()
    (x, dy), mask = torch.randn(2, 3, 5, 6, device="cuda"), MASK.cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(copy.deepcopy(captured), x, dy, mask)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(captured, x, dy, mask)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert_close(result, step(eager, x, dy, mask))
    assert_close(captured.state_dict(), eager.state_dict())
