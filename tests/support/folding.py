"""Models with non-trivial batch norms, and the comparisons that the folding tests share."""

import copy

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tidnorm._core.tensors import tensors_in
from tidnorm.fold.modules import ScaleShift
from tidnorm.layers import MaskedBatchNorm, Norm
from tidnorm.layers.recognise import find_norms

WIDTH = 8


def bn(width=WIDTH):
    return MaskedBatchNorm(width)


def as_if_trained(model, seed=0):
    """Random statistics, gains and biases, so that a norm that is dropped or misplaced shows."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, Norm | _BatchNorm):
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    if name in ("weight", "bias", "running_mean", "running_var"):
                        noise = 0.8 * torch.rand(tensor.shape, generator=generator).to(tensor) - 0.4
                        tensor += noise * tensor if name == "running_var" else noise
    return model.eval()


def norms_in(model):
    ours = [name for name, module in model.named_modules() if isinstance(module, Norm | _BatchNorm)]
    return ours + list(find_norms(model))


def multiply_adds_in(model):
    return [name for name, module in model.named_modules() if isinstance(module, ScaleShift)]


def assert_same_function(folded, model, *args, **kwargs):
    """Against the original in float64."""
    wide = [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    with torch.no_grad():
        expected = list(tensors_in(copy.deepcopy(model).double().eval()(*copy.deepcopy(wide), **kwargs)))
        actual = list(tensors_in(folded(*copy.deepcopy(args), **kwargs)))
    assert expected
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one.double(), other.double(), rtol=1e-4, atol=1e-4)


class Program(nn.Module):
    """A model from a function of (self, *inputs) and its named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    def __init__(self, pre_norm, bias):
        super().__init__()
        self.pre_norm = pre_norm
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True, bias=bias)
        self.up, self.down = nn.Linear(WIDTH, 16, bias), nn.Linear(16, WIDTH, bias)
        self.norm1, self.norm2 = bn(), bn()

    def attend(self, x):
        return self.attention(x, x, x, need_weights=False)[0]

    def forward(self, x):
        if self.pre_norm:
            x = x + self.attend(self.norm1(x))
            return x + self.down(self.up(self.norm2(x)).relu())
        x = self.norm1(x + self.attend(x))
        return self.norm2(x + self.down(self.up(x).relu()))


class Encoder(nn.Module):
    """A hand-written classifier with more than one way to call it."""

    def __init__(self, pre_norm=False, layers=2, bias=True):
        super().__init__()
        self.embedding = nn.Embedding(20, WIDTH)
        self.blocks = nn.Sequential(*(Block(pre_norm, bias) for _ in range(layers)))
        self.norm = bn() if pre_norm else nn.Identity()
        self.head = nn.Linear(WIDTH, 3, bias)

    def features(self, tokens):
        return self.norm(self.blocks(self.embedding(tokens)))

    def predict(self, tokens):
        return self.head(self.features(tokens)[:, 0]).softmax(-1)

    def forward(self, tokens, pooled=False, first_only=False):
        hidden = self.features(tokens)
        logits = self.head(hidden[:, 0] if first_only else hidden)
        return (logits, hidden.mean(1)) if pooled else logits


def tokens(batch=3, length=5, seed=0):
    return torch.randint(20, (batch, length), generator=torch.Generator().manual_seed(seed))
