"""What becomes of a prepared language model: checkpoints, resizing, serving, adapters, and undoing it."""

import copy
import logging
import pickle
import warnings

import pytest
import torch
from torch import nn

import fp8func
from fp8func import hf
from fp8func.diagnostics import describe
from tests.fusion.models import VOCABULARY, batch, body, build, results, stages
from tests.helpers import assert_identical, error
from tests.hf.models import by_transformers, llama, logits, read

EXACT_LOGITS = fp8func.Recipe(high_precision=("output",))


def prepare(model, *args, **options):
    return fp8func.prepare(model, *args, min_width=16, **options)


def by_hand(model):
    """What the manual advised before there was `prepare`."""
    fp8func.convert(model, filter_fn=body)
    fp8func.convert(model.lm_head, EXACT_LOGITS)
    return fp8func.fuse(model)


def steps_ended(model):
    """Of the frozen or trainable layer that is last in the body. A history's first slot is the step in progress."""
    layer = [module for name, module in model.named_modules() if "down_proj" in name and hasattr(module, "recipe")][-1]
    return int(layer.fp8_grad_output_amax_history[1:].count_nonzero())


def train(model, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    losses = []
    for _ in range(steps):
        for seed in range(2):
            loss = model(**batch(device=model.device, seed=seed)).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_it_computes_what_convert_and_fuse_do(device):
    model, inputs = prepare(llama().to(device)), batch(device=device)
    with stages() as counts:
        actual = results(model, inputs)
    assert counts == {"norm+3": 1, "1": 1, "norm+silu": 1, "loss": 1}
    assert_identical(actual, results(by_hand(llama().to(device)), inputs))


def test_a_pretrained_model_stays_fused_when_it_changes_its_mode(tmp_path):
    llama().save_pretrained(tmp_path)
    model = prepare(type(llama()).from_pretrained(tmp_path))
    for training in (True, False, True):
        model.train(training)
        vars(model.model.layers[0].input_layernorm).pop("forward", None)  # as that does where `kernels` is installed
        with stages() as counts:
            results(model, batch())
        assert counts == {"norm+3": 1, "1": 1, "norm+silu": 1, "loss": 1}


def test_it_logs_one_line():
    lines, logger = [], logging.getLogger("fp8func")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        prepare(llama(), filter_fn=lambda _, name: name != "lm_head")
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    body = 4 * 32 * 128 + 3 * 32 * 256
    assert len(lines) == 1 and f"7 of 8 layers are in float8, with {body / (body + 32 * 80):.1%}" in lines[0]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_its_checkpoints_are_the_plain_models(kind, tmp_path):
    model, twin = prepare(build(kind)), build(kind)
    train(model, 2)
    twin.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "ours")
    twin.save_pretrained(tmp_path / "plain")
    assert_identical(read(tmp_path / "ours"), read(tmp_path / "plain"))
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "plain/config.json").read_text()
    model.load_state_dict(twin.state_dict())


def test_a_second_call_changes_nothing_but_a_recipe_that_it_names():
    once, twice = prepare(llama(), "dynamic"), prepare(prepare(llama(), "dynamic"))
    assert str(describe(twice)) == str(describe(once)) and len(twice._forward_hooks) == 1
    assert train(twice) == train(once)
    prepare(twice, "rowwise")
    assert twice.lm_head.recipe == fp8func.Recipe.rowwise(high_precision=("output",))
    assert twice.model.layers[0].mlp.up_proj.recipe == fp8func.Recipe.rowwise()


def test_revert_leaves_no_trace():
    def traces(model):
        return [(type(each), sorted(vars(each)), len(each._forward_hooks)) for each in model.modules()]

    model, twin = prepare(llama(), filter_fn=lambda _, name: "o_proj" not in name), llama()
    train(model, 2)
    train(twin, 1)
    assert traces(fp8func.revert(model)) == traces(twin)
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_resizing_the_vocabulary_loses_nothing(tied, copied):
    def resized(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY + 16, mean_resizing=False)
        return model

    after = resized(copied(prepare(llama(tie_word_embeddings=tied))))
    before = prepare(resized(llama(tie_word_embeddings=tied)))
    assert train(after) == train(before) and list(after.state_dict()) == list(before.state_dict())
    assert describe(after).rows == describe(before).rows and describe(after).rows[-1]["fused"]
    assert_identical(fp8func.get_state(after), fp8func.get_state(before))


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "block"), ("llama", "tensor"), ("qwen3_moe", "block")])
@pytest.mark.filterwarnings("error:(?s)these converted layers.*lm_head")
def test_it_goes_straight_to_save_quantized(kind, scheme, tmp_path):
    model = prepare(build(kind, head_dim=64))
    train(model, 1)
    hf.save_quantized(model, tmp_path, scheme=scheme)
    saved = read(tmp_path)
    assert torch.equal(saved["lm_head.weight"], model.lm_head.weight)
    assert saved["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert error(logits(by_transformers(tmp_path)), logits(fp8func.revert(model))) < 0.2


def test_to_inference_keeps_the_head_and_the_outputs():
    model = prepare(llama(), "rowwise")
    frozen = fp8func.to_inference(copy.deepcopy(model))
    assert torch.equal(logits(frozen), logits(model)) and type(frozen.lm_head.weight) is nn.Parameter
    assert "model.layers.0.mlp.up_proj.fp8_weight_data" in frozen.state_dict()


def frozen_names(model):
    return {key.split(".")[-2 - ("base_layer" in key)] for key in model.state_dict() if key.endswith("weight_data")}


@pytest.mark.parametrize("order", ["before", "after", "after, twice"])
def test_adapters_may_come_before_or_after_freezing(device, order):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))

    model = llama().to(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = prepare(adapted(model), freeze=True) if order == "before" else adapted(prepare(model, freeze=True))
        losses = train(prepare(model, freeze=True) if "twice" in order else model)
    assert not [each for each in caught if "fp8func" in str(each.message) and "emulating" not in str(each.message)]
    assert frozen_names(model) == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert losses == pytest.approx(train(adapted(llama().to(device))), rel=0.02) and losses[-1] < losses[0] - 0.05
    assert steps_ended(model) == 2


def test_freeze_spares_the_layers_that_train():
    model = llama()
    model.model.layers[0].mlp.requires_grad_(False)
    assert frozen_names(prepare(prepare(model, freeze=True), freeze=True)) == {"gate_proj", "up_proj", "down_proj"}
    with pytest.warns(UserWarning, match="all its float8 layers are frozen and it has no adapter"):
        train(prepare(llama(), freeze=True), 1)


def test_a_layer_whose_weight_goes_to_a_kernel_is_not_reported_as_float8():
    """`prepare` reads that in Mamba-2's source. This one hides it, so only running it can tell."""

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            x, last = self.first(x), self.last
            return nn.functional.linear(x, last.weight)

    model = prepare(nn.Sequential(Mixer(), Mixer()))
    for _ in range(3):
        model(torch.randn(4, 16)).sum().backward()
        model.zero_grad()
    assert [row["float8"] for row in describe(model).rows] == [True, False] * 2


def test_torchaos_8_bit_adamw(device):
    from torchao.optim import AdamW8bit

    model, twin = (prepare(llama(hidden_size=64).to(device)) for _ in range(2))
    optimizer = AdamW8bit(model.parameters(), 3e-3)
    with torch.compiler.set_stance("force_eager" if device == "cpu" else "default"):  # it compiles its own step
        losses = train(model, 4, optimizer)
    assert losses == pytest.approx(train(twin, 4), rel=0.02) and losses[-1] < losses[0] - 0.5
    assert optimizer.state[model.model.layers[0].mlp.up_proj.weight]["exp_avg"].codes.dtype == torch.uint8
    assert steps_ended(model) == 3


def test_the_hook_of_a_reverted_model_names_its_removal():
    model = prepare(llama())
    optimizer = torch.optim.SGD(model.parameters())
    handle = fp8func.update_after_step(model, optimizer, reuse_weights=True)
    fp8func.revert(model)
    with pytest.raises(ValueError, match=r"reverted after update_after_step; call \.remove\(\)"):
        optimizer.step()
    handle.remove()
    optimizer.step()
