"""One Transformer stack: Post-Norm or Pre-Norm, with any norm, as an encoder or a decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tidnorm.experiments.settings import Settings
from tidnorm.layers import Norm

KeysValues = tuple[Tensor, ...]


@dataclass
class Cache:
    """The keys and values of what a decoder has read: a prefix first, then one token a call."""

    length: int = 0
    past: dict[nn.Module, KeysValues] = field(default_factory=dict)
    memory: dict[nn.Module, KeysValues] = field(default_factory=dict)


class Attention(nn.Module):
    """Self-attention, or with `cross` attention to another sequence."""

    def __init__(self, settings: Settings, *, causal: bool = False, cross: bool = False) -> None:
        super().__init__()
        width = settings.width
        self.heads, self.head_width = settings.heads, width // settings.heads
        self.causal, self.dropout = causal, settings.attention_dropout
        self.project = nn.Linear(width, width if cross else 3 * width)
        if cross:
            self.project_memory = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(
        self, x: Tensor, bias: Tensor | None, cache: Cache | None, memory: Tensor | None = None
    ) -> Tensor:
        query, *pair = self._split(self.project(x))
        if memory is not None:
            known = {} if cache is None else cache.memory
            if self not in known:
                known[self] = self._split(self.project_memory(memory))
            pair = list(known[self])
        elif cache is not None:
            if cache.length:
                pair = [torch.cat(parts, dim=2) for parts in zip(cache.past[self], pair, strict=True)]
            cache.past[self] = tuple(pair)
        key, value = pair
        mixed = F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=bias,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and not (cache and cache.length),  # The newest token sees all the rest.
        )
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _split(self, projected: Tensor) -> tuple[Tensor, ...]:
        parts = projected.unflatten(-1, (-1, self.heads, self.head_width)).unbind(2)
        return tuple(part.transpose(1, 2) for part in parts)


class Residual(nn.Module):
    """A sub-layer with its skip connection and its norm."""

    def __init__(self, layer: nn.Module, norm: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.layer, self.norm = layer, norm
        self.dropout = nn.Dropout(settings.dropout)
        self.norm_first = settings.placement == "pre"

    def forward(self, x: Tensor, mask: Tensor | None, *arguments: Any) -> Tensor:
        if self.norm_first:
            return x + self.dropout(self.layer(_normalize(self.norm, x, mask), *arguments))
        return _normalize(self.norm, x + self.dropout(self.layer(x, *arguments)), mask)


class Block(nn.Module):
    def __init__(self, settings: Settings, norm: Callable[[], nn.Module], causal: bool, cross: bool) -> None:
        super().__init__()
        feedforward = nn.Sequential(
            nn.Linear(settings.width, settings.feedforward),
            nn.ReLU(),
            nn.Dropout(settings.activation_dropout),
            nn.Linear(settings.feedforward, settings.width),
        )
        self.attention = Residual(Attention(settings, causal=causal), norm(), settings)
        self.cross = Residual(Attention(settings, cross=True), norm(), settings) if cross else None
        self.feedforward = Residual(feedforward, norm(), settings)

    def forward(
        self, x: Tensor, mask: Tensor | None, bias: Tensor | None, memory: Tensor | None, cache: Cache | None
    ) -> Tensor:
        if self.cross is None:
            x = self.attention(x, mask, bias, cache)
        else:
            x = self.cross(self.attention(x, mask, None, cache), mask, bias, cache, memory)
        return self.feedforward(x, mask)


class Stack(nn.Module):
    """A block for each of `norms`, which make that block's norms. Sequences are padded on the right."""

    def __init__(
        self,
        settings: Settings,
        norms: list[Callable[[], nn.Module]],
        *,
        causal: bool = False,
        cross: bool = False,
    ) -> None:
        super().__init__()
        self.causal = causal
        self.blocks = nn.ModuleList(Block(settings, norm, causal, cross) for norm in norms)
        self.norm = norms[-1]() if settings.placement == "pre" else None

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        # A causal token never sees the padding to its right, so a decoder only masks its memory.
        keys = memory_mask if self.causal else mask
        bias = None if keys is None else torch.where(keys[:, None, None], 0.0, -torch.inf).to(x.dtype)
        for block in self.blocks:
            x = block(x, mask, bias, memory, cache)
        if cache is not None:
            cache.length += x.shape[1]
        return x if self.norm is None else _normalize(self.norm, x, mask)


def _normalize(norm: nn.Module, x: Tensor, mask: Tensor | None) -> Tensor:
    return norm(x, mask) if isinstance(norm, Norm) else norm(x)
