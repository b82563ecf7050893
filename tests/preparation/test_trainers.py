"""A prepared model under each trainer, with no callback. The reference is the plain model under the same one."""

import contextlib
import copy
import inspect
import math
import warnings
from types import SimpleNamespace

import pytest
import torch

import fp8func
from fp8func import hf
from fp8func.diagnostics import describe
from fp8func.nn import idle
from tests.fusion.models import VOCABULARY, batch, build, gradient, stages
from tests.helpers import error
from tests.hf.models import llama
from tests.hf.test_trainers import ROWS, STEPS, arguments, logged, pretrained, run_trainer, texts, tokenizer, trl
from tests.preparation.test_model import prepare, steps_ended

__all__ = ["tokenizer", "trl"]  # fixtures

EXACT = fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight"))


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_checkpointing": True, "bf16": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        pytest.param({"torch_compile": True, "torch_compile_backend": "aot_eager"}, marks=pytest.mark.slow),
    ],
    ids=["checkpointed", "reentrant", "compiled"],
)
def test_trainer(device, options, tmp_path):
    def run(model):
        pace = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        return logged(run_trainer(model, tmp_path, device, (), **pace, **options))

    model = prepare(llama())
    assert run(model) == pytest.approx(run(llama()), rel=0.02) and steps_ended(model) == STEPS - 1


def test_with_the_callback_each_step_ends_once(tmp_path):
    model = prepare(llama())
    trainer = run_trainer(model, tmp_path, "cpu", [hf.Callback()], gradient_accumulation_steps=2)
    assert steps_ended(model) == STEPS and logged(trainer, "fp8/predictions")[-1] == 8 * 3


def test_accelerate():
    import accelerate

    accelerator, model = accelerate.Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2), prepare(llama())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch(device=accelerator.device)).loss)
            optimizer.step()
            optimizer.zero_grad()
    assert steps_ended(model) == STEPS - 1


def test_lightning(device):
    lightning = pytest.importorskip("lightning")

    class Tuner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama().train()

        def training_step(self, rows):
            return self.model(**rows).loss

        def validation_step(self, rows):
            return self.model(**rows).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pace = {"max_steps": STEPS, "accumulate_grad_batches": 2, "val_check_interval": 2, "limit_val_batches": 1}
    loader = torch.utils.data.DataLoader(ROWS * 4, batch_size=2)
    lightning.Trainer(accelerator=device, devices=1, **pace, **quiet).fit(tuner := prepare(Tuner()), loader, loader)
    assert steps_ended(tuner) == STEPS - 1


@pytest.mark.parametrize("adapted", [False, True])
def test_a_diffusers_loop(device, adapted):
    diffusers = pytest.importorskip("diffusers")
    import peft

    def run(change):
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
        model = change(diffusers.DiTTransformer2DModel(**sizes).to(device))
        if adapted:
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["to_q", "to_v"]), model)
        model.enable_gradient_checkpointing()
        optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3), []
        image, times = torch.randn(2, 4, 8, 8).to(device), torch.tensor([3, 700], device=device)
        for _ in range(STEPS):
            loss = (model(image, times, times).sample - image).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return model, losses

    model, losses = run(lambda model: prepare(model, freeze=adapted))
    assert losses == pytest.approx(run(lambda model: model)[1], rel=0.01)
    assert model.transformer_blocks[0].ff.net[2].fp8_input_amax_history[1:].count_nonzero() == STEPS - 1


def with_float8_head(model, recipe=None):
    return prepare(model, recipe, filter_fn=lambda _, name: name == "lm_head")


def sft(trl, tokenizer, model, folder, device="cpu", peft_config=None, **options):
    args = trl.SFTConfig(**arguments(folder, device, **options))
    trainer = trl.SFTTrainer(model, args, None, texts("text"), processing_class=tokenizer, peft_config=peft_config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    return trainer, [str(each.message) for each in caught if "float8" in str(each.message)]


@pytest.mark.parametrize("bf16", [False, True])
def test_sft_runs_the_head_through_our_loss(device, trl, tokenizer, bf16, tmp_path):
    """With the body left out, the first step's metrics are the plain model's own."""
    model = with_float8_head(llama())
    with stages() as counts:
        ours, said = sft(trl, tokenizer, model, tmp_path, device, bf16=bf16)
    plain, _ = sft(trl, tokenizer, llama(), tmp_path, device, bf16=bf16)
    for key in ("loss", "entropy", "mean_token_accuracy"):
        assert logged(ours, key)[0] == logged(plain, key)[0]
    assert logged(ours) == pytest.approx(logged(plain), rel=0.01) and logged(ours) != logged(plain)
    assert counts == {"loss": STEPS} and not [text for text in said if "emulating" not in text]
    head = describe(model).rows[-1]
    assert head["float8"] and head["fused"] and model.lm_head.fp8_grad_output_initialized


@pytest.mark.filterwarnings("error:TRL computed")
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "temperature"),
    [("llama", {}, 1.0), ("gemma2", {"final_logit_softcapping": 2.0}, 0.7), ("phi", {}, 1.5)],
)
def test_the_gradients_are_trls(device, trl, kind, options, temperature, compact, monkeypatch):
    """In a recipe without float8 they are the same but for rounding. On a GPU, TRL drops the ignored tokens."""
    from trl.trainer import utils

    monkeypatch.setattr(utils, "_use_triton", lambda _: compact)

    def run(model):
        utils.add_fused_lm_head(model, temperature, outputs=("log_probs", "entropy"))
        by_trl = []
        model.register_forward_hook(lambda _, __, output: by_trl.append(output.log_probs.clone()), prepend=True)
        output = model(**batch(device=device), fused_lm_head=True)
        assert torch.equal(output.log_probs, *by_trl)
        factors = torch.linspace(-1, 2, output.log_probs.numel(), device=device).view_as(output.log_probs)
        ((output.log_probs * factors).sum() + 0.3 * output.entropy.sum()).backward()
        return SimpleNamespace(log_probs=output.log_probs, gradient=gradient(model))

    def head_only(recipe):
        return with_float8_head(build(kind, **options).to(device), recipe)

    expected = run(build(kind, **options).to(device))
    with stages() as counts:
        same, near = run(head_only(EXACT)), run(head_only(None))
    assert counts["loss"] == 2
    # On a GPU, a fused norm differs from transformers' own in its last bits.
    assert error(near.log_probs, expected.log_probs) <= (0 if device == "cpu" else 1e-6)
    assert error(same.gradient, expected.gradient) < 1e-4 < error(near.gradient, expected.gradient) < 0.05


@pytest.mark.parametrize("by_trl", [False, True])
def test_sft_with_lora_on_a_frozen_base(trl, tokenizer, by_trl, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = prepare(llama() if by_trl else peft.get_peft_model(llama(), config), freeze=True)
    trainer, said = sft(trl, tokenizer, model, tmp_path, peft_config=config if by_trl else None, learning_rate=1e-2)
    assert describe(model).rows[-1]["fused"] and not [text for text in said if "emulating" not in text]
    assert logged(trainer)[-1] < logged(trainer)[0] - 0.05 and steps_ended(model) == STEPS - 1


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", **options))


def with_tied_head(model):
    """peft swaps this head's in_features and out_features."""
    return with_lora(model, modules_to_save=["embed_tokens"], ensure_weight_tying=True)


ORDERS = {
    "head tied": lambda: prepare(with_tied_head(llama(tie_word_embeddings=True))),
    "head tied between two calls": lambda: prepare(with_tied_head(prepare(llama(tie_word_embeddings=True)))),
    "prepared twice": lambda: prepare(with_lora(prepare(llama()))),
    "merged": lambda: copy.deepcopy(prepare(with_lora(llama())).merge_and_unload().requires_grad_()),
    "head saved afterwards": lambda: with_lora(prepare(llama()), modules_to_save=["lm_head"]),
    "head saved before": lambda: prepare(with_lora(llama(), modules_to_save=["lm_head"])),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_head_stays_ours_however_peft_wraps_the_model(trl, tokenizer, order, tmp_path):
    model = ORDERS[order]()
    with stages() as counts:
        _, said = sft(trl, tokenizer, model, tmp_path)
    assert counts["loss"] == STEPS and not [text for text in said if "emulating" not in text]
    assert steps_ended(model) == STEPS - 1 and describe(model).rows[-1]["fused"]
    fp8func.revert(model)
    assert not any("set_output_embeddings" in vars(each) or "fp8_head_hooks" in vars(each) for each in model.modules())


def test_the_loss_uses_the_copy_of_the_head_that_peft_has_switched_on():
    def run(change):
        model = change(with_lora(llama(), modules_to_save=["lm_head"]))
        weight = model.lm_head.modules_to_save.default.weight
        weight.detach().mul_(3)
        (loss := model(**batch()).loss).backward()
        with model.disable_adapter():
            return loss, weight.grad, model(**batch()).loss

    with stages() as counts:
        ours = run(lambda model: prepare(model, EXACT))
    assert counts["loss"] == 2 and max(map(error, ours, run(lambda model: model))) < 1e-4


def test_a_head_that_peft_ties_has_the_plain_models_loss_and_gradient():
    def run(change):
        model = change(with_tied_head(llama(tie_word_embeddings=True)))
        (loss := model(**batch()).loss).backward()
        return loss, model.lm_head.modules_to_save.default.weight.grad

    with stages() as counts:
        ours = run(lambda model: prepare(model, EXACT))
    assert counts["loss"] == 1 and max(map(error, ours, run(lambda model: model))) < 1e-4


def test_a_backward_pass_from_trls_own_loss_warns(trl):
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model := prepare(llama()))
    with pytest.warns(UserWarning, match="log_probs and not its loss"):
        model(**batch(), fused_lm_head=True).loss.backward()
    assert not describe(model).rows[-1]["float8"]
    model(**batch()).loss.backward()
    assert describe(model).rows[-1]["float8"]


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
@pytest.mark.parametrize("setting", ["activation_offloading", "cast_lm_head_to_fp32"])
def test_one_warning_names_the_setting_with_which_trl_bypasses_the_head(trl, setting, recipe):
    from trl.trainer.utils import add_fused_lm_head

    model, is_offloading = prepare(llama(), recipe), setting == "activation_offloading"
    add_fused_lm_head(model, cast_lm_head_to_fp32=not is_offloading)
    if not is_offloading:
        model.lm_head.forward = lambda x: torch.nn.functional.linear(x, model.lm_head.weight)  # as GRPOTrainer does
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            with torch.autograd.graph.save_on_cpu() if is_offloading else contextlib.nullcontext():
                model(**batch(), fused_lm_head=True).log_probs.sum().backward()
            assert model.lm_head.weight.grad.any()
            model.zero_grad()
    assert [setting in str(each.message) for each in caught if "emulating" not in str(each.message)] == [True]
    assert [row["float8"] for row in describe(model).rows] == [True] * 7 + [False]


def trl_warnings(call, **inputs):
    """Of three steps."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            call(**inputs, fused_lm_head=True).log_probs.sum().backward()
            call.zero_grad()
    return [str(each.message) for each in caught if "TRL computed" in str(each.message)]


@pytest.mark.parametrize(("recipe", "layers"), [("rowwise", 0), pytest.param("delayed", 1, marks=pytest.mark.slow)])
def test_a_model_that_is_compiled_whole_warns_once_of_trls_head(trl, recipe, layers, monkeypatch):
    from trl.trainer.utils import add_fused_lm_head

    monkeypatch.setattr(idle, "_has_warned_while_tracing", False)
    model = prepare(llama(num_hidden_layers=layers), recipe)
    add_fused_lm_head(model)
    (said,) = trl_warnings(torch.compile(model, backend="eager"), **batch())
    assert "torch_compile" in said


def test_a_samplers_support_warns_and_a_batch_without_labels_does_not(trl, monkeypatch):
    from trl.trainer import utils

    monkeypatch.setattr(utils, "_use_triton", lambda _: True)  # as on a GPU, where TRL drops the ignored tokens
    model, ids = prepare(llama(), "rowwise"), batch()["input_ids"]
    utils.add_fused_lm_head(model)
    assert not trl_warnings(model, input_ids=ids, labels=torch.full_like(ids, -100))
    (said,) = trl_warnings(model, input_ids=ids, labels=ids, support_ids=torch.stack([ids, ids - 1], -1))
    assert "top-k" in said


def gradient_under_trl(model):
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model)
    ids = batch()["input_ids"] % 64
    model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.sum().backward()
    return model.lm_head.weight.grad


@pytest.mark.filterwarnings("error:TRL computed")
def test_a_padded_head_keeps_trls_gradients(trl):
    pytest.importorskip("trl", minversion="1.21")
    with pytest.warns(UserWarning, match="unpadded_vocab_size"):
        padded = gradient_under_trl(with_float8_head(llama(unpadded_vocab_size=64)))
    assert torch.equal(padded, gradient_under_trl(llama(unpadded_vocab_size=64))) and not padded[64:].any()
    whole = gradient_under_trl(with_float8_head(llama(unpadded_vocab_size=VOCABULARY)))
    assert 1e-4 < error(whole, gradient_under_trl(llama())) < 0.1


def test_a_function_of_trls_with_an_unknown_argument_keeps_its_gradients(trl, monkeypatch):
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    forward = ChunkedLogProbFunction.forward
    known = inspect.signature(forward)
    new = inspect.Parameter("z_loss", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=0.0)
    monkeypatch.setattr(forward, "__signature__", known.replace(parameters=[*known.parameters.values(), new]), False)
    with pytest.warns(UserWarning, match="use TRL 1.20 or 1.21"):
        ours = gradient_under_trl(with_float8_head(llama()))
    assert torch.equal(ours, gradient_under_trl(llama()))


def test_dpo(trl, tokenizer, tmp_path):
    model = prepare(pretrained(tmp_path))
    trainer = trl.DPOTrainer(
        model,
        ref_model=prepare(pretrained(tmp_path), freeze=True),
        args=trl.DPOConfig(**arguments(tmp_path)),
        train_dataset=texts("prompt", "chosen", "rejected"),
        processing_class=tokenizer,
    )
    trainer.train()
    assert logged(trainer)[0] == pytest.approx(math.log(2), abs=1e-4) and logged(trainer)[-1] < 0.6
    assert steps_ended(model) == STEPS - 1 and describe(model).rows[-1]["fused"]


def test_grpo(trl, tokenizer, tmp_path):
    model = prepare(pretrained(tmp_path), "rowwise")
    trainer = trl.GRPOTrainer(
        model,
        lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids],
        args=trl.GRPOConfig(**arguments(tmp_path), num_generations=4, max_completion_length=4, beta=0.1),
        train_dataset=texts("prompt"),
        processing_class=tokenizer,
    )
    prepare(trainer.ref_model, "rowwise", freeze=True)
    with stages() as counts:
        trainer.train()
    assert logged(trainer, "kl")[0] < 1e-6 < logged(trainer, "kl")[-1] < 1 and counts["loss"] == STEPS
    assert describe(model).rows[-1]["fused"]
