"""The two tensor subclasses through which FSDP2 gathers float8: a weight's shard, and the gathered weight.

Neither overrides `__torch_function__`. The shard's wrapper holds nothing but the shard, since FSDP2 rebuilds
wrappers at will, and on some ranks only. All state is on the layer, which the hook only reads.
"""

import inspect
from typing import Any, Self

import torch
from torch import Tensor

from fp8func import compat
from fp8func.distributed.shard import agree, cast_shard, scale_and_amax
from fp8func.nn.buffers import LEAF_NAMES, local

_ALIASES = frozenset({"aten::detach", "aten::alias", "aten::view", "aten::as_strided"})
# What FSDP2, tensor parallelism and nn.Module use to make one parameter from another. Every other result, such as
# an optimizer's `zeros_like`, is a plain tensor.
_KEEP_WRAPPER = _ALIASES | {
    "aten::slice.Tensor", "aten::split.Tensor", "aten::clone", "aten::_to_copy", "aten::_pin_memory",
    "aten::new_zeros", "aten::empty_like", "aten::constant_pad_nd", "spmd_types::replicate_to_varying",
}  # fmt: skip
# These operators read none of a tensor's values. FSDP2 makes the gradient of an unused parameter with the first.
_BLANKS = frozenset({"aten::zeros_like", "aten::empty_like", "aten::new_zeros"})


class ShardedWeight(Tensor):
    """A weight, or a shard of one, that behaves as the tensor inside does and that FSDP2 gathers as float8."""

    fp8_shard: Tensor
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, inner: Tensor) -> Self:
        wrapper = compat.wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )
        wrapper.fp8_shard = inner
        return wrapper

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.fp8_shard!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["fp8_shard"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> "ShardedWeight":
        return ShardedWeight(tensors["fp8_shard"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        out = func(*map(_unwrapped, args), **{key: _unwrapped(value) for key, value in (kwargs or {}).items()})
        if func.name() not in _KEEP_WRAPPER:
            return out
        # A view of an ordinary tensor must not be an inference tensor, even if made in inference mode.
        with torch.inference_mode(args[0].is_inference() if func.is_view else out.is_inference()):
            return cls(out) if isinstance(out, Tensor) else [cls(part) for part in out]

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor], Any]:
        """This rank's float8 bytes: a pure function of the shard and the layer's state."""
        if hasattr(module, "fp8_stacks"):
            module = _stack_of(module, self)
        gather = getattr(module, "fp8_gather", None)
        if gather is None or gather.key != module.recipe.key:
            raise RuntimeError(
                f"a {type(module).__name__} was tied, reverted or converted again after float8_all_gather; "
                "call float8_all_gather after all of those, just before fully_shard"
            )
        # The layer would cast the weight as FSDP2 hands it over, in param_dtype. The cast itself rounds to bfloat16.
        is_half = mp_policy.param_dtype is torch.float16
        shard = self.fp8_shard.half() if is_half else self.fp8_shard
        if (statistics := gather.precomputed(is_half)) is None:
            statistics = agree(shard, gather.key, *_prediction(module, shard.device), compat.group_name(mesh))
        rows = max(shard.shape[0], -(-outer_size[0] // mesh.size()))
        data, statistics = cast_shard(shard, gather.key, rows, statistics)
        # The statistics travel as metadata, since on a single rank FSDP2 drops all inputs but the first.
        return (data,), (outer_size, module.recipe, statistics)

    # FSDP2 asks for the hook's signature at every gather, and working it out takes as long as the hook itself.
    fsdp_pre_all_gather.__signature__ = inspect.signature(fsdp_pre_all_gather)  # type: ignore[attr-defined]

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], metadata: Any, param_dtype: torch.dtype, *, out: Any = None
    ) -> tuple["GatheredWeight", tuple[()]] | None:
        """The gathered weight. Its data are a view of FSDP2's own buffer, which FSDP2 frees and refills."""
        shape, recipe, statistics = metadata
        if getattr(out, "fp8_copied", None) is statistics:  # an earlier gather of this step has copied them
            return None
        if not statistics.is_cpu:
            # FSDP2's copy-in stream may have made them, and could reuse their memory before this stream reads it.
            statistics.record_stream(torch.get_device_module(statistics.device).current_stream())
        if out is None:
            data = outputs[0].view(-1)[: shape.numel()].view(shape).view(recipe.rules[1].dtype)
            return GatheredWeight(param_dtype, data, *scale_and_amax(statistics.clone())), ()
        # Autograd has saved the scale and the amax, which are views of one vector. Write the new values into that
        # vector, through `.data` so that autograd's version check does not raise.
        weight = out.detach().to_local() if hasattr(out, "placements") else out
        weight.fp8_scale.data.as_strided(statistics.shape, (1,)).copy_(statistics)
        out.fp8_copied = statistics
        return None


def _stack_of(experts: Any, shard: Tensor) -> Any:
    """The layer whose weight this shard belongs to. FSDP2 names only the module of experts, which has several.

    They are told apart by the shapes of their shards, since under CPU offloading the hook gets a copy.
    """
    found = [stack for stack in experts.fp8_stacks if local(stack.weight).shape == shard.shape]
    if len(found) != 1:
        raise RuntimeError(
            f"a float8 gather cannot tell the weights of a {type(experts).__name__} apart, since {len(found)} of them "
            f"have shards of shape {tuple(shard.shape)}; call float8_all_gather on the other submodules only"
        )
    return found[0]


def _prediction(layer: Any, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
    """The scale that a layer predicts for its weight, and whether it has one yet."""
    if not layer.fp8_is_readable(device):
        layer.fp8_mend(device)
    buffers, (_, scale, initialized) = compat.own_tensors(layer)[1], LEAF_NAMES[1]
    return local(buffers.get(scale)), local(buffers.get(initialized))


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrapped(each) for each in value]
    return value.fp8_shard if isinstance(value, ShardedWeight) else value


class GatheredWeight(Tensor):
    """A layer's whole weight while FSDP2 has it gathered: float8 data, and the handle that takes the gradient."""

    fp8_data: Tensor
    fp8_scale: Tensor
    fp8_amax: Tensor | None
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls, dtype: torch.dtype, data: Tensor, scale: Tensor, amax: Tensor | None = None) -> Self:
        weight = compat.wrapper_subclass(cls, data.shape, dtype=dtype, device=data.device)
        weight.fp8_data, weight.fp8_scale, weight.fp8_amax = data, scale, amax
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["fp8_data", "fp8_scale"] + ["fp8_amax"] * (self.fp8_amax is not None), self.dtype

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "GatheredWeight":
        return GatheredWeight(dtype, tensors["fp8_data"], tensors["fp8_scale"], tensors.get("fp8_amax"))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight = args[0]
        if func.name() in _BLANKS:
            return func(
                weight.fp8_data.new_empty((), dtype=weight.dtype).expand(weight.shape), *args[1:], **kwargs or {}
            )
        if func.name() not in _ALIASES or (len(args) > 1 and tuple(args[1]) != tuple(weight.shape)):
            raise RuntimeError(
                f"{func} read a weight that FSDP2 gathered as float8, which only its own layer can use; "
                "call the layer, or leave it out of float8_all_gather by passing only other submodules"
            )
        with torch.inference_mode(weight.is_inference()):
            return cls(weight.dtype, weight.fp8_data, weight.fp8_scale, weight.fp8_amax)
