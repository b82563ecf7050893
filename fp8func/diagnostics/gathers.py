"""In which precision FSDP gathers each layer's weight."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8func.distributed.tensors import GatheredWeight, ShardedWeight
from fp8func.nn.buffers import local
from fp8func.nn.inference import InferenceLayer

FLOAT8, HIGH_PRECISION = "float8", "high precision"


class GatherStatus(NamedTuple):
    precision: str | None  # None if no FSDP gathers the weight
    reason: str = ""  # why a float8 layer's is not gathered as float8


def fsdp_versions(model: nn.Module) -> dict[nn.Module, int]:
    """For each module inside one that is sharded, the version of FSDP: 1 or 2."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:  # slow to import
        return {}
    versions: dict[nn.Module, int] = {}
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
            versions |= dict.fromkeys(module.modules(), 2 if isinstance(module, fsdp.FSDPModule) else 1)
    return versions


def _is_wrapped(layer: Any) -> bool:
    weight = layer.fp8_parameter()
    return isinstance(weight, torch.Tensor) and isinstance(local(weight), ShardedWeight | GatheredWeight)


def gather_status(layers: Sequence[Any], version: int | None) -> GatherStatus:
    """The status of a module with these float8 layers. Before any sharding, it tells what `float8_all_gather` did."""
    if not layers:
        return GatherStatus(HIGH_PRECISION if version else None)
    if isinstance(layers[0], InferenceLayer):
        return GatherStatus(FLOAT8 if version == 2 else None)
    if version == 1:
        return GatherStatus(HIGH_PRECISION, "FSDP1 has no other way")
    missing = [layer for layer in layers if not _is_wrapped(layer)]
    if not missing:
        return GatherStatus(FLOAT8)
    if missing[0].fp8_gather is not None:
        return GatherStatus(HIGH_PRECISION, "its weight was replaced after float8_all_gather")
    if reason := missing[0].fp8_gather_obstacle:
        return GatherStatus(HIGH_PRECISION, reason)
    return GatherStatus(HIGH_PRECISION, "call float8_all_gather") if version else GatherStatus(None)
