"""The hooks that watch a model's calls."""

import weakref
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as even_if_checkpointed,
)
from torch.compiler import is_dynamo_compiling

from tidnorm.errors import MaskError, TidnormError
from tidnorm.layers import align_clocks
from tidnorm.layers.history import recomputing
from tidnorm.surgery.references import WeakModule
from tidnorm.surgery.routing import trials
from tidnorm.surgery.routing.calls import Arguments, Call, Path, Scope, find_scopes
from tidnorm.surgery.routing.passes import Passes, next_node_number
from tidnorm.surgery.routing.site import Site
from tidnorm.surgery.routing.unseen import expects_padding

MaskFunction = Callable[..., Tensor | Mapping[str, Tensor | None] | None]

# Code that runs while a graph is traced can be handed constants only, so it finds its router by key.
# The key is text, because a number that differs between two models would become symbolic.
_BY_KEY: "weakref.WeakValueDictionary[str, Router]" = weakref.WeakValueDictionary()


class Router:
    """Gives each of the named modules a `mask_source`: a function from its input to its mask."""

    def __init__(
        self, model: nn.Module, norms: Mapping[str, nn.Module], mask: MaskFunction | None = None
    ) -> None:
        scopes = find_scopes(model, norms.values())
        self.scopes = list(scopes.values())
        self.mask_function = mask
        self.top: Call | None = None
        self.passes = Passes()
        self.model = WeakModule(model)
        self.skips_norms = False
        self.sites = [Site(self, name, norm) for name, norm in norms.items()]
        for site in self.sites:
            site.norm.mask_source = site  # type: ignore[assignment]
        for module, scope in scopes.items():
            inside = set(module.modules())
            watcher = Watcher(self, scope, [site for site in self.sites if site.norm in inside])
            if expects_padding(scope, module):
                for site in watcher.sites:
                    site.expects = scope
            module.register_forward_pre_hook(watcher.enter, with_kwargs=True)
            module.register_forward_hook(watcher.leave, always_call=True)
        self._register()

    def _register(self) -> None:
        self.key = str(id(self))
        _BY_KEY[self.key] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"top": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def remove(self, model: nn.Module) -> None:
        """Take the hooks off the model, and the mask sources off its norms."""
        for module in model.modules():
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in list(hooks.items()):
                    if _router_of(hook) is self:
                        del hooks[key]
                        module._forward_pre_hooks_with_kwargs.pop(key, None)
                        module._forward_hooks_always_called.pop(key, None)
        for site in self.sites:
            site.norm.mask_source = None  # type: ignore[assignment]

    def set_mask(self, mask: MaskFunction | None) -> None:
        self.mask_function = mask
        for site in self.sites:
            site.routes.clear()

    def supply(self, root: Call) -> None:
        """Ask the user's function for the masks of this call of the model."""
        assert self.mask_function is not None
        args, kwargs = root.arguments.build({})
        result = self.mask_function(*args, **kwargs)
        masks = dict(result) if isinstance(result, Mapping) else {"*": result}
        for mask in masks.values():
            if mask is not None and (not isinstance(mask, Tensor) or mask.is_floating_point()):
                found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
                raise MaskError(
                    f"The mask function returned {found}. It must return a boolean tensor that is True on "
                    "real tokens, None if all are real, or a dict from name patterns to those."
                )
        root.take_supplied(masks)

    def prepare_trace(self) -> None:
        _rehearse_current(self.key)

    def rehearse(self, call: Call) -> None:
        """Run a call eagerly and on the side, so that the routes are known before it is traced."""

        def run() -> None:
            self.top = stand_in = Call(call.scope, call.module, call.arguments, None)
            trials.rerun(stand_in, {}, lambda norm, x: norm.mask_source(x))  # type: ignore[operator]
            for site, rows in stand_in.unmasked:
                site.check_no_late_mask(stand_in, rows)

        if not trials.can_rerun(call.module):
            return
        top = self.top
        try:
            # The graph shows which norms are shared. It needs none of its tensors for that.
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor),
            ):
                trials.apart(run, watched=True)
        except TidnormError:
            raise
        except Exception:  # Norms that it did not reach will break the graph, and choose eagerly.
            return
        finally:
            self.top = top


class Watcher:
    """The pair of hooks on one module."""

    def __init__(self, router: Router, scope: Scope, sites: list[Site]) -> None:
        self.router, self.scope, self.sites = router, scope, sites

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        router, scope, traced = self.router, self.scope, is_dynamo_compiling()
        if not traced and trials.unwatched.get():
            return
        # An interrupt can leave calls open, so the model's own call always starts afresh.
        top = router.top
        parent = None if scope.is_root or top is None or top.scope is scope else top
        if parent is not None and not (scope.always_matters or _holds_mask(args, kwargs)):
            return
        if getattr(module, "_is_replica", False):
            if not module.training:
                return
            raise TidnormError(
                "nn.DataParallel runs its replicas in threads that cannot pool their statistics. "
                "Start one process per device, with torchrun or accelerate launch."
            )
        call = Call(scope, module, Arguments.of(args, kwargs), parent)
        if scope.is_root and router.mask_function is not None and module.training:
            router.supply(call)
        if not traced:
            call.span[0], call.thread = next_node_number(), get_ident()
            router.top = call
            if parent is None and router.skips_norms and module.training and _is_first_run_with_grad():
                align_clocks([site.norm for site in router.sites])
            return
        if parent is None and any(site.norm.training for site in self.sites):
            values = [value if _is_plain(value) else None for value in call.arguments.values.values()]
            paths, structures = tuple(call.arguments.values), tuple(call.arguments.structures.items())
            _rehearse_traced(router.key, scope.name, paths, structures, *values)
        even_if_checkpointed(_set_top, router, call)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        router, call = self.router, self.router.top
        if call is None or call.scope is not self.scope:
            return
        if is_dynamo_compiling():
            even_if_checkpointed(_finish, router, call)
            return
        if trials.unwatched.get():
            return
        _finish(router, call)
        call.span[1] = next_node_number()
        if output is not None:
            for site, rows in call.unmasked:
                site.check_no_late_mask(call, rows)
        call.close()
        if call.parent is None and call.uses and not recomputing():
            router.passes.keep(call.span, call.uses, output)
            router.skips_norms = router.skips_norms or len(call.uses) < len(router.sites)


def routers(model: nn.Module) -> list[Router]:
    """Those that serve the model's norms."""
    sources = (getattr(module, "mask_source", None) for module in model.modules())
    found = [source.router for source in sources if isinstance(source, Site)]
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return list(dict.fromkeys(found + [router for hook in hooks if (router := _router_of(hook))]))


def _router_of(hook: Any) -> Router | None:
    owner = getattr(hook, "__self__", None)
    return owner.router if isinstance(owner, Watcher) else None


def _set_top(router: Router, call: Call) -> None:
    router.top = call


def _finish(router: Router, call: Call) -> None:
    router.top = parent = call.parent
    if parent is not None and parent.scope.library != "transformers":
        parent.take_finished(call)


def _holds_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a module that names no mask may have been handed one all the same."""
    for value in [*args, *kwargs.values()]:
        if isinstance(value, Mapping | tuple | list) or (
            isinstance(value, Tensor) and value.dtype == torch.bool
        ):
            return True
    return any("mask" in key for key in kwargs)


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor | bool | int | float | str)


def _is_first_run_with_grad() -> bool:
    return torch.is_grad_enabled() and not recomputing()


@torch.compiler.assume_constant_result
def _rehearse_traced(key: str, name: str, paths: tuple[Path, ...], structures: Any, *values: Any) -> None:
    router = _BY_KEY[key]
    scope = next(scope for scope in router.scopes if scope.name == name)
    arguments = Arguments(dict(zip(paths, values, strict=True)), dict(structures))
    router.rehearse(Call(scope, scope.module(), arguments, None))


@torch.compiler.assume_constant_result
def _rehearse_current(key: str) -> None:
    """For a part of the model that is compiled alone, inside a call that began eagerly."""
    router = _BY_KEY[key]
    if router.top is not None and not (root := router.top.chain()[-1]).rehearsed:
        root.rehearsed = True
        router.rehearse(root)
