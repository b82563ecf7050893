"""A stage whose forward pass is played from a tape, once calls just like it recur.

transformers waits for the GPU as a forward pass begins, so all of that pass's host time can show in the step's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fp8func import compat
from fp8func.functional.call import Call, Layer, Options, Predictions, Renewed, Stage
from fp8func.functional.packed import Packed
from fp8func.ops import Operators, Scales, shortcut
from fp8func.ops.spec import remember
from fp8func.ops.tape import Recorder, Tape

Forward = tuple[list[Tensor], list[Renewed], Any]
_SCALES = len(Scales._fields)
_LAYER = 2 + _SCALES * len(Predictions._fields)


def tensors_of(call: Call) -> list[Any]:
    """What a forward pass reads or hands on, if the call has no loss, route or weight that is cast already."""
    tensors = [call.x, call.gain]
    for layer in call.layers:
        x, w, g = layer.state
        tensors += (layer.weight, layer.bias, *x, *w, *g)
    return tensors


def call_of(options: Options, tensors: list[Any]) -> Call:
    """The inverse of `tensors_of`, as far as a stage's forward pass can tell."""
    (x, gain, *rest), layers = tensors, []
    for i, own in enumerate(options.layers):
        weight, bias, *scales = rest[i * _LAYER : (i + 1) * _LAYER]
        state = Predictions._make(Scales(*scales[at : at + _SCALES]) for at in range(0, len(scales), _SCALES))
        layers.append(Layer(weight, bias, None, state, None, own.recipe, own.module, own.recast))
    return Call(x, tuple(layers), gain, options.eps, options.activation, options.merged)


def made_by(result: Forward, given: list[Any]) -> tuple[Packed, list[Any]]:
    """A forward pass's result without its tensors, and those of them that it made."""
    form = Packed(result, given)
    return form, form.take()[len(given) :]


class _Recording(NamedTuple):
    tape: Tape | None
    form: Packed


class Wrapper:
    """A stage with another way to run its forward pass."""

    def __init__(self, stage: Stage[Any]) -> None:
        self.stage, self.backward, self.borrowed = stage, stage.backward, stage.borrowed
        self.options, self.operators, self.differentiable = stage.options, stage.operators, stage.differentiable


class Replayed(Wrapper):
    def __init__(self, stage: Stage[Any], build: Callable[[Options, Operators], Stage[Any]]) -> None:
        super().__init__(stage)
        self.build = build
        self.misses: dict[Any, list[int]] = {}

    def forward(self, call: Call) -> Forward:
        found = shortcut.find(self._key(given := tensors_of(call)), given)
        if found is None:
            return self._unknown(call, given)
        return self.stage.forward(call) if found.tape is None else found.form.unpack(given + found.tape(given))

    def made(self, given: list[Any]) -> list[Tensor]:
        """`forward`, between flat lists."""
        found = shortcut.find(self._key(given), given)
        if found is not None and found.tape is not None:
            return found.tape(given)
        call = call_of(self.options, given)
        return made_by(self._unknown(call, given) if found is None else self.stage.forward(call), given)[1]

    def _key(self, given: list[Any]) -> Any:
        return self, given[0].shape, given[2].shape

    def _unknown(self, call: Call, given: list[Any]) -> Forward:
        """A recording is slow, and not all can be kept. So only misses 2, 4, 8 and so on of a size are recorded."""
        misses = self.misses.get(key := self._key(given)) or remember(self.misses, key, [0])
        misses[0] += 1
        if misses[0] == 1 or misses[0].bit_count() > 1 or not compat.is_plain(*given):
            return self.stage.forward(call)
        recorder = Recorder(given)
        result = self.build(self.options, recorder.operators()).forward(call)
        form, made = made_by(result, given)
        shortcut.keep(key, given, _Recording(recorder.tape(made), form))
        return result
