"""Calls that the example did not make give true values or an error."""

import copy
import inspect
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.folding import WIDTH, Encoder, Program, as_if_trained, assert_same_function, bn, tokens
from torch import nn

from tidnorm import TidnormError, fold
from tidnorm.surgery.fold import guard
from tidnorm.surgery.fold.trace import trace


def folded_pair(pre_norm=False):
    torch.manual_seed(0)
    model = as_if_trained(Encoder(pre_norm))
    return fold(model, tokens(), max_scale=None), model


@pytest.mark.parametrize("pre_norm", [True, False])
def test_rescaled_states_never_come_out(pre_norm):
    folded, _ = folded_pair(pre_norm)
    for _ in range(2):
        with pytest.raises(TidnormError, match=r"true hidden state.*output of the model"):
            folded(tokens(), pooled=True)
        with pytest.raises(TidnormError, match="true hidden state"):
            folded.forward(tokens(), True)
        with pytest.raises(TidnormError, match="true hidden state"):
            folded.features(tokens())


def test_a_part_runs_alone_only_if_its_input_and_output_are_true():
    x = torch.randn(2, 4, WIDTH)
    folded, model = folded_pair(pre_norm=True)
    assert_same_function(folded.blocks[1], model.blocks[1], x)
    with pytest.raises(TidnormError, match=r"blocks\.1\.norm1 is folded"):
        folded_pair(pre_norm=False)[0].blocks[1](x)


def test_other_calls_that_are_right_go_through():
    folded, model = folded_pair()
    assert_same_function(folded, model, tokens(), first_only=True)
    torch.testing.assert_close(folded.predict(tokens()), model.predict(tokens()))
    assert inspect.signature(folded.forward) == inspect.signature(model.forward)


def test_an_example_that_asks_for_hidden_states_keeps_them_true():
    _, model = folded_pair()
    folded = fold(model, {"tokens": tokens(), "pooled": True}, max_scale=None)
    assert_same_function(folded, model, tokens(2, 9), pooled=True)


def test_an_argument_that_the_example_left_out():
    def pool(m, x, mask=None, hidden=None):
        hidden = m.norm(x) if hidden is None else hidden
        return m.head(hidden if mask is None else hidden * mask)

    x = torch.randn(2, WIDTH)
    folded = fold(as_if_trained(Program(pool, norm=bn(), head=nn.Linear(WIDTH, 2))), x)
    with pytest.raises(TidnormError, match="masked"):
        folded(x, mask=torch.ones(2, 1))
    with pytest.raises(TidnormError, match=r"connects head\.weight differently"):
        folded(x, hidden=x)


def test_a_branch_on_a_size():
    def windowed(m, x):
        hidden = m.norm(x)
        if len(x) % 7:
            hidden = nn.functional.pad(hidden, (0, 0, 0, -len(x) % 7))
        return m.head(hidden)

    model = as_if_trained(Program(windowed, norm=bn(), head=nn.Linear(WIDTH, 2)))
    folded = fold(model, torch.randn(14, WIDTH))
    assert_same_function(folded, model, torch.randn(7, WIDTH))
    with pytest.raises(TidnormError, match="pad in the model reads it"):
        folded(torch.randn(12, WIDTH))


def test_few_calls_are_traced(monkeypatch):
    folded, traced = folded_pair()[0], []
    monkeypatch.setattr(guard, "trace", lambda *args: traced.append(1) or trace(*args))
    for length in range(1, 101):
        folded(tokens(1 + length % 4, length))
    assert 1 < len(traced) < 12


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_copy_still_runs():
    folded, model = folded_pair()
    quantised = torch.ao.quantization.quantize_dynamic(folded, {nn.Linear})
    torch.testing.assert_close(quantised(tokens(1, 30)), model(tokens(1, 30)), atol=0.3, rtol=0.1)
    with pytest.raises(TidnormError, match="pooled=True"):
        quantised(tokens(), pooled=True)


def test_a_switch_set_on_the_model_afterwards():
    def run(m, x):
        return m.norm(x) if m.headless else m.head(m.norm(x))

    x = torch.randn(2, WIDTH)
    folded = fold(as_if_trained(Program(run, norm=bn(), head=nn.Linear(WIDTH, 2), headless=False)), x)
    folded.headless = True
    with pytest.raises(TidnormError, match="true hidden state"):
        folded(x)


def test_the_checked_call_rounds_like_every_later_one():
    folded, _ = folded_pair()
    with torch.inference_mode():
        assert torch.equal(folded(tokens(), first_only=True), folded(tokens(), first_only=True))


def test_threads_do_not_disturb_each_other():
    folded, model = folded_pair()
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda flag: folded(tokens(), False, flag), range(1, 25)))
    for output in outputs:
        torch.testing.assert_close(output, model(tokens(), first_only=True))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights_and_guard(duplicate):
    folded, model = folded_pair()
    other = duplicate(folded)
    folded.head.weight.data.zero_()
    assert_same_function(other, model, tokens(), first_only=True)
    with pytest.raises(TidnormError, match="true hidden state"):
        other(tokens(), pooled=True)


@pytest.mark.parametrize("pre_norm", [True, False])
def test_compilers_take_a_folded_model(pre_norm):
    folded, model = folded_pair(pre_norm)
    assert_same_function(torch.compile(folded, backend="eager", fullgraph=True), model, tokens())
    assert_same_function(torch.export.export(folded, (tokens(),)).module(), model, tokens(seed=1))
    if hasattr(torch.jit, "trace"):  # Gone from torch 2.16, but older converters need it.
        with warnings.catch_warnings(action="ignore"):
            assert_same_function(torch.jit.trace(folded, tokens(), check_trace=False), model, tokens(seed=1))
    with pytest.raises(TidnormError, match="not folded with pooled=True"):
        torch.export.export(folded, (tokens(),), {"pooled": True})
    with pytest.raises(TidnormError, match="not folded with pooled=True"):
        torch.export.export(folded, (tokens(), True))
