"""What the layers and patches did in their last call. Nothing reads it but `describe` and one warning."""

from typing import Any

import torch

from fp8func import compat

# How a head got its gradients under TRL: through our loss, or from TRL's own backward pass.
OUR_LOSS, BYPASSED = "our loss", "bypassed"
_has_gaps = False  # whether any call in this process has gone unrecorded


class Record:
    """How one layer ran. No computation reads this, so it is no part of the layer's state."""

    ran = ran_before = ""  # how its last call ran, in this step and in the one before; "" if there was none
    was_compiled = False
    was_warned_of = False
    under_trl = ""  # OUR_LOSS or BYPASSED, if this is a head and its last call in training came from TRL


@torch.compiler.assume_constant_result
def _note_gap() -> bool:
    global _has_gaps
    _has_gaps = _has_gaps or not torch.compiler.is_exporting()
    return True


def may_have_gaps(model: torch.nn.Module) -> bool:
    """Whether a layer without a record may have run all the same. Only compiled code leaves such gaps."""
    return _has_gaps and any(map(_shows_compiler, model.modules()))


def _shows_compiler(module: torch.nn.Module) -> bool:
    was_compiled = getattr(vars(module).get("fp8_record"), "was_compiled", False)
    return was_compiled or compat.is_compiled(module) or hasattr(module, "get_compiler_config")


def record(owners: Any, name: str, value: Any) -> None:
    """Set an attribute of each owner, except in a compiled checkpoint or the like, where Dynamo allows no write."""
    if torch.compiler.is_compiling() and not compat.is_outermost():
        _note_gap()
        return
    for owner in owners:
        setattr(owner, name, value)
