"""Change the weights as a plan says."""

import torch
from torch import Tensor, nn

from tidnorm.fold.graph import Affine, Graph, Map
from tidnorm.fold.plan import Plan

_ROWS_AT_ONCE = 4096  # Bounds the float64 copy of a vocabulary-sized matrix.


@torch.no_grad()
def rewrite_maps(model: nn.Module, graph: Graph, plan: Plan) -> list[str]:
    """Rewrite every map once. Returns the modules that gained a bias."""
    gained: list[str] = []
    for call in {call.key: call for call in graph.maps}.values():
        before, after = plan.stored_as(call.source), plan.taken_back(call)
        if (stream := plan.stored_as(call.result)) is not None:
            after = Affine(1 / stream.scale, torch.zeros_like(stream.scale))
        if before is not None or after is not None:
            gained += _rewrite(model, call, before, after)
    return list(dict.fromkeys(gained))


def _rewrite(model: nn.Module, call: Map, before: Affine | None, after: Affine | None) -> list[str]:
    weight = call.weight.of(model.get_parameter(call.weight.parameter))
    old_bias = None if call.bias is None else call.bias.of(model.get_parameter(call.bias.parameter))
    bias = torch.zeros(len(weight), dtype=torch.float64) if old_bias is None else _exact(old_bias)
    kernel = [1] * (weight.ndim - 2)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        block = _exact(weight[rows])
        if before is not None:
            bias[rows] += torch.einsum("oi...,i->o", block, before.shift)
            block *= before.scale.view(-1, *kernel)
        if after is not None:
            block *= after.scale[rows].view(-1, 1, *kernel)
        weight[rows] = block
    if after is not None:
        bias = after.scale * bias + after.shift
    if old_bias is not None:
        old_bias.copy_(bias)
    elif bias.any():
        attribute, _, third = str(call.free_bias).partition(":")
        module = model.get_submodule(call.module)
        add_bias(module)
        start = int(third or 0) * len(bias)
        module.get_parameter(attribute)[start : start + len(bias)] = bias
        return [call.module]
    return []


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to("cpu").to(torch.float64, copy=True)


def add_bias(module: nn.Module) -> None:
    """Give a linear map, a convolution or an attention module a bias of zeros, if it has none."""
    if isinstance(module, nn.MultiheadAttention):
        add_bias(module.out_proj)  # The fused kernel takes both biases or neither.
        if module.in_proj_bias is None:
            module.in_proj_bias = nn.Parameter(module.out_proj.weight.new_zeros(3 * module.embed_dim))
    elif module.bias is None:
        weight = module.get_parameter("weight")
        module.bias = nn.Parameter(
            weight.new_zeros(getattr(module, "out_channels", len(weight))), weight.requires_grad
        )
