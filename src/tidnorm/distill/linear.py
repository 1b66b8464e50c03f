"""Linear layers, whichever way they store their matrix."""

from collections import Counter

from torch import Tensor, nn

from tidnorm._core.huggingface.models import is_transposed_linear


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed_linear(module)


def is_plain(module: nn.Module) -> bool:
    """Whether a call of this linear layer is the product and the bias, and nothing else."""
    own_forward = "forward" in vars(module)
    return not own_forward and (type(module).forward is nn.Linear.forward or is_transposed_linear(module))


def as_matrix(module: nn.Module, tensor: Tensor) -> Tensor:
    """A view of the module's weight or its gradient, shaped (outputs, inputs)."""
    return tensor.T if is_transposed_linear(module) else tensor


def matrix(module: nn.Module) -> Tensor:
    assert isinstance(module.weight, Tensor)
    return as_matrix(module, module.weight.detach())


def untied_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The linear layers and embeddings whose weight is a parameter that no other module shares."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    return {
        name: module
        for name, module in model.named_modules()
        if (is_linear(module) or isinstance(module, nn.Embedding))
        and owners[id(dict(module.named_parameters(recurse=False)).get("weight"))] == 1
    }
