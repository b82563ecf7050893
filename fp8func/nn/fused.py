"""Modules for the fused functions. They hold ordinary children, so parameters and state keep ordinary names."""

from typing import Any

from torch import Tensor, nn

from fp8func.nn.projection import can_join, is_untouched, run_together
from fp8func.runtime import checks
from fp8func.stages.call import Call


def _check(norm: Any, **linears: Any) -> None:
    if norm is not None and not (isinstance(norm, nn.RMSNorm) and len(norm.normalized_shape) == 1):
        raise TypeError(f"norm must be an nn.RMSNorm over the last axis, got {norm!r}")
    for name, linear in linears.items():
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"{name} must be an fp8func.Linear or an nn.Linear, got {type(linear).__name__}")


def _is_sharded(module: Any) -> bool:
    return hasattr(getattr(module, "weight", None), "placements")


def _fuses(norm: Any, *linears: Any) -> bool:
    """Whether skipping the children's own calls loses nothing: no hook, adapter, subclass or sharding."""
    if norm is not None and not (type(norm) is nn.RMSNorm and norm.weight is not None and is_untouched(norm)):
        return False
    return can_join(*linears)


def _run(x: Tensor, norm: Any, *linears: Any) -> Tensor:
    gain, eps = (None, 0.0) if norm is None else (norm.weight, checks.eps(norm.eps, x))
    return run_together(linears, Call(x, (), gain, eps, "silu" if len(linears) > 1 else "", len(linears) > 1))[0]


class RMSNormLinear(nn.Module):
    """`linear(norm(x))`, fused once `linear` is a float8 layer."""

    def __init__(self, norm: nn.RMSNorm, linear: nn.Linear) -> None:
        super().__init__()
        _check(norm or "None", linear=linear)
        self.norm, self.linear = norm, linear

    def forward(self, x: Tensor) -> Tensor:
        norm, linear = self.norm, self.linear
        return _run(x, norm, linear) if _fuses(norm, linear) else linear(norm(x))


class SwiGLUMLP(nn.Module):
    """`down(silu(gate) * up)`, where `gate_up(norm(x))` gives gate and then up; fused once both are float8 layers."""

    def __init__(self, gate_up: nn.Linear, down: nn.Linear, norm: nn.RMSNorm | None = None) -> None:
        super().__init__()
        _check(norm, gate_up=gate_up, down=down)
        if gate_up.out_features != 2 * down.in_features:
            raise ValueError(
                f"down takes {down.in_features} features, so gate_up must give {2 * down.in_features}, "
                f"but gives {gate_up.out_features}"
            )
        self.norm, self.gate_up, self.down = norm, gate_up, down

    def forward(self, x: Tensor) -> Tensor:
        norm, gate_up, down = self.norm, self.gate_up, self.down
        if _fuses(norm, gate_up, down):
            return _run(x, norm, gate_up, down)
        hidden = gate_up(x if norm is None else norm(x))
        if _is_sharded(gate_up) and hidden.shape[-1] != gate_up.weight.shape[0]:
            raise NotImplementedError(
                "tensor parallelism splits gate_up's rows, so ranks would pair the wrong gate and up features; "
                "use separate gate and up layers in place of SwiGLUMLP"
            )
        gate, up = hidden.chunk(2, -1)
        return down(nn.functional.silu(gate) * up)
