"""Whole models in the styles that tutorials and research code use."""

import pytest
import torch
from support.conversion import masks_used
from support.families import VOCABULARY, WIDTH, OwnNorm, padded_ids
from torch import nn

import tidnorm


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, query, key, value, mask=None):
        scores = self.q(query) @ self.k(key).mT / 4
        return (scores if mask is None else scores.masked_fill(mask == 0, -1e9)).softmax(-1) @ self.v(value)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = OwnNorm(WIDTH)

    def forward(self, x, sublayer):
        return x + sublayer(self.norm(x))


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.residual = Attention(), Residual()

    def forward(self, x, mask):
        return self.residual(x, lambda x: self.attention(x, x, x, mask))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.cross, self.source_norm = Attention(), Attention(), nn.LayerNorm(WIDTH)
        self.residuals = nn.ModuleList([Residual(), Residual()])

    def forward(self, x, memory, src_mask, tgt_mask):
        memory = self.source_norm(memory)
        x = self.residuals[0](x, lambda x: self.own(x, x, x, tgt_mask))
        return self.residuals[1](x, lambda x: self.cross(x, memory, memory, src_mask))


class Sublayers(nn.Module):
    """Sub-layers passed as functions, and a target mask that has the causal one in it."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.source_layer, self.target_layer = EncoderLayer(), DecoderLayer()
        self.source_norm, self.target_norm = OwnNorm(WIDTH), OwnNorm(WIDTH)

    def forward(self, src, tgt, src_mask, tgt_mask):
        memory = self.source_norm(self.source_layer(self.embedding(src), src_mask))
        return self.target_norm(self.target_layer(self.embedding(tgt), memory, src_mask, tgt_mask))

    @staticmethod
    def arguments(src, tgt):
        past = torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool).tril()
        return src, tgt, (src != 0)[:, None], (tgt != 0)[:, None] & past


class TimeFirst(nn.Module):
    """torch's own Transformer with its defaults, and a norm after each embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.source_norm, self.target_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 32)

    def forward(self, src, trg, tgt_mask, src_padding_mask, tgt_padding_mask):
        source, target = self.source_norm(self.embedding(src)), self.target_norm(self.embedding(trg))
        masks = (src_padding_mask, tgt_padding_mask, src_padding_mask)
        return self.transformer(source, target, None, tgt_mask, None, *masks)

    @staticmethod
    def arguments(src, tgt):
        future = torch.ones(tgt.shape[1], tgt.shape[1], dtype=torch.bool).triu(1)
        return src.T, tgt.T, future, src == 0, tgt == 0


class MasksInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.source_layer, self.target_layer = EncoderLayer(), DecoderLayer()

    def forward(self, src, tgt):
        _, _, src_mask, tgt_mask = Sublayers.arguments(src, tgt)
        memory = self.source_layer(self.embedding(src), src_mask)
        return self.target_layer(self.embedding(tgt), memory, src_mask, tgt_mask)

    @staticmethod
    def arguments(src, tgt):
        return src, tgt


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("kind", [Sublayers, TimeFirst, MasksInside])
@pytest.mark.parametrize(
    "lengths",
    [((7, 5, 3), (2, 6, 4)), ((7, 5, 3), (2, 7, 4)), ((4, 3, 2, 1), (4, 4, 2, 3)), ((4,) * 4, (4,) * 4)],
    ids=["all differ", "source=target", "all equal", "all equal and full"],
)
def test_every_norm_follows_its_own_side(kind, lengths):
    torch.manual_seed(0)
    model = tidnorm.convert(kind(), "bn")
    for source_lengths, target_lengths in [lengths, ((3, 6, 1, 5), (6, 2, 2, 4)), ((1, 3, 2), (3, 1, 1))]:
        (src, src_real), (tgt, tgt_real) = padded_ids(source_lengths), padded_ids(target_lengths, seed=1)
        for name, mask in masks_used(model, *kind.arguments(src, tgt)).items():
            expected = src_real if "source" in name or "encoder" in name else tgt_real
            assert torch.equal(mask, expected.T if kind is TimeFirst else expected), name
