"""Calls that the example did not make give true values or an error."""

import copy
import inspect
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.families import CLASSIFIER, ENCODER, FAMILIES, Family, hugging_face
from support.folding import WIDTH, Encoder, Program, as_if_trained, assert_same_function, bn, tokens
from torch import nn

import tidnorm
from tidnorm import TidnormError, fold
from tidnorm.fold import guard
from tidnorm.fold.trace import trace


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


@pytest.fixture
def traced(monkeypatch):
    calls = []
    monkeypatch.setattr(guard, "trace", lambda *args: calls.append(1) or trace(*args))
    return calls


def test_a_size_inside_the_range_already_seen():
    def run(m, x):
        return m.head(m.norm(x).relu() if len(x) == 6 else m.norm(x))

    model = as_if_trained(Program(run, norm=bn(), head=nn.Linear(WIDTH, 2)))
    folded = fold(model, torch.randn(5, WIDTH))
    torch.compiler.reset()
    for call in (folded, torch.compile(folded, backend="eager")):
        for size in (4, 7, 5):
            assert_same_function(call, model, torch.randn(size, WIDTH))
        with pytest.raises(TidnormError, match="relu in the model reads it"):
            call(torch.randn(6, WIDTH))


# Each is true for a mask with padding.
TESTS = {
    "count": lambda m, mask: mask.sum().item() < mask.numel(),
    "list": lambda m, mask: 0 in mask.flatten().tolist(),
    "size": lambda m, mask: len(mask.nonzero()) < mask.numel(),
    "selection": lambda m, mask: len(mask[mask == 0]) > 0,
    "slice": lambda m, mask: len(torch.ones(6)[: mask.sum()]) < 6,
    "range": lambda m, mask: len(torch.arange(mask.sum())) < 6,
    "repeats": lambda m, mask: len(torch.ones(6).repeat_interleave(mask.flatten())) < 6,
    "changed in place": lambda m, mask: int(mask.clone().sub_(1).sum()) < 0,
    "changed through a view": lambda m, mask: int(((own := mask.clone())[1].sub_(1), own)[1].min()) < 0,
    "through a weight": lambda m, mask: (mask * m.one).min().item() == 0,
    "in a part": lambda m, mask: m.padded(mask),
}


def branching(test):
    def run(m, x, mask):
        hidden = m.norm(x)
        return m.head((hidden * mask[..., None] if test(m, mask) else hidden).mean(1))

    parts = {"padded": Program(lambda m, mask: not mask.all()), "one": nn.Parameter(torch.ones(()))}
    model = as_if_trained(Program(run, norm=bn(), head=nn.Linear(WIDTH, 2), **parts))
    return model, torch.randn(2, 3, WIDTH), torch.ones(2, 3).long(), torch.tensor([[1, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", TESTS)
def test_a_branch_on_a_value_is_seen_on_every_call(name, compiled):
    model, x, full, padded = branching(TESTS[name])
    torch.compiler.reset()
    folded = fold(model, (x, full))
    call = torch.compile(folded, backend="eager") if compiled else folded
    for _ in range(3):
        assert_same_function(call, model, x, full)
        with pytest.raises(TidnormError, match="true hidden state"):
            call(x, padded)


def test_beside_a_visible_branch_the_multiply_add_stays():
    model, x, full, padded = branching(lambda m, mask: not mask.all())
    folded = fold(model, (x, full))
    assert "branches on the values" in tidnorm.fold_report(folded).left["norm"]
    assert_same_function(folded, model, x, padded)


@pytest.mark.parametrize("from_a_buffer", [False, True])
def test_a_mean_over_no_token_is_refused(from_a_buffer):
    def run(m, x, lengths):
        mask = (m.positions if from_a_buffer else torch.arange(3)) < lengths[:, None]
        return m.head((m.norm(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))

    model = as_if_trained(Program(run, norm=bn(), head=nn.Linear(WIDTH, 2), positions=torch.arange(3)))
    x = torch.randn(2, 3, WIDTH)
    folded = fold(model, (x, torch.tensor([3, 1])))
    assert not tidnorm.fold_report(folded).left
    assert_same_function(folded, model, x, torch.tensor([2, 3]))
    with pytest.raises(TidnormError, match="masked or summed"):
        folded(x, torch.tensor([3, 0]))


def with_head(run, **parts):
    """A model of a norm and a head, its folded copy after one call, and that call's input."""
    model = as_if_trained(Program(run, norm=bn(), head=nn.Linear(WIDTH, 2), **parts))
    x = torch.randn(2, 4, WIDTH)
    folded = fold(model, x)
    assert not tidnorm.fold_report(folded).left
    assert_same_function(folded, model, x)
    return folded, model, x


def test_weights_that_stop_adding_up_to_one_are_refused():
    def run(m, x, weights=None):
        return m.head((m.norm(x) * (torch.full((4, 1), 0.25) if weights is None else weights)).sum(1))

    folded, model, x = with_head(run)
    assert_same_function(folded, model, x, torch.tensor([[0.1], [0.2], [0.3], [0.4]]))
    with pytest.raises(TidnormError, match="masked or summed"):
        folded(x, torch.full((4, 1), 0.5))


@pytest.mark.parametrize(
    ("safe", "unsafe"), [(np.zeros(2), np.ones(2)), (torch.float16, torch.int8), (abs, max)], ids=str
)
def test_arguments_that_are_not_tensors(safe, unsafe):
    folded, model, x = with_head(
        lambda m, x, choice=None: m.head(m.norm(x).relu() if str(choice) == str(unsafe) else m.norm(x))
    )
    assert_same_function(folded, model, x, safe)
    with pytest.raises(TidnormError, match="relu"):
        folded(x, unsafe)


@pytest.mark.parametrize("use", [lambda m, x: m.head.weight.norm(), lambda m, x: x @ m.head.weight.T])
def test_a_rewritten_weight_serves_nothing_else(use):
    folded, _, x = with_head(lambda m, x, other=False: use(m, x) if other else m.head(m.norm(x)))
    with pytest.raises(TidnormError, match=r"connects head\.weight differently"):
        folded(x, True)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_a_call_is_traced_once_for_each_size_and_each_way_that_its_branches_go(traced, name):
    family = FAMILIES[name]
    folded = fold(as_if_trained(tidnorm.convert(family.build(), "bn")), family.batch())
    traced.clear()
    for seed in range(5):
        for lengths in [(7, 5, 3), (2, 7, 6), (7, 7, 7), (4, 1)]:
            folded(**family.batch(lengths, seed=seed))
    assert 2 <= len(traced) <= 3  # Two sizes, and transformers may drop a mask that hides nothing.


def test_hooks_may_read_but_not_change():
    folded, model = folded_pair()
    folded(tokens())
    seen = []
    for module in folded.modules():
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].float().abs().max().item()))
        module.register_forward_hook(
            lambda _, args, y: seen.append(y.detach().norm()) if torch.is_tensor(y) else None
        )
    assert_same_function(folded, model, tokens())
    assert seen
    for change in (lambda _, args, y: y.relu(), lambda _, args, y: y.relu_()):
        with (
            folded.blocks[0].register_forward_hook(change),
            pytest.raises(TidnormError, match="a hook changes"),
        ):
            folded(tokens())


@pytest.mark.filterwarnings("ignore")
def test_a_folded_bert_trains_with_quantisation_and_dropout():
    family = Family(hugging_face("bert", CLASSIFIER, **ENCODER, initializer_range=0.2), "text")
    folded = fold(as_if_trained(tidnorm.convert(family.build(), "bn")), family.batch())
    expected = folded(**family.batch()).logits
    for module in folded.modules():
        if isinstance(module, nn.Dropout):
            module.p = 1e-6
        elif isinstance(module, nn.Linear):
            module.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    for trained in (folded.train(), torch.ao.quantization.prepare_qat(folded)):
        logits = trained(**family.batch()).logits
        logits.sum().backward()
        assert (logits - expected).norm() < 0.1 * expected.norm()


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_copy_still_runs():
    folded, model = folded_pair()
    quantised = torch.ao.quantization.quantize_dynamic(folded, {nn.Linear})
    torch.testing.assert_close(quantised(tokens(1, 30)), model(tokens(1, 30)), atol=0.3, rtol=0.1)
    with pytest.raises(TidnormError, match="pooled=True"):
        quantised(tokens(), pooled=True)


CHANGES = {
    "flag": lambda m: setattr(m, "headless", True),
    "flag of a part": lambda m: setattr(m.part, "on", True),
    "config": lambda m: setattr(m.part.config, "on", True),
    "dict": lambda m: m.part.options.update(on=True),
    "tuple": lambda m: setattr(m.part, "layers", (1,)),
    "new attribute": lambda m: setattr(m.part, "extra", True),
    "other layer": lambda m: setattr(m, "part", nn.ReLU()),
    "head taken off": lambda m: setattr(m, "head", nn.Identity()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_after_a_call_is_seen(name):
    def maybe_relu(m, x):
        return (
            x.relu() if m.on or m.config.on or m.options["on"] or any(m.layers) or hasattr(m, "extra") else x
        )

    def run(m, x):
        return m.norm(x) if m.headless else m.head(m.part(m.norm(x)))

    part = Program(maybe_relu, on=False, config=SimpleNamespace(on=False), options={"on": False}, layers=(0,))
    folded, _, x = with_head(run, part=part, headless=False)
    CHANGES[name](folded)
    with pytest.raises(TidnormError, match="true hidden state"):
        folded(x)


@pytest.mark.parametrize("index", [0, 1])
def test_a_block_taken_out_of_a_rescaled_stream(index):
    folded, _ = folded_pair()
    del folded.blocks[index]
    with pytest.raises(TidnormError, match="differently"):
        folded(tokens())


def test_a_state_kept_as_an_attribute_is_refused():
    def run(m, x, keep=False):
        hidden = m.norm(x)
        m.kept = [hidden] if keep else None
        return m.head(hidden)

    folded, _, x = with_head(run)
    with pytest.raises(TidnormError, match="keeps it as an attribute"):
        folded(x, keep=True)


@pytest.mark.filterwarnings("ignore")
def test_observers_calibrate_a_folded_model():
    ao, x = torch.ao.quantization, torch.randn(16, WIDTH)
    model = as_if_trained(nn.Sequential(ao.QuantStub(), nn.Linear(WIDTH, WIDTH), bn(), ao.DeQuantStub()))
    folded = fold(model, x)
    folded.qconfig = ao.get_default_qconfig(torch.backends.quantized.engine)
    observed = ao.prepare(folded)
    torch.testing.assert_close(observed(x), model(x))
    assert (ao.convert(observed)(x) - model(x)).norm() < 0.1 * model(x).norm()


def test_a_model_cast_in_inference_mode():
    folded, model = folded_pair()
    with torch.inference_mode():
        logits = folded.double()(tokens(2, 3))
    torch.testing.assert_close(logits.float(), model(tokens(2, 3)))


def test_a_model_with_compiled_blocks():
    torch.compiler.reset()
    family = FAMILIES["gpt2"]
    model = as_if_trained(tidnorm.convert(family.build(), "bn"))
    folded = fold(model, family.batch())
    for block in folded.transformer.h:
        block.compile(backend="eager")
    for length in (2, 2, 3):
        assert_same_function(folded, model, tokens(1, length), use_cache=False)


def test_a_graph_break_in_one_model_leaves_the_next_compiled():
    torch.compiler.reset()
    broken, _, x = with_head(lambda m, x: m.head(m.norm(x)) * (2 if x.sum().item() > 0 else 1))
    torch.compile(broken, backend="eager")(x)
    (folded, model), graphs = folded_pair(), []
    compiled = torch.compile(folded, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same_function(compiled, model, tokens())
    assert len(graphs) == 1


def test_the_checked_call_rounds_like_every_later_one():
    folded, _ = folded_pair()
    with torch.inference_mode():
        assert torch.equal(folded(tokens(), first_only=True), folded(tokens(), first_only=True))


def test_threads_do_not_disturb_each_other():
    folded, model = folded_pair()
    batches, interval = [tokens(1 + size % 3, 1 + size % 40) for size in range(200)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(folded, batches))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(outputs, [model(batch) for batch in batches], atol=1e-4, rtol=1e-4)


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
    torch.compiler.reset()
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
