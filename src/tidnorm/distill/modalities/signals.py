"""Pictures and speech, as a model's processor leaves them: a floating-point array for each example."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_SAMPLE = 64  # Examples from which the range of the values is taken.
_UNCHANGED = 0.15  # The share of the examples that stay as they are.

Example = dict[str, Tensor]  # A row of each of the model's arguments.
Kind = Callable[[Tensor, random.Random], Tensor]


def noise(like: Tensor, rng: random.Random) -> Tensor:
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))


def stacked(examples: Sequence[Example]) -> Example:
    return {key: torch.stack([example[key] for example in examples]) for key in examples[0]}


class Signals(ABC):
    """`key` names the argument that holds the signal. `pack` makes a batch of some examples."""

    kinds: dict[str, Kind]

    def __init__(
        self, key: str, examples: Sequence[Example], tokens_each: int, pack: Callable[[list[Example]], Any]
    ) -> None:
        self._key, self._examples, self._tokens_each, self._pack = key, examples, tokens_each, pack
        sample = [example[key].float() for example in examples[:_SAMPLE]]
        self._low, self._high = min(float(x.min()) for x in sample), max(float(x.max()) for x in sample)

    @abstractmethod
    def _vary(self, x: Tensor, rng: random.Random) -> Tensor: ...

    def varied(self, batch: Any, rng: random.Random) -> Any:
        return self._changed(
            batch, lambda x, rng: x if rng.random() < _UNCHANGED else self._vary(x, rng), rng
        )

    def odd(self, tokens: int, rng: random.Random) -> Any:
        # The same step has real examples too, since the odd ones are all much alike.
        def mixed(x: Tensor, rng: random.Random) -> Tensor:
            return rng.choice([*self.kinds.values(), self._vary, self._vary])(x, rng)

        return self._changed(self._some(tokens, rng), mixed, rng)

    def openings(self, tokens: int, rng: random.Random) -> Iterator[Any]:
        return iter(())

    def checks(self) -> dict[str, list[Any]]:
        rng = random.Random("checks")
        return {name: [self._changed(self._some(1500, rng), kind, rng)] for name, kind in self.kinds.items()}

    def _some(self, tokens: int, rng: random.Random) -> Any:
        return self._pack([rng.choice(self._examples)] * max(1, round(tokens / self._tokens_each)))

    def _changed(self, batch: Any, change: Kind, rng: random.Random) -> Any:
        given = batch[self._key] if isinstance(batch, dict) else batch
        x = torch.stack([change(row.float(), rng) for row in given]).to(given.dtype)
        return batch | {self._key: x} if isinstance(batch, dict) else x

    def _other(self, like: Tensor, rng: random.Random) -> Tensor:
        other = rng.choice(self._examples)[self._key].float()
        return other if other.shape == like.shape else like

    def _within_range(self, shares: Tensor) -> Tensor:
        return self._low + (self._high - self._low) * shares


class Pictures(Signals):
    """Each is (channels, height, width)."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.kinds = {
            "noise": lambda x, rng: self._within_range(noise(x, rng)).lerp(x.mean(), rng.random() ** 2),
            "flat colours": lambda x, rng: self._within_range(noise(x[:, :1, :1], rng)).expand_as(x),
            "enlarged": lambda x, rng: _resized(_resized(self._other(x, rng), _shrunk(x, rng)), x.shape[1:]),
        }

    def _vary(self, x: Tensor, rng: random.Random) -> Tensor:
        """A few pictures have to stand for all: each is cropped, and most are mixed with another."""
        x, draw = _cropped(x, rng), rng.random()
        if draw < 0.5:
            rows, columns = _rectangle(x, rng.uniform(0.1, 0.6), rng)
            x[:, rows, columns] = _cropped(self._other(x, rng), rng)[:, rows, columns]
        elif draw < 0.75:
            x = x.lerp(_cropped(self._other(x, rng), rng), rng.uniform(0, 0.5))
        return x


def _rectangle(x: Tensor, area: float, rng: random.Random) -> tuple[slice, slice]:
    ratio = math.exp(rng.uniform(-0.15, 0.15))
    sides = [
        max(1, min(n, round(n * area**0.5 * r))) for n, r in zip(x.shape[1:], (ratio, 1 / ratio), strict=True)
    ]
    top, left = (rng.randint(0, n - side) for n, side in zip(x.shape[1:], sides, strict=True))
    return slice(top, top + sides[0]), slice(left, left + sides[1])


def _cropped(x: Tensor, rng: random.Random) -> Tensor:
    """Half keep their scale, since enlarging blurs them, and are shifted instead."""
    if rng.random() < 0.5:
        x = _resized(x[:, *_rectangle(x, rng.uniform(0.35, 1), rng)], x.shape[1:])
    else:
        down, right = (n // 5 for n in x.shape[1:])
        top, left = rng.randint(0, 2 * down), rng.randint(0, 2 * right)
        padded = F.pad(x, (right, right, down, down), "reflect")
        x = padded[:, top : top + x.shape[1], left : left + x.shape[2]]
    return x.flip(2) if rng.random() < 0.5 else x


def _shrunk(x: Tensor, rng: random.Random) -> list[int]:
    factor = rng.uniform(3, 14)
    return [math.ceil(n / factor) for n in x.shape[1:]]


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x[None], tuple(size), mode="bilinear", antialias=size[0] < x.shape[1])[0]


class Speech(Signals):
    """Each is a waveform, or a spectrogram whose longer axis is time. The words stay as they are."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.kinds = {
            "noise": lambda x, rng: x.mean() + x.std() * rng.uniform(1, 4) * (noise(x, rng) - 0.5),
            "silence": lambda x, rng: torch.full_like(x, 0 if x.ndim == 1 else self._low),
            "repetitive": self._looped,
        }

    def _vary(self, x: Tensor, rng: random.Random) -> Tensor:
        """Another pace, voice, loudness and noise."""
        time = _time_axis(x)
        x = _stretched(x, time, rng.uniform(0.9, 1.1))
        if x.ndim == 1:
            return rng.uniform(0.7, 1.3) * x + x.std() * rng.random() ** 3 * (noise(x, rng) - 0.5)
        x, spread = _stretched(x, 1 - time, rng.uniform(0.85, 1.2)), x.std()
        colour = F.interpolate(noise(torch.empty(1, 1, 5), rng), x.shape[1 - time], mode="linear")[0, 0]
        x = x + spread * 0.6 * (colour.unsqueeze(time) - rng.random())
        floor = x.min() + spread * (3 * rng.random() ** 2 + noise(x, rng) - 1.5)
        return x.maximum(floor)

    def _looped(self, x: Tensor, rng: random.Random) -> Tensor:
        length = x.shape[_time_axis(x)]
        period = rng.randint(1, max(1, length // 30))
        return x.index_select(_time_axis(x), torch.arange(length) % period + rng.randrange(length // 8 + 1))


def _time_axis(x: Tensor) -> int:
    return x.shape.index(max(x.shape))


def _stretched(x: Tensor, axis: int, factor: float) -> Tensor:
    """The same size, read faster or slower from its start. The last value goes on."""
    last = x.shape[axis] - 1
    places = (torch.arange(last + 1, dtype=torch.float64) * factor).clamp(max=last)
    below = places.long()
    shares = (places - below).float().view(-1, *[1] * (x.ndim - 1 - axis))
    return x.index_select(axis, below).lerp(x.index_select(axis, (below + 1).clamp(max=last)), shares)
