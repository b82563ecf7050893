"""What a model's earlier calls did with their logits. Later calls expect the same, and so compute them only once."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from fp8func import compat


class Habits(NamedTuple):
    is_read: bool = False  # whether the logits are read beside a fused loss, as for metrics; both then share them
    obstacle: str = ""  # why the fused loss would cost more GEMMs than the model's own


class Usage:
    """What a model does with its logits. It has one `Usage` for calls with gradients, and one for calls without."""

    def __init__(self) -> None:
        self.seen = Habits()
        self.expected = Habits()  # what calls act on; it catches up with `seen` in `start_call`
        self.refusal = ""  # why the latest call's cross-entropy was not fused
        self.checkpoints: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()

    def start_call(self) -> None:
        """Expect what was last seen, unless a checkpoint may still repeat a call, which must run as it first did."""
        self.refusal = ""
        if self.expected is not self.seen and not self.checkpoints:
            self.expected = self.seen
        if (hook := compat.pack_hook()) is not None and compat.is_checkpoint_hook(hook):
            self.checkpoints.add(hook)

    def note_read(self) -> None:
        self.seen = self.seen._replace(is_read=True)

    def note_obstacle(self, reason: str) -> None:
        self.seen = self.seen._replace(obstacle=self.seen.obstacle or reason)
