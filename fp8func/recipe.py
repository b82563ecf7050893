"""Recipes: how each operand of a linear layer is scaled, and which GEMMs run in float8."""

import ast
import functools
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import torch

from fp8func.formats import FORMATS, NAMES

OPERANDS = ("input", "weight", "grad_output")
GEMMS = {
    "output": ("input", "weight"),
    "grad_input": ("grad_output", "weight"),
    "grad_weight": ("grad_output", "input"),
}
PRESETS = ("delayed", "dynamic", "rowwise", "blockwise")  # the presets that Hopper runs natively
NAMED = (*PRESETS, "mxfp8")

# The extent of one scale, as (rows, elements along the contracted axis). 0 spans the whole axis.
Block = tuple[int, int]
TENSOR: Block = (0, 0)
ROW: Block = (1, 0)
MX: Block = (1, 32)
_FAMILIES = {TENSOR: "tensorwise", ROW: "rowwise", (1, 128): "blockwise", (128, 128): "blockwise", MX: "mxfp8"}
_BLOCKS: dict[Any, Block] = {block if block[1] else name: block for block, name in _FAMILIES.items()}


class Rule(NamedTuple):
    """An operand's scaling with every default resolved, in literals that an operator can take."""

    kind: str  # "delayed", "dynamic" or "static"; "given" casts with a scale chosen earlier
    format: str
    block: Block = TENSOR
    margin: int = 0
    power_of_two: bool = False
    guard: bool = False
    amax: float = 0.0
    via_bfloat16: bool = False  # for weights; `scaling.as_bfloat16` has the reason

    @property
    def dtype(self) -> torch.dtype:
        return FORMATS[self.format].dtype

    @property
    def largest(self) -> float:
        return FORMATS[self.format].largest

    @property
    def slack(self) -> float:
        return FORMATS[self.format].slack

    def given(self) -> "Rule":
        """The rule for repeating this cast with the scale that it chose."""
        return Rule("given", self.format, via_bfloat16=self.via_bfloat16)


def family(block: Block) -> str:
    """The name of a block's family. Both operands of a scaled GEMM must be of one family."""
    return _FAMILIES[block]


def _require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, got {value!r}")


def _require_flags(owner: object, *names: str) -> None:
    for name in names:
        _require(isinstance(getattr(owner, name), bool), name, getattr(owner, name), "True or False")


def _require_integer(name: str, value: object, low: int, high: int) -> None:
    _require(type(value) is int and low <= value <= high, name, value, f"an integer from {low} to {high}")


@dataclass(frozen=True)
class _Scaling:
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        wanted = f"{', '.join(map(str, NAMES))} or None"
        _require(self.dtype is None or self.dtype in tuple(NAMES), "dtype", self.dtype, wanted)

    def _format(self, default: str) -> str:
        return default if self.dtype is None else NAMES[self.dtype]

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


@dataclass(frozen=True, repr=False)
class Delayed(_Scaling):
    """One scale per tensor, predicted from the largest amax of the last `history_len` steps.

    `margin` leaves that many binades of headroom. With `guard`, a prediction that would clip or underflow is
    replaced on the device. `guard=False, margin=0, power_of_two=False` is classic delayed scaling.
    """

    _: KW_ONLY
    history_len: int = 16
    margin: int = 1
    power_of_two: bool = True
    guard: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_integer("history_len", self.history_len, 1, 65536)
        _require_integer("margin", self.margin, 0, 32)
        _require_flags(self, "power_of_two", "guard")

    def _rule(self, default: str) -> Rule:
        return Rule("delayed", self._format(default), TENSOR, self.margin, self.power_of_two, self.guard)


@dataclass(frozen=True, repr=False)
class Dynamic(_Scaling):
    """Scales measured from the tensor itself: one for all of it, for each row, or for each block."""

    _: KW_ONLY
    granularity: Literal["tensorwise", "rowwise"] | tuple[int, int] = "tensorwise"
    power_of_two: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.granularity in tuple(_BLOCKS)
        _require(known, "granularity", self.granularity, "'tensorwise', 'rowwise', (1, 32), (1, 128) or (128, 128)")
        _require_flags(self, "power_of_two")
        fits = self.power_of_two or self.granularity != MX
        _require(fits, "power_of_two", False, "True for (1, 32) blocks, whose scales are stored as exponents")

    def _rule(self, default: str) -> Rule:
        block = _BLOCKS[self.granularity]
        return Rule("dynamic", self._format(default if block == TENSOR else "e4m3"), block, 0, self.power_of_two)


@dataclass(frozen=True, repr=False)
class Static(_Scaling):
    """One fixed scale. Magnitudes beyond `amax` saturate."""

    _: KW_ONLY
    amax: float

    def __post_init__(self) -> None:
        super().__post_init__()
        number = isinstance(self.amax, int | float) and not isinstance(self.amax, bool)
        fits = number and 0 < self.amax <= torch.finfo(torch.float32).max
        _require(fits, "amax", self.amax, "a positive number that is finite in float32")

    def _rule(self, default: str) -> Rule:
        return Rule("static", self._format(default), amax=float(self.amax))


Scaling = Delayed | Dynamic | Static


class Resolved(NamedTuple):
    """What a layer's computation needs of a recipe."""

    input: Rule
    weight: Rule
    grad_output: Rule
    high_precision: tuple[str, ...]
    fast_accum: tuple[str, ...]
    higher_order: bool
    emulate: bool

    @property
    def has_float8_gemm(self) -> bool:
        return len(self.high_precision) < len(GEMMS)


@functools.cache
def resolve(key: str) -> Resolved:
    """Decode `Recipe.key`."""
    rules, *options = ast.literal_eval(key)
    return Resolved._make([*map(Rule._make, rules), *options])


def upgraded(key: str) -> str:
    """Bring a `Recipe.key` from an old pickle up to date. Its rules may lack `via_bfloat16`."""
    (x, w, g), *options = ast.literal_eval(key)
    rules = Rule(*x), Rule(*w)._replace(via_bfloat16=True), Rule(*g)
    return repr((tuple(map(tuple, rules)), *options))


@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe:
    """The scaling of a layer's three operands, and the options of its three GEMMs.

    The GEMMs are "output", "grad_input" and "grad_weight". Those in `high_precision` are left unquantized;
    those in `fast_accum` may use the fast accumulator. `higher_order` keeps what second derivatives need.
    `emulate` takes the reference path even where float8 hardware exists.
    """

    input: Scaling = Delayed()
    weight: Scaling = Delayed()
    grad_output: Scaling = Delayed()
    high_precision: tuple[str, ...] = ()
    fast_accum: tuple[str, ...] = ("output",)
    higher_order: bool = False
    emulate: bool = False
    if TYPE_CHECKING:
        # `__post_init__` derives these two. They are not real fields, because torch.compile rebuilds a recipe from its
        # fields. `key` is a string because torch.compile passes only literals into a graph.
        rules: tuple[Rule, ...] = field(init=False)
        key: str = field(init=False)
    # The diagnostics' subclass sets this to a function that runs each call, and looks at its operands.
    observer: ClassVar[Any] = None

    def __post_init__(self) -> None:
        for name in OPERANDS:
            scaling = getattr(self, name)
            if not isinstance(scaling, Scaling):
                raise TypeError(f"{name} must be Delayed(), Dynamic() or Static(amax=...), got {scaling!r}")
        _require_flags(self, "higher_order", "emulate")
        for name in ("high_precision", "fast_accum"):
            value = getattr(self, name)
            known = isinstance(value, tuple | list | set | frozenset) and all(v in tuple(GEMMS) for v in value)
            _require(known, name, value, f"a tuple of names from {tuple(GEMMS)}")
            object.__setattr__(self, name, tuple(gemm for gemm in GEMMS if gemm in value))
        weight = self.weight._rule("e4m3")._replace(via_bfloat16=True)
        rules = (self.input._rule("e4m3"), weight, self.grad_output._rule("e5m2"))
        options = (self.high_precision, self.fast_accum, self.higher_order, self.emulate)
        object.__setattr__(self, "rules", rules)
        object.__setattr__(self, "key", repr((tuple(map(tuple, rules)), *options)))
        for gemm in GEMMS:
            if gemm not in self.high_precision:
                self._check_gemm(gemm)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Derive `rules` and `key` again, since a pickle may hold those of another release."""
        vars(self).update(state)
        self.__post_init__()

    def _check_gemm(self, gemm: str) -> None:
        a, b = (self.rules[OPERANDS.index(name)] for name in GEMMS[gemm])
        if a.format == b.format == "e5m2":
            problem = "both are e5m2; give one dtype=torch.float8_e4m3fn"
        elif family(a.block) != family(b.block):
            problem = f"one is {family(a.block)} and the other {family(b.block)}; give both one granularity"
        elif a.block == b.block == (128, 128):
            problem = "both have (128, 128) blocks; give one granularity=(1, 128)"
        elif a.block[1] and "e5m2" in (a.format, b.format):
            problem = f"{family(a.block)} GEMMs take no e5m2; give both dtype=torch.float8_e4m3fn"
        elif a.block[1] and gemm in self.fast_accum:
            problem = f"{family(a.block)} scales have no fast accumulator; pass fast_accum=()"
        else:
            return
        first, second = GEMMS[gemm]
        raise ValueError(
            f"the {gemm} GEMM cannot multiply {first} by {second}: {problem}, or add {gemm!r} to high_precision"
        )

    def __repr__(self) -> str:
        def overrides(name: str) -> list[str]:
            own = [(f.name, getattr(self, f.name)) for f in fields(Recipe)]
            return [f"{key}={value!r}" for key, value in own if value != getattr(_PRESETS[name], key)]

        nearest = min(NAMED, key=lambda name: len(overrides(name)))
        return f"Recipe.{nearest}({', '.join(overrides(nearest))})"

    @classmethod
    def _with(cls, preset: dict[str, Any], overrides: dict[str, Any]) -> Self:
        return cls(**(preset | overrides))

    @classmethod
    def delayed(cls, **overrides: Any) -> Self:
        """Guarded delayed scaling for all operands: the default, and the fastest."""
        return cls(**overrides)

    @classmethod
    def dynamic(cls, **overrides: Any) -> Self:
        """One measured scale per tensor."""
        return cls._with(dict.fromkeys(OPERANDS, Dynamic()), overrides)

    @classmethod
    def rowwise(cls, **overrides: Any) -> Self:
        """One power-of-two scale per vector along each GEMM's contracted axis, all in e4m3."""
        return cls._with(dict.fromkeys(OPERANDS, Dynamic(granularity="rowwise", power_of_two=True)), overrides)

    @classmethod
    def blockwise(cls, **overrides: Any) -> Self:
        """DeepSeek-V3's recipe: 1x128 blocks for input and grad_output, 128x128 for the weight, all in e4m3."""
        line, square = Dynamic(granularity=(1, 128)), Dynamic(granularity=(128, 128))
        return cls._with({"input": line, "weight": square, "grad_output": line, "fast_accum": ()}, overrides)

    @classmethod
    def mxfp8(cls, **overrides: Any) -> Self:
        """Blackwell's recipe: a power-of-two scale for each 32 values along a GEMM's contracted axis, all in e4m3."""
        scaling = Dynamic(granularity=MX, power_of_two=True)
        return cls._with({**dict.fromkeys(OPERANDS, scaling), "fast_accum": ()}, overrides)


_PRESETS: dict[str, Recipe] = {name: getattr(Recipe, name)() for name in NAMED}


def as_recipe(recipe: Recipe | str | None) -> Recipe:
    """A recipe from itself, a preset's name, or None for the default."""
    if isinstance(recipe, Recipe):
        return recipe
    if recipe is None:
        return _PRESETS["delayed"]
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a Recipe or one of {NAMED}, got {recipe!r}; try Recipe(input=...)")
    if recipe not in _PRESETS:
        raise ValueError(f"unknown preset {recipe!r}; choose one of {', '.join(NAMED)}, or pass a Recipe")
    return _PRESETS[recipe]
