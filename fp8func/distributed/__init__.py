"""Send float8 between ranks: sharded weights for FSDP2 and for pure functions, and sharded sequences."""

import importlib
from typing import TYPE_CHECKING, Any

from fp8func.distributed.fsdp import float8_all_gather
from fp8func.distributed.gather import gather_weight

if TYPE_CHECKING:
    from fp8func.distributed.styles import ColwiseParallel, PrepareModuleInput, RowwiseParallel

__all__ = ["ColwiseParallel", "PrepareModuleInput", "RowwiseParallel", "float8_all_gather", "gather_weight"]


def __getattr__(name: str) -> Any:
    """Import the styles on first use, since torch's tensor parallelism is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.styles"), name)
