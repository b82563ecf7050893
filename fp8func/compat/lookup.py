"""Find a private name of torch's. One that is missing raises when it is used, not when fp8func is imported."""

import importlib
import operator
from typing import Any, NoReturn

import torch


class Missing:
    """Stands for a name that torch no longer has."""

    def __init__(self, path: str, feature: str) -> None:
        self.message = (
            f"{feature} needs torch.{path}, which torch {torch.__version__} does not have; "
            "upgrade fp8func, or install an earlier torch"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self.message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def private(path: str, feature: str, public: Any = None) -> Any:
    """Find `torch.<path>`. In the path, the part before a colon is a module to import.

    If the name is missing, `public` replaces it, which does the same more slowly. Without that, using the result raises
    an error that names `feature`.
    """
    module, _, name = path.rpartition(":")
    try:
        found = importlib.import_module(f"torch.{module}") if module else torch
        return operator.attrgetter(name)(found) if name else found
    except (AttributeError, ImportError):
        return public or Missing(path.replace(":", "."), feature)


# The features that most names serve, as an error names them.
LAYER = "a float8 layer"
FUNC = "a float8 layer under torch.func"
