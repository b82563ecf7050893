"""Where a forward method sends a tensor, read from its source. Unlike a probe's answer, this holds for every call."""

import ast
import functools
import inspect
import linecache
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from fp8func.fusion.view import inside_decorators

_PLAIN_STATEMENTS = (ast.Assign, ast.Expr, ast.Return)
# An expression that is nested only in these is evaluated exactly once.
_PLAIN_EXPRESSIONS = (ast.Attribute, ast.BinOp, ast.Call, ast.Starred, ast.Subscript, ast.Tuple, ast.keyword)
LAYOUT = ("shape", "size", "ndim", "dim", "dtype", "device")
_INTROSPECTION = {"eval", "exec", "locals", "super", "vars"}  # these reach variables without naming them


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _definition(code: types.CodeType) -> ast.FunctionDef | None:
    """The syntax tree of a function. None if it has no source, or if its file has changed since it was imported."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        is_current = code in _codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True))
    except SyntaxError:
        return None
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    by_first_line = {(node.decorator_list[0] if node.decorator_list else node).lineno: node for node in functions}
    return by_first_line.get(code.co_firstlineno) if is_current else None


class Chain(NamedTuple):
    """`self.reader(self.maker(x), ...)`, where nothing else sees the maker's output, and no code runs between."""

    maker: str
    reader: str
    keyword: str | None  # the keyword by which the reader gets that output; None if it is the first argument
    is_only_argument: bool


class Uses(NamedTuple):
    """Children that are each called once on a variable, where nothing else sees its values."""

    readers: tuple[str, ...]
    statements: list[ast.stmt]  # from where the variable gets its value, to the last of those calls


class Method:
    """A method's syntax tree, with questions about where its variables go."""

    def __init__(self, definition: ast.FunctionDef, self_name: str) -> None:
        self.statements = definition.body
        self.self_name = self_name
        self.parents = {child: node for node in ast.walk(definition) for child in ast.iter_child_nodes(node)}

    def _mentions(self, variable: str, nodes: list[Any]) -> list[ast.Name]:
        return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == variable]

    def _attribute(self, name: ast.Name) -> str | None:
        """The `attribute` in `name.attribute`."""
        return getattr(self.parents[name], "attr", None)

    def _ancestors(self, node: ast.AST) -> list[Any]:
        """The nodes that enclose a node, from its parent up to its statement."""
        parent = self.parents[node]
        return [parent] if isinstance(parent, ast.stmt) else [parent, *self._ancestors(parent)]

    def _child_called(self, node: ast.AST) -> str | None:
        """The name in `self.name(...)`, if that runs once in every call, and the name appears nowhere else."""
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
            return None
        selves = self._mentions(self.self_name, self.statements)
        if [each for each in selves if self._attribute(each) == node.func.attr] != [node.func.value]:
            return None
        *expressions, statement = self._ancestors(node)
        if not all(isinstance(each, _PLAIN_EXPRESSIONS) for each in expressions):
            return None
        is_unconditional = isinstance(statement, _PLAIN_STATEMENTS) and statement in self.statements
        return node.func.attr if is_unconditional else None

    def _uses(self, variable: str, start: int) -> list[ast.Name]:
        """The mentions of a variable from this statement on, until it is sure to hold another value."""
        uses: list[ast.Name] = []
        for statement in self.statements[start:]:
            if isinstance(statement, ast.Assign) and variable in _assigned(statement):
                return uses + [each for each in self._mentions(variable, [statement]) if _is_read(each)]
            uses += self._mentions(variable, [statement])
        return uses

    def _readers(self, variable: str, start: int) -> Uses | None:
        """The children that are called on a variable from this statement on; None if anything else sees its values."""
        readers, end = [], start
        for use in self._uses(variable, start):
            parent: Any = self.parents[use]
            if isinstance(parent, ast.Attribute) and parent.attr in LAYOUT:
                continue
            if (child := self._child_called(parent)) is None or parent.args != [use] or parent.keywords:
                return None
            readers.append(child)
            end = self.statements.index(self._ancestors(use)[-1]) + 1
        return Uses(tuple(readers), self.statements[start:end]) if readers else None

    def uses_of(self, parameter: str) -> Uses | None:
        return self._readers(parameter, 0)

    def _call_of(self, child: str) -> Any:
        """The node of the call `self.child(x)`; None unless that is the only place where the name appears."""
        nodes = [node for statement in self.statements for node in ast.walk(statement)]
        named = [node for node in nodes if child in (getattr(node, "attr", None), getattr(node, "id", None))]
        call: Any = self.parents[named[0]] if len(named) == 1 else None
        is_plain = self._child_called(call) == child and len(call.args) == 1 and not call.keywords
        return call if is_plain and not isinstance(call.args[0], ast.Starred) else None

    def uses_of_result(self, child: str) -> Uses | None:
        """The uses of `variable` after the statement `variable = self.child(x)`."""
        statement = self.parents.get(self._call_of(child))
        if not (isinstance(statement, ast.Assign) and [type(each) for each in statement.targets] == [ast.Name]):
            return None
        return self._readers(_assigned(statement)[0], self.statements.index(statement) + 1)

    def updates_input_of(self, child: str) -> bool:
        """Whether the method updates a child's input with its output, as in `x += self.child(x)`."""
        updates = [node for each in self.statements for node in ast.walk(each) if isinstance(node, ast.AugAssign)]
        return any(
            f"{self.self_name}.{child}({ast.unparse(each.target)})" in ast.unparse(each.value) for each in updates
        )

    def calls_only(self, uses: Uses, children: set[str]) -> bool:
        """Whether, until the last reader has run, no other method or function gets hold of `self`."""
        for each in self._mentions(self.self_name, uses.statements):
            parent, name = self.parents[each], self._attribute(each)
            is_called = getattr(self.parents.get(parent), "func", None) is parent
            if name is None or (is_called and name not in children):
                return False
        return True

    def _only_use(self, call: ast.Call) -> ast.AST | None:
        """Where a call's result is used: the call itself, or after `name = call` the one use of `name`.

        None if the name is used more than once, or later than in the next statement.
        """
        statement = self.parents[call]
        if not isinstance(statement, ast.Assign):
            return call
        target, following = statement.targets[0], self.statements.index(statement) + 1
        if not isinstance(target, ast.Name) or len(statement.targets) > 1:
            return None
        uses = self._uses(target.id, following)
        return uses[0] if len(uses) == 1 and self._ancestors(uses[0])[-1] is self.statements[following] else None

    def chain_from(self, maker: str) -> Chain | None:
        """The chain that starts at this child, or None."""
        if (call := self._call_of(maker)) is None or (use := self._only_use(call)) is None:
            return None
        keyword: Any = self.parents[use] if isinstance(self.parents[use], ast.keyword) else None
        receiver: Any = self.parents[keyword or use]
        if (reader := self._child_called(receiver)) is None:
            return None
        if not (keyword.arg if keyword else receiver.args[0] is use):
            return None
        around = self._ancestors(use)
        calls = [node for node in ast.walk(around[-1]) if isinstance(node, ast.Call)]
        if any(node not in around and node not in ast.walk(use) for node in calls):
            return None
        return Chain(maker, reader, keyword and keyword.arg, len(receiver.args) + len(receiver.keywords) == 1)


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _assigned(statement: ast.Assign) -> list[str]:
    """The variables in `a = ...` or `a, b = ...`."""
    targets = [part for each in statement.targets for part in (each.elts if isinstance(each, ast.Tuple) else [each])]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def has_only_known_decorators(function: Any) -> bool:
    """Whether all of a function's decorators are from transformers or kernels, which never read a method's input."""
    if not hasattr(function, "__wrapped__"):
        return True
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in ("transformers", "kernels") and has_only_known_decorators(function.__wrapped__)


@functools.cache
def method_of(function: Any) -> Method | None:
    """The `Method` inside a function's decorators; None if the source cannot show every use of its variables."""
    if inside_decorators(function, lambda inner: inner) is None:
        return None
    code = inspect.unwrap(function).__code__
    if not code.co_argcount or _INTROSPECTION & set(code.co_names) or (definition := _definition(code)) is None:
        return None
    if any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(definition)):
        return None
    # A closure may read a variable at another time than its place in the source suggests.
    closures = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp)
    nested = [node for part in definition.body for node in ast.walk(part) if isinstance(node, closures)]
    return None if nested else Method(definition, code.co_varnames[0])
