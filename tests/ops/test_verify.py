"""The first-use checks. A GPU passes for an sm_89; a CPU for one whose kernels are the reference."""

import re
from unittest import mock

import pytest
import torch

import fp8func
from fp8func import compat, tracing
from fp8func.cli.main import main
from fp8func.ops import support, verify
from fp8func.ops.casts import checks, launches, reference
from fp8func.ops.casts import operators as cast_operators
from fp8func.ops.gemm import cublaslt, grouped_kernel, scaled
from tests.functional.layer import Calls, assert_ordinary_error, operands, run_backward
from tests.helpers import assert_identical
from tests.ops.cases import PRODUCERS, SPECS, SUMMED, SUMMED_PRODUCERS, arguments
from tests.ops.faked import forget, nvidia, pretending


def scaled_mm(a, b, a_scale, b_scale, bias, _, dtype, fast):
    return ((a.float() * a_scale) @ (b.float() * b_scale) + (0 if bias is None else bias)).to(dtype)


@pytest.fixture
def untested(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(cast_operators, "has_kernel", lambda x, spec: False)
        monkeypatch.setattr(cublaslt, "takes", lambda *_: False)
        monkeypatch.setattr(compat, "scaled_mm", scaled_mm)
    with pretending(nvidia(8, 9), device):
        yield


def step(device, recipe, dtype=torch.bfloat16, **options):
    x, w, g = operands(device, dtype=dtype, **options)
    results = run_backward(x, w, g, fp8func.init_state(recipe, device=device))[0]
    assert_ordinary_error(results, x, w, g)


def spoil(monkeypatch, owner, name, change):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: change(real(*args)))


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_each_kind_is_checked_once_whatever_its_sizes(device, untested, recipe):
    with mock.patch.object(verify, "_fault", wraps=verify._fault) as fault:
        step(device, recipe)
        count = fault.call_count
        step(device, recipe, shape=(80, 96, 32))
        assert fault.call_count == count == len(verify.outcomes)
        step(device, recipe, torch.float16)
    assert fault.call_count == 2 * count and not any(verify.outcomes.values())
    on_gpu = {"cast", "joint cast", "GEMMs", "summed GEMMs"} if recipe == "delayed" else {"cast", "GEMM"}
    assert {key[0] for key in verify.outcomes} == (on_gpu if device == "cuda" else {"GEMM"})


def test_a_tested_gpu_and_the_cpu_check_nothing(device):
    forget()
    step(device, "delayed")
    found = support.hardware(torch.device(device))
    tested = (found.capability, found.torch, found.triton_release) == ((9, 0), (2, 11), (3, 6))
    assert bool(verify.outcomes) == (device == "cuda" and not tested)
    with pretending(nvidia(9, 0, cuda=(12, 8))):
        assert support.is_untested(torch.device("cpu"))


def test_a_gemm_that_writes_the_wrong_format_raises_every_time(device, untested, monkeypatch):
    """As torch's rowwise GEMM did: bfloat16's bits in a float16 tensor."""
    spoil(monkeypatch, compat, "scaled_mm", lambda out: out.bfloat16().view(out.dtype))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"sm_89.*rowwise recipe in float16 is wrong.*rowwise\(emulate=True\)"):
            step(device, "rowwise", torch.float16)
    step(device, "rowwise")
    step(device, fp8func.Recipe.rowwise(emulate=True), torch.float16)


def test_a_gemm_that_is_refused_names_a_way_on(device, untested, monkeypatch):
    monkeypatch.setattr(compat, "scaled_mm", mock.Mock(side_effect=RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")))
    with pytest.raises(RuntimeError, match=r"in bfloat16 fails with .*NOT_SUPPORTED.*python -m fp8func check"):
        step(device, "rowwise")


def test_a_check_leaves_no_trace(device, untested):
    def run():
        torch.manual_seed(0)
        x, w, _ = operands(device)
        with Calls() as calls, torch.autocast(device, torch.bfloat16):
            y = fp8func.linear(x, w, fp8func.init_state(device=device))[0]
        return (y, torch.rand(3)), calls.names

    first, second = run(), run()
    assert verify.outcomes and first[1] == second[1]
    assert_identical(first[0], second[0])


CASTS = SPECS | PRODUCERS | {f"{name}-summed": spec for name, spec in (SUMMED | SUMMED_PRODUCERS).items()}


@pytest.mark.parametrize("name", CASTS)
def test_a_casts_check_sees_a_fault_in_any_buffer(name):
    spec = CASTS[name]
    args = arguments(torch.randn(4, 32), spec)

    def check(spoiled):
        def run(*args):
            out = reference.cast(*args)
            if spoiled:
                out[spoiled] = out[spoiled].contiguous()
                out[spoiled].view(-1)[::4] = 0
            return out

        verify.outcomes.clear()
        checks.check_cast(run, spec, *args)

    with pretending(nvidia(8, 9)):
        check(None)
        for buffer in set(reference.cast(spec, *args)) - {"seen"}:
            with pytest.raises(verify.KernelError, match=r"the cast of .* in float32 is wrong"):
                check(buffer)


@pytest.mark.gpu
def test_planted_faults_in_the_kernels():
    x, w, _ = operands("cuda", dtype=torch.bfloat16)
    state, offsets = fp8func.init_state(device="cuda"), torch.tensor([32], dtype=torch.int32, device="cuda")
    with pretending(nvidia(8, 9), "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launches, "ceil_div", lambda size, tile: size // tile)  # the ragged tiles are left out
        with pytest.raises(RuntimeError, match="cast of the delayed and dynamic recipes in bfloat16 is wrong"):
            fp8func.linear(x, w, state)
    with pretending(nvidia(8, 9), "cuda"), pytest.MonkeyPatch.context() as patch:
        spoil(patch, grouped_kernel, "grouped_matmul", lambda out: out * 1.1)
        with pytest.raises(RuntimeError, match="experts' GEMM of the delayed"):
            fp8func.grouped_linear(x, w[None], offsets, state)


@pytest.mark.gpu
def test_a_first_use_inside_a_capture_is_checked_afterwards():
    x, w, _ = operands("cuda", dtype=torch.bfloat16)
    state, graph = fp8func.init_state(device="cuda"), torch.cuda.CUDAGraph()
    expected = fp8func.linear(x, w, state)[0]
    with pretending(nvidia(8, 9), "cuda"):
        with pytest.warns(UserWarning, match="during a graph capture"), torch.cuda.graph(graph):
            y = fp8func.linear(x, w, state)[0]
        waiting = set(verify.postponed)
        assert waiting and not verify.outcomes
        graph.replay()
        assert_identical(y, expected)
        fp8func.linear(x, w, state)
        assert waiting <= set(verify.outcomes)


@pytest.mark.gpu
def test_compiled_code_is_checked_too():
    x, w, _ = operands("cuda", dtype=torch.bfloat16)
    state = fp8func.init_state(device="cuda")
    with pretending(nvidia(8, 9), "cuda"):
        compiled = torch.compile(lambda x: fp8func.linear(x, w, state)[0], fullgraph=True, mode="reduce-overhead")
        results = [compiled(x).clone() for _ in range(3)]
        assert {key[0] for key in verify.outcomes} == {"cast", "joint cast", "GEMMs"}
        assert_identical(results, [fp8func.linear(x, w, state)[0]] * 3)


def table(output):
    return {
        line.split()[0]: line.split()[1:]
        for line in re.findall(r"^\w+(?: +(?:native|emulated|failed))+$", output, re.M)
    }


@pytest.mark.filterwarnings("error:a layer ran with the state")
def test_the_command_without_a_gpu(capsys):
    assert main(["check", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert table(output) == {name: ["emulated"] * 3 for name in ("delayed", "dynamic", "rowwise", "blockwise", "mxfp8")}
    assert f"torch: {torch.__version__}" in output and "card: cpu" in output


@tracing.step(lambda out: tracing.dense(out.shape, out.dtype))
def doubled(out):
    return out * 2


def test_the_command_fails_on_a_wrong_result(capsys, monkeypatch):
    spoil(monkeypatch, scaled, "product", lambda out: doubled(out) if out.dtype == torch.float16 else out)
    forget()
    assert main(["check", "--device", "cpu", "--recipes", "rowwise"]) == 1
    output = capsys.readouterr().out
    assert table(output) == {"rowwise": ["emulated", "failed", "emulated"]}
    assert "Failed: rowwise, float16, linear: wrong" in output


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "dynamic", "rowwise", "blockwise", "mxfp8"])
def test_the_command_on_a_gpu(recipe, capsys):
    forget()
    status = main(["check", "--recipes", recipe])
    output = capsys.readouterr().out
    assert status == 0, output
    assert table(output) == {recipe: ["emulated" if recipe == "mxfp8" else "native"] * 3}
    assert len(verify.outcomes) > 5
