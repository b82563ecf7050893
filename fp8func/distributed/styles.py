"""torch's tensor-parallel styles, changed so that they leave the gathering of a sequence to float8 layers."""

import copy
import functools
import inspect
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

from fp8func.fusion import dataflow
from fp8func.nn.linear import Float8Layer
from fp8func.nn.patch import is_wrapped
from fp8func.nn.projection import Projection
from fp8func.runtime import sequence
from fp8func.runtime.parallel import gathered_for


def _gather_unless_float8(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gather as torch's style does, unless the layer is float8. It may be converted or reverted after it is split."""
    return args if isinstance(module, Float8Layer) else (args[0].redistribute(placements=[Replicate()]), *args[1:])


class ColwiseParallel(parallel.ColwiseParallel):
    """torch's style. If `input_layouts` shards the sequence, a float8 layer gathers its input as float8.

    >>> ColwiseParallel(input_layouts=Shard(1)).input_layouts
    (Shard(dim=1),)
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not (isinstance(module, nn.Linear) and type(self.input_layouts[0]) is Shard):
            return super()._apply(module, device_mesh)
        without_gather: Any = copy.copy(self)
        without_gather.desired_input_layouts = self.input_layouts
        module = super(ColwiseParallel, without_gather)._apply(module, device_mesh)
        module.register_forward_pre_hook(_gather_unless_float8)
        return module


class RowwiseParallel(parallel.RowwiseParallel):
    """torch's style. If `output_layouts` shards the sequence, a float8 layer gathers grad_output as float8.

    >>> RowwiseParallel(output_layouts=Shard(1)).output_layouts
    (Shard(dim=1),)
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, nn.Linear) and type(layout := self.output_layouts[0]) is Shard:
            # `revert` deletes the names that start with "fp8_". This one must last as long as the style's hooks do.
            vars(module)["_fp8_scatter_axis"] = layout.dim
        return super()._apply(module, device_mesh)


def _readers(module: nn.Module, place: int | str) -> tuple[str, ...]:
    """The names of the children that read the argument at this position, or of this name.

    It is empty unless the source of the module's forward method shows that nothing else sees the argument's values.
    """
    forward = type(module).forward
    names = list(inspect.signature(forward).parameters)[1:]
    name = dict(enumerate(names)).get(place, place)  # type: ignore[arg-type]
    if is_wrapped(module) or name not in names or not dataflow.has_only_known_decorators(forward):
        return ()
    method = dataflow.method_of(forward)
    uses = None if method is None else method.uses_of(str(name))
    return () if uses is None else uses.readers


def _is_colwise(layer: Any) -> bool:
    """Whether it is a float8 layer that runs no code but its own, and whose output features are split."""
    is_plain = isinstance(layer, Float8Layer) and type(layer).forward is Projection.forward
    is_plain = is_plain and "forward" not in layer.__dict__
    return is_plain and isinstance(layer.weight, DTensor) and layer.weight.placements[-1] == Shard(0)


def _for_readers(module: nn.Module, x: DTensor, readers: tuple[str, ...]) -> DTensor | None:
    """`x`, still sharded, with its gathered cast as a note; None if it must be gathered in high precision."""
    layers = [getattr(module, name) for name in readers]
    if not (layers and all([_is_colwise(layer) for layer in layers])):
        if any([isinstance(each, Float8Layer) for each in module.modules()]):
            sequence.refuse(f"something other than colwise float8 layers may read the input of {type(module).__name__}")
        return None
    return gathered_for(x, [layer.weight for layer in layers], layers[0].fp8_current_state(x.device))


def _gather_argument(
    mesh: DeviceMesh, layout: Shard, use_local_output: bool, place: Any, readers: tuple[str, ...],
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:  # fmt: skip
    """A pre-hook that gathers the argument at `place`: as float8 if its readers allow, or else as torch does."""
    if isinstance(place, str) and place not in kwargs:
        return None
    x = kwargs[place] if isinstance(place, str) else args[place]
    x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [layout], run_check=False)
    if (given := _for_readers(module, x, readers)) is None:
        given = x.redistribute(placements=[Replicate()])
        given = given.to_local() if use_local_output else given  # type: ignore[assignment]
    if isinstance(place, str):
        return args, {**kwargs, place: given}
    return (*args[:place], given, *args[place + 1 :]), kwargs


class PrepareModuleInput(parallel.PrepareModuleInput):
    """torch's style. A sharded sequence that only colwise float8 layers read is gathered as float8, once for all.

    The source of the module's `forward` must show that. Otherwise it is gathered in high precision, with a warning.

    >>> PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()).input_layouts
    (Shard(dim=1),)
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        given = dict(enumerate(self.input_layouts or ())) | self.input_kwarg_layouts
        wanted = dict(enumerate(self.desired_input_layouts or ())) | self.desired_input_kwarg_layouts
        gathered = {at: each for at, each in given.items() if type(each) is Shard and wanted.get(at) == Replicate()}
        # torch's style handles the other arguments. It leaves alone those that it has no layout for.
        rest: Any = copy.copy(self)
        if self.input_layouts is not None:
            rest.input_layouts = tuple(None if at in gathered else each for at, each in enumerate(self.input_layouts))
        rest.input_kwarg_layouts = {at: each for at, each in self.input_kwarg_layouts.items() if at not in gathered}
        module = super(PrepareModuleInput, rest)._apply(module, device_mesh)
        for place, layout in gathered.items():
            options = device_mesh, layout, self.use_local_output, place, _readers(module, place)
            module.register_forward_pre_hook(functools.partial(_gather_argument, *options), with_kwargs=True)
        return module
