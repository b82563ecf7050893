"""The bytes to train on, and the windows that are cut from them."""

import os
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func.cli.errors import UsageError

# Other projects' code, and tests, which many distributions of Python leave out.
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class Text(NamedTuple):
    name: str
    train: Tensor  # uint8
    validation: Tensor

    def entropy(self) -> float:
        """Nats per byte under the bytes' own frequencies: the best loss of a model that ignores context."""
        counts = sum(torch.bincount(part, minlength=256) for part in (self.train, self.validation))
        shares = torch.as_tensor(counts).double() / (len(self.train) + len(self.validation))
        return torch.special.entr(shares).sum().item()

    def describe(self) -> str:
        return f"{self.name}: {len(self.train):,} bytes for training, {len(self.validation):,} for validation"


def _text(name: str, train: bytearray, validation: bytearray, context: int, device: torch.device) -> Text:
    if min(len(train), len(validation)) <= context:
        raise UsageError(
            f"{name} is too short: its training and validation parts have {len(train)} and {len(validation)} "
            f"bytes, and each needs {context + 1}; use a longer text or a smaller --context"
        )
    return Text(name, *(torch.frombuffer(part, dtype=torch.uint8).to(device) for part in (train, validation)))


def read_file(path: Path, context: int, device: torch.device) -> Text:
    """A file's bytes as they are, with the last tenth held out."""
    try:
        data = bytearray(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read --text {path}: {error.strerror}; give the path of a file") from error
    split = len(data) - len(data) // 10
    return _text(str(path), data[:split], data[split:], context, device)


def _python_files(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(set(children) - _SKIPPED)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def read_source(name: str, roots: list[Path], context: int, device: torch.device) -> Text:
    """The Python source under `roots`, with about one file in twenty held out, chosen by its name."""
    train, validation = bytearray(), bytearray()
    for root in roots:
        for path in _python_files(root):
            held_out = zlib.crc32(os.fsencode(path.relative_to(root).as_posix())) % 20 == 0
            (validation if held_out else train).extend(path.read_bytes())
    return _text(name, train, validation, context, device)


def standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def shuffled_starts(size: int, context: int, count: int, seed: int) -> Tensor:
    """Where `count` windows start in `size` bytes. No target is repeated until all have been used."""
    generator = torch.Generator().manual_seed(seed)
    available = (size - 1) // context
    epochs = [torch.randperm(available, generator=generator) for _ in range(-(-count // available))]
    return torch.cat(epochs)[:count] * context


def spaced_starts(size: int, context: int, most: int) -> Tensor:
    """Where up to `most` windows start, spread evenly over `size` bytes without overlap."""
    available = (size - 1) // context
    count = min(most, available)
    return torch.arange(count) * available // count * context


def windows(data: Tensor, starts: Tensor, context: int) -> Tensor:
    """Token ids `[context + 1, len(starts)]`: all but the last row are inputs, all but the first targets."""
    return data[torch.arange(context + 1, device=data.device)[:, None] + starts].long()
