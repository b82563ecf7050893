"""States in classes that only torch's pytree knows, or optree in a namespace of the user's."""

import dataclasses

import optree
import pytest
import torch

import fp8func
from fp8func.diagnostics import diagnose_fn, metrics
from tests.helpers import assert_identical


@dataclasses.dataclass
class KnownToTorch:
    down: object
    up: object


@optree.dataclasses.dataclass(namespace="test_foreign")
class KnownToOptree:
    down: object
    up: object


torch.export.register_dataclass(KnownToTorch)


def fields(node):
    return node if isinstance(node, dict) else vars(node)


def step(kind, wrap=lambda fn: fn):
    def loss_fn(w, state, x):
        h, up = fp8func.linear(x, w, fields(state[0])["up"])
        y, down = fp8func.linear(h, w, fields(state[0])["down"][0])
        return y.square().mean(), [kind(down=[down], up=up), state[1]]

    w, x = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    fresh = [kind(down=[fp8func.init_state()], up=fp8func.init_state()), fp8func.init_state("dynamic")]
    (_, state), grad = wrap(fp8func.value_and_grad(loss_fn))(w, fresh, x)
    return fresh, state, grad, lambda: diagnose_fn(loss_fn, w, state, x, recipes="delayed").rows


@pytest.mark.parametrize("kind", [KnownToTorch, KnownToOptree])
def test_every_function_of_states_takes_them_as_it_takes_a_dict(kind):
    def results(kind):
        fresh, state, grad, rows = step(kind)
        loaded = fp8func.load_state_dict(fresh, fp8func.state_dict(state))
        states = [state, loaded, fp8func.update_state(state), fp8func.merge_state(fresh, state)]
        assert {type(each[0]) for each in states} == {kind}
        return [grad, metrics(fresh, state), *map(fp8func.state_dict, states)], str(rows())

    actual, expected = results(kind), results(dict)
    assert_identical(actual[0], expected[0])
    assert actual[1] == expected[1]


def test_compiled():
    state = step(KnownToTorch, lambda fn: torch.compile(fn, fullgraph=True, backend="eager"))[1]
    assert_identical(fp8func.state_dict(state), fp8func.state_dict(step(dict)[1]))
