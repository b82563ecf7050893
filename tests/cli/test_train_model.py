"""The text, the model and the step, each against an independent reference."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fp8func
from fp8func.cli import loop, model, text
from fp8func.cli.loop import Plan, Trainer, schedule
from fp8func.cli.options import RECIPES
from fp8func.diagnostics.names import named_states
from tests.functional.test_experts import differentiate, layer, looped_experts
from tests.helpers import assert_identical, error

CPU = torch.device("cpu")
PLAN = Plan(model.Shape(width=64, hidden=96, layers=2), context=16, batch=4, steps=6, learning_rate=3e-3)


def some_text(device="cpu"):
    return text.read_file(text.standard_library() / "argparse.py", PLAN.context, torch.device(device))


def finish(trainer, seed=0):
    trainer.reset(seed)
    trainer.advance(trainer.plan.steps)
    return trainer.result()


def test_a_file_is_read_as_bytes_and_its_end_is_held_out(tmp_path):
    data = bytes(range(256)) * 5
    (tmp_path / "all.bin").write_bytes(data)
    read = text.read_file(tmp_path / "all.bin", 16, CPU)
    assert (bytes(read.train.tolist()), bytes(read.validation.tolist())) == (data[:-128], data[-128:])
    assert read.entropy() == pytest.approx(math.log(256))


def test_source_is_split_by_file(tmp_path):
    for i in range(200):
        (tmp_path / f"module{i}.py").write_bytes(bytes([i]) * 10)
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "other.py").write_bytes(b"\xff")
    (tmp_path / "notes.txt").write_bytes(b"\xfe")
    read = text.read_source("source", [tmp_path], 4, CPU)
    train, validation = set(read.train.tolist()), set(read.validation.tolist())
    assert train | validation == set(range(200))
    assert not train & validation
    assert 3 <= len(validation) <= 20


def test_windows_cover_the_text_before_they_repeat():
    data = torch.arange(41, dtype=torch.uint8)
    starts = text.shuffled_starts(len(data), 4, 25, seed=1)
    for epoch in starts[:20].split(10):
        assert sorted(text.windows(data, epoch, 4)[1:].flatten().tolist()) == list(range(1, 41))
    assert text.spaced_starts(41, 4, 5).tolist() == [0, 8, 16, 24, 32]
    assert text.spaced_starts(5, 4, 5).tolist() == [0]


def textbook_loss(params, tokens, shape):
    """Llama, batch first, with complex rotations and explicit attention."""

    def norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight

    def rotate(x):
        half = shape.head_size // 2
        angles = torch.arange(length)[:, None] * 10000.0 ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    x, length = params["embedding"][tokens[:, :-1]], tokens.shape[1] - 1
    for p in params["blocks"]:
        parts = (norm(x, p["attention_norm"]) @ p["qkv"].T).split([shape.width, *[shape.kv_width] * 2], -1)
        q, k, v = (part.unflatten(-1, (-1, shape.head_size)).transpose(1, 2) for part in parts)
        k, v = (part.repeat_interleave(shape.width // shape.kv_width, 1) for part in (k, v))
        scores = rotate(q) @ rotate(k).mT / math.sqrt(shape.head_size)
        scores = scores + torch.full((length, length), -math.inf).triu(1)
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ p["out"].T
        gate, up = (norm(x, p["mlp_norm"]) @ p["gate_up"].T).chunk(2, -1)
        x = x + (gate * gate.sigmoid() * up) @ p["down"].T
    return F.cross_entropy((norm(x, params["norm"]) @ params["head"].T).transpose(1, 2), tokens[:, 1:])


@pytest.mark.parametrize("width", [16, 48, 64, 1024])
def test_the_model_is_a_llama(width):
    shape = model.Shape(width, 40, 2)
    params, tokens = model.init_params(shape, 0, CPU), torch.randint(256, (3, 8))
    state, rope = model.init_state(shape, None, CPU), model.rotations(7, shape.head_size)
    (loss, _), grads = fp8func.value_and_grad(model.loss_fn)(params, state, tokens.T, rope)
    expected_grads, expected = torch.func.grad_and_value(textbook_loss)(params, tokens, shape)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(grads, expected_grads, rtol=1e-3, atol=1e-5)


def test_steps_match_torchs_optimizer_with_clipping():
    trainer = Trainer(PLAN, None, some_text())
    losses = finish(trainer, seed=3).losses
    params = fp8func.tree.map(torch.nn.Parameter, model.init_params(PLAN.shape, 3, CPU))
    weights = fp8func.tree.leaves(params)
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0.01)
    for starts, rate, actual in zip(trainer.starts, schedule(PLAN).tolist(), losses, strict=True):
        loss = textbook_loss(params, text.windows(trainer.text.train, starts, PLAN.context).T, PLAN.shape)
        assert actual == pytest.approx(loss.item(), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    for weight, mean in zip(weights, trainer.means, strict=True):
        assert error(mean, optimizer.state[weight]["exp_avg"]) < 1e-3


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_tracks_high_precision(name, device):
    baseline, float8 = (finish(Trainer(PLAN, recipe, some_text(device))) for recipe in (None, RECIPES[name]))
    assert float8.losses != baseline.losses
    assert float8.losses == pytest.approx(baseline.losses, rel=0.03)
    assert float8.validation_loss == pytest.approx(baseline.validation_loss, rel=0.03)
    assert baseline.miss_rate is None
    assert (float8.miss_rate is not None) == (name in ("delayed", "classic"))


def test_a_step_keeps_its_buffers_and_reset_forgets_earlier_runs():
    used, fresh = (Trainer(PLAN, RECIPES["delayed"], some_text()) for _ in range(2))

    def buffers(trainer):
        held = [trainer.params, trainer.state, trainer.means, trainer.squares, trainer.adam_steps]
        return [*held, trainer.starts, trainer.position, trainer.losses, trainer.misses]

    before = [leaf.data_ptr() for leaf in fp8func.tree.leaves(buffers(used))]
    used.warm_up()
    assert finish(used, seed=1).losses != finish(fresh, seed=2).losses
    finish(used, seed=2)
    assert_identical(buffers(used), buffers(fresh))
    assert [leaf.data_ptr() for leaf in fp8func.tree.leaves(buffers(used))] == before
    assert used.misses[1] == (PLAN.steps - 1) * 3 * 4 * PLAN.shape.layers


@pytest.mark.parametrize("name", [None, *RECIPES])
def test_a_bfloat16_step_reads_nothing_back_to_the_host(name, monkeypatch):
    class NoReadBack(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in func.tags, func
            return func(*args, **(kwargs or {}))

    expected = finish(Trainer(PLAN, None, some_text())).losses
    monkeypatch.setattr(loop, "compute_dtype", lambda device: torch.bfloat16)
    trainer = Trainer(PLAN, RECIPES.get(name), some_text())
    trainer.reset(0)
    with NoReadBack():
        trainer.advance(PLAN.steps)
    assert trainer.result().losses == pytest.approx(expected, rel=0.03)


def test_the_miss_rate_counts_casts_that_had_a_prediction():
    trainer = Trainer(PLAN, RECIPES["delayed"], some_text())
    trainer.reset(0)
    trainer.advance(2)
    next(iter(named_states(trainer.state, "").values())).weight.scale.fill_(2.0**-60)
    before = trainer.misses.clone()
    trainer.advance(1)
    casts = 3 * 4 * PLAN.shape.layers
    assert before[1] == casts and (trainer.misses - before).tolist() == [1, casts]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, *RECIPES])
def test_a_graph_replays_the_eager_run(name):
    eager, graphed = (Trainer(PLAN, RECIPES.get(name), some_text("cuda")) for _ in range(2))
    graphed.capture()
    for seed in (1, 2):
        assert finish(graphed, seed).losses == pytest.approx(finish(eager, seed).losses, rel=5e-3)
        assert graphed.misses[1] == eager.misses[1]


def test_the_usual_experts_equal_a_loop():
    leaves, index, g = layer("cpu")
    usual = differentiate(lambda x, *rest: model.sorted_experts(x, index, *rest), g, *leaves)
    torch.testing.assert_close(usual, differentiate(lambda *own: looped_experts(*own, index), g, *leaves))


def test_float8_experts_track_high_precision(device):
    plan = Plan(model.Shape(width=64, hidden=96, layers=1, experts=4), 16, 4, 6, 3e-3)
    trainers = [Trainer(plan, recipe, some_text(device)) for recipe in (None, RECIPES["delayed"])]
    for trainer in trainers if device == "cuda" else ():
        trainer.capture()
    exact, float8 = map(finish, trainers)
    assert exact.losses[-1] < exact.losses[0] - 0.3
    assert float8.losses == pytest.approx(exact.losses, rel=0.02)
    assert float8.losses != exact.losses
    assert trainers[1].state[0]["mlp"][0].grad_output.initialized
