"""Find a checkpoint's safetensors files, on disk or on the hub, and read their tensors one at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


class Files:
    def __init__(self, files: list[Any]) -> None:
        self.holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118 - a file is no dict

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.holders[key].get_slice(key).get_shape())

    def dtype(self, key: str) -> str:
        """As safetensors names it: "BF16", "F8_E4M3" and so on."""
        return self.holders[key].get_slice(key).get_dtype()

    def has_float8(self) -> bool:
        return any(self.dtype(key).startswith("F8") for key in self.holders)

    def read(self, key: str) -> Tensor:
        return self.holders[key].get_tensor(key)


def _paths(name: str, hub: dict[str, Any]) -> list[str]:
    if path := cached_file(name, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False, **hub):
        return [path]
    if index := cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False, **hub):
        return get_checkpoint_shard_files(name, index, **hub)[0]
    raise FileNotFoundError(f"{name} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")


@contextmanager
def opened(name: str, hub: dict[str, Any]) -> Iterator[Files]:
    """Open a checkpoint's files. They are not memory-mapped, which would double the memory that loading takes."""
    with ExitStack() as stack:
        files = []
        for path in _paths(name, hub):
            try:
                files.append(stack.enter_context(safe_open(path, "pt", backend="pread")))
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged or cut short ({error}); copy or download it again") from error
        yield Files(files)
