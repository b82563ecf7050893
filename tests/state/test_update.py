import itertools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import fp8func
from fp8func import Delayed, Recipe
from tests import oracles
from tests.functional.layer import CLASSIC, MIXED, Calls, clone, operands, run, stack, warm_state
from tests.helpers import assert_identical

RECIPES = [Recipe(), Recipe(input=CLASSIC, weight=Delayed(history_len=1)), MIXED, Recipe.rowwise()]


def seen(amax, state=None):
    """A state in the middle of a step, after operands of that amax."""
    x = torch.full((2, 2), float(amax))
    return run(x, x, x, fp8func.init_state() if state is None else state)[1]


def layers(count):
    return [seen(i + 1, fp8func.init_state(RECIPES[i % len(RECIPES)])) for i in range(count)]


def test_an_amax_counts_for_history_len_steps():
    state, scales = fp8func.init_state(Recipe(input=Delayed(history_len=3))), []
    for amax in (448, 7, 14, 7, 7):
        state = fp8func.update_state(seen(amax, state))
        scales.append(state.input.scale.item())
    assert scales == [2, 2, 2, 1 / 16, 1 / 16]
    assert state.input.amax_history.tolist() == [0, 7, 7]


def test_idle_operands_stay_as_they_are(device):
    fresh, warm = fp8func.init_state(device=device), warm_state(*operands(device))
    assert_identical(fp8func.update_state([fresh, warm]), [fresh, warm])
    x, w, _ = operands(device)
    updated = fp8func.update_state(fp8func.linear(x, w, warm)[1])
    assert_identical(updated.grad_output, warm.grad_output)
    assert updated.input.amax_history[1] == x.abs().max()


def test_layers_in_any_pytree_update_as_they_would_alone(device):
    states = layers(9)
    expected = fp8func.tree.map(lambda leaf: leaf.to(device), [fp8func.update_state(s) for s in states])
    states = fp8func.tree.map(lambda leaf: leaf.to(device), states)

    def nest(s):
        return {"z": s[0], "blocks": [{"mlp": (s[1], s[2]), "norm": None}, s[3:]], "empty": {}}

    before = clone(states)
    assert_identical(fp8func.update_state(nest(states)), nest(expected))
    assert_identical(states, before)


@pytest.mark.parametrize("state", [{}, [], fp8func.init_state("dynamic")], ids=range(3))
def test_nothing_to_update(state):
    assert_identical(fp8func.update_state(state), state)


def test_stacked_states_update_member_by_member():
    members = [seen(1), fp8func.init_state(), seen(1000)]
    expected = stack([fp8func.update_state(member) for member in members])
    assert_identical(fp8func.update_state(stack(members)), expected)
    assert_identical(torch.vmap(fp8func.update_state)(stack(members)), expected)


def test_eager_operator_count_ignores_the_number_of_layers():
    def count(states):
        with Calls() as calls:
            fp8func.update_state(states)
        return len(calls.names)

    assert count(layers(8)) == count(layers(40)) > 0


def test_compiled_operator_count_ignores_the_number_of_layers():
    counts = []

    def count(graph, _):
        targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
        counts.append(sum(not getattr(target, "is_view", True) for target in targets))
        return graph

    for states in (layers(8), layers(16)):
        update = torch.compile(fp8func.update_state, backend=aot_autograd(fw_compiler=count), fullgraph=True)
        assert_identical(update(states), fp8func.update_state(states))
    assert len(counts) == 2 and counts[0] == counts[1] > 0


@pytest.mark.slow
def test_inductor_kernel_count_ignores_the_number_of_layers(device):
    from torch._inductor import metrics

    def count(states):
        states = fp8func.tree.map(lambda leaf: leaf.to(device), states)
        metrics.reset()
        update = torch.compile(fp8func.update_state, fullgraph=True, options={"fx_graph_cache": False})
        assert_identical(update(states), fp8func.update_state(states))
        return metrics.generated_kernel_count

    assert count(layers(8)) >= count(layers(24)) > 0


@pytest.mark.parametrize("amaxes", sorted(set(itertools.permutations([100, 1, 1]))), ids=str)
def test_microbatches_record_their_maximum_in_any_order(amaxes):
    start = threaded = fp8func.update_state(seen(2))
    for amax in amaxes:
        threaded = seen(amax, threaded)
    apart = [seen(amax, start) for amax in amaxes]
    for state in (threaded, fp8func.merge_state(*apart), fp8func.merge_state(stack(apart), dim=0)):
        assert_identical(state, seen(100, start))
        for name in oracles.OPERANDS:
            assert getattr(state, name).amax_history[:3].tolist() == [100, 2, 0]


def test_merging_pytrees_across_arguments_and_an_axis():
    fresh = fp8func.init_state()
    first = {"a": stack([seen(1), seen(5)]), "b": stack([fresh, fresh]), "c": fp8func.init_state("dynamic")}
    second = first | {"a": stack([seen(3), seen(2)]), "b": stack([seen(9), fresh])}
    before = clone((first, second))
    assert_identical(fp8func.merge_state(first, second, dim=0), first | {"a": seen(5), "b": seen(9)})
    assert_identical(fp8func.merge_state(first), first)
    assert_identical((first, second), before)


def test_merging_one_of_two_stacked_axes():
    grid = stack([stack([seen(1), seen(8)]), stack([seen(4), seen(2)])])
    assert_identical(fp8func.merge_state(grid, dim=0), stack([seen(4), seen(8)]))
    assert_identical(fp8func.merge_state(grid, dim=1), stack([seen(8), seen(4)]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: fp8func.update_state({"params": torch.ones(1)}), "Tensor"),
        (lambda s: fp8func.update_state(torch.nn.Linear(1, 1)), "init_state|update_model"),
        (lambda s: fp8func.merge_state(), "at least one"),
        (lambda s: fp8func.merge_state(s, fp8func.init_state(MIXED)), "recipe"),
        (lambda s: fp8func.merge_state({"a": s}, {"b": s}), "layers"),
        (lambda s: fp8func.merge_state(s, stack([s, s])), "stack"),
        (lambda s: fp8func.merge_state(s, dim=0), "dim"),
    ],
    ids=range(7),
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fp8func.init_state())
