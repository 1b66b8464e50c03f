"""What `fold` promises of any model."""

import copy
import logging

import pytest
import torch
from support.folding import (
    WIDTH,
    Encoder,
    Program,
    as_if_trained,
    assert_same_function,
    bn,
    multiply_adds_in,
    norms_in,
    tokens,
)
from torch import nn

import tidnorm
from tidnorm import InputError, TidnormError, fold, fold_report
from tidnorm.layers import make_norm


def encoder(**options):
    torch.manual_seed(0)
    return as_if_trained(Encoder(**options))


def around(norm):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), norm, nn.Linear(WIDTH, 2))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("pre_norm", [True, False])
def test_removes_every_norm(pre_norm, bias):
    model = encoder(pre_norm=pre_norm, bias=bias)
    folded = fold(model, tokens(WIDTH, WIDTH), max_scale=None)
    assert type(folded) is Encoder
    assert norms_in(folded) == multiply_adds_in(folded) == []
    assert fold_report(folded).removed == norms_in(model)
    assert_same_function(folded, model, tokens(2, 11, seed=1))
    with torch.no_grad(), torch.profiler.profile() as profile:
        folded(tokens(2, 11))
    assert not [event.name for event in profile.events() if "norm" in event.name or "addcmul" in event.name]


def test_leaves_the_original_as_it_was():
    model = encoder().train()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    folded = fold(model, tokens())
    assert model.training
    assert not any(module.training for module in folded.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_model_that_kept_a_tensor_from_training():
    def remembering(m, x):
        m.last = m.linear(m.norm(x))
        return m.last

    model = Program(remembering, norm=bn(), linear=nn.Linear(WIDTH, 2))
    model(torch.randn(9, WIDTH)).sum().backward()
    assert fold_report(fold(model, torch.randn(3, WIDTH))).removed == ["norm"]


def test_max_scale_bounds_the_stored_stream():
    model = encoder(layers=6)
    for name in norms_in(model):
        model.get_submodule(name).running_var *= 4
    unbounded, bounded = fold(model, tokens(), max_scale=None), fold(model, tokens(), max_scale=8)
    assert multiply_adds_in(unbounded) == []
    assert 1 < len(multiply_adds_in(bounded)) < 12
    assert all("max_scale=8" in why for why in fold_report(bounded).left.values())

    def growth(folded):
        pairs = zip(folded.blocks, model.blocks, strict=True)
        return max(float((new.down.weight / old.down.weight).detach().abs().max()) for new, old in pairs)

    assert growth(bounded) <= 8 < 100 < growth(unbounded)
    assert_same_function(bounded, model, tokens(2, 9))
    assert_same_function(unbounded, model, tokens(2, 9))


def test_a_gain_of_zero_is_never_divided_by():
    model = encoder()
    model.blocks[0].norm1.weight.data[3] = 0
    folded = fold(model, tokens(), max_scale=None)
    assert multiply_adds_in(folded) == ["blocks.0.norm1"]
    assert_same_function(folded, model, tokens(2, 9))


def test_a_tied_head_stays_tied_unless_asked():
    model = nn.Sequential(nn.Embedding(20, WIDTH), bn(), nn.Linear(WIDTH, 20, bias=False))
    model[2].weight = model[0].weight
    as_if_trained(model)
    tied, untied = fold(model, tokens()), fold(model, tokens(), untie=True)
    assert tied[2].weight is tied[0].weight
    assert "untie=True" in fold_report(tied).left["1"]
    assert multiply_adds_in(untied) == []
    assert torch.equal(untied[0].weight, model[0].weight)
    for folded in (tied, untied):
        assert_same_function(folded, model, tokens(2, 9))


def test_stock_batch_norms_fold_into_a_residual_network():
    def network(m, x):
        x = m.stem(x)
        return m.head(m.last((x + m.block(x)).relu_().mean((2, 3))))

    def unit(channels):
        return nn.Conv2d(channels, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)

    parts = {"stem": nn.Sequential(*unit(3)), "block": nn.Sequential(*unit(4), *unit(4)[:2])}
    model = as_if_trained(
        Program(network, **parts, last=nn.BatchNorm1d(4, affine=False), head=nn.Linear(4, 2))
    )
    folded = fold(model, torch.randn(4, 3, 4, 4))
    assert norms_in(folded) == multiply_adds_in(folded) == []
    assert_same_function(folded, model, torch.randn(1, 3, 7, 5))


@pytest.mark.parametrize("name", ["bn", "rbn", "brn", "mabn"])
def test_the_baselines_that_are_affine_fold(name):
    model = around(make_norm(name, WIDTH))
    model(torch.randn(9, WIDTH)).sum().backward()
    folded = fold(as_if_trained(model), torch.randn(3, WIDTH))
    assert fold_report(folded).removed == ["2"]
    assert_same_function(folded, model, torch.randn(5, WIDTH))


@pytest.mark.parametrize("name", ["ln", "rms", "dyt", "powernorm"])
def test_the_others_stay_and_are_named(name, caplog):
    with pytest.raises(InputError, match=r"no batch norm to fold \(2: "):
        fold(around(make_norm(name, WIDTH)), torch.randn(3, WIDTH))
    model = as_if_trained(around(nn.Sequential(make_norm(name, WIDTH), bn())))
    with caplog.at_level(logging.WARNING, "tidnorm"):
        folded = fold(model, torch.randn(3, WIDTH))
    assert list(fold_report(folded).left) == ["2.0"]
    assert "Removed 1 of 2 norms" in caplog.text
    assert_same_function(folded, model, torch.randn(5, WIDTH))


def test_says_so_when_training_stopped_before_the_freeze(recwarn):
    model = around(tidnorm.BalancedBatchNorm(WIDTH, total_steps=10))
    for _ in range(3):
        model(torch.randn(9, WIDTH)).sum().backward()
    with pytest.warns(UserWarning, match=r"before the freeze.*3 of the 8.*tidnorm\.freeze"):
        assert fold_report(fold(model, torch.randn(3, WIDTH))).notes
    for _ in range(7):
        model(torch.randn(9, WIDTH)).sum().backward()
    assert not fold_report(fold(model, torch.randn(3, WIDTH))).notes
    assert not recwarn


def test_raises_rather_than_return_a_model_that_differs():
    def hidden_from_tracing(m, x):
        hidden = m.norm(x)
        with torch._C.DisableTorchFunction():
            unseen = hidden.tanh()
        return m.linear(hidden) + unseen

    model = as_if_trained(Program(hidden_from_tracing, norm=bn(), linear=nn.Linear(WIDTH, WIDTH)))
    with pytest.raises(TidnormError, match="differs from the original"):
        fold(model, torch.randn(3, WIDTH))


def test_bad_input_is_named():
    model = encoder()
    with pytest.raises(InputError, match="holds words, but the model takes tokens"):
        fold(model, {"words": tokens()})
    with pytest.raises(InputError, match="does not run on the example"):
        fold(model, tokens().float())
    with pytest.raises(InputError, match="max_scale"):
        fold(model, tokens(), max_scale=0.5)
    with pytest.raises(InputError, match="already folded"):
        fold(fold(model, tokens()), tokens())
    with pytest.raises(InputError, match="not folded"):
        fold_report(model)
    with pytest.raises(InputError, match="no finite tensor"):
        fold(around(bn()), torch.full((3, WIDTH), torch.nan))
    model.blocks[1].norm2.running_var[0] = torch.nan
    with pytest.raises(InputError, match=r"blocks\.1\.norm2 holds non-finite"):
        fold(model, tokens())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_keeps_the_dtype(dtype):
    folded = fold(encoder(bias=False).to(dtype), tokens(), max_scale=1.5)
    assert multiply_adds_in(folded)
    assert {parameter.dtype for parameter in folded.parameters()} == {dtype} == {folded(tokens()).dtype}


def test_folds_a_compiled_model_in_inference_mode_under_autocast():
    model = encoder()
    with torch.inference_mode(), torch.autocast("cpu"):
        folded = fold(torch.compile(model, backend="eager"), tokens(), max_scale=None)
    assert type(folded) is Encoder
    assert multiply_adds_in(folded) == []
    assert folded(tokens()).requires_grad
    assert_same_function(folded, model, tokens(2, 9))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_folds_on_the_gpu_with_tf32_on():
    model, before = encoder(bias=False).cuda(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        folded = fold(model, tokens(), max_scale=1.5)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision(before)
    assert_same_function(folded, model, tokens(2, 9).cuda())


OUTSIDE = {
    "gain": lambda m, y: y * m.gain,
    "gain first, as an offset": lambda m, y: (1 + m.gain) * y,
    "gain and bias": lambda m, y: y * m.gain + m.shift,
    "bias, then a divisor": lambda m, y: (y - m.shift) / m.gain,
}


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_gain_and_a_bias_kept_outside_the_norm(name, skip):
    def run(m, x):
        y = OUTSIDE[name](m, m.norm(x))
        return m.head(y + m.branch(y).tanh() @ m.back if skip else y)

    torch.manual_seed(0)
    shapes = {"gain": WIDTH, "shift": WIDTH, "back": (WIDTH, WIDTH)}
    parts = {
        key: nn.Parameter(torch.rand(shape) + 0.5) for key, shape in shapes.items() if skip or key != "back"
    }
    parts |= {"branch": nn.Linear(WIDTH, WIDTH)} if skip else {}
    parts.pop("shift" if "bias" not in name else "", None)
    model = as_if_trained(Program(run, norm=bn(), head=nn.Linear(WIDTH, 2, bias=False), **parts))
    folded = fold(model, torch.randn(3, 5, WIDTH))
    assert not multiply_adds_in(folded)
    for shape in ((2, 4), (1, 1)):
        assert_same_function(folded, model, torch.randn(*shape, WIDTH))


@pytest.mark.parametrize(
    ("inputs", "groups", "stays"), [(4, 1, False), (8, 1, False), (8, 8, False), (8, 2, True)]
)
@pytest.mark.parametrize("bias", [True, False])
def test_after_a_transposed_convolution(inputs, groups, stays, bias):
    layers = nn.ConvTranspose2d(inputs, 8, 3, 2, groups=groups, bias=bias), nn.BatchNorm2d(8), nn.ReLU()
    model = as_if_trained(nn.Sequential(*layers))
    folded = fold(model, torch.randn(2, inputs, 5, 5))
    assert bool(multiply_adds_in(folded)) == stays
    assert_same_function(folded, model, torch.randn(3, inputs, 4, 6))
