"""torchtitan's own trainer and debug models on CPU ranks.

The trainer asks its device for memory statistics, and its attention has no backward pass on a CPU. Only those, the data
and the models' sizes are replaced.
"""

import os
import re
import types
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torchtitan.tools import utils

from tests.distributed.launch import ROOT, folder

utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(("set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"), lambda *_: None),
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda *_: "cpu",
    get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda *_: {},
)
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.components.dataloader import BaseDataLoader  # noqa: E402
from torchtitan.distributed import ParallelDims  # noqa: E402
from torchtitan.models import llama3, qwen3  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

EXAMPLE = re.search(r"^```py\n(.*?)^```", (ROOT / "docs" / "distributed.md").read_text(), re.DOTALL | re.MULTILINE)[1]
manual = {"__name__": __name__}
exec(EXAMPLE, manual)
LAYERS = 2
_meshes = {}


class Repeated(BaseDataLoader):
    """Each data-parallel rank gets one batch again and again, so that the loss must fall."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, seq_len, local_batch_size, **_):
        generator = torch.Generator().manual_seed(dp_rank)
        self.tokens = torch.randint(2048, (local_batch_size, seq_len + 1), generator=generator)

    def __iter__(self):
        while True:
            positions = torch.arange(self.tokens.shape[1] - 1).repeat(len(self.tokens), 1)
            yield {"input": self.tokens[:, :-1].clone(), "positions": positions}, self.tokens[:, 1:].clone()

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


def _llama(fuse_qkv):
    config = llama3_debugmodel()
    model = config.model_spec.model
    options = {"dim": 256, "n_heads": 16, "hidden_dim": 128, "rope": model.layers[0].attention.rope}
    model.layers = llama3._build_llama3_layers(n_layers=LAYERS, fuse_qkv=fuse_qkv, attn_backend="flex", **options)
    return config


def _qwen():
    config = qwen3_moe_debug()
    model = config.model_spec.model
    options = {"dim": 256, "n_heads": 4, "n_kv_heads": 2, "head_dim": 128, "rope": model.layers[0].attention.rope}
    options |= {"moe_hidden_dim": 64, "num_experts": 4, "top_k": 4, "moe_comm_backend": "standard"}
    model.layers = qwen3._build_qwen3_moe_layers(n_layers=LAYERS, attn_backend="flex", **options)
    return config


def config_for(model="llama", steps=3, **parallelism):
    """Every token goes to every expert, so that rounding cannot change a route."""
    config = _qwen() if model == "moe" else _llama(fuse_qkv=model == "llama")
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.dataloader, config.tokenizer = Repeated.Config(), mock.Mock()
    config.dump_folder, config.debug.seed = str(folder() / "outputs"), 0
    config.training.local_batch_size, config.training.seq_len, config.training.steps = 2, 16, steps
    config.training.disable_cuda_graphs = True
    for name, value in parallelism.items():
        assert hasattr(config.parallelism, name)
        setattr(config.parallelism, name, value)
    return config


@torch.no_grad()
def _flip_signs(model):
    """On a CPU every rank draws the same numbers for its shard, which would hide a mix-up of shards or experts."""
    generator = torch.Generator().manual_seed(0)
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        signs = torch.randn(matrix.shape, generator=generator).sign()
        matrix.mul_(distribute_tensor(signs, matrix.device_mesh, matrix.placements, src_data_rank=None))


def train(config, after_parallelize=None):
    """The trainer, with the `losses` that it logged and this rank's `grads` of the first step."""
    if after_parallelize is not None:
        plain = config.model_spec.parallelize_fn
        config.model_spec.parallelize_fn = lambda model, **settings: after_parallelize(plain(model, **settings))
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    sizes = ParallelDims.from_config(config.parallelism, dist.get_world_size())
    sizes = _meshes.setdefault(repr(config.parallelism), sizes)  # DTensor's caches confuse equal meshes
    with mock.patch.object(type(config), "to_dict"), mock.patch.object(Trainer, "init_distributed", lambda _: sizes):
        trainer = config.build()
    for module in (module for part in trainer.model_parts for module in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    _flip_signs(trainer.model_parts[0])
    trainer.losses, trainer.grads = [], {}

    def keep_grads(*_):
        for name, parameter in trainer.model_parts[0].named_parameters():
            trainer.grads.setdefault(name, parameter.grad.to_local().clone())

    trainer.optimizers.register_step_pre_hook(keep_grads)
    trainer.metrics_processor.log = lambda step, loss, *_, **__: trainer.losses.append(loss)
    with mock.patch("torchtitan.trainer.time.sleep"), mock.patch("torchtitan.distributed.utils.set_pg_timeouts"):
        trainer.train()
    trainer.close()
    return trainer
