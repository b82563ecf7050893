"""Turns a function of tensors into a *plan*: straight-line Python that allocates buffers and launches kernels.

The function runs once, on symbols. It knows nothing of float8, and neither does this package.
"""

from fp8func.tracing.plans import Plan, find, forget, make_plan, planned
from fp8func.tracing.sealed import Seal, Sealed, seal_for
from fp8func.tracing.sizes import Size, larger, smaller
from fp8func.tracing.steps import call, empty, is_direct, step, stream_for, with_shape
from fp8func.tracing.symbols import Buffer, Storage, Symbol, dense, ignore_if_unused, pin, pin_requires_grad, storages
from fp8func.tracing.trace import Step, Trace
from fp8func.tracing.trees import leaves, map_leaves
