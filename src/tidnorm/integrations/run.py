"""What the callbacks share: a framework's knowledge of the run, handed to the layers."""

from contextlib import ExitStack

from torch import nn

from tidnorm._core.errors import InputError
from tidnorm.diagnose.monitor import Monitor
from tidnorm.layers import BalancedBatchNorm, BatchNorm, Norm


class Run:
    """Fills in `total_steps`, `passes_per_step` and `sync`, freezes on time, and measures TID.

    Args:
        steps: Optimizer steps in the run, or None if that is unknown.
        accumulation: Batches per optimizer step.
    """

    def __init__(self, model: nn.Module, *, steps: int | None, accumulation: int, ranks: int) -> None:
        if not any(isinstance(module, Norm) for module in model.modules()):
            raise InputError("The model has no tidnorm layer. Call tidnorm.convert on it before training.")
        self._scheduled: list[tuple[BalancedBatchNorm, int]] = []
        for layer in model.modules():
            if isinstance(layer, BatchNorm) and layer.sync is None and ranks > 1:
                layer.sync = True
            if isinstance(layer, BalancedBatchNorm):
                total = min(filter(None, (layer.total_steps, steps)), default=None)
                layer.schedule(total, max(layer.passes_per_step, accumulation))
                if total is not None:
                    self._scheduled.append((layer, total))
        self._exit = ExitStack()
        self._monitor = self._exit.enter_context(Monitor(model, every=None))

    def begin_step(self, steps_done: int) -> None:
        """An epoch's last step may have fewer batches, which would leave the layers' own clock behind."""
        waiting = []
        for layer, total in self._scheduled:
            if steps_done > 0 and steps_done / total >= layer.freeze_at:
                layer.freeze()
            else:
                waiting.append((layer, total))
        self._scheduled = waiting

    def tid(self, step: int) -> dict[str, float]:
        """The means over layers since the last call. Empty once they are frozen."""
        before = self._monitor.latest
        self._monitor.record(step)
        reading = self._monitor.latest
        if reading is None or reading is before:
            return {}
        return {"mean_tid": reading.mean_tid, "var_tid": reading.var_tid}

    def close(self) -> None:
        self._exit.close()
