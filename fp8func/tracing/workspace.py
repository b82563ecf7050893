"""Which of a plan's temporaries share one allocation."""

import math
from typing import Any

import torch

from fp8func.tracing import trees
from fp8func.tracing.symbols import Storage, Symbol, storages
from fp8func.tracing.trace import Trace

_LARGE_BYTES = 2**26  # with a temporary of this size, the GPU is busy for long enough to hide all the allocations
_MOST_SHARED_BYTES = 2**29  # shared buffers are all held until the last one is used
_MOST_SHARED = 48  # each shared buffer's address is a sum over those before it, which grows slow


def temporaries(trace: Trace, results: Any) -> list[Storage]:
    """The buffers that share one allocation. If a matrix is large, each has its own, and can be freed early."""
    leaves = [leaf for step in trace.steps for leaf in trees.leaves(step.arguments)]
    used, returned = set(storages(leaves)), set(storages(results))
    # A step that takes a tensor would need a view, which costs more than an allocation, and might keep that view.
    as_tensors = set(storages([leaf for leaf in leaves if isinstance(leaf, Symbol)]))
    buffers = [each for each in trace.buffers if each in used and each not in returned]
    by_address = [each for each in buffers if each not in as_tensors]
    small = [each for each in by_address if each.layout.dtype == torch.float32 and len(each.layout.shape) < 2]
    if len(buffers) > _MOST_SHARED:  # as in a head with many chunks
        return [each for each in small if not each.layout.shape]
    matrices = [each for each in by_address if each not in small]
    sizes = [math.prod(each.layout.shape) * each.layout.dtype.itemsize for each in matrices]
    if not (all(size < _LARGE_BYTES for size in sizes) and sum(sizes) < _MOST_SHARED_BYTES):
        matrices = []
    # Those of a fixed size come first, where their addresses need no arithmetic.
    return sorted(matrices, key=Storage.varies) + sorted(small, key=Storage.varies)
