"""Trainer, TRL, accelerate and Lightning, on a tiny model, with the lines that docs/finetune.md gives."""

import copy
import math

import pytest
import torch

import fp8func
from fp8func import hf
from tests.fusion.models import VOCABULARY, batch, body
from tests.helpers import assert_identical, error
from tests.hf.models import Q, by_transformers, llama, logits, trained

STEPS = 3
ROWS = [{"input_ids": row, "labels": row} for row in batch()["input_ids"]]


def arguments(folder, device="cpu", **options):
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    fixed = {"output_dir": str(folder), "max_steps": STEPS, "learning_rate": 3e-3, "use_cpu": device == "cpu"}
    return quiet | fixed | {"per_device_train_batch_size": 4, "bf16": False} | options


def steps_ended(model):
    """The first slot of a history is the step in progress."""
    state = next(state for name, state in fp8func.get_state(model).items() if name.endswith("down_proj"))
    return [int(operand.amax_history[1:].count_nonzero()) for operand in (state.input, state.grad_output)]


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def run_trainer(model, folder, device, callbacks=(hf.Callback,), **options):
    import transformers

    args = transformers.TrainingArguments(**arguments(folder, device, **options))
    trainer = transformers.Trainer(model, args, train_dataset=ROWS * 4, callbacks=list(callbacks))
    trainer.train()
    return trainer


def test_the_callback_ends_each_optimizer_step(device, tmp_path):
    model = fp8func.fuse(fp8func.convert(llama(), filter_fn=body))
    losses = logged(run_trainer(model, tmp_path, device, gradient_accumulation_steps=2))
    assert steps_ended(model) == [STEPS, STEPS] and losses[-1] < losses[0]
    with pytest.raises(ValueError, match=r"hf\.Callback found no float8 layer"):
        run_trainer(llama(), tmp_path, device)


def test_the_callbacks_totals_reach_the_history_and_the_reporters_before_it(tmp_path):
    import transformers

    class Reporter(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.get_submodule(Q).fp8_weight_scale.fill_(2.0**-60)

        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(logs.get("fp8/misses"))

    model, reported = fp8func.convert(llama(), filter_fn=lambda _, name: name == Q), []
    trainer = run_trainer(model, tmp_path, "cpu", [Reporter(), hf.Callback()], logging_steps=2)
    assert reported == [1, None] and logged(trainer, "fp8/predictions") == [3]
    assert logged(trainer, "fp8/miss_rate") == [pytest.approx(1 / 3)]


@pytest.mark.parametrize(("scheme", "reentrant"), [("block", False), ("channel", True), ("tensor", False)])
def test_lora_on_a_loaded_checkpoint_and_back(device, scheme, reentrant, tmp_path):
    import peft

    def tune(base, **options):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        return model, logged(run_trainer(model, tmp_path, device, learning_rate=1e-2, **options))

    hf.save_quantized(trained(llama()), tmp_path / "base", scheme=scheme)
    base = hf.load_quantized(tmp_path / "base", device_map=device)
    before, untuned, calls = copy.deepcopy(base.get_submodule(Q).state_dict()), logits(base), []
    base.get_submodule(Q).register_forward_pre_hook(lambda *_: calls.append(None))
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    model, losses = tune(base, **checkpointing)
    assert len(calls) == 2 * STEPS and losses[-1] < losses[0] - 0.2
    assert losses == pytest.approx(tune(llama().to(device), callbacks=())[1], rel=0.03)
    assert_identical(base.get_submodule(Q).base_layer.state_dict(), before)

    wanted = logits(model.eval())
    hf.save_quantized(model.merge_and_unload(), tmp_path / "tuned", scheme=scheme)
    assert error(logits(by_transformers(tmp_path / "tuned")), wanted.cpu()) < 0.15 < 0.3 < error(untuned, wanted)


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


@pytest.fixture
def tokenizer():
    import tokenizers
    import transformers

    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def texts(*columns):
    import datasets

    def column(seed):
        return ["".join(f" w{i}" for i in row) for row in batch(seed=seed)["input_ids"].tolist()] * 4

    return datasets.Dataset.from_dict({name: column(seed) for seed, name in enumerate(columns)})


def pretrained(folder):
    """TRL loads a reference model from where the policy came from."""
    llama().save_pretrained(folder / "start")
    return type(llama()).from_pretrained(folder / "start")


@pytest.mark.parametrize("fused", [False, True])
def test_sft(trl, tokenizer, fused, tmp_path):
    def run(model, callbacks):
        args = trl.SFTConfig(**arguments(tmp_path))
        trainer = trl.SFTTrainer(model, args, None, texts("text"), processing_class=tokenizer, callbacks=callbacks)
        trainer.train()
        return logged(trainer)

    model = fp8func.convert(llama(), filter_fn=body)
    losses = run(fp8func.fuse(model) if fused else model, [hf.Callback()])
    assert losses == pytest.approx(run(llama(), []), rel=0.02) and losses[-1] < losses[0] - 0.1
    assert steps_ended(model) == [STEPS, STEPS]


def test_dpo_starts_at_log_2_only_with_a_converted_reference(trl, tokenizer, tmp_path):
    def run(own_reference):
        model = fp8func.convert(pretrained(tmp_path), "rowwise", filter_fn=body)
        trainer = trl.DPOTrainer(
            model,
            ref_model=fp8func.to_inference(copy.deepcopy(model)) if own_reference else None,
            args=trl.DPOConfig(**arguments(tmp_path)),
            train_dataset=texts("prompt", "chosen", "rejected"),
            processing_class=tokenizer,
            callbacks=[hf.Callback()],
        )
        trainer.train()
        return logged(trainer)

    losses = run(True)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < 0.6
    assert abs(run(False)[0] - math.log(2)) > 1e-3


def test_dpo_with_lora_on_a_float8_base_is_its_own_reference(trl, tokenizer, tmp_path):
    import peft

    hf.save_quantized(trained(llama()), tmp_path / "base")
    trainer = trl.DPOTrainer(
        hf.load_quantized(tmp_path / "base"),
        args=trl.DPOConfig(**arguments(tmp_path)),
        train_dataset=texts("prompt", "chosen", "rejected"),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    trainer.train()
    assert logged(trainer)[0] == pytest.approx(math.log(2), abs=1e-4) and logged(trainer)[-1] < 0.68


def test_grpo(trl, tokenizer, tmp_path):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    model = fp8func.convert(pretrained(tmp_path), "rowwise", filter_fn=body)
    before = model.get_submodule(Q).weight.clone()
    trainer = trl.GRPOTrainer(
        model,
        reward,
        args=trl.GRPOConfig(**arguments(tmp_path), num_generations=4, max_completion_length=4, beta=0.1),
        train_dataset=texts("prompt"),
        processing_class=tokenizer,
        callbacks=[hf.Callback()],
    )
    fp8func.convert(trainer.ref_model, "rowwise", filter_fn=body)
    trainer.train()
    divergences = logged(trainer, "kl")
    assert divergences[0] < 1e-6 < divergences[-1] < 1
    assert 0 < error(model.get_submodule(Q).weight, before) < 0.2


def test_accelerate():
    import accelerate

    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), fp8func.convert(llama())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    fp8func.update_after_step(model, optimizer)
    for _ in range(2 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch(device=accelerator.device)).loss)
            optimizer.step()
            optimizer.zero_grad()
    assert steps_ended(model) == [STEPS, STEPS]


def test_lightning(device, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Tuner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = fp8func.convert(llama().train(), filter_fn=body)

        def training_step(self, rows):
            return self.model(**rows).loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            fp8func.update_after_step(self.model, optimizer)
            return optimizer

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator=device, devices=1, max_steps=STEPS, accumulate_grad_batches=2, **quiet)
    trainer.fit(tuner := Tuner(), torch.utils.data.DataLoader(ROWS * 4, batch_size=2))
    assert steps_ended(tuner.model) == [STEPS, STEPS]
