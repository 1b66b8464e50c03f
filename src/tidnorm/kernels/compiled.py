"""The training pass under `torch.compile`.

The sums and rules are registered operators, which the compiler cannot reorder around the buffers. The
two maps are plain PyTorch, so that it fuses them with their neighbours.
"""

from typing import Any

import torch
from torch import Tensor

from tidnorm._core.internals import process_group_named
from tidnorm.kernels import dispatch, distributed, reference
from tidnorm.kernels.contract import BIAS_GRAD, PENALTY, SLOPE, STATS_ROWS, WEIGHT_GRAD, Rule, State

_library = torch.library.Library("tidnorm", "DEF")
_library.define(
    "forward_rule(Tensor x, Tensor? mask, Tensor mean, Tensor var, Tensor tracked, Tensor counters, "
    "Tensor tid_sums, float[] rule, str? group) -> Tensor"
)
_library.define(
    "backward_rule(Tensor dy, Tensor x, Tensor? mask, Tensor stats, Tensor? weight, Tensor? penalty_grad, "
    "Tensor(a!) mean, Tensor(b!) var, Tensor(c!) tracked, Tensor(d!) counters, Tensor(e!) tid_sums, "
    "float[] rule, str? group) -> Tensor"
)


def _forward_rule(x: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    *buffers, numbers, name = rest
    state, rule = State(*buffers), Rule(*numbers)
    group = (
        process_group_named(name)
        if name is not None and distributed.must_pool(state.counters, rule)
        else None
    )
    mask = None if mask is None else mask.contiguous()
    return dispatch.forward(x, mask, None, None, state, rule, group, None)


def _backward_rule(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    stats: Tensor,
    weight: Tensor | None,
    penalty_grad: Tensor | None,
    *rest: Any,
) -> Tensor:
    *buffers, numbers, name = rest
    state = State(*buffers)
    group = (
        process_group_named(name) if name is not None and distributed.pooled_last(state.counters) else None
    )
    mask = None if mask is None else mask.contiguous()
    return dispatch.backward(dy, x, mask, stats, weight, penalty_grad, state, Rule(*numbers), group, None)


def _vectors(count: int, x: Tensor) -> Tensor:
    return x.new_empty((count, x.shape[-1]), dtype=torch.promote_types(x.dtype, torch.float32))


_library.impl("forward_rule", _forward_rule, "CompositeExplicitAutograd")
_library.impl("backward_rule", _backward_rule, "CompositeExplicitAutograd")
torch.library.register_fake("tidnorm::forward_rule", lambda x, *_: _vectors(STATS_ROWS, x), lib=_library)
torch.library.register_fake("tidnorm::backward_rule", lambda dy, *_: _vectors(SLOPE + 1, dy), lib=_library)


def record(x: Tensor, mask: Tensor | None, state: State, rule: Rule, group: str | None) -> Tensor:
    """The `stats` of this batch."""
    return torch.ops.tidnorm.forward_rule(x.detach(), mask, *state, list(rule), group)


class Normalize(torch.autograd.Function):
    """Returns the output and each channel's penalty."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        stats: Tensor,
        state: State,
        rule: Rule,
        group: str | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mask, weight, stats)
        ctx.state, ctx.rule, ctx.group, ctx.has_bias = state, rule, group, bias is not None
        # Without `copy`, a cast that does nothing makes torch 2.11 pass zeros to `backward`.
        return reference.output(x, mask, stats, weight, bias).to(x.dtype, copy=True), stats[PENALTY].clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor, penalty_grads: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, weight, stats = ctx.saved_tensors
        rule = ctx.rule
        penalty_grad = penalty_grads if rule.mean_weight or rule.std_weight or rule.var_weight else None
        grads = torch.ops.tidnorm.backward_rule(
            dy, x, mask, stats, weight, penalty_grad, *ctx.state, list(rule), ctx.group
        )
        dx = reference.input_grad(dy, x, mask, stats, weight, grads).to(x.dtype)
        dweight = None if weight is None else grads[WEIGHT_GRAD]
        return dx, None, dweight, grads[BIAS_GRAD] if ctx.has_bias else None, None, None, None, None
