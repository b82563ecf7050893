"""Recognise the classes of optional libraries by name, without importing those libraries."""

from typing import Any, NamedTuple


class ForeignClass(NamedTuple):
    module: str  # how the name of the module that defines it starts
    name: str


CONV1D = ForeignClass("transformers", "Conv1D")  # a linear layer with its weight transposed
LLAMA4_EXPERTS = ForeignClass("transformers.", "Llama4TextExperts")
TORCHTITAN_EXPERTS = ForeignClass("torchtitan.models.common.moe", "GroupedExperts")


def find_base(cls: type, wanted: ForeignClass) -> Any:
    """The wanted class if `cls` is that one or derives from it, and otherwise None."""
    for base in cls.__mro__:
        if base.__name__ == wanted.name and base.__module__.startswith(wanted.module):
            return base
    return None
