"""What a model's earlier calls did with their logits. Later calls expect the same, and so compute them only once."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from fp8func import compat


class Habits(NamedTuple):
    is_read: bool = False  # beside a fused loss, as for metrics. The loss then shares the logits with the reader.
    obstacle: str = ""  # why the fused loss would cost more GEMMs than the model's own


class Usage:
    """A model has one for its calls with gradients, and one for those without."""

    def __init__(self) -> None:
        self.seen = Habits()
        self.expected = Habits()  # what calls go by
        self.refusal = ""  # why the latest call's cross-entropy was not fused
        self.checkpoints: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def start_call(self) -> None:
        """A checkpoint must repeat a call just as it first ran, so what is expected stays while one may still do so."""
        self.refusal = ""
        if self.expected is not self.seen and not self.checkpoints:
            self.expected = self.seen
        if (hook := compat.pack_hook()) is not None and compat.is_checkpoint_hook(hook):
            self.checkpoints.add(hook)

    def note_read(self) -> None:
        self.seen = self.seen._replace(is_read=True)

    def note_obstacle(self, reason: str) -> None:
        self.seen = self.seen._replace(obstacle=self.seen.obstacle or reason)
