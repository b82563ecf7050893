import copy
import dataclasses
import pickle

import pytest
import torch
from torch.utils import _pytree

import fp8func
from fp8func import Recipe
from tests.functional.layer import MIXED, operands, run, warm_state
from tests.helpers import assert_identical
from tests.oracles import OPERANDS


def test_a_fresh_state_is_all_zeros(device):
    state = fp8func.init_state(device=device)
    assert isinstance(state, fp8func.LinearState)
    fresh = torch.zeros(16), torch.tensor(0.0), torch.tensor(False)
    for name in OPERANDS:
        assert_identical(getattr(state, name), fp8func.ScaleState(*(leaf.to(device) for leaf in fresh)))


def test_a_state_is_float32_under_any_default_dtype():
    expected = warm_state(*(tensors := operands()))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_identical(warm_state(*tensors), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("recipe", "count"), [("delayed", 9), (MIXED, 3), ("rowwise", 0)], ids=range(3))
@pytest.mark.parametrize("library", ["optree", "torch"])
def test_only_delayed_operands_have_leaves(recipe, count, library):
    state = warm_state(*operands(), recipe)
    flatten, tree_map = fp8func.tree.flatten, fp8func.tree.map
    if library == "torch":
        flatten, tree_map = _pytree.tree_flatten, _pytree.tree_map
    assert len(flatten(state)[0]) == count
    assert sum(getattr(state, name) is not None for name in OPERANDS) == count // 3
    assert_identical(tree_map(torch.clone, state), state)


def test_the_recipe_is_part_of_the_structure():
    structures = [fp8func.tree.structure(fp8func.init_state(r)) for r in (None, Recipe(), Recipe(emulate=True))]
    assert structures[0] == structures[1] != structures[2]


def test_a_state_is_frozen():
    state = fp8func.init_state()
    for owner, name in ((state, "input"), (state.input, "scale")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(owner, name, None)


def test_a_state_copies_and_pickles():
    state = warm_state(*operands())
    assert_identical(copy.deepcopy(state), state)
    assert_identical(pickle.loads(pickle.dumps(state)), state)


def test_repr_is_short_and_shows_the_amax():
    x, w, g = operands()
    x[0, 0] = 123.5
    text = repr(run(x, w, g, fp8func.init_state())[1])
    assert len(text) < 400 and "123.5" in text and all(name in text for name in OPERANDS)


def test_repr_works_wherever_a_state_can_be():
    texts = [repr(fp8func.init_state(device="meta"))]

    def loss_fn(w, state, x):
        y, state = fp8func.linear(x, w, state)
        texts.append(repr(state))
        return y.sum(), state

    x, w, _ = operands(shape=(2, 4, 8, 8))
    (_, states), _ = torch.vmap(fp8func.value_and_grad(loss_fn), (None, None, 0))(w, fp8func.init_state(), x)
    for text in [*texts, repr(states)]:
        assert text.startswith("LinearState") and len(text) < 400 and "probe" not in text.lower()
