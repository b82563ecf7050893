"""DeepSpeed's ZeRO on its CPU accelerator. The reference is the same model whole, with its gradients averaged."""

import contextlib
import functools
import math
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import fp8func
from fp8func import hf
from fp8func.diagnostics import describe
from fp8func.runtime import totals
from tests.distributed.common import assert_same_on_all_ranks
from tests.distributed.launch import case, folder
from tests.fusion.models import VOCABULARY, batch, body, build
from tests.helpers import assert_identical, error
from tests.hf.models import SCHEMES, Q, llama, logits, read
from tests.hf.test_trainers import ROWS, arguments, logged
from tests.nn.test_experts import moe
from tests.preparation.test_model import prepare, steps_ended

STEPS, MICRO, RATE = 2, 2, 0.125
STAGES = {str(stage): {"stage": stage} for stage in (1, 2, 3)}
MODELS = {
    "llama": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "gpt2": lambda: build("gpt2").eval(),
    "mixtral": lambda: moe("mixtral", head_dim=64, num_hidden_layers=1),
    "gpt_oss": lambda: moe("gpt_oss"),
}


@functools.cache
def _deepspeed():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile first
    deepspeed.init_distributed("gloo")
    return deepspeed


def _config(stage, bf16=False):
    """ZeRO-3 would keep parameters as small as these whole, or keep them from the forward pass for the backward."""
    freeing = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sizes = {"reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4, "stage3_prefetch_bucket_size": 10**3}
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": MICRO,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, **freeing, **sizes},
    }


def _optimizer(model):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], RATE)


def _engine(model, stage, bf16=False, optimizer=None):
    return _deepspeed().initialize(model=model, optimizer=optimizer or _optimizer(model), config=_config(stage, bf16))[
        0
    ]


@contextlib.contextmanager
def _partitioning():
    """What `TrainingArguments` with a ZeRO-3 config does: transformers then partitions each model as it builds it."""
    from transformers.integrations import deepspeed

    _deepspeed()
    config = deepspeed.HfDeepSpeedConfig(_config(3))
    try:
        yield
        assert deepspeed.is_deepspeed_zero3_enabled()
    finally:
        deepspeed.unset_hf_deepspeed_config()
        del config


def _published(model, name):
    """`save_pretrained` writes on rank 0."""
    model.save_pretrained(path := folder() / name)
    dist.barrier()
    return path


def _born_partitioned(model):
    path = _published(model, "plain")
    with _partitioning():
        loaded = type(model).from_pretrained(path).train(model.training)
    dist.barrier()
    assert not any(parameter.numel() for parameter in loaded.parameters())
    return loaded


def _loss(model, position):
    return model(**batch(seed=2 * position + dist.get_rank()), use_cache=False).loss


def _train(engine, steps=STEPS):
    losses = []
    for position in range(steps * MICRO):
        engine.backward(loss := _loss(engine, position))
        engine.step()
        losses.append(loss.item())
    return losses


def _train_whole(model):
    optimizer, losses = _optimizer(model), []
    for position in range(STEPS * MICRO):
        ((loss := _loss(model, position)) / MICRO / dist.get_world_size()).backward()
        losses.append(loss.item())
        if position % MICRO == MICRO - 1:
            for parameter in optimizer.param_groups[0]["params"]:
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
    return losses


def _gathered(model):
    with _deepspeed().zero.GatheredParameters(list(model.parameters())):
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def _trained_part(model):
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    values = _gathered(model)
    return torch.cat([values[name].flatten() for name in trained])


def _assert_trains_alike(engine, twin):
    """Sums in another order tip a few values into the next float8 step.

    Another cast of the head's gradient differs by 13%.
    """
    if engine.zero_optimization_stage() == 3:  # whose hooks keep the loss unfused
        fp8func.fuse(twin, loss=False)
    start = _trained_part(twin)
    assert _train(engine) == pytest.approx(_train_whole(twin), rel=1e-4)
    assert error(_trained_part(engine.module) - start, _trained_part(twin) - start) < 0.02


@case(**{f"{kind}-{stage}": {"kind": kind, "stage": stage} for kind in MODELS for stage in (1, 2, 3)})
def zero_prepared(device, kind, stage):
    with mock.patch.object(totals, "LEAST_BYTES", 0):  # as for large weights, whose GEMMs may add to `.grad`
        _assert_trains_alike(engine := _engine(prepare(MODELS[kind]()), stage), prepare(MODELS[kind]()))
    assert describe(engine).rows[-1]["fused"] == (stage < 3)


@case(**STAGES)
def zero_checkpointed(device, stage):
    for reentrant in (False, True):
        model = prepare(llama().train())
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        _assert_trains_alike(_engine(model, stage), prepare(llama()))


@case(**{kind: {"kind": kind} for kind in MODELS})
def zero_prepared_when_partitioned(device, kind):
    def choices(model):
        return [(row["name"], row["recipe"], row["weights"]) for row in describe(model).rows]

    model, twin = prepare(_born_partitioned(MODELS[kind]())), prepare(MODELS[kind]())
    assert choices(model) == choices(twin)
    _assert_trains_alike(_engine(model, 3), twin)


@case()
def zero_leaf_modules_are_fused(device):
    model = prepare(llama())
    _deepspeed().utils.set_z3_leaf_modules(model, [type(model.model.layers[0])])
    _assert_trains_alike(_engine(model, 3), prepare(llama()))
    assert [row["name"].rpartition(".")[2] for row in describe(model).rows if not row["fused"]] == ["o_proj", "lm_head"]


@case()
def zero_convert_counts_partitioned_experts(device):
    def warning(model):
        with pytest.warns(UserWarning, match="experts=True to convert") as caught:
            fp8func.convert(model, filter_fn=body)
        return str(caught[0].message)

    assert warning(_born_partitioned(moe("mixtral"))) == warning(moe("mixtral"))


@case(**STAGES)
def zero_steps_end_by_themselves(device, stage):
    model = prepare(llama())
    _train(_engine(model, stage, bf16=True), 3)
    assert steps_ended(model) == (3 if stage == 1 else 3 * MICRO) - 1  # the others clear `.grad` after each pass


@case(**STAGES)
def zero_update_after_step_and_resuming(device, stage):
    def start():
        model = fp8func.convert(llama(), filter_fn=body)
        groups = [{"params": [each for each in model.parameters() if each.ndim == ndim]} for ndim in (1, 2)]
        engine = _engine(model, stage, True, torch.optim.AdamW(groups))
        fp8func.update_after_step(model, engine.optimizer, group=dist.group.WORLD)
        return engine

    first, second = start(), start()
    _train(first)
    assert steps_ended(first) == STEPS
    assert_same_on_all_ranks(fp8func.get_state(first))
    first.save_checkpoint(path := folder() / f"resumed{stage}")
    second.load_checkpoint(path)
    assert_identical(fp8func.get_state(second), fp8func.get_state(first))
    assert _train(second) == _train(first)


@case(**{kind: {"kind": kind} for kind in ("llama", "tied", "mixtral")})
def zero_save_quantized(device, kind):
    model, twin = prepare(_born_partitioned(MODELS[kind]())), prepare(MODELS[kind]())
    engine, schemes = _engine(model, 3), SCHEMES[: 2 if kind == "mixtral" else 3]
    fp8func.update_after_step(model, engine.optimizer, group=dist.group.WORLD)
    _train(engine)
    twin.load_state_dict(_gathered(model), strict=False)
    fp8func.set_state(twin, fp8func.get_state(model))
    for scheme in schemes:
        wanted, path = dict(hf.quantized_weights(twin, scheme=scheme)), folder() / f"{kind}-{scheme}"
        with _partitioning():
            hf.save_quantized(engine, path, scheme=scheme)
        assert_identical(read(path), wanted)
    assert not any(parameter.numel() for parameter in model.parameters())

    with torch.no_grad():
        _loss(engine, 0)  # which leaves some weights gathered, and some on their way
    statuses = [parameter.ds_status.name for parameter in model.parameters()]
    assert {"AVAILABLE", "INFLIGHT"} <= set(statuses)
    assert_identical(dict(hf.quantized_weights(model, scheme=scheme)), wanted)
    assert [parameter.ds_status.name for parameter in model.parameters()] == statuses
    _assert_trains_alike(engine, twin)


def _adapted(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))


@case(**{f"{kind}-{stage}": {"kind": kind, "stage": stage} for kind in ("llama", "mixtral") for stage in (1, 2, 3)})
def zero_lora_on_a_loaded_base(device, kind, stage):
    hf.save_quantized(prepare(MODELS[kind]()), path := folder() / f"base-{kind}-{stage}", scheme="channel")
    dist.barrier()
    twin = hf.load_quantized(path)
    with _partitioning():
        model = hf.load_quantized(path)
    assert_identical(logits(model), logits(twin))
    engine, twin = _engine(_adapted(prepare(model)), stage), _adapted(prepare(twin))
    _assert_trains_alike(engine, twin)
    engine.save_checkpoint(path / "resumed")
    expected = _train(engine)
    engine.load_checkpoint(path / "resumed")
    assert _train(engine) == expected
    with _deepspeed().zero.GatheredParameters(list(model.parameters())):
        engine.module.merge_adapter()
    merged, base = dict(hf.quantized_weights(engine, scheme="channel")), read(path)
    changed = {key.split(".")[-2] for key in base if not torch.equal(merged[key].float(), base[key].float())}
    assert merged.keys() == base.keys() and changed == {"q_proj", "o_proj"}


@case(**STAGES)
def zero_casts_a_frozen_base_to_bfloat16(device, stage):
    model, twin = (_adapted(prepare(llama(), freeze=True)) for _ in range(2))
    assert _train(_engine(model, stage, bf16=True)) == pytest.approx(_train_whole(twin), rel=0.02)


@case()
def zero_partitioned_weights_are_not_frozen(device):
    with pytest.raises(ValueError, match="ZeRO-3 has partitioned"):
        prepare(_born_partitioned(llama()), freeze=True)


def _run_trainer(stage, path, make, *callbacks):
    """In the usual order: the arguments, then the model, which under ZeRO-3 is partitioned as it loads."""
    import accelerate
    import transformers

    _deepspeed()
    config = _config(stage) | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    options = {"deepspeed": config, "gradient_accumulation_steps": MICRO, "ddp_backend": "gloo", "use_cpu": False}
    args = transformers.TrainingArguments(**arguments(path / "run", per_device_train_batch_size=1, **options))
    trainer = transformers.Trainer(make(), args, train_dataset=ROWS * 4, callbacks=list(callbacks))
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    # Without an accelerator, accelerate takes each rank for the first, and all would write the same files.
    trainer.save_model(path / ("unused" if dist.get_rank() else "trained"))
    accelerate.state.AcceleratorState._reset_state(True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    dist.barrier()
    return trainer


@case(**STAGES)
def zero_trainer(device, stage):
    path, load = _published(llama(), f"trainer{stage}"), type(llama()).from_pretrained
    expected = logged(_run_trainer(stage, path, lambda: load(path)))
    trainer = _run_trainer(stage, path, lambda: prepare(load(path)), hf.Callback())
    assert logged(trainer) == pytest.approx(expected, rel=0.02) and steps_ended(trainer.model) == len(expected)
    trained = load(path / "trained")
    assert_identical(dict(trained.state_dict()), _gathered(trainer.model))
    hf.save_quantized(trainer.model, path / "served", scheme="tensor")
    dist.barrier()
    assert error(logits(hf.load_quantized(path / "served")), logits(trained)) < 0.2


@case()
def zero_trainer_saves_the_adapter_of_a_frozen_base(device):
    import peft

    hf.save_quantized(prepare(llama()), path := folder() / "adapted")
    dist.barrier()
    trainer = _run_trainer(3, path, lambda: _adapted(prepare(hf.load_quantized(path))))
    loaded = peft.PeftModel.from_pretrained(hf.load_quantized(path), path / "trained")
    assert logged(trainer)[-1] < logged(trainer)[0]
    assert_identical(_gathered(loaded), _gathered(trainer.model))


@case(**STAGES)
def zero_update_after_step_with_accelerates_optimizer(device, stage):
    from accelerate.utils import DeepSpeedOptimizerWrapper

    engine = _engine(model := fp8func.convert(llama(), filter_fn=body), stage)
    with mock.patch("accelerate.optimizer.AcceleratorState"):
        fp8func.update_after_step(model, DeepSpeedOptimizerWrapper(engine.optimizer))
    _train(engine)
    assert steps_ended(model) == STEPS


@case(**STAGES)
def zero_reuse_weights(device, stage):
    """The optimizer holds the weights only until DeepSpeed gives it copies."""

    def run(reuse):
        optimizer = _optimizer(model := prepare(llama()))
        fp8func.update_after_step(model, optimizer, reuse_weights=reuse)
        return _train(engine := _engine(model, stage, True, optimizer)), engine

    losses, engine = run(True)
    assert losses == run(False)[0]
    with pytest.raises(ValueError, match="optimizer trains copies"):
        fp8func.update_after_step(engine, engine.optimizer, reuse_weights=True)


@case(**{kind: {"kind": kind} for kind in ("llama", "mixtral")})
def zero_gathered_weights_are_freed_before_the_backward_pass(device, kind):
    engine, storages = _engine(prepare(MODELS[kind]()), 3), {}

    def note(name, module, _):
        own = [each for each in module.parameters(recurse=False) if each.ndim > 1]
        storages[name] = [StorageWeakRef(each.untyped_storage()) for each in own]

    for name, module in engine.named_modules():
        if type(module).__name__.startswith(("Linear", "Float8")):
            module.register_forward_pre_hook(functools.partial(note, name))
    loss = _loss(engine, 0)
    held = [name for name, own in storages.items() if not all(storage.expired() for storage in own)]
    engine.backward(loss)
    assert len(storages) > 4 and not held


@case()
def zero_prepared_inside_init(device):
    """In there, torch's factories give bfloat16."""
    like = llama(pad_token_id=None)
    with _deepspeed().zero.Init(config_dict_or_path=_config(3, True)):
        model = prepare(type(like)(like.config))
    assert _train(_engine(model, 3, True)) == pytest.approx([math.log(VOCABULARY)] * STEPS * MICRO, rel=0.15)
    assert steps_ended(model) == STEPS * MICRO - 1
    assert fp8func.get_state(model)[Q].input.scale.dtype == torch.float32


@case(**{f"{kind}-{stage}": {"kind": kind, "stage": stage} for kind in ("llama", "tied") for stage in (2, 3)})
def zero_trls_head(device, kind, stage):
    """The reference is TRL's own backward pass."""
    from trl.trainer.utils import add_fused_lm_head

    def change(model):
        add_fused_lm_head(model)
        start, engine = _trained_part(model), _engine(model, stage)
        with _partitioning() if stage == 3 else contextlib.nullcontext():
            for seed in range(MICRO):
                engine.backward(engine(**batch(seed=seed), fused_lm_head=True).log_probs.mean())
                engine.step()
        return _trained_part(model) - start

    model = prepare(MODELS[kind](), filter_fn=lambda _, name: name == "lm_head")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        difference = error(change(model), change(MODELS[kind]()))
    assert sum("without ZeRO-3" in str(each.message) for each in caught) == (stage == 3)
    assert difference < 1e-4 if stage == 3 else 1e-4 < difference < 0.1
