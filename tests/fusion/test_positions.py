"""A model that counts out its own positions need not read them back. Any other positions may be packed."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import masking_utils
from transformers.masking_utils import create_causal_mask

import fp8func
from fp8func.fusion.positions import CountedPositions, find_positions
from fp8func.nn.patch import unfuse
from tests.fusion.models import batch, build, pair, results
from tests.helpers import assert_identical


def reads(model, inputs):
    """How often the positions are read back, once the results are known to be those without the patch."""
    unpatched = copy.deepcopy(model)
    unfuse(unpatched.model)
    expected = results(unpatched, inputs)
    with mock.patch.object(
        masking_utils, "find_packed_sequence_indices", wraps=masking_utils.find_packed_sequence_indices
    ) as read:
        assert_identical(results(model, inputs), expected)
    return read.call_count


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_moe", "gemma2"])
def test_counted_positions_are_not_read(kind):
    model = pair(build(kind, use_cache=False, sliding_window=4))[1]
    assert reads(model, batch()) == 0
    assert reads(pickle.loads(pickle.dumps(model)), batch()) == 0


def test_the_user_s_positions_still_part_packed_sequences():
    model, packed = pair(build("llama", use_cache=False))[1], torch.arange(12)[None] % 5
    assert reads(model, batch() | {"position_ids": packed}) == 1
    ids = batch()["input_ids"]
    assert_identical(model.model(ids, None, packed)[0], model.model(ids, position_ids=packed)[0])


def test_revert_takes_the_patch_off():
    model = pair(build("llama"))[1]
    assert isinstance(model.model.fp8_patch, CountedPositions)
    assert "forward" not in vars(fp8func.revert(model).model)


class Wrapping(nn.Module):
    def forward(self, inputs_embeds, position_ids=None, cache=None):
        if position_ids is None:
            past_seen_tokens = cache.get_seq_length() if cache is not None else 0
            position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device) + past_seen_tokens
            position_ids = position_ids.unsqueeze(0)
        return create_causal_mask(self.config, inputs_embeds, None, None, position_ids=position_ids % 5)


class Writing(nn.Module):
    def forward(self, inputs_embeds, position_ids=None, cache=None):
        if position_ids is None:
            past_seen_tokens = cache.get_seq_length() if cache is not None else 0
            position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device) + past_seen_tokens
            position_ids = position_ids.unsqueeze(0)
        self.wrap(position_ids=position_ids)
        return create_causal_mask(self.config, inputs_embeds, None, None, position_ids=position_ids)

    def wrap(self, position_ids):
        position_ids %= 5


def test_a_model_that_changes_its_positions_has_them_read():
    assert find_positions(Wrapping()) is None
    module, x = Writing(), torch.zeros(1, 12, 4)
    module.config = build("llama").config
    expected = module(x)
    find_positions(module).install()
    assert not expected[0, 0, 5, 4]
    assert_identical(module(x), expected)


@pytest.mark.gpu
def test_a_step_does_not_wait_for_the_gpu():
    model, inputs = pair(build("llama", use_cache=False).cuda())[1], batch(device="cuda")
    results(model, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := model(**inputs).loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
