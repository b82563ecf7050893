"""Spares a transformers model the wait for the GPU with which its forward pass begins.

Given neither a mask nor a cache, transformers reads the positions back, to see whether they hold several sequences.
The host then starts every pass with no lead. But positions that the model has just counted out hold only one.
"""

import ast
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import dataflow
from fp8func.fusion.view import inside_decorators, with_globals
from fp8func.nn.patch import Patch

_POSITIONS = "position_ids"
_MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_COUNTING = re.compile(
    r"if position_ids is None:\s+"
    r"past_seen_tokens = \w+\.get_seq_length\(\) if \w+ is not None else 0\s+"
    r"position_ids = torch\.arange\(inputs_embeds\.shape\[1\], device=inputs_embeds\.device\) \+ past_seen_tokens\s+"
    r"position_ids = position_ids\.unsqueeze\(0\)"
)
_PASSING_ON = re.compile(r"(\bposition_ids=|'position_ids': |\(hidden_states, )position_ids(?=[,)}])")


def _counts_positions(method: dataflow.Method) -> bool:
    """Whether the source has transformers' usual lines for that, and otherwise only passes the positions on."""
    code = [each for each in method.statements if not isinstance(each, ast.Expr) or isinstance(each.value, ast.Call)]
    others = [text for text in map(ast.unparse, code) if not _COUNTING.fullmatch(text)]
    return len(others) < len(code) and not any(_POSITIONS in _PASSING_ON.sub("", text) for text in others)


def _make_mask(scope: dict[str, Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """transformers' own mask makers read the positions only to tell packed sequences apart."""
    function, positions = scope[name], kwargs.get(_POSITIONS)
    is_usual = function is getattr(sys.modules.get("transformers.masking_utils"), name, None)
    if is_usual and type(positions) is Tensor and compat.versions([positions]) == (0,):
        kwargs[_POSITIONS] = None
    return function(*args, **kwargs)


def _with_mask_makers(forward: types.FunctionType) -> Callable[..., Any]:
    scope = forward.__globals__
    return with_globals(forward, {name: functools.partial(_make_mask, scope, name) for name in _MASK_MAKERS})


@functools.cache
def _without_waiting(forward: Any) -> Callable[..., Any]:
    return inside_decorators(forward, _with_mask_makers)


class CountedPositions(Patch):
    def __init__(self, module: nn.Module, place: int) -> None:
        super().__init__(module)
        self.place = place  # of the positions, among the arguments

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        positions = args[self.place] if len(args) > self.place else kwargs.get(_POSITIONS)
        if positions is not None or not torch.is_grad_enabled() or not compat.is_eager():
            return self.examined(module, *args, **kwargs)
        return _without_waiting(self.examined)(module, *args, **kwargs)


def find_positions(module: nn.Module) -> CountedPositions | None:
    forward = type(module).forward
    names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
    if not set(_MASK_MAKERS) & set(names) or not dataflow.has_only_known_decorators(forward):
        return None
    method, parameters = dataflow.method_of(forward), list(inspect.signature(forward).parameters)[1:]
    if method is None or _POSITIONS not in parameters or not _counts_positions(method):
        return None
    return CountedPositions(module, parameters.index(_POSITIONS))
