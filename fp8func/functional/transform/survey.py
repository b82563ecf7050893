"""Find the products that a function's weights meet, by running it on tensors that have only shapes."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8func import compat
from fp8func.functional.transform.weight import Weight
from fp8func.state.foreign import flatten_any


class Survey(Weight):
    """A weight whose products stay in high precision, and are only noted."""

    is_surveyed = True

    def __init__(self, path: str) -> None:
        super().__init__({})
        self.path = path
        self.layers: dict[str, None] = {}  # the names of its float8 layers, in order of use
        self.uses: dict[str, None] = {}  # its other uses: a function's name, or a sentence with the reason

    def multiply(self, name: str, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        self.layers[name] = None
        return F.linear(x, w, bias)

    def note(self, use: str) -> None:
        self.uses[use] = None

    def reason(self) -> str:
        """Why the weight got no float8 layer."""
        functions = ["an index" if use == "__getitem__" else use for use in self.uses if " " not in use]
        reasons = [use for use in self.uses if " " in use]
        reasons += [f"it goes into {', '.join(functions)}"] if functions else []
        return "; ".join(reasons) or "the function does not use it"


class _SpreadMeta(compat.DispatchMode):
    """If one operand of an operator is on the meta device, the others are moved there too."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = compat.pytree.tree_leaves((args, kwargs))
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves):
            args, kwargs = compat.pytree.tree_map_only(Tensor, _on_meta, (args, kwargs))
        return func(*args, **kwargs or {})


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.to("meta")


def survey(run: Callable[..., None], *arguments: Any) -> None:
    """Call `run` on tensors without values. If that fails and the tensors do have values, call it on those.

    Whatever does not depend on the arguments is computed for real, since the function may cache it, as with a table of
    positions.
    """
    leaves, structure = flatten_any(arguments)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}

    def run_on(blank: Callable[[Tensor], Tensor]) -> None:
        blanks = {key: blank(tensor) for key, tensor in tensors.items()}
        run(*structure.unflatten([blanks.get(id(leaf), leaf) for leaf in leaves]))

    gpus = sorted({tensor.device.index for tensor in tensors.values() if tensor.is_cuda})
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), torch.random.fork_rng(gpus):
        if any(tensor.is_meta for tensor in tensors.values()):
            with _SpreadMeta():
                return run_on(_on_meta)
        # Fake tensors fail in many ways on code that reads values. A real error is raised again by the real run.
        with contextlib.suppress(Exception):
            return run_on(compat.fake_tensor_maker())
        return run(*arguments)


def report(weights: Sequence[Survey]) -> None:
    """Warn of the weights that have a rule and no layer."""
    if lines := [f"\n  {each.path or 'params'}: {each.reason()}" for each in weights if not each.layers]:
        warnings.warn(
            "these weights match a rule, but meet no product that transform takes, and stay in high precision; "
            f"if that is meant, give them the rule None:{''.join(lines)}",
            stacklevel=3,
        )
