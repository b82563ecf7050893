"""FSDP2 as rank 0 of a fake process group, which does all of a step's work but the communication."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import fp8func
from fp8func.cli.bench.harness import Bench
from fp8func.cli.bench.language import LLAMA_8B, LanguageJob
from fp8func.cli.bench.problem import to_torchao
from fp8func.cli.bench.training import adamw
from fp8func.compat import private

_RANKS = 8


class Sharded(LanguageJob):
    """Each entry has shards of its own. A fake gather repeats this rank's shard, so all compute with equal weights."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench, LLAMA_8B, shape=(2, 4096), dtype=torch.float32)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Importing this module registers the backend.
        fake = private("testing._internal.distributed.fake_pg:", "the fsdp job")
        dist.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=_RANKS)
        try:
            self.mesh = dist.device_mesh.init_device_mesh(self.bench.device.type, (_RANKS,))
            yield
        finally:
            dist.destroy_process_group()

    def convert(self, model: Any, kind: str) -> None:
        if kind == "torchao":
            to_torchao(self.bench, self.blocks(model), enable_fsdp_float8_all_gather=True)
        if kind == "fused":
            self.prepare(model)
            fp8func.distributed.float8_all_gather(self.blocks(model), precompute=True)

    def finish(self, model: Any) -> torch.optim.Optimizer:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for module in (*self.blocks(model), model):
            fully_shard(module, mesh=self.mesh, mp_policy=policy)
        optimizer = adamw(model)
        # A fake reduce-scatter may leave its output unwritten, and what is there would ruin the weights.
        optimizer.register_step_pre_hook(lambda *_: optimizer.zero_grad(set_to_none=False))
        return optimizer

    def update_scales(self, model: Any, kind: str) -> None:
        if kind == "torchao":
            from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

            precompute_float8_dynamic_scale_for_fsdp(model)
        if kind == "fused":
            fp8func.update_model(model, group=self.mesh)

    @contextlib.contextmanager
    def checked(self, model: Any) -> Iterator[list[Tensor]]:
        """The embedded tokens, whose gradient has come through every layer. The weights' gradients are unwritten."""
        embedded = []

        def keep(module: Any, inputs: Any, output: Tensor) -> None:
            output.retain_grad()
            embedded.append(output)

        with model.get_input_embeddings().register_forward_hook(keep):
            yield embedded
