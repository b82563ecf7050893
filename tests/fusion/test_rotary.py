"""The rotary kernel, and how attention comes to call it."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8func.fusion.attention import fast_attention
from fp8func.fusion.rotary import _settings
from fp8func.ops.attention import rotary
from tests.fusion.models import batch, build, pair
from tests.helpers import assert_identical


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "batches, heads, length, width, tables", [(2, 3, 37, 64, 1), (3, 1, 1, 80, 3), (2, 8, 256, 128, 2)]
)
def test_the_kernel_gives_transformers_bits(dtype, batches, heads, length, width, tables):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    merged = torch.randn(batches, length, 2 * heads, width, dtype=dtype, device="cuda", requires_grad=True)
    q, k = merged[:, :, heads:].transpose(1, 2), torch.randn_like(merged[:, :, :1].transpose(1, 2)).requires_grad_()
    for wide in {dtype, torch.float32}:
        cos, sin = torch.randn(2, tables, length, width, dtype=wide, device="cuda")
        grads = [torch.randn(x.shape, dtype=wide, device="cuda") for x in (q, k)]
        ours, theirs = rotary.rotate(q, k, cos, sin), apply_rotary_pos_emb(q, k, cos, sin)
        assert_identical(ours, theirs)
        expected = torch.autograd.grad(theirs, (q, k), grads)
        assert_identical(torch.autograd.grad(ours, (q, k), grads, retain_graph=True), expected)
        alone = torch.autograd.grad(ours[1], k, grads[1], retain_graph=True)
        torch.testing.assert_close(alone, expected[1:], rtol=0.02, atol=0.05)
        differentiable = torch.autograd.grad(ours, (q, k), grads, create_graph=True)
        torch.testing.assert_close(differentiable, expected, rtol=0.02, atol=0.05)
        assert [y.requires_grad for y in rotary.rotate(q.detach(), k, cos, sin)] == [False, True]


@pytest.mark.parametrize(
    "kind, fast",
    [("llama", True), ("qwen3", True), ("gemma2", True), ("phi3", True), ("cohere", False), ("glm4", False)],
)
def test_attention_runs_its_own_code_with_only_the_usual_rotation_replaced(kind, fast):
    model = build(kind)
    expected, attention = model(**batch()).logits, model.model.layers[0].self_attn
    attention.forward = fast_attention(type(attention).forward).__get__(attention)
    rotate = mock.Mock(wraps=lambda q, k, *tables: (rotary.reference(q, *tables), rotary.reference(k, *tables)))
    with mock.patch.object(rotary, "rotate", rotate):
        assert_identical(model(**batch()).logits, expected)
        assert rotary.rotate.call_count == fast


def test_a_dispatch_mode_does_not_see_the_probe():
    """Selective checkpointing would hand the probe's tensors to the recomputation."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise RuntimeError

    with Refusing():
        assert _settings.__wrapped__(apply_rotary_pos_emb)


def test_a_global_that_is_replaced_later_takes_effect(device, monkeypatch):
    from transformers.models.llama import modeling_llama

    attention = build("llama").to(device).model.layers[0].self_attn
    forward, tables = fast_attention(type(attention).forward), torch.randn(2, 1, 4, 16, device=device).unbind()
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", mock.Mock(side_effect=KeyError("replaced")))
    with pytest.raises(KeyError, match="replaced"):
        forward(attention, torch.randn(1, 4, 32, device=device), tables, None)


@pytest.mark.gpu
def test_a_fused_model_uses_the_kernel():
    fused = pair(build("llama").cuda().bfloat16())[1]
    with mock.patch.object(rotary, "_attach", mock.Mock(wraps=rotary._attach)):
        fused(**batch(device="cuda")).loss.backward()
        assert rotary._attach.call_count == 2
