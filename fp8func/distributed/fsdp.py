"""`float8_all_gather`: prepare a converted model's weights for FSDP2."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.distributed.shard import measure, recipe_obstacle, statistics_from
from fp8func.distributed.tensors import ShardedWeight
from fp8func.nn.buffers import local
from fp8func.nn.linear import Float8Layer, require_layers
from fp8func.nn.update import is_capturing
from fp8func.recipe import upgraded
from fp8func.runtime.parallel import from_local
from fp8func.state.stack import stack

Model = TypeVar("Model", bound=nn.Module)


class Piece(NamedTuple):
    """The part of a weight that tensor parallelism gave this rank, and that FSDP2 shards. Each has its own scale."""

    position: int
    total: int  # how many pieces the weight has
    groups: str  # the names of the process groups that split the weight into them


@dataclass(eq=False)
class Gather:
    """A layer's `fp8_gather`: how its weight is gathered, and what `update_model` has precomputed for that."""

    key: str  # Recipe.key
    precompute: bool
    # The statistics that the ranks agreed on in the last `update_model`: first of the weight, and then of its float16
    # copy. The layer's buffers cannot serve, since they may differ between ranks. It is None on all ranks or on none.
    agreed: tuple[Tensor, Tensor] | None = None
    ready: Any = None  # an event: FSDP2's gathers in the backward pass do not wait for the stream that made `agreed`

    @staticmethod
    def measure_shards(layers: Sequence[Any], group: Any, predictions: dict[Any, Tensor]) -> list["ShardGroup"]:
        """These layers' shards, grouped and measured. The groups come in the same order on every rank."""
        name = compat.group_name(group)
        members: dict[Any, list[tuple[Any, Tensor]]] = {}
        for layer in layers:
            layer.fp8_gather.forget()
            weight = layer.weight
            if layer.recipe.rules[1].kind == "static" or not hasattr(weight, "placements"):
                continue
            if isinstance(shard := weight.to_local(), ShardedWeight):  # or else FSDP2 has it gathered just now
                piece = _piece(weight.device_mesh, weight.placements, name)
                kind = layer.fp8_gather.key, piece, shard.device, layer.fp8_device()
                members.setdefault(kind, []).append((layer, shard.fp8_shard))
        return [ShardGroup(own, Piece(*piece), device, predictions) for (_, piece, _, device), own in members.items()]

    def forget(self) -> None:
        """Make each gather agree on its scale with an all-reduce, until the next update."""
        self.agreed = self.ready = None

    def precomputed(self, is_half: bool) -> Tensor | None:
        """The statistics for a `param_dtype` that is float16 or not, safe to read on the current stream.

        A CUDA graph gets None: its replays would go on reading this step's tensors, which the next update frees.
        """
        if self.agreed is None or is_capturing():
            return None
        if self.ready is not None and not self.ready.query():
            self.ready.wait()
        return self.agreed[is_half]

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with nothing precomputed, since an event cannot be copied."""
        return {"key": self.key, "precompute": self.precompute}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.key, self.precompute = upgraded(state["key"]), state["precompute"]


class ShardGroup:
    """Shards that are cast and split alike. Their amaxes travel in one tensor, and one cast finds all their scales.

    `sent` has the shape (pieces, 1 or 2, layers): the amaxes, and a delayed recipe's predicted scales. A rank fills
    only its own piece's row, so the maximum over all ranks keeps the pieces apart.
    """

    def __init__(
        self, members: list[tuple[Any, Tensor]], piece: Piece, device: torch.device, predictions: dict[Any, Tensor]
    ) -> None:
        self.gathers = [layer.fp8_gather for layer, _ in members]
        self.key = self.gathers[0].key
        self.position = piece.position
        amaxes = stack([measure(shard, self.key, shard.device != device) for _, shard in members]).to(device)
        predicted = [predictions[layer] for layer, _ in members if layer in predictions]
        own = torch.stack([amaxes, stack(predicted)])[None] if predicted else amaxes[None, None]
        padding = 0, 0, 0, 0, piece.position, piece.total - piece.position - 1
        self.sent = own if piece.total == 1 else nn.functional.pad(own, padding)

    def receive(self, reduced: Tensor) -> None:
        """Take the maximum of `sent` over the ranks, and give each layer's `Gather` its statistics."""
        amaxes, *predictions = reduced[self.position].unbind()
        # Rounding keeps order, so these are the amaxes of the weights' float16 copies.
        halves = amaxes.clamp(max=torch.finfo(torch.float16).max).half()
        predicted = predictions[0].repeat(2) if predictions else None
        rows = statistics_from(torch.cat([amaxes, halves]), predicted, self.key).unbind()
        has_event = reduced.is_cuda and not torch.compiler.is_compiling()
        ready = torch.cuda.current_stream(reduced.device).record_event() if has_event else None
        for i, gather in enumerate(self.gathers):
            gather.agreed, gather.ready = (rows[i], rows[len(self.gathers) + i]), ready


@torch.compiler.assume_constant_result
def _piece(mesh: Any, placements: Any, group: str) -> tuple[int, int, str]:
    """The fields of a weight's `Piece`, as a plain tuple that the compiler can take for a constant."""
    # FSDP2's axes come first: perhaps one that replicates, and then the one that shards.
    axis = next((i for i, placement in enumerate(placements) if not placement.is_replicate()), mesh.ndim - 1)
    if not _covers(group, mesh.get_group(axis).group_name):
        raise ValueError(
            "with precompute=True, update_model's group must include every rank that a weight is sharded over; "
            "pass the mesh that fully_shard got"
        )
    position = 0
    for inner in range(axis + 1, mesh.ndim):
        position = position * mesh.size(inner) + mesh.get_local_rank(inner)
    groups = " ".join([mesh.get_group(inner).group_name for inner in range(axis + 1, mesh.ndim)])
    return position, math.prod(mesh.shape[axis + 1 :]), groups


def _covers(group: str, shards: str) -> bool:
    """Whether the first of two named process groups has every rank of the second."""
    return group == shards or set(compat.group_ranks(shards)) <= set(compat.group_ranks(group))


def _rewrapped(weight: Any, wrap: bool) -> Tensor:
    """A tensor or DTensor in the same memory, whose local tensor is a `ShardedWeight` if `wrap`, and else plain."""
    weight = weight.detach()
    inner = local(weight)
    inner = inner.fp8_shard if isinstance(inner, ShardedWeight) else inner
    inner = ShardedWeight(inner) if wrap else inner
    if not hasattr(weight, "placements"):
        return inner
    return from_local(inner, weight.device_mesh, weight.placements, weight.shape)


def _gathered(module: nn.Module) -> dict[str, Float8Layer]:
    """The layers whose weights a module holds and FSDP2 gathers as float8, by the weights' names."""
    layers: Any = getattr(module, "fp8_stacks", (module,))
    return {layer.fp8_holder()[1]: layer for layer in layers if getattr(layer, "fp8_gather", None) is not None}


def _after_save(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """Keep the wrapper out of checkpoints. With `keep_vars` the caller asked for the parameter itself."""
    for name, parameter in module.named_parameters(recurse=False):
        weight = state_dict.get(prefix + name)
        if weight is not None and weight is not parameter and isinstance(local(weight), ShardedWeight):
            with torch.no_grad():
                state_dict[prefix + name] = _rewrapped(weight, False)


def _before_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """New values make the precomputed scales stale. With `assign=True`, the new parameter needs the wrapper too."""
    for name, layer in _gathered(module).items():
        layer.fp8_gather.forget()
        if metadata.get("assign_to_params_buffers") and prefix + name in state_dict:
            with torch.no_grad():
                state_dict[prefix + name] = _rewrapped(state_dict[prefix + name], True)


def _obstacle(layer: Float8Layer, owners: list[tuple[nn.Module, str]]) -> str | None:
    """Why the weight that `owners` share cannot be gathered as float8, or None."""
    if not owners:
        return "its weight is computed, not a parameter"
    for module, name in owners:
        layers: Any = getattr(module, "fp8_stacks", (module,))
        owner = next((each for each in layers if isinstance(each, Float8Layer) and each.fp8_holder()[1] == name), None)
        if owner is None:
            return f"its weight is tied to {type(module).__name__}.{name}, which needs the weight itself"
        if owner.fp8_transposed:
            return "its weight is stored transposed"
        if len({each.weight.shape for each in layers}) < len(layers):
            return "two of its module's weights have one shape, so FSDP2 would confuse them"
        if reason := recipe_obstacle(owner.recipe.key):
            return reason if owner is layer else f"it is tied to another layer, and {reason}"
        if owner.recipe.rules[1] != layer.recipe.rules[1]:
            return "it is tied to a layer that scales the weight differently"
    return None


def _owners(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """Where each parameter is registered, by its id."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(parameter), []).append((module, name))
    return owners


def _check(model: nn.Module, precompute: bool) -> None:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel  # slow to import

    if not isinstance(precompute, bool):
        raise TypeError(f"precompute must be True or False, got {precompute!r}")
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        raise ValueError("this model is sharded already; call float8_all_gather before FSDP2's fully_shard")


@torch.no_grad()
def float8_all_gather(model: Model, *, precompute: bool = False) -> Model:
    """Make FSDP2 gather the converted layers' weights as float8, and return the model.

    Call it after `convert`, and before `fully_shard` and building the optimizer. Each gather makes one small
    all-reduce. With `precompute`, gathers make none, because `update_model(model, group=mesh)` adds the weights'
    amaxes to its own all-reduce; call that after any other edit of the weights too. A warning names the layers that
    stay in high precision.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> from torch.distributed.fsdp import fully_shard
    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> model = fully_shard(float8_all_gather(model), mesh=dist.init_device_mesh("cpu", (1,)))
    >>> model(torch.ones(4, 16)).shape
    torch.Size([4, 32])
    >>> dist.destroy_process_group()
    """
    layers = require_layers(model, "float8_all_gather")
    _check(model, precompute)
    owners, skipped = _owners(model), ""
    shared = {name: owners.get(id(layer.weight), []) for name, layer in layers.items()}
    for name, layer in layers.items():
        reason = _obstacle(layer, shared[name])
        skipped += f"\n  {name or 'the model'}: {reason}" if reason else ""
        wrap = reason is None
        if isinstance(local(layer.weight), ShardedWeight) != wrap:
            weight = nn.Parameter(_rewrapped(layer.weight, wrap), layer.weight.requires_grad)
            for owner, attribute in shared[name]:
                setattr(owner, attribute, weight)
        if wrap and layer.fp8_gather is None:
            layer.fp8_holder()[0].register_state_dict_post_hook(_after_save)
            layer.fp8_holder()[0].register_load_state_dict_pre_hook(_before_load)
        layer.fp8_gather = Gather(layer.recipe.key, precompute) if wrap else None
        layer.fp8_gather_obstacle = reason
    if skipped:
        warnings.warn(f"FSDP2 will gather these layers' weights in high precision:{skipped}", stacklevel=3)
    return model
