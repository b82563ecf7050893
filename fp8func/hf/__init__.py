"""Training under transformers, and float8 checkpoints for serving. transformers is imported on first use."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp8func.hf.callback import Callback
    from fp8func.hf.export import quantized_weights
    from fp8func.hf.load import load_quantized
    from fp8func.hf.save import save_quantized

__all__ = ["Callback", "load_quantized", "quantized_weights", "save_quantized"]
_HOMES = {"Callback": "callback", "load_quantized": "load", "quantized_weights": "export", "save_quantized": "save"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(f"fp8func.hf.{name} needs transformers: pip install 'fp8func[hf]'")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
