"""Gather sharded weights as float8: for FSDP2, and for pure functions."""

from fp8func.distributed.fsdp import float8_all_gather
from fp8func.distributed.gather import gather_weight

__all__ = ["float8_all_gather", "gather_weight"]
