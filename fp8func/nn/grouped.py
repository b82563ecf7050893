"""`grouped_linear` as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8func.nn.linear import Float8Layer
from fp8func.nn.projection import run_modules
from fp8func.ops.routing import routes
from fp8func.recipe import Recipe, as_recipe
from fp8func.runtime import checks
from fp8func.stages.call import Call


class GroupedLinear(Float8Layer):
    """`groups` linear layers with one float8 state. Each takes one run of the input's rows, as in `grouped_linear`.

    `weight` is (groups, out_features, in_features), and `bias` is (groups, out_features). Under expert parallelism
    both are DTensors with `Shard(0)`, and the rows and offsets are those of this rank's groups.

    >>> layer = GroupedLinear(2, 16, 32)
    >>> layer(torch.ones(5, 16), torch.tensor([2, 5])).shape
    torch.Size([5, 32])
    """

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str | None = None,
    ) -> None:
        for name, size in (("groups", groups), ("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or isinstance(size, bool):
                raise TypeError(f"{name} must be an integer, got {size!r}")
            if size < 1:
                raise ValueError(f"{name} must be 1 or more, got {size}")
        recipe = as_recipe(recipe)
        super().__init__()
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        vectors = nn.Parameter(torch.empty(groups, out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", vectors)
        self.reset_parameters()
        self.fp8_reset(recipe, self.weight.device)

    def reset_parameters(self) -> None:
        """Each group starts as an `nn.Linear` does."""
        bound = self.in_features**-0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def fp8_local(self, parameter: Any) -> Any:
        """This rank's groups."""
        if not hasattr(parameter, "placements"):
            return parameter
        if not all(placement.is_shard(0) for placement in parameter.placements):
            raise NotImplementedError(
                f"GroupedLinear's parameters can be split only by group, with Shard(0); got {parameter.placements}"
            )
        return parameter.to_local()

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:  # type: ignore[override]
        layer = self.fp8_layer(self.fp8_local(self.weight), self.fp8_local(self.bias))
        checks.offsets(x, layer.weight, offsets)
        return run_modules((self,), Call(x, (layer,), route=routes.by_offsets(offsets, x.shape[0])))[0]

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"
