"""Replace the checkpoint in a folder as a whole or not at all. Other files, such as a tokenizer's, stay."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

# A loader could prefer any of these to the new files, or read them as well.
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check(folder: Path) -> None:
    if (nearest := next(each for each in (folder, *folder.absolute().parents) if each.exists())).is_file():
        raise NotADirectoryError(f"save_quantized writes a folder, and {nearest} is a file")
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise FileExistsError(f"{folder} holds an adapter, which transformers would load too; choose another folder")


def _swap(folder: Path, draft: Path, backup: Path) -> None:
    """The config leaves first and arrives last, so that nothing can load a mixture, even after a kill."""
    new = sorted((path.name for path in draft.iterdir()), key=lambda name: name == CONFIG_NAME)
    old = [path.name for path in folder.iterdir() if path.name in new or _WEIGHTS.fullmatch(path.name)]
    moves = [(folder / name, backup / name) for name in sorted(old, key=lambda name: name != CONFIG_NAME)]
    moves += [(draft / name, folder / name) for name in new]
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not source.exists():
                target.rename(source)
        raise


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write to. Its files take the old checkpoint's place if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # on the same disk, so that a move is a rename
    draft, backup, swapped = work / "new", work / "old", False
    try:
        draft.mkdir()
        backup.mkdir()
        yield draft
        _swap(folder, draft, backup)
        swapped = True
    finally:
        if swapped or not any(backup.glob("*")):  # old files that could not be moved back are kept
            shutil.rmtree(work)
