"""The five models: an embedding, the Transformer and a linear head. Each returns logits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tidnorm.experiments.settings import Settings
from tidnorm.experiments.transformer import Cache, Stack
from tidnorm.experiments.vocabulary import UNKNOWN
from tidnorm.layers import make_norm


class TextEmbedding(nn.Module):
    """Tokens and sinusoidal positions. A token with several ids, along a third axis, is their sum."""

    frequency: Tensor
    phase: Tensor

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__()
        width = settings.width
        self.table = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.table.weight, std=0.5 / math.sqrt(width))
        self.scale, self.token_dropout = math.sqrt(width), settings.token_dropout
        self.neighbours = nn.Linear(3 * width, width) if settings.convolution else None
        self.dropout = nn.Dropout(settings.dropout)
        channels = torch.arange(width)
        self.register_buffer("frequency", 1e4 ** (-2 * (channels // 2) / width), persistent=False)
        self.register_buffer("phase", channels % 2 * math.pi / 2, persistent=False)

    def forward(self, tokens: Tensor, mask: Tensor | None = None, start: int = 0) -> Tensor:
        if self.training and self.token_dropout:
            dropped = torch.rand(tokens.shape, device=tokens.device) < self.token_dropout
            tokens = tokens.masked_fill(dropped, UNKNOWN)
        x = self.table(tokens)
        x = (x.sum(2) if tokens.dim() == 3 else x) * self.scale
        if self.neighbours is not None:
            # A width-3 convolution as a linear map, which needs no new plan for each batch shape.
            wide = F.pad(x if mask is None else torch.where(mask[..., None], x, 0), (0, 0, 1, 1))
            x = x + self.neighbours(torch.cat([wide[:, :-2], x, wide[:, 2:]], dim=-1)).relu()
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        return self.dropout(x + (positions[:, None] * self.frequency + self.phase).sin())


class Tagger(nn.Module):
    def __init__(self, settings: Settings, vocab_size: int, classes: int) -> None:
        super().__init__()
        self.embedding = TextEmbedding(settings, vocab_size)
        self.encoder = Stack(settings, _norms(settings, settings.layers))
        self.head = nn.Linear(settings.width, classes)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens, mask), mask))


class Classifier(Tagger):
    """Averages logits rather than hidden states: the same function, but the last norm meets a linear map."""

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        logits = torch.where(mask[..., None], super().forward(tokens, mask), 0)
        return logits.sum(1) / mask.sum(1, keepdim=True)


class VisionClassifier(nn.Module):
    """A small ViT on (batch, height, width, 3) pixels from 0 to 255."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        self.patch_size = settings.patch_size
        self.embedding = nn.Linear(3 * settings.patch_size**2, settings.width)
        patches = (settings.image_size // settings.patch_size) ** 2
        self.positions = nn.Parameter(0.2 * torch.randn(patches, settings.width))
        self.encoder = Stack(settings, _norms(settings, settings.layers))
        self.head = nn.Linear(settings.width, classes)

    def forward(self, images: Tensor) -> Tensor:
        size = self.patch_size
        patches = images.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
        pixels = patches.flatten(3).flatten(1, 2).to(self.positions.dtype) / 64 - 2
        return self.head(self.encoder(self.embedding(pixels) + self.positions)).mean(1)


class Writer(nn.Module):
    """A causal decoder whose head is tied to its embedding."""

    def __init__(self, settings: Settings, vocab_size: int, decoder: Stack) -> None:
        super().__init__()
        self.embedding = TextEmbedding(settings, vocab_size)
        self.decoder = decoder
        self.head = nn.Linear(settings.width, vocab_size)
        self.head.weight = self.embedding.table.weight
        nn.init.zeros_(self.head.bias)

    def next_logits(self, tokens: Tensor, cache: Cache, **memory: Tensor) -> Tensor:
        """The logits after `tokens`, which continue what `cache` holds."""
        x = self.embedding(tokens, start=cache.length)
        return self.head(self.decoder(x, cache=cache, **memory)[:, -1])


class LanguageModel(Writer):
    def __init__(self, settings: Settings, vocab_size: int) -> None:
        decoder = Stack(settings, _norms(settings, settings.layers), causal=True)
        super().__init__(settings, vocab_size, decoder)

    def hidden(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.decoder(self.embedding(tokens), mask)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.head(self.hidden(tokens, mask))


class Translator(Writer):
    def __init__(self, settings: Settings, vocab_size: int) -> None:
        norms = _norms(settings, settings.decoder_layers, chosen=settings.norm_scope == "everywhere")
        super().__init__(settings, vocab_size, Stack(settings, norms, causal=True, cross=True))
        self.encoder = Stack(settings, _norms(settings, settings.layers))

    def encode(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(self.embedding(tokens), mask)

    def hidden(self, tokens: Tensor, mask: Tensor, target: Tensor, target_mask: Tensor) -> Tensor:
        memory = self.encode(tokens, mask)
        return self.decoder(self.embedding(target), target_mask, memory, mask)

    def forward(self, tokens: Tensor, mask: Tensor, target: Tensor, target_mask: Tensor) -> Tensor:
        return self.head(self.hidden(tokens, mask, target, target_mask))


def build_model(settings: Settings, vocab_size: int, classes: int) -> nn.Module:
    """A new model for `settings.task`."""
    match settings.task:
        case "tag":
            return Tagger(settings, vocab_size, classes)
        case "classify":
            return Classifier(settings, vocab_size, classes)
        case "image":
            return VisionClassifier(settings, classes)
        case "lm":
            return LanguageModel(settings, vocab_size)
        case "translate":
            return Translator(settings, vocab_size)


def _norms(settings: Settings, blocks: int, chosen: bool = True) -> list[Callable[[], nn.Module]]:
    """For each block, what makes its norms: the chosen kind in the first `norm_layers`, then LayerNorm."""
    first = blocks if settings.norm_layers is None else settings.norm_layers
    return [
        partial(make_norm, settings.norm, settings.width, **_norm_options(settings))
        if chosen and index < first
        else partial(make_norm, "ln", settings.width)
        for index in range(blocks)
    ]


def _norm_options(settings: Settings) -> dict[str, Any]:
    steps = settings.total_steps
    shared = {"momentum": settings.momentum}
    mean_weight, std_weight = (
        settings.penalty_weight if weight is None else weight
        for weight in (settings.mean_weight, settings.std_weight)
    )
    penalty = {"mean_weight": mean_weight, "std_weight": std_weight, "l1_variance": settings.l1_variance}
    # A freeze planned for a far longer run is never reached.
    total_steps = {"freeze": steps, "none": math.ceil((steps + 2) / settings.freeze_at), "renorm": None}[
        settings.ending
    ]
    options: dict[str, dict[str, Any]] = {
        "bn": shared,
        "rbn": shared | penalty,
        "balanced": shared
        | {"total_steps": total_steps, "strength": settings.strength, "freeze_at": settings.freeze_at},
        # The baselines' own warm-ups suit runs of about 100,000 steps; they keep their share of this one.
        "brn": shared | {"warmup": max(1, steps // 20)},
        "powernorm": {"warmup": max(1, steps // 10)},
        "mabn": {"warmup": max(1, min(100, steps // 10))},
    }
    return options.get(settings.norm, {})
