"""Cross-entropy sums: the label-smoothed loss, and beside it the plain one, which has no gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tidnorm.experiments.examples import IGNORED

# Logits to hold at once: what a CPU's cache keeps, or what a GPU has room for.
_LOGITS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 26}


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    logits, labels = logits.flatten(0, -2).float(), labels.flatten()
    loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
    return loss, F.cross_entropy(logits.detach(), labels, reduction="sum") if smoothing else loss.detach()


def head_cross_entropy(
    hidden: Tensor, head: nn.Linear, labels: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`cross_entropy(head(hidden), ...)` without keeping the logits, which dwarf a small model."""
    hidden, labels = hidden.flatten(0, -2), labels.flatten()
    kind = hidden.device.type
    if kind == "cpu":  # On a GPU, dropping the padding would make the host wait.
        real = (labels != IGNORED).nonzero().squeeze(1)
        hidden, labels = hidden.index_select(0, real), labels[real]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    operands = (tensor.to(dtype) for tensor in (hidden, head.weight, head.bias))
    with torch.autocast(kind, enabled=False):
        return _HeadCrossEntropy.apply(*operands, labels, smoothing, torch.is_grad_enabled())


class _HeadCrossEntropy(torch.autograd.Function):
    """Works out the gradients in the forward pass, a chunk of rows at a time, while their logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, smoothing: float, train: bool
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        real, labels = (labels != IGNORED).unsqueeze(1), labels.clamp(min=0).unsqueeze(1)
        size = max(64, _LOGITS_AT_ONCE[hidden.device.type] // len(weight))
        plain, uniform, d_hidden = [], [], []
        d_weight, d_bias = (torch.zeros_like(tensor, dtype=wide) for tensor in (weight, bias))
        for x, label, counts in zip(hidden.split(size), labels.split(size), real.split(size), strict=True):
            log_p = torch.addmm(bias, x, weight.T).log_softmax(1, dtype=wide)
            plain.append(log_p.gather(1, label))
            if smoothing:
                uniform.append(log_p.mean(1, keepdim=True))
            if train:
                d_logits = log_p.exp_().sub_(smoothing / len(weight)) if smoothing else log_p.exp_()
                d_logits = d_logits.scatter_(1, label, smoothing - 1, reduce="add").to(x.dtype)
                d_hidden.append(d_logits @ weight * counts)
                d_weight += d_logits.T @ (x * counts)
                d_bias += (counts.T.to(x.dtype) @ d_logits).squeeze(0)
        if train:
            ctx.save_for_backward(torch.cat(d_hidden), d_weight, d_bias)
        loss = -(torch.cat(plain) * real).sum()
        ctx.mark_non_differentiable(loss)
        smoothed = (1 - smoothing) * loss
        return smoothed - smoothing * (torch.cat(uniform) * real).sum() if smoothing else smoothed, loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * d_loss for gradient in ctx.saved_tensors), None, None, None
