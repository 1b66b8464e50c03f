"""The training pass as an autograd function. It saves the input and vectors of length C, nothing else."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tidnorm._core.errors import TidnormError
from tidnorm._core.internals import direct_apply
from tidnorm.kernels import dispatch
from tidnorm.kernels.contract import BIAS_GRAD, PENALTY, WEIGHT_GRAD, Rule, State


@dataclass(slots=True)
class TrainingPass:
    """One training pass of one layer, from its forward to its backward."""

    prior: State  # read by the forward pass
    state: State  # written by the backward pass
    rule: Rule
    group: ProcessGroup | None
    wants_penalty: bool = False
    penalty_grad: Tensor | None = None  # set if the penalty's gradient arrives outside this call's graph
    stats: Tensor = field(init=False)
    finished: bool = False


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        call: TrainingPass,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y = torch.empty_like(x, memory_format=torch.contiguous_format)
        call.stats = dispatch.forward(x, mask, weight, bias, call.prior, call.rule, call.group, y)
        ctx.save_for_backward(x, mask, weight)
        ctx.call = call
        return (y, call.stats[PENALTY]) if call.wants_penalty else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor, penalty_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TidnormError(
                "tidnorm's batch norms have no second derivative in training mode, and create_graph=True "
                "asks for one. Put the layer in eval mode for this pass."
            )
        x, mask, weight = ctx.saved_tensors
        call = ctx.call
        needs_dx, _, needs_dweight, needs_dbias, _ = ctx.needs_input_grad
        if call.penalty_grad is not None:
            penalty_grad = call.penalty_grad
        # A retained graph can be run again, but its batch counts once.
        state = None if call.finished else call.state
        call.finished = True
        dx = torch.empty_like(x, memory_format=torch.contiguous_format) if needs_dx else None
        grads = dispatch.backward(
            dy, x, mask, call.stats, weight, penalty_grad, state, call.rule, call.group, dx
        )
        dweight = grads[WEIGHT_GRAD] if needs_dweight else None
        return dx, None, dweight, grads[BIAS_GRAD] if needs_dbias else None, None


normalize = direct_apply(_Normalize)
