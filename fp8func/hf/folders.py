"""Replace the checkpoint in a folder as a whole or not at all. Other files, such as a tokenizer's, stay.

A save works in a hidden subfolder. There it writes the new checkpoint, and makes a whole copy of the old one out of
hard links. Only then does it move the folder's files, so a kill at any moment leaves the old checkpoint in one piece.
"""

import itertools
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME

from fp8func.hf.files import opened
from fp8func.hf.schemes import read_config

# The weight files that `save_quantized` may have written.
_OURS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# A checkpoint's weights in any format. A loader could prefer these to the new files, or read them as well.
_WEIGHTS = re.compile(r"(model|pytorch_model|consolidated)([.-].*)?\.(safetensors|bin)(\.index.*\.json)?")
_NAMED_WEIGHTS = re.compile(r'"transformers_weights"\s*:\s*"([^"]+)"')
_CONFIGS = (CONFIG_NAME, GENERATION_CONFIG_NAME)
# The files of tokenizers, processors and custom models, which both checkpoints need.
_SHARED = re.compile(r".*(token|vocab|merges|process|template|tekken|spiece|sentencepiece).*|.*\.py")
_SHARED_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")

_WORK = ".saving-"
_BACKUP = "backup"  # the subfolder with a copy of the old checkpoint; it gets this name only once it is complete
_REPLACED = "replaced"  # the subfolder with the files that have been moved out of the folder


def check(folder: Path) -> None:
    if (nearest := next(each for each in (folder, *folder.absolute().parents) if each.exists())).is_file():
        raise NotADirectoryError(f"save_quantized writes a folder, and {nearest} is a file")
    if (folder / ADAPTER_CONFIG_NAME).exists():
        raise FileExistsError(f"{folder} holds an adapter, which transformers would load too; choose another folder")


def _has_files(folder: Path) -> bool:
    return any(folder.glob("*"))


def _left_behind(work: Path) -> Path | None:
    """Where the old checkpoint is, if the save that used this work folder had begun to replace it."""
    if _has_files(work / _REPLACED) and (work / _BACKUP).exists():
        return work / _BACKUP
    return work / "old" if _has_files(work / "old") else None  # where earlier releases moved the files, with no backup


def check_finished(folder: Path) -> None:
    """Say where the old checkpoint is, if a save into this folder was killed."""
    for old in filter(None, map(_left_behind, folder.glob(f"{_WORK}*"))):
        message = f"a save into {folder} was interrupted, and the checkpoint that it was replacing is in {old}"
        if not (folder / CONFIG_NAME).exists():
            raise FileNotFoundError(f"{message}; load that one, or save again")
        warnings.warn(message, stacklevel=3)


def _is_float8(folder: Path, weights: set[str]) -> bool:
    """Whether the folder holds a checkpoint such as we write, and which is therefore ours to replace."""
    if not all(map(_OURS.fullmatch, weights)):
        return False
    try:
        read_config(json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8")).get("quantization_config"))
        with opened(str(folder), {}) as files:
            return files.has_float8()
    except (OSError, ValueError, KeyError, AttributeError):  # whatever cannot be read is kept
        return False


def _weights(folder: Path) -> set[str]:
    """The names of the folder's weight files, including any file that its config or an index names."""
    present = {path.name for path in folder.iterdir() if path.is_file()}
    names = set(filter(_WEIGHTS.fullmatch, present))
    if CONFIG_NAME in present:
        names.update(_NAMED_WEIGHTS.findall((folder / CONFIG_NAME).read_text(errors="replace")))
    for index in [name for name in names & present if name.endswith(".json")]:
        names.update(re.findall(r'"([^"]+\.(?:safetensors|bin))"', (folder / index).read_text(errors="replace")))
    if any(name.startswith("consolidated") for name in names):
        names.add("params.json")  # Mistral's own config, which vLLM prefers to config.json
    return names & present


def _back_up(folder: Path, weights: set[str], work: Path) -> None:
    partial = work / "partial"
    partial.mkdir()
    for path in filter(Path.is_file, folder.iterdir()):
        if path.name in weights:
            try:
                os.link(path.resolve(), partial / path.name)
            except OSError:  # not every file system has hard links
                shutil.copyfile(path, partial / path.name)
        elif path.name in _CONFIGS or (path.suffix in _SHARED_SUFFIXES and _SHARED.fullmatch(path.name)):
            shutil.copyfile(path, partial / path.name)
    partial.rename(work / _BACKUP)


def _swap(folder: Path, leaving: set[str], draft: Path, replaced: Path) -> None:
    """Move the old files out and the new ones in, and undo that on an error.

    The config leaves first and arrives last, so that nothing can load a mixture, even after a kill.
    """
    new = sorted((path.name for path in draft.iterdir()), key=lambda name: name == CONFIG_NAME)
    old = [path.name for path in folder.iterdir() if path.name in new or path.name in leaving]
    moves = [(folder / name, replaced / name) for name in sorted(old, key=lambda name: name != CONFIG_NAME)]
    moves += [(draft / name, folder / name) for name in new]
    replaced.mkdir()
    done = []
    try:
        for source, target in moves:
            done.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(done):
            if not os.path.lexists(source):
                target.rename(source)
        raise


def _set_aside(old: Path, folder: Path) -> Path:
    """Move a checkpoint to a subfolder of its own, which is the first free one of original, original-2 and so on."""
    names = itertools.chain(["original"], (f"original-{number}" for number in itertools.count(2)))
    return old.rename(next(folder / name for name in names if not os.path.lexists(folder / name)))


def _remove(work: Path) -> None:
    """Delete a work folder. Its replaced files are renamed first, since they mark a save as interrupted."""
    if (work / _REPLACED).exists():
        (work / _REPLACED).rename(work / "discarded")
    shutil.rmtree(work)


def replace(folder: Path, write: Callable[[Path], None], keep: bool = False) -> list[str]:
    """Let `write` fill an empty folder, whose files then take the place of the checkpoint in `folder`.

    The old one moves to a subfolder unless it is float8, or in any case with `keep`. Returns what to tell the user.
    """
    folder.mkdir(parents=True, exist_ok=True)
    killed = list(folder.glob(f"{_WORK}*"))  # the work folders of saves that never finished
    notes = []
    work = Path(tempfile.mkdtemp(prefix=_WORK, dir=folder))  # on the same disk, so that a move is a rename
    try:
        (work / "new").mkdir()
        write(work / "new")
        weights = _weights(folder)
        # Without a config, the weights are what remains of a killed save, whose backup has them all.
        has_backup = any(_left_behind(each) == each / _BACKUP for each in killed)
        is_debris = has_backup and not (folder / CONFIG_NAME).exists()
        is_kept = bool(weights) and not is_debris and (keep or not _is_float8(folder, weights))
        if weights and not is_debris:
            _back_up(folder, weights, work)
        _swap(folder, weights, work / "new", work / _REPLACED)
    except BaseException:
        if not _has_files(work / _REPLACED):  # old files that could not be moved back are kept
            _remove(work)
        raise
    if is_kept:
        place = _set_aside(work / _BACKUP, folder)
        notes.append(f"the checkpoint that {folder} held is kept, and is now in {place}")
    _remove(work)
    for each in killed:
        if old := _left_behind(each):
            place = _set_aside(old, folder)
            notes.append(f"an earlier save into {folder} was interrupted; the checkpoint before it is now in {place}")
        _remove(each)
    return notes
