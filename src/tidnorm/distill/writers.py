"""Finds, by experiment, the layers whose output is added to a norm's input."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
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
    def readers(self) -> list[nn.Module]:
        """The layers from whose inputs all that is written can be computed."""
        if self.linear is None:
            return list(self.tables)
        return [self.linear if self.block is None else self.block.widening[0]]


def recent_layers(pair: TeacherStudent, batch: Batch) -> dict[str, list[nn.Module]]:
    """For each norm in the order of first calls, the untied layers that ran since the norm before it."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in (*pair.untied.values(), *pair.stand_ins.values()):
            hooks.enter_context(module.register_forward_hook(lambda module, *_: called.append(module)))
        pair.study(batch)
    names: dict[nn.Module, str] = {module: name for name, module in pair.stand_ins.items()}
    layers: dict[str, list[nn.Module]] = {}
    recent: list[nn.Module] = []
    for module in called:
        if module in names:
            layers.setdefault(names[module], recent)
            recent = []
        elif called.count(module) == 1:  # Refitting a shared layer here would break its other uses.
            recent.append(module)
    return layers


def find_writers(pair: TeacherStudent, name: str, recent: list[nn.Module], batch: Batch) -> Writers:
    width = pair.stand_ins[name].num_features
    linears = [module for module in recent if is_linear(module)]
    if linears and len(matrix(linears[-1])) == width:
        gain = _gain(pair, name, linears[-1], batch)
        return Writers() if gain is None else Writers(linears[-1], gain, _block(pair, name, linears, batch))
    # A subclass may scale its rows or shift its indices.
    tables = [module for module in recent if type(module) is nn.Embedding and module.embedding_dim == width]
    gains = [(table, _gain(pair, name, table, batch)) for table in tables]
    return Writers(
        tables=[table for table, gain in gains if gain is not None and (gain - 1).abs().max() < 0.01]
    )


def _block(pair: TeacherStudent, name: str, linears: list[nn.Module], batch: Batch) -> Block | None:
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for layer in linears:
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, args: inputs.update({m: args[0]})))
        pair.study(batch, until=name)
    with pair.autocast():
        return find_block(linears, inputs)


def _gain(pair: TeacherStudent, name: str, module: nn.Module, batch: Batch) -> Tensor | None:
    """Nudge the module's output, and see whether every token of the norm's input moves alike."""
    nudges: list[Tensor] = []

    def nudge(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        signs = 1 - 2 * (torch.arange(output.shape[-1], device=output.device) % 2)
        nudges.append(signs * (output.abs().mean() + 1))
        return output + nudges[-1]

    def norm_input() -> Tensor:
        return pair.study(batch, until=name).norms[-1].x.float().flatten(0, -2)

    before = norm_input()
    with module.register_forward_hook(nudge):
        gains = (norm_input() - before) / nudges[0]
    # Medians, because bf16 rounds the nudge away on massive activations.
    gain = gains.median(0).values
    if not gain.any() or (gains - gain).abs().mean() > 0.05 * gain.abs().mean():
        return None
    return torch.ones_like(gain) if (gain - 1).abs().mean() < 0.02 else gain
