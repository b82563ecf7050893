"""What autograd tracks, what the running backward pass will do, and saved-tensor hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fp8func.compat.lookup import LAYER, private
from fp8func.compat.tensors import has_memory
from fp8func.compat.tracing import _is_wrapped, _unwrapped


def eager_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply` for plain tensors. It skips torch's Python code that looks for transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_tracked(tensor: Tensor | None) -> bool:
    """`requires_grad` at any level of nested transforms; the attribute shows the innermost only."""
    if tensor is None:
        return False
    while not (tensor.requires_grad or has_memory(tensor)) and _is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    return tensor.requires_grad


_top_hooks = private("_C._autograd._top_saved_tensors_default_hooks", "a float8 layer's backward pass")
# Whether the running backward pass retains the graph.
keeps_graph: Callable[[], bool] = private("_C._autograd._get_current_graph_task_keep_graph", LAYER, lambda: True)
_will_execute = private("_C._will_engine_execute_node", LAYER, lambda node: True)


def will_run(node: Any) -> bool:
    """Whether the running backward pass will use a gradient that is sent to this node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # raised for a leaf that `autograd.grad` asked for, and outside a backward pass
        return True


AccumulateGrad = private("_C._functions.AccumulateGrad", "", object)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass will run a leaf's node, as `autograd.grad` does not."""
    try:
        return _will_execute(node)
    except RuntimeError:
        return False


_OWN_STEPS = "ending the steps of a prepared model"
# The running backward pass's number, or -1; and the node that this thread is running, or None.
backward_id: Callable[[], int] = private("_C._current_graph_task_id", _OWN_STEPS)
running_node: Callable[[], Any] = private("_C._current_autograd_node", _OWN_STEPS)
_engine = private("autograd.Variable._execution_engine", _OWN_STEPS)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward pass is complete, after the callbacks that are queued already."""
    _engine.queue_callback(callback)


def run_accumulation_hooks(leaf: Tensor) -> None:
    """Run the hooks that autograd runs after it has added to a leaf's `.grad`."""
    if hooks := leaf._post_accumulate_grad_hooks:
        for hook in hooks.values():
            hook(leaf)


def set_accumulation_hook(leaf: Tensor, hook: Callable[[Tensor], None] | None) -> None:
    """Replace all the post-accumulation hooks of one of our own tensors with `hook`, or with none."""
    if leaf._post_accumulate_grad_hooks:
        leaf._post_accumulate_grad_hooks.clear()
    if hook is not None:
        leaf.register_post_accumulate_grad_hook(hook)


def function_of(node: Any) -> Any:
    """The autograd Function that made this node."""
    return node._forward_cls


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def _existing_hooks(handle: Any) -> dict[int, Any]:
    """The dict of a node's Python hooks. Only a new hook's handle leads to it, so that hook is removed again."""
    hooks = handle.hooks_dict_ref()
    del hooks[handle.id]
    return hooks


def has_node_hooks(node: Any) -> bool:
    """Whether a node has hooks that run before or after it.

    A leaf's node lives as long as any graph that uses it, so the dicts of hooks are found once and kept in its
    metadata.
    """
    notes = node.metadata
    if (found := notes.get("fp8_hooks")) is None:
        found = notes["fp8_hooks"] = (
            _existing_hooks(node.register_prehook(print)),
            _existing_hooks(node.register_hook(print)),
        )
    return bool(found[0] or found[1])


def has_post_hooks(node: Any) -> bool:
    return bool(_existing_hooks(node.register_hook(print)))


def note_post_hooks(function: Any) -> None:
    """Give our own Function's nodes the attribute `was_hooked`, which is far cheaper than `has_post_hooks`."""
    node_class = function._backward_cls
    register = node_class.register_hook

    def register_hook(node: Any, hook: Callable[..., Any]) -> Any:
        node.was_hooked = True
        return register(node, hook)

    node_class.was_hooked = False
    node_class.register_hook = register_hook


def has_saved_tensor_hooks() -> bool:
    """Whether activation checkpointing or offloading is intercepting saved tensors."""
    return _top_hooks(True) is not None


def pack_hook() -> Callable[..., Any] | None:
    """The innermost saved-tensor hook. A checkpoint's lives until the backward pass has freed what it saved."""
    return None if (hooks := _top_hooks(True)) is None else hooks[0]


def saved_tensor_hook() -> int | None:
    """The id of the innermost saved-tensor hook, or None."""
    return None if (hooks := _top_hooks(True)) is None else id(hooks[0])


@contextmanager
def refuse_saved_tensor_hooks(message: str) -> Iterator[None]:
    """Make new saved-tensor hooks raise, unless some are active already: torch cannot forbid only new ones."""
    if has_saved_tensor_hooks():
        yield
    else:
        with torch.autograd.graph.disable_saved_tensors_hooks(message):
            yield
