"""The state: its pytree, how it is merged and updated, and how it is saved."""

from fp8func.state.flat import load_state_dict, state_dict
from fp8func.state.types import LinearState, ScaleState, init_state, tree
from fp8func.state.update import merge_state, update_state

__all__ = [
    "LinearState",
    "ScaleState",
    "init_state",
    "load_state_dict",
    "merge_state",
    "state_dict",
    "tree",
    "update_state",
]
