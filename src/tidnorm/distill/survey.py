"""What the teacher's norms do to some batches: how far their outputs range, and how much each matters."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError
from tidnorm._core.tensors import real_rows
from tidnorm.distill.teacher_student import TeacherStudent, Trace

_MARGIN = 1.2
SINK = 4  # A token's deviation, in times the median token's.


class _Effect(NamedTuple):
    deviation: Tensor  # Of each token.
    slope: Tensor  # How the output changes with the scale of that token at this norm.


class Survey:
    def __init__(self, pair: TeacherStudent) -> None:
        self._pair, self.tokens = pair, 0
        self._ranges: dict[str, Tensor] = {}
        self._effects: dict[str, list[_Effect]] = defaultdict(list)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, batch: Batch, weigh: bool) -> None:
        """With `weigh`, the batch also counts toward the harm, which takes a backward pass."""
        trace = self._pair.teach(batch)
        self.tokens += trace.tokens
        if not trace.norms[-1].y.isfinite().all():
            raise InputError(
                "The model itself gives a NaN or an infinity on some of these batches. "
                "Leave those out, and fill any padding with finite values."
            )
        for name, _, y, _ in trace.norms:
            rows = y.flatten(0, -2)
            rows = torch.cat(
                [torch.stack([rows.amin(0), rows.amax(0)]).float(), self._ranges.get(name, rows[:1])]
            )
            self._ranges[name] = torch.stack([rows.amin(0), rows.amax(0)])
        if weigh:
            with self._pair.all_kept(), torch.enable_grad():
                self._weigh(self._pair.study(batch))

    def bounds(self, name: str) -> tuple[Tensor, Tensor]:
        """For each channel, a fifth more than the range of the teacher's normalised values."""
        stand_in = self._pair.stand_ins[name]
        # No normalised value passes the root of the width, whatever a weight near zero makes of rounding.
        most = torch.full_like(stand_in.shift, stand_in.num_features**0.5)
        if name not in self._ranges:
            return -most, most
        ends = (
            ((self._ranges[name] - stand_in.teacher_bias) / stand_in.teacher_gain)
            .nan_to_num(0)
            .clamp(-most, most)
        )
        middle, half = ends.mean(0), (ends[1] - ends[0]).abs() / 2
        half = _MARGIN * half.maximum(half.median() / 2)
        return middle - half, middle + half

    def harm(self) -> dict[str, float]:
        """Each norm's share of the first-order damage, were every token divided by the best one deviation.

        The most harmful comes first.
        """
        harms = dict.fromkeys(self._pair.stand_ins, 0.0)
        for name, found in self._effects.items():
            deviation, slope = (torch.cat(column) for column in zip(*found, strict=True))
            ratio = deviation / deviation.median()
            slope = slope * (ratio < SINK)  # The refit takes massive activations away.
            scale = (ratio * slope.square()).sum() / (ratio * slope).square().sum()
            harms[name] = float(((scale * ratio - 1) * slope).square().sum().nan_to_num(0))
        total = sum(harms.values()) or 1.0
        return {name: harms[name] / total for name in sorted(harms, key=lambda name: -harms[name])}

    def passes_sinks_on(self, name: str) -> bool:
        """Whether massive tokens reach the next norm too, as in Pre-Norm. They must go even if it stays."""
        names = list(self._effects)
        both = names[names.index(name) :][:2] if name in names else []
        deviations = [torch.cat([effect.deviation for effect in self._effects[key]]) for key in both]
        sinks = [deviation > SINK * deviation.median() for deviation in deviations]
        return len(sinks) == 2 and len(sinks[0]) == len(sinks[1]) and bool((sinks[0] & sinks[1]).any())

    def _weigh(self, trace: Trace) -> None:
        """One backward pass, along a random direction of the output, serves all norms."""
        matched = [real_rows(x, trace.mask_for(x)).float() for x in trace.matched() if x.requires_grad]
        if not matched:
            return
        directions = [
            torch.randn(x.shape, generator=self._generator).to(x.device) / x.detach().norm().clamp(min=1e-12)
            for x in matched
        ]
        gradients = torch.autograd.grad(
            matched, [call.y for call in trace.norms], directions, allow_unused=True
        )
        for (name, x, y, mask), dy in zip(trace.norms, gradients, strict=True):
            if dy is not None:
                stand_in = self._pair.stand_ins[name]
                slope = (dy * (y - stand_in.teacher_bias)).detach().sum(-1, keepdim=True)
                deviation = stand_in.standardised(x.detach())[1]
                self._effects[name].append(_Effect(real_rows(deviation, mask), real_rows(slope, mask)))
