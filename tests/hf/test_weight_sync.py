"""What TRL sends to vLLM between steps. The reference is what it sends for the plain model."""

from types import SimpleNamespace

import pytest
import torch

import fp8func
from fp8func.nn.buffers import Stateful
from tests.fusion.models import body, build
from tests.helpers import error
from tests.nn.test_frozen_weight import tuned_llama
from tests.preparation.test_model import prepare

CHANGES = {
    "converted": lambda model: fp8func.convert(model, filter_fn=body, experts=True),
    "prepared": prepare,
    "frozen": lambda model: prepare(model, freeze=True),
}


def sent_by_trainer(model):
    sync = object.__new__(pytest.importorskip("trl.generation.vllm_generation").VLLMGeneration)
    sync.model, sync._dist = model, SimpleNamespace(is_fsdp=False, gather_params=lambda _: torch.no_grad())
    return {name: weight.clone() for name, weight in sync._iter_named_params()}


def sent_by_client(model):
    client, sent = pytest.importorskip("trl.generation.vllm_client").VLLMClient, {}
    server = SimpleNamespace(update_named_params=lambda _, named: sent.update(named))
    client.update_model_params(server, model)
    return {name: weight.clone() for name, weight in sent.items()}


def test_the_adapters_are_merged_into_a_frozen_base():
    model, wanted = tuned_llama()
    torch.testing.assert_close(sent_by_trainer(model), wanted)


@pytest.mark.parametrize("send", [sent_by_trainer, sent_by_client])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_plain_models_tensors_are_sent_and_no_others(kind, change, send):
    def plain():
        model = build(kind)
        model.model.layers[0].self_attn.q_proj.register_buffer("own", torch.ones(2))
        return model

    model = CHANGES[change](plain())
    assert isinstance(model.model.layers[0].self_attn.q_proj, Stateful)
    sent, wanted = send(model), send(plain())
    assert list(sent) == list(wanted)
    assert max(error(sent[name], wanted[name]) for name in wanted) <= (0.04 if change == "frozen" else 0)


def test_other_callers_and_compiled_code_get_every_buffer():
    layer = fp8func.Linear(16, 16)

    def names():
        return [name for name, _ in layer.named_buffers(recurse=False)]

    wanted = [name for name in layer.state_dict() if name.startswith("fp8_")]
    assert len(wanted) == 13 and names() == torch.compile(names, backend="eager", fullgraph=True)() == wanted
