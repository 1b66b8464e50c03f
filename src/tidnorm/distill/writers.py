"""Finds, by experiment, the layers whose output is added to a norm's input."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.isolation import override
from tidnorm.distill.blocks import Block, find_block
from tidnorm.distill.linear import is_linear, matrix
from tidnorm.distill.teacher_student import TeacherStudent


@dataclass
class Writers:
    """
    Attributes:
        linear: The last linear layer before the norm.
        gain: What its output is multiplied by on the way, per channel.
        block: The rest of the feed-forward block that it ends, if it ends one.
        tables: Embeddings, where no linear layer writes.
    """

    linear: nn.Module | None = None
    gain: Tensor = field(default_factory=lambda: torch.ones(()))
    block: Block | None = None
    tables: list[nn.Embedding] = field(default_factory=list)

    @property
    def layers(self) -> list[nn.Module]:
        """All that the refit of this norm may change."""
        return [*self.tables, *filter(None, [self.linear]), *(self.block.widening if self.block else ())]

    @property
    def readers(self) -> list[nn.Module]:
        """The layers from whose inputs all that is written can be computed."""
        if self.linear is None:
            return list(self.tables)
        return [self.linear if self.block is None else self.block.widening[0]]


class _Run(NamedTuple):
    """One pass of the student. `recent` has, for each norm, the layers run since the norm before it."""

    recent: dict[str, list[nn.Module]]
    norm_inputs: dict[str, Tensor]
    inputs: dict[nn.Module, Tensor]
    outputs: dict[nn.Module, Tensor]


@torch.no_grad()
def find_writers(pair: TeacherStudent, batch: Batch) -> dict[str, Writers]:
    """For each norm, in the order of first calls. It takes a few passes, whatever the depth."""
    with pair.all_kept():
        plain = _record(pair, batch)
        suspects = {name: _suspects(pair, name, recent) for name, recent in plain.recent.items()}
        gains: dict[nn.Module, Tensor] = {}
        for turn in range(max(map(len, suspects.values()))):
            gains |= _gains(pair, batch, plain, {n: s[turn] for n, s in suspects.items() if turn < len(s)})
    plan = {}
    for name, modules in suspects.items():
        found = [module for module in modules if module in gains]
        if found and is_linear(found[0]):
            with pair.autocast():
                block = find_block([m for m in plain.recent[name] if is_linear(m)], plain.inputs)
            plan[name] = Writers(found[0], gains[found[0]], block)
        else:
            tables: list[Any] = [table for table in found if (gains[table] - 1).abs().max() < 0.01]
            plan[name] = Writers(tables=tables)
    return plan


def _record(pair: TeacherStudent, batch: Batch) -> _Run:
    run, called = _Run({}, {}, {}, {}), list[nn.Module]()

    def saw_layer(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        called.append(layer)
        if args and isinstance(output, Tensor):
            run.inputs[layer], run.outputs[layer] = args[0], output.clone()

    def saw_norm(name: str, x: Tensor, _: Tensor | None) -> None:
        if name not in run.recent:
            run.recent[name], run.norm_inputs[name] = called.copy(), x.clone()
        counts.update(called)
        called.clear()

    counts = Counter[nn.Module]()
    with ExitStack() as stack:
        for layer in pair.untied.values():
            stack.enter_context(layer.register_forward_hook(saw_layer))
        for name, stand_in in pair.stand_ins.items():
            override(stack, stand_in, "on_input", partial(saw_norm, name))
        pair.study(batch)
    counts.update(called)
    for recent in run.recent.values():  # Refitting a shared layer here would break its other uses.
        recent[:] = [layer for layer in recent if counts[layer] == 1 and layer in run.inputs]
    return run


def _suspects(pair: TeacherStudent, name: str, recent: list[nn.Module]) -> list[nn.Module]:
    width = pair.stand_ins[name].num_features
    linears = [module for module in recent if is_linear(module)]
    if linears and len(matrix(linears[-1])) == width:
        return linears[-1:]
    # A subclass may scale its rows or shift its indices.
    return [module for module in recent if type(module) is nn.Embedding and module.embedding_dim == width]


def _gains(
    pair: TeacherStudent, batch: Batch, plain: _Run, suspects: dict[str, nn.Module]
) -> dict[nn.Module, Tensor]:
    """Nudge each suspect's output, and see whether every token of its norm's input moves with it.

    Every layer and norm then goes on from its plain values, so that the nudges do not meet.
    """
    generator, nudges, gains = torch.Generator().manual_seed(0), {}, dict[nn.Module, Tensor]()
    for layer in suspects.values():
        output = plain.outputs[layer]
        signs = 1 - 2 * torch.randint(2, output.shape, generator=generator).to(output.device)
        nudges[layer] = signs * (output.float().abs().mean() + 1)

    def nudged(layer: nn.Module, *_: Any) -> Tensor:
        output = plain.outputs[layer]
        return (output + nudges.get(layer, 0)).to(output.dtype)

    def measure(name: str, x: Tensor, _: Tensor | None) -> None:
        if (before := waiting.pop(name, None)) is None or x.equal(before):
            return
        if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)):
            return  # It is expanded, so it cannot be changed in place.
        if (layer := suspects.get(name)) is not None and (
            nudge := _like(x, layer, nudges[layer])
        ) is not None:
            ratios = ((x.float() - before) / nudge).flatten(0, -2)
            gain = ratios.median(0).values  # Medians, because bf16 rounds the nudge away on massive values.
            if gain.any() and (ratios - gain).abs().mean() <= 0.05 * gain.abs().mean():
                gains[layer] = torch.ones_like(gain) if (gain - 1).abs().mean() < 0.02 else gain
        x.copy_(before)

    waiting = dict(plain.norm_inputs)
    with ExitStack() as stack:
        for layer in (layer for recent in plain.recent.values() for layer in recent):
            stack.enter_context(layer.register_forward_hook(nudged))
        for name, stand_in in pair.stand_ins.items():
            override(stack, stand_in, "on_input", partial(measure, name))
        pair.study(batch)
    return gains


def _like(x: Tensor, layer: nn.Module, output: Tensor) -> Tensor | None:
    """The layer's output laid over `x`. Positions are the same for every sequence."""
    if is_linear(layer):
        return output.reshape(x.shape) if output.numel() == x.numel() else None
    fits = output.ndim <= x.ndim and all(
        a in (1, b) for a, b in zip(output.shape[::-1], x.shape[::-1], strict=False)
    )
    return output if fits else None
