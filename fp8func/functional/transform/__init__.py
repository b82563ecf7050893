"""`transform`: a function written in plain torch, with its products of activations and weights in float8."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from fp8func import compat
from fp8func.functional.transform.rules import Rules, first_matches, is_weight, read_rules
from fp8func.functional.transform.stand_in import Place, StandIn, stand_in, without_stand_ins
from fp8func.functional.transform.survey import Survey, report, survey
from fp8func.functional.transform.weight import Weight
from fp8func.recipe import Recipe
from fp8func.runtime import checks
from fp8func.state.foreign import flatten_any
from fp8func.state.types import LinearState, PyTree, init_state

Result = TypeVar("Result")


class _Match(NamedTuple):
    """A leaf of `params` to which a rule gives a recipe."""

    position: int
    path: str
    recipe: Recipe


def _check_plain(leaf: Tensor, path: str) -> None:
    if isinstance(leaf, StandIn):
        raise TypeError(f"the weight {path!r} belongs to an enclosing transform; give it the rule None in one of them")
    if type(leaf) not in compat.PLAIN_TYPES:
        raise TypeError(
            f"transform takes plain tensors, but the weight {path!r} is a {type(leaf).__name__}; pass its local "
            "values, or give it the rule None"
        )


def _by_path(state: Any, paths: list[str]) -> dict[str, dict[str, LinearState]]:
    """The states, grouped by their weight's path. A state's name is that path, plus any indices into a stack."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"a transformed function takes (params, state, ...), with the dict that its init returned as the state; "
            f"got a {type(state).__name__} there"
        )
    states: dict[str, dict[str, LinearState]] = {path: {} for path in paths}
    for name, layer in state.items():
        checks.state(layer, f"a transformed function, as the entry {name!r} of its state,")
        path = name
        while path not in states and path.rpartition(".")[2].isdigit():
            path = path.rpartition(".")[0]
        if path not in states:
            raise ValueError(
                f"the state has an entry {name!r}, but no weight with a rule has that path; "
                "pass the state that this function's init returned for these params"
            )
        states[path][name] = layer
    return states


class Transformed(Generic[Result]):
    """What `transform` returns."""

    def __init__(self, fn: Callable[..., Result], rules: Rules) -> None:
        self._fn = fn
        self._rules = read_rules(rules)
        # For each path, the first path that holds the same tensor. Only `init` can find such ties, since under a
        # gradient each path has a tensor of its own.
        self._ties: dict[str, str] = {}

    def _matches(self, leaves: list[Any], paths: list[str]) -> list[_Match]:
        positions = [i for i, leaf in enumerate(leaves) if is_weight(leaf)]
        firsts = first_matches(tuple(self._rules), tuple([paths[i] for i in positions]))
        recipes = [*self._rules.values(), None]  # the index -1 means that no pattern matched
        matches = []
        for i, first in zip(positions, firsts, strict=True):
            if (recipe := recipes[first]) is not None:
                _check_plain(leaves[i], paths[i])
                matches.append(_Match(i, paths[i], recipe))
        return matches

    def init(self, params: PyTree, /, *args: Any, **kwargs: Any) -> dict[str, LinearState]:
        """A fresh state for each weight that meets a product, by dotted path, on that weight's device.

        It computes nothing from its arguments, so they may be on the meta device. It warns of weights that have a
        rule but meet no product.
        """
        leaves, structure = flatten_any(params)
        matches = self._matches(leaves, structure.names())
        owners: dict[tuple[int, Recipe], _Match] = {}
        for match in matches:
            owner = owners.setdefault((id(leaves[match.position]), match.recipe), match)
            self._ties[match.path] = owner.path
        weights = {owner.path: Survey(owner.path) for owner in owners.values()}

        def run(leaves: list[Any], args: Any, kwargs: Any) -> None:
            given = list(leaves)
            for position, path, _ in matches:
                tie = self._ties[path]
                given[position] = stand_in(leaves[position].detach(), Place(weights[tie], tie))
            self._fn(structure.unflatten(given), *args, **kwargs)

        survey(run, leaves, args, kwargs)
        report(list(weights.values()))
        return {
            name: init_state(recipe, device=leaves[position].device)
            for position, path, recipe in owners.values()
            for name in weights[path].layers
        }

    def __call__(
        self, params: PyTree, state: Mapping[str, LinearState], /, *args: Any, **kwargs: Any
    ) -> tuple[Result, dict[str, LinearState]]:
        """The function's result, and the state with the inputs' and weights' amaxes recorded."""
        leaves, structure = flatten_any(params)
        matches = self._matches(leaves, structure.names())
        states = _by_path(state, [match.path for match in matches])
        weights = {path: Weight(own) for path, own in states.items()}
        for position, path, _ in matches:
            tie = path if states[path] or self._ties.get(path) not in states else self._ties[path]
            leaves[position] = stand_in(leaves[position], Place(weights[tie], tie))
        result = without_stand_ins(self._fn(structure.unflatten(leaves), *args, **kwargs))
        renewed = dict(state)
        for weight in weights.values():
            renewed.update(weight.renewed())
        return result, renewed


def transform(fn: Callable[..., Result], rules: Rules = None) -> Transformed[Result]:
    """`fn(params, ...)` as `f(params, state, ...) -> (result, state)`, with its weights' products in float8.

    `f.init(params, ...)` gives the state. `params` is any pytree, and a weight is a leaf with two axes or more. A
    product is `F.linear`, `@`, `matmul`, `mm`, `addmm` or `einsum` of an activation and a weight, which may first be
    transposed, converted, reshaped or picked from a stack. Every other use sees the plain tensor.

    `rules` is a recipe, or a dict from `fnmatch` patterns over dotted paths to a recipe or None. The first match wins,
    and a weight that matches none stays in high precision.

    >>> def loss_fn(params, x):
    ...     return ((x @ params["up"]).relu() @ params["head"]).sum()
    >>> params, x = {"up": torch.ones(4, 8), "head": torch.ones(8, 1)}, torch.ones(2, 4)
    >>> f = transform(loss_fn, {"up": "delayed"})
    >>> (loss, state), grads = fp8func.value_and_grad(f)(params, f.init(params, x), x)
    >>> loss, list(fp8func.update_state(state))
    (tensor(64.), ['up'])
    """
    if not callable(fn):
        raise TypeError(f"transform takes a function of (params, ...), got {type(fn).__name__}")
    return Transformed(fn, rules)
