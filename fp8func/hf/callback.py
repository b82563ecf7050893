"""End each step under transformers' `Trainer`, which builds its own optimizer."""

import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from fp8func.diagnostics.watch import TOTALS, metrics
from fp8func.nn import reuse
from fp8func.nn.linear import require_layers
from fp8func.nn.update import innermost, note_ended, update_model


def _may_log(args: Any, state: Any) -> bool:
    """Whether the step in progress may be logged. `Trainer` decides that only after the update."""
    step = state.global_step + 1
    if args.logging_strategy == "steps":
        return step % state.logging_steps == 0 or (step == 1 and args.logging_first_step)
    if args.logging_strategy != "epoch":
        return False
    epochs_per_step = state.epoch / state.global_step if state.global_step else 1.0
    may_end_epoch = state.epoch % 1 + 2 * epochs_per_step >= 1  # with a step to spare, since the pace is an estimate
    return bool(step >= state.max_steps or may_end_epoch)


class Callback(TrainerCallback):
    """For `Trainer` and TRL's trainers: calls `update_model` after each optimizer step, over all the ranks.

    A logged step also gets the totals of `diagnostics.metrics`, as `fp8/miss_rate` and so on. `reuse_weights` is
    as for `update_after_step`.
    """

    _totals: dict[str, Tensor] | None = None
    _stop_reusing: Any = None
    reuse_weights = False  # for a subclass that does not call this `__init__`

    def __init__(self, reuse_weights: bool = False) -> None:
        self.reuse_weights = reuse_weights

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        layers = require_layers(kwargs["model"], "hf.Callback")
        note_ended(layers.values())
        if self.reuse_weights:
            self._stop_reusing = reuse.start(list(layers.values()), innermost(kwargs["optimizer"]), self)
        # Trainer calls its reporters, such as TensorBoard's, before a user's callbacks, so they would miss our totals.
        # A callback is not given the handler that holds the order, so find that on the stack, and move to the front.
        for frame in inspect.stack(0):
            if isinstance(handler := frame.frame.f_locals.get("self"), CallbackHandler):
                handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
                break

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._totals = None
        if _may_log(args, state):
            found = metrics(kwargs["model"])
            self._totals = {f"fp8/{name}": found[name] for name in TOTALS}
        update_model(kwargs["model"], group=dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._stop_reusing is not None:
            self._stop_reusing()
            self._stop_reusing = None

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._totals and "loss" in kwargs["logs"]:
            for entry in (kwargs["logs"], *state.log_history[-1:]):  # the history has a copy
                entry.update({name: total.item() for name, total in self._totals.items()})
