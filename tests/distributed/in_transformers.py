"""transformers' own tensor and expert parallelism, which wrap each layer's forward method as the model loads."""

import warnings

import torch
import torch.distributed as dist

import fp8func
from tests.distributed.common import whole
from tests.distributed.launch import case, folder
from tests.fusion.models import batch, build
from tests.helpers import error


def loaded(kind, **sizes):
    """The model split over the ranks, and a whole one."""
    import transformers

    model, path = build(kind, tie_word_embeddings=False), folder() / kind
    model.save_pretrained(path)
    dist.barrier()
    config = transformers.DistributedConfig(**sizes)
    return transformers.AutoModelForCausalLM.from_pretrained(path, distributed_config=config).train(), model


def outcome(model):
    """The loss and each gradient of a step, and the logits without gradients."""
    loss = model(**batch(), use_cache=False).loss
    loss.backward()
    with torch.no_grad():
        logits = model(batch()["input_ids"], use_cache=False).logits
    return [loss, logits + 0, *[whole(parameter.grad) for parameter in model.parameters()]]


def largest_error(ours, theirs):
    return max(error(*pair) for pair in zip(ours, theirs, strict=True))


def weigh_afterwards(experts):
    """As transformers' all-to-all does, so that the experts get the same grad_output."""
    inner = experts.forward

    def forward(x, index, weights):
        copies = inner(x.repeat_interleave(index.shape[1], 0), index.reshape(-1, 1), torch.ones(index.numel(), 1))
        return (copies.unflatten(0, index.shape) * weights[..., None]).sum(1)

    experts.forward = forward


@case(
    slow=(2,),
    llama={"kind": "llama", "tp_size": 2},
    norms={"kind": "qwen3", "tp_size": 2},
    packed={"kind": "phi3", "tp_size": 2},
    experts={"kind": "qwen3_moe", "tp_size": 2, "ep_size": 2},
    masked={"kind": "qwen3_moe", "tp_size": 2, "ep_size": 2, "ep_implementation": "all_reduce"},
)
def transformers_parallel(device, kind, **sizes):
    """Power-of-two scales give a piece nearly the bytes that it has in the whole tensor."""
    split, model = loaded(kind, **sizes)
    for layer in model.model.layers if sizes.keys() == {"tp_size", "ep_size"} else ():
        weigh_afterwards(layer.mlp.experts)
    exact = outcome(model)
    model.zero_grad()
    model.lm_head.register_forward_hook(lambda *_: None)  # as a split head does, it runs apart from its loss
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(fp8func.(convert|prepare)|float8 layers did not run)")
        ours, expected = (outcome(fp8func.prepare(each, min_width=0)) for each in (split, model))
        fp8func.update_model(split, group=dist.group.WORLD)
    assert largest_error(ours, expected) < 0.02 < largest_error(ours, exact)
    rows, whole_rows = (fp8func.diagnostics.describe(each).rows for each in (split, model))
    assert [row["float8"] for row in rows] == [row["float8"] for row in whole_rows]
    assert all(row["fused"] for row in rows if row["name"].endswith("experts"))
    split.zero_grad()
    assert largest_error(outcome(fp8func.revert(split)), exact) < 1e-4
