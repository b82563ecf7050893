"""Layers and blocks whose forward method another library has wrapped."""

import copy
import functools

import pytest
import torch
from torch import nn

import fp8func
from tests.helpers import assert_identical


def by_closure(module):
    inner = module.forward
    module.forward = lambda x: inner(x + 1) * 2


def by_default(module):
    module.forward = lambda x, inner=module.forward: inner(x + 1) * 2


def by_keyword(module):
    module.forward = lambda x, *, inner=module.forward: inner(x + 1) * 2


def by_partial(module):
    module.forward = functools.partial(lambda inner, x: inner(x + 1) * 2, module.forward)


def by_attribute(module):
    module.inner_forward = module.forward
    module.forward = lambda x: module.inner_forward(x + 1) * 2


def by_object(module):
    class Wrapper:
        def __init__(self):
            self.inner = module.forward

        def __call__(self, x):
            return self.inner(x + 1) * 2

    module.forward = Wrapper().__call__


def twice(module):
    first = module.forward
    module.forward = second = functools.wraps(first)(lambda x: first(x + 1))
    module.forward = lambda x: second(x) * 2


WRAPPERS = pytest.mark.parametrize(
    "wrap", [by_closure, by_default, by_keyword, by_partial, by_attribute, by_object, twice]
)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


@WRAPPERS
@pytest.mark.parametrize("wraps_first", [True, False])
def test_a_layer_changes_its_class_inside_its_wrapper(wrap, wraps_first):
    layer, x = nn.Linear(16, 32), torch.randn(4, 16)
    plain, twin = copy.deepcopy(layer), fp8func.convert(copy.deepcopy(layer))
    for step in (wrap, fp8func.convert) if wraps_first else (fp8func.convert, wrap):
        step(layer)
    assert_identical(layer(x), twin(x + 1) * 2)
    assert not torch.equal(layer(x), plain(x + 1) * 2)
    assert_identical(fp8func.to_inference(layer)(x), fp8func.to_inference(twin)(x + 1) * 2)
    assert_identical(fp8func.revert(layer)(x), fp8func.revert(twin)(x + 1) * 2)


def test_a_replacement_that_does_not_call_the_layers_own_method_is_refused():
    def refused(replace):
        layer = nn.Linear(16, 32)
        layer.forward = replace(layer)
        with pytest.raises(ValueError, match="its forward method was replaced"):
            fp8func.convert(layer)

    refused(lambda layer: lambda x: x @ layer.weight.T)
    refused(lambda layer: functools.wraps(layer.forward)(lambda x: x @ layer.weight.T))
    refused(lambda layer: functools.partial(nn.Linear.forward, layer))
    refused(lambda layer: nn.Linear(16, 32).forward)


def test_a_proxy_that_passes_for_the_method_stays_in_effect():
    class Proxy:
        __slots__ = ("inner",)
        __class__ = property(lambda self: type(self.inner))

        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __call__(self, x):
            return self.inner(x) * 2

    model, x = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16)), torch.randn(4, 16)
    expected = model[0](x) * 2
    model[0].forward = Proxy(model[0].forward)
    with pytest.warns(UserWarning, match="its forward method was replaced"):
        fp8func.convert(model)
    assert_identical(model[0](x), expected)


@WRAPPERS
@pytest.mark.parametrize("wraps_first", [True, False])
def test_a_block_is_fused_inside_its_wrapper(wrap, wraps_first):
    block, x = fp8func.convert(MLP()), torch.randn(4, 16)
    twin = fp8func.fuse(copy.deepcopy(block))
    for step in (wrap, fp8func.fuse) if wraps_first else (fp8func.fuse, wrap):
        step(block)
    assert_identical(block(x), twin(x + 1) * 2)
    assert [row["fused"] for row in fp8func.diagnostics.describe(block).rows] == [True] * 3
    assert_identical(fp8func.revert(block)(x), fp8func.revert(twin)(x + 1) * 2)


@pytest.mark.parametrize("name", ["gate", "down"])
def test_a_layer_in_an_unknown_wrapper_runs_by_itself(name):
    block, x = MLP(), torch.randn(4, 16)
    twin = fp8func.convert(copy.deepcopy(block))
    for each in (block, twin):
        by_closure(getattr(each, name))
    assert_identical(fp8func.fuse(fp8func.convert(block))(x), twin(x))
    notes = [row["note"] for row in fp8func.diagnostics.describe(block).rows]
    assert all(f"the forward method of {name} was wrapped" in note for note in notes)
