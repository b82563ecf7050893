"""Two patches to torch's compiler, for things that it has no public API for. docs/transforms.md lists them for users.

Each is made once, when it is first needed, and affects only our own operators or states.
"""

import functools
import threading
from typing import Any

import torch

from fp8func.compat import count_transforms, in_transform, private

_compute_intensive: list[Any] = []


def mark_compute_intensive(packet: Any) -> None:
    """Add an operator to those that the compiler's memory budget weighs by their FLOPs, and recomputes last.

    The compiler recomputes any other operator as readily as an addition. It sees this list only after
    `patch_partitioner`.
    """
    _compute_intensive.append(packet)


@functools.cache
def patch_partitioner() -> None:
    """Call this when the compiler traces a float8 layer, from code that Dynamo runs and does not trace."""
    partitioners: Any = private("_functorch.partitioners:", "", object)
    original = getattr(partitioners, "get_default_op_list", None)
    if original is None:
        return

    def with_our_operators() -> Any:
        kinds = original()
        getattr(kinds, "compute_intensive_ops", set()).update(_compute_intensive)
        return kinds

    partitioners.get_default_op_list = with_our_operators


def _is_differentiated_scan(tx: Any) -> bool:
    body = tx.output.current_tracer
    inputs = (node.meta.get("example_value") for node in body.graph.find_nodes(op="placeholder"))
    tracked = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
    return tracked and getattr(body.source_target, "__name__", "") == "scan"


@functools.cache
def admit_to_control_flow(cls: type) -> None:
    """Let a registered dataclass of tensors into and out of `scan` and `cond`. Other classes are not affected.

    Both flatten any pytree. But Dynamo first checks for built-in containers, and on leaving their bodies it forgets
    the fields of the objects that were made there.
    """
    module: Any = private("_dynamo.variables.higher_order_ops:", "", object)
    find_mismatched, trace = (getattr(module, name, None) for name in ("find_mismatched_vars", "trace_hop_function"))
    if find_mismatched is None or trace is None:
        return
    last_body = threading.local()

    def find_mismatched_but_ours(*args: Any, **kwargs: Any) -> set[Any]:
        found = find_mismatched(*args, **kwargs)
        others = {each for each in found if getattr(each, "value_type", None) is not cls}
        last_body.has_state = getattr(last_body, "has_state", False) or others != found
        return others

    def trace_keeping_fields(body: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        effects = tx.output.side_effects
        output = trace(body, tx, *args, **kwargs)
        last_body.has_state = False
        find_mismatched_but_ours(output, ())
        if last_body.has_state and in_transform() and count_transforms("Grad"):
            raise NotImplementedError(
                "torch's scan and cond do not work under torch.func.grad, which value_and_grad uses when it is "
                "compiled or transformed; compile the loss function, and call value_and_grad on that"
            )
        if last_body.has_state and torch.__version__ < "2.14" and _is_differentiated_scan(tx):
            raise NotImplementedError(
                "before torch 2.14, scan can give wrong gradients for its carry; upgrade torch, or loop over the layers"
            )
        if last_body.has_state:
            tx.output.side_effects = effects
        return output

    module.find_mismatched_vars, module.trace_hop_function = find_mismatched_but_ours, trace_keeping_fields
