"""Whatever the layout and the padding: the right mask or a MaskError, and never another mask."""

import random

import pytest
import torch
from support.conversion import converted, masks_used
from torch import nn

from tidnorm import MaskError

WIDTH, FEATURES, HEADS = 8, 5, 2
# How the rows of the norm's input follow from (batch, time).
LAYOUTS = {
    "batch first": lambda x: x,
    "time first": lambda x: x.transpose(0, 1).contiguous(),
    "flat": lambda x: x.flatten(0, 1),
    "heads": lambda x: x[:, :, None].repeat_interleave(HEADS, 2),
    "heads first": lambda x: x[:, :, None].repeat_interleave(HEADS, 2).transpose(1, 2),
}
# An argument's name, how it is made, and whether that is what the convention of this name says.
ARGUMENTS = [
    ("attention_mask", lambda real: real, True),
    ("attention_mask", lambda real: real.long(), True),
    ("attention_mask", lambda real: real.float().log(), True),
    ("attention_mask", lambda real: (~real[:, None, None]) * -1e9, True),
    ("src_key_padding_mask", lambda real: ~real, True),
    ("key_padding_mask", lambda real: real.float().log(), True),
    ("lengths", lambda real: real.sum(1), True),
    ("attention_mask", lambda real: ~real, False),
    ("key_padding_mask", lambda real: real, False),
    ("mask", lambda real: real, False),
    ("mask", lambda real: ~real, False),
    ("pad_mask", lambda real: (~real).long(), False),
    ("padding_idx", lambda real: None, True),
]


class Model(nn.Module):
    def __init__(self, layout, tokens, padding_idx):
        super().__init__()
        self.layout, self.tokens = layout, tokens
        self.embed = nn.Embedding(1000, WIDTH, padding_idx) if tokens == "ids" else nn.Linear(FEATURES, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, **given):
        return self.norm(LAYOUTS[self.layout](self.embed(x.mT if self.tokens == "channels first" else x)))


def draw_batch(rng, tokens, left, visible):
    count, length = rng.randint(1, 6), rng.randint(2, 7)
    longest = rng.choice([length, rng.randint(1, length)])
    lengths = [longest] + [rng.randint(0 if rng.random() < 0.3 else 1, longest) for _ in range(count - 1)]
    rng.shuffle(lengths)
    real = torch.arange(length) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    if tokens == "ids":
        x = 1 + torch.randperm(999)[: real.numel()].view(real.shape)
        return x * real if visible else x, real
    x = torch.randn(count, length, FEATURES) * (real[..., None] if visible else 1)
    return x.mT if tokens == "channels first" else x, real


def run(seed):
    """Whether the model trained on four batches, and whether it had to."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout, (name, make, conventional) = rng.choice(list(LAYOUTS)), rng.choice(ARGUMENTS)
    tokens = "ids" if name == "padding_idx" else rng.choice(["ids", "frames", "channels first"])
    left, visible = name != "lengths" and rng.random() < 0.5, name == "padding_idx" or rng.random() < 0.5
    model = converted(Model(layout, tokens, 0 if name == "padding_idx" else None))
    outputs, must_train = [], conventional
    model.register_forward_hook(lambda *call: outputs.append(call[-1]))
    for step in range(4):
        x, real = draw_batch(rng, tokens, left, visible)
        sizes = [*real.shape, FEATURES, HEADS]
        # A convention may be refused only where the sizes do not tell the axes apart.
        must_train &= len(real) > 1 and len(set(sizes)) == len(sizes)
        expected = LAYOUTS[layout](real)
        try:
            mask = masks_used(model, x, **({} if name == "padding_idx" else {name: make(real)}))["norm"]
            (outputs[-1] * torch.randn_like(outputs[-1]))[expected].sum().backward()
        except MaskError:
            return False, must_train
        assert torch.equal(torch.ones_like(expected) if mask is None else mask, expected), (seed, step)
    return True, must_train


@pytest.mark.parametrize("first", range(0, 1500, 500))
def test_the_right_mask_or_an_error(first):
    outcomes = {seed: run(seed) for seed in range(first, first + 500)}
    assert [seed for seed, (trained, must_train) in outcomes.items() if must_train and not trained] == []
    assert 150 < sum(trained for trained, _ in outcomes.values()) < 350
