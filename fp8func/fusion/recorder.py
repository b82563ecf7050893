"""Runs a module's own code so that all that it learns from Python is written down.

The code gets a stand-in for `self`, for each global, and for whatever it reaches through those. A stand-in gives out
plain values, and notes where each came from. Anything else raises: a container, a write, a function of unknown effect.
So while the noted values are the same, the code takes the same path.
"""

import builtins
import copy
import dis
import enum
import functools
import math
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8func import compat
from fp8func.fusion.operators import Mismatch, is_operator, require
from fp8func.nn.projection import projection_in

_PLAIN = (bool, int, float, str, type(None), torch.dtype, enum.Enum)
_BUILTINS = ("abs", "bool", "enumerate", "float", "int", "len", "max", "min", "range", "tuple", "zip")
# Instructions whose effects no stand-in sees. PUSH_EXC_INFO starts an exception handler, which could hide a `Mismatch`.
_UNSEEN_EFFECTS = {
    "STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_SLICE",
    "IMPORT_NAME", "PUSH_EXC_INFO",
}  # fmt: skip
_ABSENT, _LOST = "<absent>", "<lost>"


class Read(NamedTuple):
    """One value that the code has read, and where."""

    root: Any  # a module, or the name of a Python module
    path: tuple[str, ...]  # the attributes that lead from the root to the value
    value: Any


class Family(NamedTuple):
    """A module whose children or methods the code has used."""

    module: nn.Module
    children: tuple[Any, ...]
    methods: tuple[str, ...]  # the names of the class's methods that the code has used


class Settings:
    """What a module's code has read."""

    def __init__(self, reads: tuple[Read, ...], families: tuple[Family, ...]) -> None:
        self.reads, self.families = reads, families

    def hold(self) -> bool:
        """Whether the code would read the same values again."""
        for module, examined, _ in self.families:
            children = compat.children(module)
            if len(children) != len(examined) or not all(map(operator.is_, children.values(), examined)):
                return False
        return self._values_hold()

    def rewrapped(self) -> list[tuple[Any, Any]] | None:
        """Each child that was replaced, and its successor; None unless the code must still take the same path.

        That is so if only adapters were put around float8 layers or taken off, and the code does nothing but call them.
        """
        pairs: list[tuple[Any, Any]] = []
        for module, examined, _ in self.families:
            if len(children := compat.children(module)) != len(examined):
                return None
            pairs += zip(examined, children.values(), strict=True)
        changed = [(old, new) for old, new in pairs if old is not new]
        inspected = [read.root for read in self.reads] + [family.module for family in self.families]
        for old, new in changed:
            if (layer := projection_in(old)) is None or projection_in(new) is not layer:
                return None
            if sum([each is old for each, _ in pairs]) > 1 or any([each is old for each in inspected]):
                return None
        return changed if self._values_hold() else None

    def _values_hold(self) -> bool:
        for module, _, methods in self.families:
            for name in methods:
                # Dynamo recompiles when this test's result changes. It would not for a test of the module's `__dict__`.
                if getattr(getattr(module, name), "__code__", None) is not getattr(type(module), name).__code__:
                    return False
        for root, path, value in self.reads:
            now = sys.modules[root] if type(root) is str else root
            for name in path:
                now = getattr(now, name, _ABSENT)
            if type(now) is not type(value) or now != value:
                return False
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return Settings(*copy.deepcopy((self.reads, self.families), memo))

    def __getstate__(self) -> dict[str, Any]:
        """A value that cannot be pickled, such as a global lambda, counts as changed from then on."""
        reads = [read if _can_pickle(read.value) else read._replace(value=_LOST) for read in self.reads]
        return {"reads": tuple(reads), "families": self.families}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "module" in state:  # an earlier release's pickle
            module = state["module"]
            reads = [Read(module, tuple(path), value) for *path, value in (*state["values"], *state["nested"])]
            state = {"reads": tuple(reads), "families": (Family(module, state["children"], ()),)}
        vars(self).update(state)


def _can_pickle(value: Any) -> bool:
    try:
        return bool(pickle.dumps(value))
    except (pickle.PicklingError, AttributeError, TypeError):
        return False


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (type(value) is tuple and all(map(_is_plain, value)))


def _is_library(value: Any) -> bool:
    """Whether this is one of torch's modules, or `math`. Their attributes are assumed never to change."""
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("torch", "math")


@functools.cache
def _has_unseen_effects(code: types.CodeType) -> bool:
    for instruction in dis.get_instructions(code):
        is_nonlocal = instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in code.co_freevars
        if is_nonlocal or instruction.opname in _UNSEEN_EFFECTS:
            return True
    return any(_has_unseen_effects(each) for each in code.co_consts if isinstance(each, types.CodeType))


class _Globals(dict[str, Any]):
    def __init__(self, recorder: "Recorder", scope: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.recorder, self.scope = recorder, scope

    def __missing__(self, name: str) -> Any:
        if name not in self.scope:
            own = {"isinstance": _isinstance, "getattr": _getattr, "hasattr": _hasattr}
            require(name in own or name in _BUILTINS)
            return own.get(name) or getattr(builtins, name)
        value, home = self.scope[name], self.scope.get("__name__", "")
        is_importable = getattr(sys.modules.get(home), "__dict__", None) is self.scope
        return self.recorder.shown(value, home if is_importable else None, (name,))


def _isinstance(value: Any, kinds: Any) -> bool:
    """`isinstance` for stand-ins. A tensor may only be tested against `Tensor`, since its subclass could vary."""
    classes = tuple(_real(kind) for kind in (kinds if type(kinds) is tuple else (kinds,)))
    require(not isinstance(value, torch.Tensor) or classes == (torch.Tensor,))
    if type(value) is _StandIn and isinstance(value.fp8_real, nn.Module):
        value.__class__  # noqa: B018  # notes that the code has looked at it
    return isinstance(_real(value), classes)


def _getattr(value: Any, *arguments: Any) -> Any:
    require(type(value) is _StandIn)
    return getattr(value, *arguments)


def _hasattr(value: Any, name: str) -> bool:
    return _getattr(value, name, _ABSENT) is not _ABSENT


def _real(value: Any) -> Any:
    return value.fp8_real if type(value) is _StandIn else value


class _StandIn:
    """An object whose attributes can be read. A module's can also be called, and a list of modules' iterated over."""

    def __init__(self, recorder: "Recorder", real: Any, root: Any, path: tuple[str, ...]) -> None:
        self.fp8_recorder, self.fp8_real, self.fp8_root, self.fp8_path = recorder, real, root, path

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("fp8_"):
            return object.__getattribute__(self, name)
        return self.fp8_recorder.attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        require(self.fp8_root is self.fp8_real and isinstance(self.fp8_real, nn.Module))
        return self.fp8_recorder.call_child(self.fp8_real, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fp8_recorder.members(self))

    def __getitem__(self, index: int) -> Any:
        return self.fp8_recorder.members(self)[index]

    def __len__(self) -> int:
        return len(self.fp8_recorder.members(self))

    def __bool__(self) -> bool:
        is_ordinary = not (hasattr(type(self.fp8_real), "__bool__") or hasattr(type(self.fp8_real), "__len__"))
        return is_ordinary or len(self) > 0

    def __eq__(self, other: object) -> bool:
        raise Mismatch

    __hash__ = None  # type: ignore[assignment]


class Recorder:
    """Makes the stand-ins, and gathers what they give out over any number of runs."""

    def __init__(self) -> None:
        self.training = True  # what each module's `training` gives in this run
        self.call_child: Callable[..., Any] = lambda *_, **__: require(False)  # runs in place of a child's call
        self.parameters: dict[int, torch.Tensor] = {}  # by a parameter's id, the tensor that the code gets for it
        self._reads: dict[tuple[int, tuple[str, ...]], Read] = {}
        self._modules: dict[nn.Module, _StandIn] = {}
        self._families: dict[nn.Module, set[str]] = {}  # the modules whose children or methods were used

    def settings(self) -> Settings:
        families = [
            Family(module, tuple(compat.children(module).values()), tuple(methods))
            for module, methods in self._families.items()
        ]
        return Settings(tuple(self._reads.values()), tuple(families))

    def forward(self, module: nn.Module) -> Callable[..., Any]:
        """The class's forward method, on a stand-in."""
        return types.MethodType(self.function(type(module).forward), self._module(module))

    def function(self, function: Any) -> Callable[..., Any]:
        """A copy of a function that sees its globals and its closure only through stand-ins."""
        require(type(function) is types.FunctionType and not _has_unseen_effects(function.__code__))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        require(all(map(_is_plain, defaults)))
        cells = [types.CellType(self._enclosed(cell.cell_contents)) for cell in function.__closure__ or ()]
        scope = _Globals(self, function.__globals__)
        twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def _enclosed(self, value: Any) -> Any:
        """What the code gets for a variable of its closure.

        Compiled code could not check such a variable later, so a plain value is refused. A function, as in a decorator,
        is assumed to stay the same.
        """
        return self._callable(value) if type(value) is types.FunctionType else self.shown(value, None, ())

    def _module(self, module: nn.Module) -> _StandIn:
        if module not in self._modules:
            self._modules[module] = _StandIn(self, module, module, ())
        return self._modules[module]

    def _note(self, root: Any, path: tuple[str, ...], value: Any) -> None:
        require(root is not None)  # a value without a root could not be checked later
        self._reads[id(root), path] = Read(root, path, value)

    def _callable(self, function: Any) -> Any:
        if is_operator(function):
            return function
        return lambda *args, **kwargs: self.function(function)(*args, **kwargs)

    def shown(self, value: Any, root: Any, path: tuple[str, ...]) -> Any:
        """What the code gets for the value at this path."""
        if _is_library(value):
            return _StandIn(self, value, None, ())
        if _is_plain(value):
            self._note(root, path, value)
            return value
        if type(value) is functools.partial:
            require(_is_plain((*value.args, *value.keywords.values())))
            self._note(root, path, value)
            return functools.partial(self._callable(value.func), *value.args, **value.keywords)
        if is_operator(value) or type(value) is types.FunctionType:
            self._note(root, path, value)
            return self._callable(value)
        self._note(root, (*path, "__class__", "__name__"), type(value).__name__)
        return _StandIn(self, value, root, path)

    def attribute(self, owner: _StandIn, name: str) -> Any:
        real: Any = owner.fp8_real
        root, path = owner.fp8_root, (*owner.fp8_path, name)
        value: Any = getattr(real, name, _ABSENT)
        if _is_library(real):
            is_constant = isinstance(value, float | torch.dtype)
            if is_constant or is_operator(value) or real is math:
                return value
            require(_is_library(value) or isinstance(value, type))
            return _StandIn(self, value, None, ())
        if root is real:  # a module
            if name == "training":
                return self.training
            if value is not None and compat.children(real).get(name) is value:
                self._families.setdefault(root, set())
                return self._module(compat.children(real)[name])
            if id(value) in self.parameters:
                return self.parameters[id(value)]
            if type(value) is types.MethodType and value.__self__ is real and name not in vars(real):
                self._families.setdefault(root, set()).add(name)
                return types.MethodType(self.shown(value.__func__, root, ("__class__", name)), owner)
        if value is _ABSENT:
            self._note(root, path, _ABSENT)
            raise AttributeError(name)
        return self.shown(value, root, path)

    def members(self, owner: _StandIn) -> list[_StandIn]:
        real: Any = owner.fp8_real
        is_list = getattr(type(real), "__iter__", None) in (nn.ModuleList.__iter__, nn.Sequential.__iter__)
        require(is_list and owner.fp8_root is real)
        self._families.setdefault(real, set())
        return [self._module(child) for child in compat.children(real).values()]
