"""Image models as workloads, with random weights and random inputs."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8func.cli.bench.harness import Bench, require, without_cudnn_attention
from fp8func.cli.bench.problem import to_torchao
from fp8func.cli.bench.training import Batch, Workload, seeded

_VIT = {
    "hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16, "num_hidden_layers": 8,
    "image_size": 224,
}  # fmt: skip
_TINY_VIT = {
    "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 28,
}  # fmt: skip
_FLUX = {"num_layers": 2, "num_single_layers": 4}
_TINY_FLUX = {
    "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6), "joint_attention_dim": 32, "pooled_projection_dim": 32,
}  # fmt: skip


class ViT(Workload):
    """transformers' image classifier, with float32 weights. An image is 256 patches and a class token."""

    autocast = True

    def __init__(self, bench: Bench) -> None:
        require("the vit job", "transformers")
        import transformers

        options, images = (_VIT, 128) if bench.full_size else (_TINY_VIT, 16)
        config = transformers.AutoConfig.for_model(
            "vit", **options, patch_size=14, num_labels=1000, problem_type="single_label_classification"
        )
        with seeded(bench):
            model = transformers.AutoModelForImageClassification.from_config(config, dtype=torch.float32)
            pixels = torch.randn(images, 3, config.image_size, config.image_size)
            labels = torch.randint(config.num_labels, (images,))
        super().__init__(bench, model, [{"pixel_values": pixels, "labels": labels}])

    def blocks(self, model: Any) -> nn.ModuleList:
        return nn.ModuleList(module for module in model.modules() if type(module).__name__ == "ViTLayer")


def _sees_tokens(module: nn.Module, name: str) -> bool:
    """The layers inside Flux's norms see one row for each image. Float8 gains nothing there, and torchao raises."""
    return "norm" not in name


class Flux(Workload):
    """diffusers' Flux transformer in bf16, on one image and its prompt."""

    def __init__(self, bench: Bench) -> None:
        require("the flux job", "diffusers")
        import diffusers

        options, side, words = (_FLUX, 64, 512) if bench.full_size else (_TINY_FLUX, 4, 16)
        with seeded(bench):
            model: Any = diffusers.FluxTransformer2DModel(**options)
            model.bfloat16()
            config = model.config
            coordinates = torch.arange(side, dtype=torch.float32)
            batch = {
                "hidden_states": torch.randn(1, side**2, config.in_channels).bfloat16(),
                "encoder_hidden_states": torch.randn(1, words, config.joint_attention_dim).bfloat16(),
                "pooled_projections": torch.randn(1, config.pooled_projection_dim).bfloat16(),
                "timestep": torch.tensor([0.5]),
                "img_ids": torch.cartesian_prod(torch.zeros(1), coordinates, coordinates),
                "txt_ids": torch.zeros(words, 3),
            }
            self.target = torch.randn(1, side**2, config.in_channels)
        model.loss_function = _squared_error
        super().__init__(bench, model, [batch])

    def running(self) -> AbstractContextManager[Any]:
        """With cuDNN's attention, plain bf16 has hit an illegal address here."""
        return without_cudnn_attention()

    def blocks(self, model: Any) -> nn.ModuleList:
        return nn.ModuleList([*model.transformer_blocks, *model.single_transformer_blocks])

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model.loss_function(model(**batch).sample, self.target)

    def convert(self, model: Any, kind: str) -> None:
        if kind == "torchao":
            to_torchao(self.bench, self.blocks(model), filter_fn=_sees_tokens)
        if kind == "fused":
            self.prepare(model)


def _squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(prediction.float(), target)
