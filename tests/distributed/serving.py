"""Serving checkpoints from FSDP2. The reference is a model that was never sharded, with the same weights and state."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fp8func
from fp8func import hf
from tests.distributed.common import mesh_of, whole
from tests.distributed.fused import sharded
from tests.distributed.launch import case, folder
from tests.fusion.models import batch, body
from tests.helpers import assert_identical
from tests.hf.models import SCHEMES, llama, read
from tests.nn.test_experts import converted, moe


@case(1, 2)
def save_quantized_from_fsdp2(device):
    def make():
        return fp8func.convert(llama(intermediate_size=384, tie_word_embeddings=True).to(device), filter_fn=body)

    mesh, path = mesh_of(device), folder() / "served"
    model, plain = sharded(fp8func.fuse(make()), mesh, "precompute", False), make()  # a shard ends inside a block
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(**batch(device=device, seed=dist.get_rank()), use_cache=False).loss.backward()
    optimizer.step()
    quiet = SimpleNamespace(logging_strategy="no")
    hf.Callback().on_optimizer_step(quiet, SimpleNamespace(global_step=0), None, model=model)
    plain.load_state_dict({key: whole(tensor) for key, tensor in model.state_dict().items()})
    for scheme in SCHEMES:
        wanted = dict(hf.quantized_weights(plain, scheme=scheme))
        assert_identical(dict(hf.quantized_weights(model, scheme=scheme)), wanted)
        hf.save_quantized(model, path / scheme, scheme=scheme)
        assert_identical(read(path / scheme), {key: tensor.cpu() for key, tensor in wanted.items()})
    assert type(hf.load_quantized(path / "tensor")) is type(plain)
    with pytest.raises((NotADirectoryError, RuntimeError), match="is a file"):  # on every rank
        hf.save_quantized(model, path / "block" / "config.json")


@case(1, 2)
def save_quantized_experts_from_fsdp2(device):
    """Three experts do not divide among the ranks."""
    model, plain = (converted(moe("mixtral", num_local_experts=3).to(device)) for _ in range(2))
    hf.save_quantized(sharded(model, mesh_of(device), "float8", False), path := folder() / "experts")
    assert_identical(read(path), {key: tensor.cpu() for key, tensor in hf.quantized_weights(plain)})
