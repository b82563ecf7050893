"""All layers share one additive mask, and must get the bits that the boolean one gives them."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8func.fusion import mask
from tests.fusion.models import batch, build, pair, results
from tests.helpers import assert_identical


def fused(device, kind="llama", **options):
    model = build(kind, num_hidden_layers=3, num_key_value_heads=1, use_cache=False, **options)
    return pair(model.to(device))[1]


def padded(device):
    """Padding on the left leaves queries that see no key at all."""
    inputs = batch(length=13, device=device)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][0, :4] = inputs["attention_mask"][1, -3:] = 0
    return inputs


def compare(run):
    """It gives how many masks were converted."""
    with mock.patch.object(mask, "_can_share", lambda _: False):
        expected = run()
    with mock.patch.object(mask, "_to_additive", wraps=mask._to_additive) as convert:
        assert_identical(run(), expected)
    return convert.call_count


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("has_cudnn", [False, True])
def test_a_step(device, precision, checkpointed, has_cudnn):
    model = fused(device).to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    call = torch.autocast(device, torch.bfloat16, precision == "autocast")(model)
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with contextlib.nullcontext() if has_cudnn else sdpa_kernel(others):
        assert compare(lambda: results(model, padded(device), call)) == 1 + checkpointed


def test_each_kind_of_layer_keeps_its_own_mask(device):
    model = fused(device, "qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1, layer_types=None)
    assert compare(lambda: results(model, padded(device))) == 2


def test_a_mask_of_the_user_s_may_change_between_passes_without_a_trace(device):
    model = fused(device)

    def run():
        own = torch.ones(3, 1, 13, 13, dtype=torch.bool, device=device).tril()
        inputs = batch(length=13, device=device)
        inputs["attention_mask"] = own[: len(inputs["input_ids"])]
        first = results(model, inputs)
        own.data[..., 5:, 2] = False
        return first, results(model, inputs)

    assert compare(run) == 2


def test_a_hook_may_write_to_the_mask_between_layers(device):
    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 6:, 5] = False

    model = fused(device)
    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert compare(lambda: results(model, padded(device))) == 2


def test_other_attention_gets_the_mask_as_it_is():
    model = fused("cpu", attn_implementation="eager")
    assert compare(lambda: results(model, padded("cpu"))) == 0
