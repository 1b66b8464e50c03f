"""Hand-written ways to use a norm: each folds as far as is right, and no further."""

import random

import pytest
import torch
from support.folding import WIDTH, Program, as_if_trained, assert_same_function, bn, multiply_adds_in
from torch import nn
from torch.nn import functional as F

from tidnorm import fold, fold_report

C = WIDTH


def parts():
    return {
        "norm": bn(),
        "norm2": bn(),
        "stock": nn.BatchNorm1d(C),
        "a": nn.Linear(C, C),
        "b": nn.Linear(C, C),
        "bare": nn.Linear(C, C, bias=False),
        "wide": nn.Linear(2 * C, C),
        "gate": nn.Linear(C, 1),
        "point": nn.Conv1d(C, C, 1, bias=False),
        "padded": nn.Conv1d(C, C, 3, padding=1),
        "depthwise": nn.Conv1d(C, C, 3, padding=1, groups=C, bias=False),
        "w": nn.Parameter(torch.randn(C, C) / 3),
        "packed": nn.Parameter(torch.randn(2 * C, C) / 3),
        "c": nn.Parameter(torch.randn(C)),
        "packed_c": nn.Parameter(torch.randn(2 * C)),
    }


def build(function):
    """Only the parts that the function names, since an idle layer rightly stops folding."""
    torch.manual_seed(0)
    used = {name: part for name, part in parts().items() if name in function.__code__.co_names}
    return as_if_trained(Program(function, **used))


def post_norm_in_place(m, x, mask):
    x = m.norm(x.tanh())
    x += m.b(m.a(x).relu())
    return m.bare(m.norm2(x))


def pre_norm_in_place(m, x, mask):
    x += m.a(m.norm(x))
    return x


def overwrites_the_skip_path(m, x, mask):
    hidden = m.norm(x)
    hidden *= 2
    return x + m.a(hidden)


def overwrites_the_callers_tensor(m, x, mask):
    return m.a(m.norm(x).mul_(2))


def overwrites_the_input_first(m, x, mask):
    x = x.clone()
    hidden = m.norm(x)
    x += 1
    return x + m.a(hidden)


def sets_an_item(m, x, mask):
    hidden = m.norm(x)
    hidden[:, 0] = 0
    return m.a(hidden)


def keeps_an_attribute(m, x, mask):
    m.hidden = m.norm(x)
    return m.a(m.hidden)


def reads_a_product_twice(m, x, mask):
    product = m.norm(x) @ m.w
    return (product + m.c).tanh() + product


def attention_pooling(m, x, mask):
    hidden = m.norm(x)
    return m.a((m.gate(hidden).softmax(1) * hidden).sum(1))


def packed_weights(m, x, mask):
    (w1, w2), (c1, c2) = m.packed.chunk(2), m.packed_c.chunk(2)
    return F.linear(m.norm(x), w1, c1) * F.linear(m.norm2(x), w2, c2)


def deep_norm(m, x, mask):
    x = m.norm(x)
    return m.bare(m.norm2(1.7 * x + m.b(m.a(x).tanh()) / 2))


def subtracts(m, x, mask):
    x = m.norm(x)
    return m.bare(m.b(m.a(x).tanh()) - x)


def joins_tokens(m, x, mask):
    x = m.norm(x)
    return m.a(torch.cat([x[:, -1:], x.mean(1, keepdim=True)], 1))


def loops(m, x, mask):
    for _ in range(3):
        x = m.norm(x + m.b(m.a(x).tanh()))
    return m.bare(x)


FOLD_AWAY = {
    "no bias": lambda m, x, mask: m.bare(m.norm(x)),
    "matmul": lambda m, x, mask: m.norm(x) @ m.w + m.c,
    "transposed matmul": lambda m, x, mask: m.c + torch.matmul(m.norm(x), m.w.T),
    "addmm": lambda m, x, mask: torch.addmm(m.c, m.norm(x).flatten(0, 1), m.w),
    "moved about": lambda m, x, mask: m.a(m.norm(x).permute(2, 1, 0).contiguous().flip(1).transpose(0, 2)),
    "selected": lambda m, x, mask: m.a(m.norm(x)[mask]),
    "dropout": lambda m, x, mask: m.a(F.dropout(m.norm(x), 0.5, training=m.training)),
    "masked mean": lambda m, x, mask: m.a((m.norm(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)),
    "filled mean": lambda m, x, mask: m.a(
        m.norm(x).masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1)[:, None]
    ),
    "selected mean": lambda m, x, mask: m.a(
        torch.where(mask[..., None], m.norm(x), 0).sum(1) / mask.sum(1)[:, None]
    ),
    "viewed after a transpose": lambda m, x, mask: m.a(m.norm(x.transpose(0, 1)).view(-1, C)),
    "two towers": lambda m, x, mask: m.a(m.norm(x)) * m.a(m.norm(x.flip(1))),
    "two norms in a row": lambda m, x, mask: m.a(m.norm2(m.norm(x))),
    "back into a linear": lambda m, x, mask: x + m.norm(m.bare(x)).tanh(),
    "back into a convolution": lambda m, x, mask: m.stock(m.depthwise(x.mT)).relu_(),
    "sandwich": lambda m, x, mask: x + m.norm2(m.a(m.norm(x))),
    "pointwise convolution": lambda m, x, mask: m.point(m.norm(x).mT),
    "channels first": lambda m, x, mask: m.a(m.stock(x.transpose(1, 2)).transpose(1, 2)),
    **{
        function.__name__: function
        for function in (
            *(post_norm_in_place, pre_norm_in_place, attention_pooling, packed_weights),
            *(deep_norm, subtracts, joins_tokens),
        )
    },
}

STAY = {
    "output": (lambda m, x, mask: m.norm(x), "output of the model"),
    "activation": (lambda m, x, mask: m.a(m.norm(x).relu()), "relu"),
    "maximum": (lambda m, x, mask: m.a(m.norm(x).amax(1)), "amax"),
    "stock, viewed": (lambda m, x, mask: m.stock(x.mT).view(len(x), -1), "view"),
    "sum": (lambda m, x, mask: m.a(m.norm(x).sum(1)), "summed"),
    "masked": (lambda m, x, mask: m.a(m.norm(x) * mask[..., None]), "masked"),
    "masked, plain mean": (lambda m, x, mask: m.a((m.norm(x) * mask[..., None]).mean(1)), "mean"),
    "position added": (lambda m, x, mask: m.a(m.norm(x) + m.c * mask[..., None]), "add"),
    "channels reversed": (lambda m, x, mask: m.a(m.norm(x).flip(-1)), "flip"),
    "channels joined": (lambda m, x, mask: m.wide(torch.cat([m.norm(x), x], -1)), "cat"),
    "padded convolution": (lambda m, x, mask: m.padded(m.norm(x).mT), "padded"),
    "shared reader": (lambda m, x, mask: m.a(m.norm(x)) * m.a(x), "cannot be rescaled"),
    "shared weight": (lambda m, x, mask: m.a(m.norm(x)) * F.linear(x, m.a.weight), "several layers"),
    "weight read": (lambda m, x, mask: m.a(m.norm(x)) / m.a.weight.norm(), "also read"),
    "nowhere for a bias": (lambda m, x, mask: m.norm(x) @ m.w, "no bias"),
    "residual of itself": (lambda m, x, mask: m.b((y := m.a(x)) + m.norm(y)), "same norm"),
    "in place, skip path": (overwrites_the_skip_path, "in place"),
    "in place, input": (overwrites_the_input_first, "in place"),
    "in place, argument": (overwrites_the_callers_tensor, "in place"),
    "item set": (sets_an_item, "setitem"),
    "attribute": (keeps_an_attribute, "attribute"),
    "product read twice": (reads_a_product_twice, "without its bias"),
    "loop": (loops, ""),
}


def unpadded_square_example():
    """T equals C and nothing is padded, so that sizes and values hide every difference they can."""
    return torch.randn(C, C, C), torch.ones(C, C, dtype=torch.bool)


def padded_input():
    return torch.randn(3, 5, C), torch.arange(5) < torch.tensor([[5], [2], [1]])


@pytest.mark.parametrize("name", FOLD_AWAY)
def test_folds_away(name):
    model = build(FOLD_AWAY[name])
    folded = fold(model, unpadded_square_example(), max_scale=None)
    assert fold_report(folded).left == {}
    assert multiply_adds_in(folded) == []
    assert_same_function(folded, model, *padded_input())


@pytest.mark.parametrize("name", STAY)
def test_stays_and_says_why(name):
    function, reason = STAY[name]
    model = build(function)
    folded = fold(model, unpadded_square_example(), max_scale=None)
    (norm,) = multiply_adds_in(folded)
    assert reason in fold_report(folded).left[norm]
    assert_same_function(folded, model, *padded_input())


def test_a_map_over_tokens_absorbs_nothing_even_when_t_equals_c():
    model = build(lambda m, x, mask: m.a(m.norm(x).transpose(1, 2)))
    folded = fold(model, unpadded_square_example())
    assert "another axis" in fold_report(folded).left["norm"]
    assert_same_function(folded, model, *unpadded_square_example())


def test_an_expert_that_the_example_missed_still_gets_true_input():
    def route(m, x):
        hidden, out = m.norm(x), torch.zeros_like(x)
        for index, expert in enumerate(m.experts):
            if (chosen := (x[..., 0] > 0) == index).any():
                out[chosen] = expert(hidden[chosen])
        return out

    model = as_if_trained(Program(route, norm=bn(), experts=nn.ModuleList(nn.Linear(C, C) for _ in range(2))))
    folded = fold(model, torch.rand(2, 3, C))
    assert "experts.0 may read it" in fold_report(folded).left["norm"]
    assert_same_function(folded, model, torch.randn(4, 5, C))


STEPS = (
    lambda m, x, y, mask: m(x),
    lambda m, x, y, mask: m(x),
    lambda m, x, y, mask: x + m(y),
    lambda m, x, y, mask: m(x) - 0.5 * y,
    lambda m, x, y, mask: x + y,
    lambda m, x, y, mask: m(x.tanh()),
    lambda m, x, y, mask: m(x.flip(1)),
    lambda m, x, y, mask: m(x * mask[..., None]),
    lambda m, x, y, mask: m(x).add_(y),
    lambda m, x, y, mask: m(torch.stack([x, y]).mean(0)),
)


def test_random_programs_fold_to_the_same_function():
    def run(m, x, mask):
        values = [x]
        for step, layer, one, other in m.steps:
            values.append(STEPS[step](m.layers[layer], values[one], values[other], mask))
        return m.head(values[-1])

    removed = 0
    for seed in range(150):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        layers = [bn(), *(draw.choice([bn(), nn.Linear(C, C, draw.random() < 0.7)]) for _ in range(7))]
        # Mostly a layer for each step; now and then one is shared.
        steps = [
            (draw.randrange(len(STEPS)), i if draw.random() < 0.9 else 0, i, draw.randint(max(0, i - 2), i))
            for i in range(8)
        ]
        used = {0} | {layer for step, layer, *_ in steps if step != 4}
        layers = nn.ModuleList(layer if i in used else nn.Identity() for i, layer in enumerate(layers))
        model = as_if_trained(Program(run, layers=layers, head=nn.Linear(C, 2), steps=steps), seed)
        folded = fold(model, unpadded_square_example(), max_scale=draw.choice([None, 1.3]))
        assert_same_function(folded, model, *padded_input())
        removed += len(fold_report(folded).removed)
    assert removed > 100
