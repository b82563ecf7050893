"""Which of a module's layers its own code computes with by hand, read from its source."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator

from torch import nn

# These functions only inspect a weight, and do not compute with it.
_QUESTIONS = ("isinstance", "hasattr", "getattr", "type")


def _own_attribute(node: ast.AST) -> str | None:
    """The `name` in `self.name`."""
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None  # type: ignore[attr-defined]


def _weight_owner(node: ast.AST) -> str | None:
    """The `name` in `self.name.weight`."""
    return _own_attribute(node.value) if isinstance(node, ast.Attribute) and node.attr == "weight" else None


def _nodes(cls: type, method: str, seen: set[str]) -> Iterator[ast.AST]:
    """The syntax nodes of a method, and of the other methods that it mentions. Code without a source has none."""
    function = inspect.getattr_static(cls, method, None)
    if method in seen or not inspect.isfunction(function):
        return
    seen.add(method)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return
    for node in ast.walk(tree):
        yield node
        if (name := _own_attribute(node)) is not None:
            yield from _nodes(cls, name, seen)


@functools.cache
def _handed_weights(cls: type) -> frozenset[str]:
    called, multiplied, handed = set(), set(), set()
    for node in _nodes(cls, "forward", set()):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            multiplied |= {_weight_owner(node.left), _weight_owner(node.right)}
        if not isinstance(node, ast.Call):
            continue
        called.add(_own_attribute(node.func))
        function = ast.unparse(node.func).rpartition(".")[2]
        owners = set(map(_weight_owner, [*node.args, *(keyword.value for keyword in node.keywords)]))
        # A model often calls `F.linear` on a branch that few configurations take, and otherwise calls the layer.
        if function == "linear":
            multiplied |= owners
        elif function not in _QUESTIONS:
            handed |= owners
    return frozenset(name for name in handed | (multiplied - called) if name is not None)


def handed_weights(module: nn.Module) -> frozenset[str]:
    """The children whose weight a call of this module may give to a kernel, instead of calling them."""
    cls: type = type(module)
    return _handed_weights(cls)
