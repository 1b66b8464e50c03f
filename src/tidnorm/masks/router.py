"""The hooks that watch a model's calls."""

from collections.abc import Mapping
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from tidnorm._core import internals
from tidnorm._core.errors import MaskError, TidnormError
from tidnorm._core.models import WeakModule
from tidnorm.layers import align_clocks
from tidnorm.masks import names
from tidnorm.masks.advice import way_out
from tidnorm.masks.calls import Call, MaskFunction, Routing
from tidnorm.masks.conventions import IMPLIED
from tidnorm.masks.layouts import layouts
from tidnorm.masks.scopes import Scope, find_scopes
from tidnorm.masks.source import MaskSource


class Router(Routing):
    """Has a source for each of the named modules: a function from its input to its mask."""

    def __init__(self, model: nn.Module, norms: Mapping[str, nn.Module], mask: MaskFunction | None) -> None:
        super().__init__(mask)
        self.sources = {name: MaskSource(self, name, norm) for name, norm in norms.items()}
        self.skips_norms, self.model = False, WeakModule(model)
        for module, scope in find_scopes(model, norms.values()).items():  # Outermost first.
            inner = {part: path for path, part in module.named_modules()}
            for source in (source for source in self.sources.values() if source.norm in inner):
                if scope.is_two_sided and (side := scope.side_of(inner[source.norm])) is not None:
                    source.sides[scope.label] = self.sides[names.side_glob(source.name)] = side
                if scope.expects_padding or (scope.is_root and not scope.has_images):
                    source.entry = scope
            watcher = _Watcher(self, scope)
            module.register_forward_pre_hook(watcher.enter, with_kwargs=True)
            module.register_forward_hook(watcher.leave, always_call=True)

    def remove(self, model: nn.Module) -> None:
        for module in model.modules():
            for kind, flags in (("forward_pre_hooks", "with_kwargs"), ("forward_hooks", "always_called")):
                hooks = internals.table(module, kind)
                for key in [key for key, hook in hooks.items() if _router_of(hook) is self]:
                    del hooks[key], internals.table(module, f"{kind}_{flags}")[key]
        for source in self.sources.values():
            if getattr(source.norm, "mask_source", None) is source:
                vars(source.norm)["mask_source"] = None


def routers(model: nn.Module) -> list[Router]:
    """Those that serve the model's norms."""
    hooks = (
        hook for module in model.modules() for hook in internals.table(module, "forward_pre_hooks").values()
    )
    return list(dict.fromkeys(filter(None, map(_router_of, hooks))))


def _router_of(hook: Any) -> Router | None:
    owner = getattr(hook, "__self__", None)
    return owner.router if isinstance(owner, _Watcher) else None


class _Watcher:
    """The pair of hooks on one module."""

    def __init__(self, router: Router, scope: Scope) -> None:
        self.router, self.scope = router, scope

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        router, scope = self.router, self.scope
        if internals.is_replica(module) and module.training:
            raise TidnormError(
                "nn.DataParallel runs its replicas in threads that cannot pool their statistics. "
                "Start one process per device, with torchrun or accelerate launch."
            )
        # An interrupt can leave calls open, so the model's own call always starts afresh.
        top = router.top
        call = Call(scope, args, kwargs, None if scope.is_root or top is None or top.scope is scope else top)
        if scope.is_root and router.function is not None and module.training:
            call.supplied(router.function)  # Now, since the model may change its arguments.
        internals.despite_checkpoint(router.begin, call)
        if not is_dynamo_compiling():
            call.span[0], call.thread = internals.next_node_number(), get_ident()
            if call.parent is None and router.skips_norms and module.training and _is_first_run_with_grad():
                align_clocks([source.norm for source in router.sources.values()])

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        router, call = self.router, self.router.top
        if call is None or call.scope is not self.scope:
            return
        chain = call.chain()
        internals.despite_checkpoint(router.end, call)
        if call.unmasked and call.finished and output is not None:
            _refuse_late_masks(call, chain[-1])
        if not is_dynamo_compiling():
            call.span[1] = internals.next_node_number()
            if len(chain) == 1 and call.uses and not internals.recomputing():
                router.passes.keep(call.uses, output)
                router.skips_norms = router.skips_norms or len(call.uses) < len(router.sources)


def _refuse_late_masks(call: Call, root: Call) -> None:
    """A norm that found no mask may have run before the model showed it."""
    for mask in call.lent() if len(call.read()[0]) == 1 else ():
        for source, rows in call.unmasked if mask.rank != IMPLIED else ():
            if layouts(mask.real.shape, rows) and not getattr(source.norm, "known_frozen", False):
                raise MaskError(
                    f"{source.name} runs before the model shows its mask, as {mask.about}, so it counted the "
                    f"padding. {way_out(root, source.routing.sides)}"
                )


def _is_first_run_with_grad() -> bool:
    return torch.is_grad_enabled() and not internals.recomputing()
