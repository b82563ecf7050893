import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from tests.functional.layer import CLASSIC, MIXED, clone, operands, run, stack, warm_state
from tests.helpers import assert_identical
from tests.oracles import E4M3

# Written by the first release. Every later one must open it, so never regenerate it.
FORMAT_1 = Path(__file__).with_name("format_1.safetensors")


def model(make):
    return {"head": make(Recipe()), "blocks": [(make(MIXED), make(Recipe.rowwise())), make(Recipe())]}


def through_torch(tensors, path):
    torch.save(tensors, path)
    return torch.load(path, weights_only=True)


def through_safetensors(tensors, path):
    safetensors.torch.save_file(tensors, path)
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_round_trip_through_a_file(device, through, tmp_path):
    state = fp8func.update_state(model(lambda recipe: run(*operands(), fp8func.init_state(recipe))[1]))
    state = fp8func.tree.map(lambda leaf: leaf.to(device), state)
    tensors = fp8func.state_dict(state)
    assert all(type(key) is str and type(value) is torch.Tensor for key, value in tensors.items())
    assert not any("probe" in key for key in tensors)
    template = model(lambda recipe: fp8func.init_state(recipe, device=device))
    assert_identical(fp8func.load_state_dict(template, through(tensors, tmp_path / "state")), state)
    assert not any(leaf.any() for leaf in fp8func.tree.leaves(template))


def test_resuming_in_the_middle_of_a_step_continues_bit_for_bit(tmp_path):
    recipe = Recipe(input=CLASSIC, weight=CLASSIC, grad_output=CLASSIC)
    _, state = run(*operands(), warm_state(*operands(), recipe))
    tensors = through_torch(fp8func.state_dict(state), tmp_path / "state")
    resumed = fp8func.load_state_dict(fp8func.init_state(recipe), tensors)
    batch = operands()
    assert_identical(run(*batch, fp8func.update_state(resumed)), run(*batch, fp8func.update_state(state)))


def test_stacked_states_round_trip():
    state = stack([warm_state(*operands()) for _ in range(3)])
    template = stack([fp8func.init_state()] * 3)
    assert_identical(fp8func.load_state_dict(template, fp8func.state_dict(state)), state)


def test_a_checkpoint_shares_no_memory_with_a_state():
    state = warm_state(*operands())
    before, tensors = clone(state), fp8func.state_dict(state)
    loaded = fp8func.load_state_dict(state, tensors)
    for tensor in tensors.values():
        tensor.zero_()
    assert_identical((state, loaded), (before, before))


def test_format_1_opens():
    recipe = Recipe(**dict.fromkeys(("input", "weight", "grad_output"), Delayed(history_len=4)))
    template = {"head": fp8func.init_state(recipe), "blocks": [fp8func.init_state(MIXED)]}
    tensors = safetensors.torch.load_file(FORMAT_1)
    state = fp8func.load_state_dict(template, tensors)

    def operand(history, scale):
        return fp8func.ScaleState(torch.tensor(history), torch.tensor(scale), torch.tensor(True))

    assert_identical(state["head"].input, operand([3.0, 2.0, 1.0, 0.0], 2.0**-6))
    assert_identical(state["head"].weight, operand([30.0, 20.0, 10.0, 0.0], 2.0**-2))
    assert_identical(state["head"].grad_output, operand([0.75, 0.5, 0.25, 0.0], 2.0**-15))
    assert_identical(state["blocks"][0].grad_output, operand([0.75, 0.5, 0.25], 2.0**-15))
    assert state["blocks"][0].input is None and state["blocks"][0].weight is None
    assert_identical(fp8func.state_dict(state), tensors)


def test_every_missing_key_is_named():
    state = {"layer": fp8func.init_state(MIXED)}
    tensors = fp8func.state_dict(state)
    for missing in tensors:
        with pytest.raises(KeyError, match=re.escape(missing)):
            fp8func.load_state_dict(state, {key: tensors[key] for key in tensors if key != missing})


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (Delayed(), Dynamic()),
        (Dynamic(), Delayed()),
        (Dynamic(), Static(amax=1)),
        (Delayed(), Delayed(E4M3)),
        (Delayed(), Delayed(history_len=8)),
    ],
    ids=repr,
)
def test_an_incompatible_operand_is_named(saved, loaded):
    tensors = fp8func.state_dict({"up": fp8func.init_state(Recipe(grad_output=saved))})
    with pytest.raises(ValueError, match=r"up\.grad_output"):
        fp8func.load_state_dict({"up": fp8func.init_state(Recipe(grad_output=loaded))}, tensors)


def test_a_newer_format_is_refused():
    state = {"up": fp8func.init_state()}
    tensors = fp8func.state_dict(state)
    tensors["up.format_version"] += 1
    with pytest.raises(ValueError, match=r"up\.format_version.*upgrade"):
        fp8func.load_state_dict(state, tensors)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (Recipe(), Recipe(input=CLASSIC, weight=Delayed(E4M3))),
        (Recipe(), Recipe(high_precision=("output",), fast_accum=(), higher_order=True, emulate=True)),
        (
            MIXED,
            Recipe(input=Static(amax=9), weight=Dynamic(power_of_two=True), grad_output=MIXED.grad_output),
        ),
        (Recipe.dynamic(), Recipe.blockwise()),
    ],
    ids=range(4),
)
def test_other_differences_load_under_the_new_recipe(saved, loaded):
    state = warm_state(*operands(), saved)
    tensors = fp8func.state_dict(state) | {"step": torch.tensor(3)}
    restored = fp8func.load_state_dict(fp8func.init_state(loaded), tensors)
    assert restored.recipe == loaded
    assert_identical(fp8func.tree.leaves(restored), fp8func.tree.leaves(state))


def test_bad_input():
    state = fp8func.init_state()
    with pytest.raises(ValueError, match=r"a\.b"):
        fp8func.state_dict({"a.b": state, "a": {"b": state}})
    with pytest.raises(TypeError, match="Tensor"):
        fp8func.load_state_dict(fp8func.state_dict(state), state)
    with pytest.raises(TypeError, match="state_dict"):
        fp8func.load_state_dict(state, "state.pt")
