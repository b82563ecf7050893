"""Plans, and the one cache that holds them."""

import functools
import inspect
import linecache
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fp8func.tracing import source, trees
from fp8func.tracing.steps import Function, trace_of
from fp8func.tracing.symbols import Symbol, Untraceable
from fp8func.tracing.trace import Step, Trace

_MOST_KEYS = 4096
_MOST_PLANS = 64  # for each key


class Plan(NamedTuple):
    match: Callable[[Any], tuple[Any, ...] | None]  # gives the arguments of `run`, if the plan serves a call
    run: Callable[..., Any] | None  # None if such calls cannot be planned
    source: str
    note: Any  # whatever its maker worked out for such calls


cache: dict[Hashable, list[Plan]] = {}
forget = cache.clear


def find(key: Hashable, arguments: Any) -> tuple[Plan, tuple[Any, ...]] | None:
    """The plan that serves these arguments, and what its `run` takes."""
    plans = cache.get(key, [])
    for plan in plans:
        if (bound := plan.match(arguments)) is not None:
            if plan is not plans[0]:  # the next layer will want the same, and a refusal can cost as much as a match
                cache[key] = [plan, *[other for other in plans if other is not plan]]
            return plan, bound
    return None


def make_plan(
    key: Hashable, function: Callable[..., Any], arguments: dict[str, Any], note: Any = None
) -> tuple[Plan, tuple[Any, ...]]:
    """Trace `function` on arguments like these. `find(key, tuple(arguments.values()))` then gives the same."""
    trace = Trace()
    symbols = tuple([trace.symbolic(value, name) for name, value in arguments.items()])
    try:
        results, runs = function(*symbols), True
        trace.close()
    except Untraceable:
        results, runs = None, False
        trace.steps = [step for step in trace.steps if isinstance(step, Step)]
    text, scope = source.write(trace, symbols, results, runs)
    for leaf in trees.leaves(symbols):  # the trace has cycles, and the tensors must not wait for the garbage collector
        if isinstance(leaf, Symbol):
            leaf.storage.example = None
    filename = f"<fp8func plan {hash(text) % 2**32:08x}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)  # for tracebacks
    exec(compile(text, filename, "exec"), scope)
    weakref.finalize(scope["match"], linecache.cache.pop, filename, None)
    plan = Plan(scope["match"], scope.get("run"), text, note)
    if (bound := plan.match(tuple(arguments.values()))) is None:
        raise RuntimeError(f"a plan does not serve the call that it was made for; please report this bug:\n{text}")
    if trace.is_reusable:
        if len(cache) >= _MOST_KEYS:
            forget()
        cache[key] = [plan, *cache.get(key, ())][:_MOST_PLANS]
    return plan, bound


def planned(function: Function) -> Function:
    """Run a function by its plan. On symbols, its steps join their trace instead.

    Its first argument must be hashable, and hold no tensor. The others are trees, in which integers may vary.
    The key of its plans is the pair of the function and that first argument.
    """
    names = list(inspect.signature(function).parameters)[1:]

    @functools.wraps(function)
    def wrapper(options: Hashable, *arguments: Any) -> Any:
        found = find((function, options), arguments)
        if found is None:
            if trace_of(arguments) is not None:
                return function(options, *arguments)
            named = dict(zip(names, arguments, strict=True))
            found = make_plan((function, options), functools.partial(function, options), named)
        plan, bound = found
        return function(options, *arguments) if plan.run is None else plan.run(*bound)

    return wrapper  # type: ignore[return-value]
