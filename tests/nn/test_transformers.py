"""transformers and peft on tiny random models, which need no download."""

import copy

import pytest
import torch

import fp8func
from tests.helpers import assert_identical, error
from tests.nn.models import gradients

IDS = torch.arange(12).view(2, 6)


@pytest.fixture(params=["gpt2", "llama"])
def model(request):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(request.param, vocab_size=50, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_functional_call_equals_the_stateful_pass(model):
    def loss_fn(params, state):
        output, state = fp8func.functional_call(model, params, state, IDS, {"labels": IDS})
        return output.loss, state

    state = fp8func.get_state(fp8func.convert(model))
    (_, state), grads = fp8func.value_and_grad(loss_fn)(dict(model.named_parameters()), state)
    model(IDS, labels=IDS).loss.backward()
    assert_identical((state, grads), (fp8func.get_state(model), gradients(model)))


def test_gradient_checkpointing(model):
    twin = copy.deepcopy(fp8func.convert(model))
    twin.gradient_checkpointing_enable()
    for each in (model, twin):
        torch.manual_seed(0)
        each.train()(IDS, labels=IDS, use_cache=False).loss.backward()
    assert_identical(*((fp8func.get_state(each), gradients(each)) for each in (model, twin)))


@pytest.mark.parametrize("convert_first", [True, False])
def test_lora_trains_saves_and_merges(model, convert_first, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=model.config.model_type == "gpt2")
    plain = copy.deepcopy(model)
    model = peft.get_peft_model(fp8func.convert(model) if convert_first else model, config)
    model = model if convert_first else fp8func.convert(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    fp8func.update_after_step(model, optimizer)
    before = model(IDS, labels=IDS).loss
    for _ in range(3):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    output = model.eval()(IDS, labels=IDS)
    assert output.loss < before - 0.02
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for other in (peft.PeftModel.from_pretrained(plain, tmp_path), model.merge_and_unload()):
        assert error(other(IDS).logits, output.logits) < 0.1
