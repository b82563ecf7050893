"""End each step under transformers' `Trainer`, which builds its own optimizer."""

from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from fp8func.nn.linear import require_layers
from fp8func.nn.update import update_model


class Callback(TrainerCallback):
    """For `Trainer` and TRL's trainers: calls `update_model` after each optimizer step, over all the ranks."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        require_layers(kwargs["model"], "hf.Callback")

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        update_model(kwargs["model"], group=dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
