"""Casts that share a launch must give the bits that they give one by one."""

import pytest
import torch

from fp8func import get_state, tracing, update_model
from fp8func.ops import joining
from tests.fusion.models import build, pair
from tests.helpers import assert_identical

pytestmark = pytest.mark.gpu
LLAMA_1B = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8, head_dim=64)


def train(dtype):
    """The second step's predictions hit, and the third's would clip."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = build("llama", **LLAMA_1B, num_hidden_layers=1, attn_implementation="eager").to(dtype)
    model, results = pair(model)[1].model, []
    for length, factor in [(2048, 1), (2048, 1), (1555, 100)]:
        x = torch.randn(1, length, 2048, device="cuda", dtype=dtype, requires_grad=True)
        model.layers[0].input_layernorm.weight.data *= factor
        with torch.autocast("cuda", torch.bfloat16, dtype == torch.float32):
            y = model(inputs_embeds=x, use_cache=False).last_hidden_state
        y.backward(torch.randn_like(y) * factor)
        update_model(model)
        results += [y, x.grad]
    sources = "".join(plan.source for plans in tracing.plans.cache.values() for plan in plans)
    return (results, [p.grad for p in model.layers.parameters()], get_state(model)), "joint_first_pass" in sources


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_layer_of_real_size(monkeypatch, dtype):
    joined, has_joint = train(dtype)
    tracing.forget()
    monkeypatch.setattr(joining, "MOST_BYTES", 0)
    apart, has_joint_still = train(dtype)
    assert has_joint and not has_joint_still
    assert_identical(joined, apart)
