"""The arguments that `fuse` prepares for attention must give the bits that transformers gets by itself."""

from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fp8func.fusion import sdpa
from fp8func.ops.attention import repeat
from tests.fusion.models import batch, build, pair, results
from tests.helpers import assert_identical

OTHER_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.fixture(autouse=True)
def without_cudnn():
    with sdpa_kernel(OTHER_BACKENDS):
        yield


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
    with mock.patch.object(sdpa, "_can_share", lambda _: False):
        expected = run()
    with mock.patch.object(sdpa, "_to_additive", wraps=sdpa._to_additive) as convert:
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
    with sdpa_kernel([*OTHER_BACKENDS, *[SDPBackend.CUDNN_ATTENTION] * has_cudnn]):
        conversions = compare(lambda: results(model, padded(device), call))
    assert conversions == (0 if has_cudnn and device == "cuda" else 1 + checkpointed)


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


def test_a_user_s_masks_are_left_as_they_were_and_few_are_remembered():
    model, masks = fused("cpu"), torch.ones(9, 3, 1, 13, 13, dtype=torch.bool).tril().unbind()
    for own in masks:
        results(model, batch(length=13) | {"attention_mask": own})
    assert not any(map(vars, masks)) and len(sdpa._conversions) <= 4


def test_a_user_s_attention_gets_the_module_itself():
    import transformers

    def attend(module, *args, **kwargs):
        seen.append(module)
        return transformers.AttentionInterface()["sdpa"](module, *args, **kwargs)

    model, seen = fused("cpu"), []
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, {"own": attend}):
        model.config._attn_implementation = "own"
        results(model, batch())
    assert [id(module) for module in seen] == [id(layer.self_attn) for layer in model.model.layers]


def test_other_attention_gets_the_mask_as_it_is():
    model = fused("cpu", attn_implementation="eager")
    assert compare(lambda: results(model, padded("cpu"))) == 0


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("heads", [1, 2])
def test_transformers_gets_repeated_heads_and_repeats_none_itself(autocast, heads):
    model = pair(build("llama", num_key_value_heads=heads, use_cache=False))[1]
    call = torch.autocast("cpu", torch.bfloat16, autocast)(model)
    expected = results(model, padded("cpu"), call)
    by_torch = mock.Mock(wraps=lambda given, targets: tuple(map(repeat.reference, given, targets)))
    with mock.patch.object(sdpa, "repeat_heads", by_torch):
        assert_identical(results(model, padded("cpu"), call), expected)
    assert [len(each.args[0]) for each in by_torch.call_args_list] == [2 + autocast] * 2 * (heads == 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("batches, heads, groups, length, width", [(4, 8, 4, 389, 64), (1, 1, 7, 2, 80)])
def test_the_kernel_repeats_as_transformers_does(dtype, batches, heads, groups, length, width):
    from transformers.integrations.sdpa_attention import repeat_kv

    def by_token(count, dtype):
        return torch.randn(batches, length, count, width, dtype=dtype, device="cuda").transpose(1, 2).requires_grad_()

    q, k, v = given = by_token(heads * groups, torch.float32), by_token(heads, torch.float32), by_token(heads, dtype)
    targets = sdpa._targets(heads * groups, dtype)
    ours = repeat.repeat_heads(given, targets)
    theirs = q.to(dtype), repeat_kv(k, groups).to(dtype), repeat_kv(v, groups)
    assert_identical(ours, theirs)
    grads = [by_token(heads * groups, dtype).detach().mul(8).round() for _ in given]  # exact, in any order of a sum
    expected = torch.autograd.grad(theirs, given, grads)
    assert_identical(torch.autograd.grad(ours, given, grads, retain_graph=True), expected)
    assert_identical(torch.autograd.grad(ours[1], k, grads[1], retain_graph=True), expected[1:2])
    assert_identical(torch.autograd.grad(ours, given, grads, create_graph=True), expected)
    assert [y.requires_grad for y in repeat.repeat_heads((q, k.detach(), v), targets)] == [True, False, True]
