"""Recognises a feed-forward block from what its layers read and write, so that it can run by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tidnorm.distill.linear import is_plain, matrix

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: tuple[Activation, ...] = (
    F.gelu,
    partial(F.gelu, approximate="tanh"),
    F.relu,
    F.silu,
    lambda z: z * torch.sigmoid(1.702 * z),
    lambda z: F.relu(z).square(),
)
_TOLERANCE = 0.02  # Of the relative error. It allows for bf16.


@dataclass(frozen=True)
class Block:
    """The part before the last layer. `gate` says which half of a gated block's values is activated."""

    widening: Sequence[nn.Module]
    activation: Activation
    gate: int | None

    def neurons(self, x: Tensor) -> Tensor:
        values = [layer(x) for layer in self.widening]
        if self.gate is None:
            return self.activation(values[0])
        halves = values if len(values) == 2 else values[0].chunk(2, -1)
        return self.activation(halves[self.gate]) * halves[1 - self.gate]


@torch.no_grad()
def find_block(linears: Sequence[nn.Module], inputs: Mapping[nn.Module, Tensor]) -> Block | None:
    """The block, if any, that gives the last layer's input from that of the layers just before it."""
    *earlier, writer = linears
    wanted = inputs[writer].float()
    count = wanted.shape[-1]
    gates: dict[tuple[int, ...], list[int | None]] = {
        (count,): [None],
        (2 * count,): [0, 1],
        (count, count): [0, 1],
    }
    best, smallest = None, _TOLERANCE
    for widening in (earlier[-1:], earlier[-2:]):
        shapes = [matrix(layer).shape for layer in widening]
        if not widening or not all(map(is_plain, (*widening, writer))) or len(set(shapes)) > 1:
            continue
        x = inputs[widening[0]]
        for gate in gates.get(tuple(shape[0] for shape in shapes), []):
            for activation in _ACTIVATIONS if x.shape[:-1] == wanted.shape[:-1] else ():
                block = Block(widening, activation, gate)
                # Row by row, or a massive activation would pass for all the others.
                errors = (block.neurons(x) - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-20)
                if (error := float(errors.mean())) < smallest:
                    best, smallest = block, error
    return best
