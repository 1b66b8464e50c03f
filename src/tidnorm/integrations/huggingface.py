"""Training converted models with the Hugging Face Trainer."""

from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from torch import nn

from tidnorm._core.errors import import_extra
from tidnorm.convert.install import Origin
from tidnorm.integrations.run import Run
from tidnorm.layers import penalty

if TYPE_CHECKING:
    import transformers
else:
    transformers = import_extra("transformers", "transformers")


class TidnormCallback(transformers.TrainerCallback):
    """Gives the layers the run's length, accumulation and ranks, and adds their TID to the logs.

    It also keeps weight decay off the layers that replaced an `nn.LayerNorm`.
    """

    def __init__(self) -> None:
        self._run: Run | None = None
        _exempt_swapped_norms_from_decay()

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        self.on_train_end(args, state, control)
        accumulation = args.gradient_accumulation_steps
        self._run = Run(model, steps=state.max_steps, accumulation=accumulation, ranks=args.world_size)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._run is not None
        self._run.begin_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, float], **_: Any) -> None:
        if self._run is not None and "loss" in logs:
            tid = self._run.tid(state.global_step)
            logs.update(tid)
            state.log_history[-1].update(tid)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None


class WithPenalty:
    """Adds RBN's penalty to a Trainer's loss: `class MyTrainer(WithPenalty, Trainer): pass`."""

    def compute_loss(
        self: Any, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        compute = super().compute_loss  # type: ignore[misc]
        result = compute(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)
        if not model.training:
            return result
        term = penalty(model)
        # The Trainer divides by the accumulation only a loss that is a mean over this batch alone.
        spans_step = getattr(self, "loss_is_scaled_for_ga", None)
        if spans_step is None:
            counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            spans_step = counted or self.compute_loss_func is not None
        if spans_step:
            term = term / self.current_gradient_accumulation_steps
        return (result[0] + term, *result[1:]) if return_outputs else result + term


@cache
def _exempt_swapped_norms_from_decay() -> None:
    """The Trainer picks its groups by `isinstance` before any callback can act, and resumes into them.

    A callback is never handed its Trainer, so the class's method is wrapped, once. It answers as before
    for a Trainer without this callback, and for a model without swapped norms.
    """
    stock = transformers.Trainer.get_decay_parameter_names

    @wraps(stock)
    def get_decay_parameter_names(trainer: Any, model: nn.Module) -> list[str]:
        callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
        if not any(isinstance(callback, TidnormCallback) for callback in callbacks):
            return stock(trainer, model)
        exempt = {name for name, origin in Origin.all_in(model).items() if origin.is_layer_norm}
        return [name for name in stock(trainer, model) if name.rpartition(".")[0] not in exempt]

    transformers.Trainer.get_decay_parameter_names = get_decay_parameter_names
