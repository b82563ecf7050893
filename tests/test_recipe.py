import copy
import dataclasses
import itertools
import pickle

import pytest
import torch

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from tests.oracles import E4M3, E5M2, OPERANDS

PRESETS = ["delayed", "dynamic", "rowwise", "blockwise", "mxfp8"]
ROWS, LINES, SQUARES = (Dynamic(granularity=g) for g in ("rowwise", (1, 128), (128, 128)))
CUSTOM = Recipe(input=Static(amax=3.0), weight=Delayed(history_len=4), high_precision=("grad_weight",))


def test_defaults():
    assert Delayed() == Delayed(None, history_len=16, margin=1, power_of_two=True, guard=True)
    assert Dynamic() == Dynamic(None, granularity="tensorwise", power_of_two=False)
    options = {"high_precision": (), "fast_accum": ("output",), "higher_order": False, "emulate": False}
    assert Recipe() == Recipe(**dict.fromkeys(OPERANDS, Delayed()), **options)
    assert fp8func.init_state().recipe == Recipe()


def test_presets():
    assert Recipe.delayed() == Recipe()
    assert Recipe.dynamic() == Recipe(**dict.fromkeys(OPERANDS, Dynamic()))
    rows = Dynamic(granularity="rowwise", power_of_two=True)
    assert Recipe.rowwise() == Recipe(**dict.fromkeys(OPERANDS, rows))
    assert Recipe.blockwise() == Recipe(input=LINES, weight=SQUARES, grad_output=LINES, fast_accum=())


@pytest.mark.parametrize("name", PRESETS)
def test_a_name_stands_for_its_preset(name):
    assert fp8func.init_state(name).recipe == getattr(Recipe, name)()


@pytest.mark.parametrize("name", PRESETS)
def test_presets_take_overrides(name):
    preset, overrides = getattr(Recipe, name), {"high_precision": ("grad_weight",), "emulate": True}
    assert preset(**overrides) == dataclasses.replace(preset(), **overrides) != preset()


def test_a_preset_takes_an_operand():
    assert Recipe.dynamic(weight=Delayed()) == Recipe(input=Dynamic(), grad_output=Dynamic())


@pytest.mark.parametrize("value", [Delayed(), Dynamic(), Static(amax=2.0), Recipe.blockwise(), CUSTOM], ids=repr)
def test_recipes_are_frozen_values(value):
    for twin in (copy.deepcopy(value), pickle.loads(pickle.dumps(value)), eval(repr(value), vars(fp8func))):
        assert twin == value and hash(twin) == hash(value)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, None)


def test_tensorwise_scalings_mix_freely():
    mixes = itertools.product([Delayed(), Dynamic(), Static(amax=1)], repeat=3)
    assert len({Recipe(input=x, weight=w, grad_output=g) for x, w, g in mixes}) == 27


@pytest.mark.parametrize("length", [1, 65536])
def test_history_len_limits(length):
    state = fp8func.init_state(Recipe(input=Delayed(history_len=length)))
    assert state.input.amax_history.shape == (length,)


@pytest.mark.parametrize(
    ("build", "name", "values"),
    [
        (Delayed, "history_len", [0, -1, 65537, 10**12, 2.5, "16", None, True]),
        (Delayed, "margin", [-1, 1000, float("nan"), "1"]),
        (Delayed, "guard", ["no", None]),
        (Delayed, "dtype", [torch.bfloat16, torch.float8_e4m3fnuz, "e4m3"]),
        (Dynamic, "granularity", ["axiswise", (1, 64), (128, 1), 128, None]),
        (Dynamic, "power_of_two", ["yes"]),
        (Static, "amax", [0, -1.0, float("inf"), float("nan"), 1e39, "1", None]),
        (Recipe, "input", ["dynamic", Dynamic, None]),
        (Recipe, "high_precision", [("weight",), "output", True]),
        (Recipe, "fast_accum", [("forward",), True]),
        (Recipe, "higher_order", ["true"]),
    ],
)
def test_a_bad_value_is_refused_by_name(build, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            build(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": Delayed(E5M2), "weight": Delayed(E5M2), "grad_output": Delayed(E4M3)}, "output.*e5m2"),
        ({"weight": Dynamic(E5M2)}, "grad_input.*e5m2"),
        ({"input": Static(E5M2, amax=1)}, "grad_weight.*e5m2"),
        ({"input": ROWS}, "rowwise.*tensorwise"),
        ({"input": LINES, "weight": ROWS, "grad_output": ROWS, "fast_accum": ()}, "blockwise.*rowwise"),
        ({"input": SQUARES, "weight": SQUARES, "grad_output": LINES, "fast_accum": ()}, "128, 128"),
        ({"input": LINES, "weight": SQUARES, "grad_output": LINES}, r"fast_accum=\(\)"),
    ],
)
def test_a_gemm_that_cannot_run_is_refused_unless_in_high_precision(options, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**options)
    assert Recipe(**options, high_precision=("output", "grad_input", "grad_weight")).high_precision


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"tensorwise.*delayed.*dynamic.*rowwise.*blockwise"):
        fp8func.init_state("tensorwise")


@pytest.mark.parametrize("recipe", [Dynamic(), Recipe, Recipe.rowwise, torch.float8_e4m3fn], ids=range(4))
def test_only_a_recipe_or_a_name_makes_a_state(recipe):
    with pytest.raises(TypeError, match="Recipe"):
        fp8func.init_state(recipe)
