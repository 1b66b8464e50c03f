"""Parameters that several modules share."""

from collections import defaultdict

import torch
from torch import nn


def tied_parameters(model: nn.Module) -> list[list[str]]:
    """Groups of names, in different modules, for one parameter."""
    names = defaultdict(list)
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


def tie(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)


def untie_all(model: nn.Module) -> list[list[str]]:
    """Give every module its own parameters. Returns the groups that were tied."""
    groups = tied_parameters(model)
    for name in (name for group in groups for name in group[1:]):
        shared = model.get_parameter(name)
        tie(model, name, nn.Parameter(shared.detach().clone(), shared.requires_grad))
    return groups


def retie_equal(model: nn.Module, groups: list[list[str]]) -> bool:
    """Tie again the members of each group that are still equal. Returns whether any are not."""
    apart = False
    for first, *others in groups:
        for name in others:
            if torch.equal(model.get_parameter(name), model.get_parameter(first)):
                tie(model, name, model.get_parameter(first))
            else:
                apart = True
    return apart
