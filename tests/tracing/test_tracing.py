"""The tracer by itself, on small functions whose steps are torch's own operators."""

import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn

from fp8func import tracing
from fp8func.tracing import plans
from tests.helpers import assert_identical


@tracing.step(lambda a, b: tracing.dense(a.shape, torch.promote_types(a.dtype, b.dtype)))
def add(a, b):
    return (a + b).contiguous()


class Planned:
    """A function that runs by plans. Each call is compared with one on the tensors themselves."""

    def __init__(self, function):
        self.function, self.traces, self.unplanned = function, 0, 0
        self.planned = tracing.planned(self._counted)

    def _counted(self, options, arguments):
        is_traced = any(isinstance(leaf, tracing.Symbol) for leaf in tracing.leaves(arguments))
        self.traces += is_traced
        self.unplanned += not is_traced
        return self.function(*arguments)

    def __call__(self, *arguments):
        result = self.planned(None, arguments)
        assert_identical(result, self.function(*arguments))
        return result


def test_a_plan_serves_other_sizes(device):
    def padded_sum(x, start):
        rows = x.shape[0] - start
        out = tracing.empty("out", tracing.dense(((rows + 3) // 4 * 4, x.shape[1])), x)
        tracing.call(torch.Tensor.fill_, out, rows)
        tracing.call(torch.Tensor.copy_, out[:rows], add(x[start:], x[:rows]))
        return out

    run = Planned(padded_sum)
    for rows, columns, start in [(8, 3, 2), (5, 7, 0), (1, 1, 0), (33, 2, 32)]:
        run(torch.randn(rows + 1, columns, device=device)[1:], start)
    assert (run.traces, run.unplanned) == (1, 0)


@pytest.mark.parametrize(
    "size",
    [
        lambda n, m: n - (m - 1),
        lambda n, m: n * (m // 2),
        lambda n, m: 100 // (n * m) + (n + m) % 3,
        lambda n, m: (n * 4 + m * 6) % 4 + n * 8 % 4,
        lambda n, m: tracing.smaller(n * 4, m) % 4 - tracing.larger(3 - n, m),
    ],
)
def test_arithmetic_on_sizes(size):
    run = Planned(lambda x, m: size(x.shape[0], m))
    for n, m in [(4, 4), (1, 7), (9, 2), (6, 31)]:
        assert run.planned(None, (torch.ones(n), m)) == size(n, m)
    assert run.traces == 1


@pytest.mark.parametrize(
    "test",
    [lambda n: n > 4, lambda n: n <= 4, lambda n: n >= 4, lambda n: n != 4, lambda n: n % 2, lambda n: 7 - n < n],
)
def test_a_branch_on_a_size_becomes_a_condition(test):
    run = Planned(lambda x: add(x, x) if test(x.shape[0]) else x.clone())
    for size in [4, 5, 3, 8, 1, 4, 7]:
        run(torch.randn(size))
    assert run.traces == 2


@pytest.mark.parametrize("size, traces", [(lambda x: x.shape[0], 3), (lambda x: x.shape[0] // 2, 2)])
def test_int_pins_a_size_and_no_other(size, traces):
    def repeated_sum(x):
        for _ in range(int(size(x))):
            x = add(x, x)
        return x

    run = Planned(repeated_sum)
    for shape in [(2, 3), (2, 5), (3, 5), (4, 1), (2, 9)]:
        run(torch.randn(shape))
    assert run.traces == traces


def test_a_branch_on_an_address_becomes_a_condition(device):
    run, memory = Planned(lambda x: add(x, x) if x.data_ptr() % 16 else x.clone()), torch.randn(32, device=device)
    for start in [0, 1, 4, 6, 8]:
        run(memory[start : start + 8])
    assert run.traces == 2


CHANGES = {
    "dtype": lambda x: x.double(),
    "transposed": lambda x: x.T,
    "strided": lambda x: x.repeat(1, 2)[:, ::2],
    "expanded": lambda x: x[:1].expand(4, 4),
    "rank": lambda x: x[None],
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "parameter": lambda x: nn.Parameter(x, False),
}


@pytest.mark.parametrize("is_pinned", [False, True])  # `match` tests tensors of a fixed layout in another way
@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_refuses_another_kind_of_tensor(device, change, is_pinned):
    def flat(x):
        tracing.pin(x if is_pinned else ())
        return add(x, x).reshape(x.numel()) if x.requires_grad else x.reshape(x.numel()).to(torch.float32).clone()

    x = torch.randn(4, 4, device=device)
    for order in [(x, CHANGES[change](x)), (CHANGES[change](x), x)]:
        run = Planned(flat)
        with torch.no_grad():
            for each in order * 2:
                run(each)
        assert run.traces == 2


def test_a_plan_refuses_other_literals_and_trees():
    def total(x, others, factor):
        for other in others or ():
            x = add(x, other)
        out = x.clone()
        tracing.call(torch.Tensor.mul_, out, 7 if factor is None else factor)
        return out

    run, (x, y) = Planned(total), torch.randn(2, 4)
    cases = [(others, factor) for others in [None, (), (y,), (y, x)] for factor in [2, 2.5, 3.5, True, False, None]]
    for case in cases + cases[::-1]:
        run(x, *case)
    assert run.traces == len(cases)


def test_a_dict_among_the_arguments_is_refused():
    with pytest.raises(TypeError, match="cannot take a dict"):
        tracing.planned(lambda options, named: named["a"])(None, {"a": torch.randn(2)})


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("order", ["aa ab ba bb ac", "ab aa ba ac bb"])
def test_a_tensor_that_comes_twice_is_not_taken_for_one(order, is_pinned):
    def twice_the_second(a, b):
        tracing.pin((a, b) if is_pinned else ())
        return add(add(a, b), b.reshape(4, 4))

    run, tensors = Planned(twice_the_second), {"a": torch.randn(4, 4), "b": torch.randn(4, 4), "c": torch.randn(4, 4).T}
    for pair in order.split():
        run(*map(tensors.get, pair))


def test_a_buffer_lives_from_its_first_step_to_its_last():
    seen, alive = [], []

    def double(source, out):
        torch.mul(source, 2, out=out)
        seen.append(weakref.ref(out.untyped_storage()))
        alive.append(sum(each() is not None for each in seen))

    @tracing.planned
    def chain(options, x):
        for out in [tracing.empty("out", tracing.dense(x.shape), x) for _ in range(4)]:
            tracing.call(double, x, out)
            x = add(out, out)
        return x

    x = torch.randn(3, 5)
    assert_identical(chain(None, x), x * 4**4)
    assert alive == [1] * 4 and all(each() is None for each in seen)


def test_buffers_that_share_an_allocation_do_not_overlap(device):
    def fill_and_join(x):
        n = x.shape[0]
        parts = [tracing.empty("part", tracing.dense((size,)), x) for size in (n, 3, 2 * n + 1)]
        for value, part in enumerate(parts):
            tracing.call(torch.Tensor.fill_, part, value)
        return tracing.step(lambda parts: tracing.dense((3 * n + 4,)))(torch.cat)(parts)

    run = Planned(fill_and_join)
    for size in [4, 1, 5, 130]:
        run(torch.ones(size, device=device))
    assert run.traces == 1


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("make", [lambda x: x.as_subclass(Subclass), lambda x: x.to("meta"), lambda x: torch.ones(0)])
def test_tensors_without_memory_run_unplanned(make):
    run, x = Planned(lambda x: add(x, x)), torch.randn(4)
    for _ in range(2):
        run(x)
        result, expected = run.planned(None, (make(x),)), make(x + x)
        assert (type(result), result.device, result.shape) == (type(expected), expected.device, expected.shape)
        assert result.is_meta or torch.equal(result, expected)
    assert (run.traces, run.unplanned) == (2, 2)


@pytest.mark.parametrize("kind", [torch.Tensor.clone, nn.Parameter])
def test_a_plan_refuses_a_tensor_whose_memory_was_freed(kind):
    """FSDP does that to parameters, and a kernel would read address 0."""
    x = kind(torch.ones(4))
    plan, _ = tracing.make_plan("key", lambda x: add(x, x), {"x": x})
    assert plan.match((x,)) is not None
    x.untyped_storage().resize_(0)
    assert plan.match((x,)) is None


def test_a_plan_keeps_no_argument_alive():
    planned = tracing.planned(lambda options, x, others: add(x, others[0]))
    gc.disable()
    try:
        x, w = torch.ones(4), nn.Parameter(torch.ones(4), False)
        tensors = [x, w, planned(None, x, [w]), planned(None, x, [w])]
        held = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        del x, w, tensors
        assert [each() for each in held] == [None] * 4
    finally:
        gc.enable()


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plans, "_MOST_KEYS", 4)
    monkeypatch.setattr(plans, "_MOST_PLANS", 3)
    planned, x = tracing.planned(lambda options, x, rows: x[: int(rows)].clone()), torch.randn(8)
    for options in range(10):
        for rows in [1, 2, 3, 4, 5, 1]:
            assert_identical(planned(options, x, rows), x[:rows])
        assert len(plans.cache) <= 4 and max(map(len, plans.cache.values())) == 3


def test_a_plan_may_have_a_thousand_temporaries():
    def count_up(options, x):
        for _ in range(1000):
            tracing.call(lambda x, out: torch.add(x, 1, out=out), x, x := tracing.empty("x", tracing.dense(x.shape), x))
        return x

    assert tracing.planned(count_up)(None, torch.zeros(3)).tolist() == [1000] * 3


def test_a_step_s_alias_of_a_small_buffer_holds_no_other_buffer():
    alias = tracing.step(lambda x: tracing.dense(x.shape))(torch.Tensor.detach)

    def small_and_large(options, x):
        small, large = (tracing.empty("x", tracing.dense(shape), x) for shape in [(3,), (100, 100)])
        tracing.call(lambda *addresses: None, small.data_ptr(), large.data_ptr())
        return alias(small)

    assert tracing.planned(small_and_large)(None, torch.zeros(3)).untyped_storage().nbytes() == 12


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor | None


class SealedPair(tracing.Sealed, Pair):
    pass


def sealed(first, second):
    pair = SealedPair(first, second)
    pair.seal = tracing.seal_for(pair)
    return pair


def test_a_plan_for_a_sealed_tree_serves_only_the_same_form():
    run = Planned(lambda pair: add(pair.first, pair.first if pair.second is None else pair.second))
    a, b, c = torch.randn(3, 4, 4)
    run(sealed(a, b))
    run(sealed(c, a))
    assert run.traces == 1
    others = [sealed(a, b.T), sealed(a, b.double()), sealed(a[:2], b[:2]), sealed(a, None)]
    for count, other in enumerate([*others, sealed(a, b)._replace(second=c)], 2):
        run(other)
        assert run.traces == count


def test_a_plan_seals_what_it_makes_and_reads_a_sealed_tree_by_address():
    @tracing.planned
    def make(options, x):
        pair = SealedPair(add(x, x), tracing.empty("out", tracing.dense(x.shape), x))
        return pair, tracing.seal_for(pair)

    @tracing.planned
    def read(options, pair):
        tracing.call(seen.append, (pair.second.data_ptr(), pair.first.data_ptr()))
        return pair

    seen = []
    for x in torch.randn(2, 3, 5):
        pair, seal = make(None, x)
        assert seal == tracing.seal_for(pair)
        pair.seal = seal
        assert read(None, pair) is pair
        assert seen.pop() == (pair.second.data_ptr(), pair.first.data_ptr())
    assert len(plans.cache[read.__wrapped__, None]) == 1


def test_an_ignored_argument_is_still_tested_if_the_plan_uses_it():
    def double_the_first(a, b, c):
        tracing.pin((a, b, c))
        tracing.ignore_if_unused((a, b, c))
        return add(a, a), b

    run, x = Planned(double_the_first), torch.randn(4)
    run(x, x + 1, x + 2)
    run(x, x + 1, x.double())
    assert run.traces == 1
    run(x.double(), x + 1, x + 2)
    run(x, x.double(), x + 2)
    assert run.traces == 3
