"""What the layers and patches did in their last call. Nothing reads it but `describe` and one warning."""

from typing import Any

import torch

from fp8func import compat

has_gaps = False  # whether any call has gone unrecorded


@torch.compiler.assume_constant_result
def _note_gap() -> bool:
    global has_gaps
    has_gaps = True
    return True


def record(owners: Any, name: str, value: Any) -> None:
    """Set an attribute of each owner. Inside a checkpoint or another higher-order operator, compiled code must not."""
    if torch.compiler.is_compiling() and not compat.is_outermost():
        _note_gap()
        return
    for owner in owners:
        object.__setattr__(owner, name, value)
