"""Saving into a folder that already holds a checkpoint."""

import functools
import json
import os
import pathlib
import shutil
import warnings
from unittest import mock

import pytest
import torch

from fp8func import hf
from fp8func.hf import folders
from tests.helpers import assert_identical
from tests.hf.models import contents, llama, trained

NEW = {"config.json", "generation_config.json", "model.safetensors"}


@pytest.fixture(scope="module")
def model():
    return trained(llama())


def in_shards(folder):
    llama().save_pretrained(folder, max_shard_size="100KB")


def pickled(folder):
    llama().config.save_pretrained(folder)
    torch.save(llama().state_dict(), folder / "pytorch_model.bin")


def linked(folder):
    """As in the hub's cache."""
    llama().save_pretrained(folder.parent / "blobs")
    folder.mkdir()
    for path in (folder.parent / "blobs").iterdir():
        (folder / path.name).symlink_to(f"../blobs/{path.name}")


def with_mistrals_files(folder):
    llama().save_pretrained(folder)
    shutil.copy(folder / "model.safetensors", folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")


def named_in_the_config(folder):
    llama().save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "mine.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "mine.safetensors"}))


@pytest.mark.parametrize("write", [in_shards, pickled, linked, with_mistrals_files, named_in_the_config])
def test_a_checkpoint_in_high_precision_moves_to_a_subfolder(model, write, tmp_path):
    write(folder := tmp_path / "model")
    (folder / "tokenizer.json").write_text("{}")
    before = contents(folder)
    (folder / "optimizer.pt").write_text("stays")
    with pytest.warns(UserWarning, match=f"now in {folder / 'original'}$"):
        hf.save_quantized(model, folder)
    assert contents(folder / "original") == before
    assert set(contents(folder)) == {*NEW, "tokenizer.json", "optimizer.pt", "original"}
    assert_identical(type(model).from_pretrained(folder / "original").state_dict(), llama().state_dict())


def test_only_a_float8_checkpoint_is_replaced(model, tmp_path):
    (tmp_path / "original").mkdir()  # as Llama's repositories have
    hf.save_quantized(model, tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*now in")
        hf.save_quantized(model, tmp_path, scheme="channel")
    assert set(contents(tmp_path)) == {*NEW, "original"}
    for number, config in enumerate([json.dumps({"quantization_config": {"quant_method": "modelopt"}}), "{"], 2):
        (tmp_path / "config.json").write_text(config)
        before = {name: data for name, data in contents(tmp_path).items() if name in NEW}
        with pytest.warns(UserWarning, match=f"original-{number}"), mock.patch("os.link", side_effect=OSError):
            hf.save_quantized(model, tmp_path)
        assert contents(tmp_path / f"original-{number}") == before


def test_a_place_that_cannot_take_a_checkpoint_is_refused(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        hf.save_quantized(model, tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        hf.save_quantized(model, tmp_path / "adapter_config.json" / "below")
    assert contents(tmp_path) == {"adapter_config.json": b"{}"}


def failing(function, at, failure):
    """`function`, which fails just after its call number `at`."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        calls.append(function(*args, **kwargs))
        if len(calls) == at:
            raise failure

    calls = []
    return run


def test_a_failed_save_leaves_the_old_checkpoint(model, tmp_path):
    from transformers import modeling_utils

    in_shards(tmp_path)
    before = contents(tmp_path)
    full_disk = failing(modeling_utils.safe_save_file, 1, OSError("no space"))
    failures = [mock.patch.object(modeling_utils, "safe_save_file", full_disk)]
    for move in range(1, len(before) + 5):  # the backup gets its name, the old files leave, and three arrive
        failures.append(
            mock.patch.object(pathlib.Path, "rename", failing(pathlib.Path.rename, move, KeyboardInterrupt))
        )
    for failure in failures:
        with failure, pytest.raises((OSError, KeyboardInterrupt)):
            hf.save_quantized(model, tmp_path)
        assert contents(tmp_path) == before


def messages(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except (FileNotFoundError, ValueError) as error:
            return [str(error)]
    return [str(each.message) for each in caught]


def named_folders(texts):
    """The contents of the folders that these messages give for a checkpoint."""
    places = [text.partition(";")[0] if " is in " in text else text for text in texts]
    return [
        contents(pathlib.Path(each.rpartition(" in ")[2])) for each in places if "checkpoint" in each and "/" in each
    ]


@pytest.mark.parametrize("float8", [False, True])
def test_after_a_kill_at_any_moment_the_old_checkpoint_is_whole_and_found(model, float8, tmp_path):
    """A kill leaves the files as they are, so a copy of the folder before each move stands for one."""
    folder, killed = tmp_path / "model", []
    hf.save_quantized(model, folder, scheme="channel") if float8 else in_shards(folder)
    old = contents(folder)

    def rename(source, target, rename=os.rename):
        killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))
        rename(source, target)

    with mock.patch("os.rename", rename):
        hf.save_quantized(model, folder)
    new = {name: data for name, data in contents(folder).items() if name in NEW}

    def write(draft):
        for name, data in new.items():
            (draft / name).write_bytes(data)

    assert len(killed) > 6
    for each in killed:
        files = {name: data for name, data in contents(each).items() if isinstance(data, bytes)}
        assert "config.json" not in files or files in (old, new)
        is_set_aside = (each / "original").exists()
        if files != old and not is_set_aside:
            assert old in named_folders(messages(functools.partial(hf.load_quantized, each)))
        is_kept = not (is_set_aside or (float8 and files == old))
        assert (old in named_folders(folders.replace(each, write))) == is_kept
        after = contents(each)
        assert {name: after.pop(name) for name in NEW} == new
        assert after == ({} if float8 and files == old else {"original": old})


def test_what_a_killed_save_of_an_earlier_release_left_is_found(model, tmp_path):
    in_shards(tmp_path / ".saving-abc" / "old")
    old = contents(tmp_path / ".saving-abc" / "old")
    with pytest.raises(FileNotFoundError, match=r"is in .*saving-abc/old"):
        hf.load_quantized(tmp_path)
    with pytest.warns(UserWarning, match="interrupted.*now in .*original"):
        hf.save_quantized(model, tmp_path)
    assert contents(tmp_path / "original") == old and set(contents(tmp_path)) == {*NEW, "original"}
