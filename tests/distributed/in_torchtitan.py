"""torchtitan's trainer with the manual's example. `test_torchtitan.py` launches each case by itself."""

import importlib
import warnings
from unittest import mock

import torch

import fp8func
from fp8func import compat
from fp8func.distributed import tensors
from tests.distributed.launch import case
from tests.fusion.models import stages
from tests.helpers import assert_identical, error


def _titan():
    return importlib.import_module("tests.distributed.titan")


def plain(**options):
    return _titan().train(_titan().config_for(**options))


def by_example(change=lambda config: None, **options):
    config = _titan().manual["in_float8"](_titan().config_for(**options), min_width=0)
    change(config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(fp8func.(convert|prepare)|float8 layers did not run|float8 gather)")
        return _titan().train(config)


def prepared_last(recipe=None, **options):
    """After torchtitan has wrapped and sharded everything, and so with gathers in bfloat16."""
    return _titan().train(_titan().config_for(**options), lambda model: fp8func.prepare(model, recipe, min_width=0))


def assert_near(ours, theirs, bound, router=None):
    """A router's gradient is a difference of the experts' outputs, which magnifies their rounding."""
    assert ours.losses[-1] < ours.losses[0] - 0.1
    assert error(torch.tensor(ours.losses), torch.tensor(theirs.losses)) < 2e-3
    for name, grad in theirs.grads.items():
        found = error(ours.grads[name], grad)
        assert found < (router if router and "router" in name else bound), (name, found)


def rows_of(trainer, part):
    rows = [row for row in fp8func.diagnostics.describe(trainer.model_parts[0]).rows if part in row["name"]]
    assert rows
    return rows


TP, EP = {"tensor_parallel_degree": 2}, {"model": "moe", "expert_parallel_degree": 2}


@case(
    fsdp={"calls": {"norm+silu", "1"}},
    apart={"calls": {"norm+silu", "3", "1"}, "model": "llama with separate q, k and v"},
    tp={"calls": {"silu", "1"}, **TP},
    dtensor={"calls": {"1"}, "spmd_backend": "partial_dtensor", **TP},
    ep={"calls": {"1"}, **EP},
    ep_tp={"calls": {"1"}, **EP, **TP},
)
def titan_trains(device, calls, **options):
    """Near bfloat16's run, and the same bits whether the model is prepared before torchtitan wraps it or after."""
    with stages() as counts:
        ours = by_example(**options)
    assert set(counts) == calls
    reference = plain(**options)
    assert_near(ours, reference, 0.2, router=0.3)
    assert all(row["float8"] != ("router" in row["name"]) for row in rows_of(ours, "layers"))
    assert all(state.input.initialized for state in fp8func.get_state(ours.model_parts[0]).values())
    for row in rows_of(ours, "layers"):
        assert row["gather"] == ("high precision" if ".moe." in row["name"] else "float8")
    late = prepared_last(**options)
    assert ours.losses == late.losses
    assert_identical(ours.grads, late.grads)
    if "expert_parallel_degree" in options:  # without float8's noise, the experts must be torchtitan's own function
        exact = fp8func.Recipe(high_precision=("output", "grad_input", "grad_weight"))
        assert_near(prepared_last(exact, **options), reference, 0.03)
        experts = ours.model_parts[0].layers["0"].moe.routed_experts.inner_experts
        assert [isinstance(child, fp8func.GroupedLinear) for child in experts.children()] == [True] * 3
        assert type(fp8func.revert(experts)).__name__ == "GroupedExperts" and not list(experts.children())


class Products(compat.DispatchMode):
    """It sees only what a checkpoint inside it does not take from its cache."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in fp8func.GEMM_OPS
        return func(*args, **kwargs or {})


@case()
def titan_saves_our_gemms(device):
    """With the example's policy a step has as many float8 GEMMs as with no checkpoint; with torchtitan's, more."""

    def run(policy):
        with Products() as products:
            trainer = by_example(lambda config: setattr(config, "activation_checkpoint", policy), steps=1)
        return products.count, trainer.grads

    manual = _titan().manual
    (saved, grads), (least, expected) = run(manual["SaveFloat8"].Config()), run(None)
    most, _ = run(manual["SelectiveAC"].Config())
    assert 0 < saved == least < most, (saved, least, most)
    assert_identical(list(grads.values()), list(expected.values()))


@case(fsdp={}, tp=TP)
def titan_compiles(device, **options):
    def compile_blocks(config):
        config.compile.enable, config.compile.components, config.compile.backend = True, ["model"], "aot_eager"

    compiled = by_example(compile_blocks, **options)
    assert_near(compiled, by_example(**options), 0.05)
    assert all(row["fused"] for row in rows_of(compiled, "feed_forward"))


@case()
def titan_precomputes(device):
    """As the manual says, with one all-reduce for all the scales."""

    def with_precompute(config):
        def parallelize(model, **settings):
            fp8func.distributed.float8_all_gather(fp8func.prepare(model, min_width=0).layers, precompute=True)
            return own(model, **settings)

        config.model_spec.parallelize_fn = parallelize
        config.model_spec.post_optimizer_build_fn = lambda optimizers, parts, sizes: fp8func.update_after_step(
            parts[0], optimizers, group=sizes.world_mesh
        )

    own = _titan().config_for().model_spec.parallelize_fn
    with mock.patch.object(tensors, "agree", side_effect=tensors.agree) as agree:
        by_example(with_precompute, steps=1, **TP)
        first_step = agree.call_count
        precomputed = by_example(with_precompute, **TP)
    assert agree.call_count == 2 * first_step > 0
    assert_near(precomputed, by_example(**TP), 1e-6)


@case()
def titan_resumes(device):
    def with_checkpoints(config, load=-1):
        config.checkpoint.enable, config.checkpoint.interval, config.checkpoint.load_step = True, 2, load

    whole, resumed = by_example(with_checkpoints), by_example(lambda config: with_checkpoints(config, 2))
    assert resumed.losses == [whole.losses[2]]
