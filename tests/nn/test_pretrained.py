"""Pretrained models, loaded by name. They run on the CPU, where float8 is emulated."""

from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import fp8func
from fp8func.ops.casts import unquantized
from fp8func.recipe import PRESETS
from tests.helpers import assert_identical, error

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """\
The village stands where the river leaves the hills, and for most of its history it has lived by the water. \
The first mill was built in the twelfth century, and by the time the railway arrived there were five of them, \
grinding corn for the farms on both sides of the valley. Only one is still working. Its owner, a retired \
teacher, opens it to visitors on Saturdays and sells the flour at the market in the next town.

Every spring, when the snow melts, the river rises by several feet and covers the lower fields. The farmers \
do not complain about this, because the flood leaves behind a layer of rich soil, and the grass that grows \
there in summer is the best in the county. But three years ago the water came much higher than usual. It \
carried away the old wooden bridge, and for two months the children had to be taken to school by boat.

After that, the council asked a team of engineers to study the problem. Their report said that a wall would \
be too expensive, and that it would only move the danger further downstream. Instead, they suggested planting \
trees on the slopes above the village, so that the rain would take longer to reach the river. The work began \
last autumn. Nobody expects to see the results for at least ten years, but most people agree that it was the \
right thing to do, and many of them have given up their weekends to help."""


def load(name):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, nn.Dropout):  # Trainer switches it on, and its noise would hide float8's
            module.p = 0.0
    return model


def tokens(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


def convert(model, recipe=None):
    return fp8func.convert(model, recipe, filter_fn=lambda module, name: not name.endswith("lm_head"))


@torch.no_grad()
def predict(model, ids):
    return model(ids).logits[0].log_softmax(-1)


def divergence(exact, approximate):
    return (exact.exp() * (exact - approximate)).sum(-1).mean().item()


def test_predictions_stay_close():
    model, ids = load(GPT2), tokens(GPT2)
    exact = predict(model, ids)
    assert 1e-3 < divergence(exact, predict(convert(model), ids)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_divergence_by_recipe(name):
    """Prints a row of the table in docs/quality.md."""
    model, ids = load(name), tokens(name)
    exact = predict(model, ids)
    row = {recipe: divergence(exact, predict(convert(model, recipe), ids)) for recipe in PRESETS}
    with_head = divergence(exact, predict(fp8func.convert(model), ids))
    print(name, f"{ids.numel()} tokens", *(f"{k} {v:.3f}" for k, v in row.items()), f"head too {with_head:.3f}")
    assert all(1e-3 < value < 0.05 for value in row.values()) and with_head > row["delayed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_generate_save_and_reload(name, tmp_path):
    def generate(model):
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, do_sample=False)

    model, ids = convert(load(name)), tokens(name)[:, :16]
    model(ids, labels=ids).loss.backward()
    model.zero_grad()
    fp8func.update_model(model)
    wanted, text = predict(model, ids), generate(model)
    assert text[0, 16] == wanted[-1].argmax() and text.shape == (1, 18)
    model.save_pretrained(tmp_path / "trained")
    reloaded = convert(load(tmp_path / "trained"))
    reloaded.load_state_dict(safetensors.torch.load_file(tmp_path / "trained/model.safetensors"), strict=False)
    assert_identical(fp8func.get_state(reloaded), fp8func.get_state(model))
    assert_identical((predict(fp8func.to_inference(reloaded), ids), generate(reloaded)), (wanted, text))


@pytest.mark.slow
def test_a_tied_head_under_to_inference(tmp_path):
    model, ids = fp8func.convert(load(GPT2)), tokens(GPT2)[:, :16]
    wanted = predict(model, ids)
    fp8func.to_inference(model).save_pretrained(tmp_path)
    served = fp8func.to_inference(fp8func.convert(type(model)(model.config).eval()))
    served.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_identical((predict(model, ids), predict(served, ids)), (wanted, wanted))


STEPS = 4


def by_hand(model, rows, float8, rate=2e-5):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    if float8:
        fp8func.update_after_step(model, optimizer)
    for _ in range(STEPS):
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_lora(model, rows, float8):
    import peft

    config = peft.LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=model.config.model_type == "gpt2")
    return by_hand(peft.get_peft_model(model, config), rows, float8, 1e-3)


def under_trainer(model, rows, float8):
    import transformers

    args = transformers.TrainingArguments(
        ".",
        max_steps=STEPS,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=len(rows),
        save_strategy="no",
        use_cpu=True,
        report_to=[],
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, args, train_dataset=data, callbacks=[fp8func.hf.Callback()] if float8 else []).train()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL])
@pytest.mark.parametrize("tune", [by_hand, with_lora, under_trainer])
def test_a_short_fine_tune_follows_bfloat16_autocast(name, tune, tmp_path, monkeypatch):
    """Both round the weights to bfloat16, in which steps this small move few of SmolLM2's. So float32 runs ahead."""

    @torch.no_grad()
    def losses(model):
        return [model(part, labels=part).loss.item() for part in (rows, held_out)]

    monkeypatch.chdir(tmp_path)
    rows, held_out = tokens(name)[0, :256].view(4, 2, 32).transpose(0, 1).contiguous()
    torch.manual_seed(0)
    reference = load(name)
    reference.forward = torch.autocast("cpu", torch.bfloat16)(reference.forward)
    wanted = losses(tune(reference, rows, False))
    torch.manual_seed(0)
    before = losses(model := convert(load(name)))
    after = losses(tune(model, rows, True))
    for part, *values in zip(("training", "held out"), before, after, wanted, strict=True):
        print(name, tune.__name__, part, "{:.3f} to {:.3f}; autocast reaches {:.3f}".format(*values))
    assert after[0] < 0.95 * before[0] and after[0] == pytest.approx(wanted[0], rel=0.05)
    assert after[1] < before[1] and after[1] == pytest.approx(wanted[1], rel=0.05)
    last = list(fp8func.get_state(model).values())[-1]
    assert [operand.amax_history.count_nonzero() for operand in (last.input, last.grad_output)] == [STEPS] * 2


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
def test_a_long_fine_tune_ends_where_bfloat16_autocast_does():
    """Prints the table in docs/quality.md. The text is the part of Python's reference that ships with it."""
    import pydoc_data.topics

    import transformers

    topics, encode = sorted(set(pydoc_data.topics.topics.values())), transformers.AutoTokenizer.from_pretrained(GPT2)
    lines = dict.fromkeys(" ".join(part.split()) for topic in topics for part in topic.split("\n\n"))  # topics overlap
    ids = torch.tensor(encode("\n".join(lines)).input_ids)
    rows = ids[: len(ids) // 128 * 128].view(-1, 128)
    rows = rows[torch.randperm(len(rows))]
    held_out, batches = rows[:24].split(4), rows[24:424].split(2)

    @torch.no_grad()
    def validate(model):
        return sum(model(part, labels=part).loss.item() for part in held_out) / len(held_out)

    def tune(float8):
        model, losses = load(GPT2), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        if float8:
            fp8func.update_after_step(fp8func.fuse(fp8func.convert(model)), optimizer)
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        with torch.autocast("cpu", torch.bfloat16):
            as_trained = validate(model)
        return sum(losses[-50:]) / 50, as_trained, validate(fp8func.revert(model))

    before, ours, wanted = validate(load(GPT2)), tune(True), tune(False)
    print(f"{len(batches)} steps from {before:.4f}: training loss, held out as trained, held out in float32")
    print("bfloat16 {:.4f} {:.4f} {:.4f}\nfloat8 {:.4f} {:.4f} {:.4f}".format(*wanted, *ours))
    assert wanted[2] < before - 0.3 and ours == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
def test_the_first_step_from_a_bfloat16_checkpoint_is_as_small_as_in_float32():
    def gain(model):
        before = model(rows, labels=rows).loss
        before.backward()
        torch.optim.AdamW(model.parameters(), 1e-6).step()
        return (before - model(rows, labels=rows).loss).item()

    rows = tokens(SMOL)[0, :128].view(4, 32)
    assert gain(convert(load(SMOL))) == pytest.approx(gain(load(SMOL)), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_loss_on_real_hidden_states(name):
    """Prints the table in docs/quality.md."""
    model, ids = load(name), tokens(name)
    with torch.no_grad():
        x, w, target = model.base_model(ids[:, :-1]).last_hidden_state[0], model.lm_head.weight, ids[0, 1:]
    absent = torch.ones(len(w), dtype=torch.bool).index_fill(0, target, False)
    wanted = torch.func.grad(lambda x, w: nn.functional.cross_entropy(x @ w.T, target), (0, 1))(x, w.detach())
    for preset in PRESETS:
        state = fp8func.init_state(getattr(fp8func.Recipe, preset)(high_precision=("output",)))
        _, grads = fp8func.value_and_grad(lambda p, s: fp8func.linear_cross_entropy(*p, target, s))(
            (x, w.detach()), state
        )
        rows = (grads[1] - wanted[1]).double().norm(dim=1) / wanted[1].double().norm(dim=1)
        errors = [*map(error, grads, wanted), rows[absent].median().item()]
        print(name, preset, "input {:.1%}, weight {:.1%}, absent row {:.1%}".format(*errors))
        assert max(errors) < 0.05

    # The logits never leave the loss, so they are read where it sums them.
    seen, capped = [], unquantized.capped
    with (
        torch.no_grad(),
        mock.patch.object(unquantized, "capped", lambda x, cap: seen.append(x.clone()) or capped(x, cap)),
    ):
        fp8func.linear_cross_entropy(x, w, target, fp8func.init_state())
        logits = torch.cat(seen, 1), fp8func.linear(x, w, fp8func.init_state())[0]
        loss, layer = (divergence((x @ w.T).log_softmax(-1), each.log_softmax(-1)) for each in logits)
    print(name, f"KL {loss:.4f}, against a converted head's {layer:.4f}")
    assert loss < 0.6 * layer
