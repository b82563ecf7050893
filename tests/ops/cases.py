"""Every kind of cast that ships, for the tests that compile, interpret and run the kernels."""

import itertools

import torch
import torch.nn.functional as F

from fp8func import ops, scaling, tracing, tree
from fp8func.ops import Amaxes, CastCall, CastSpec, Extent, Float8, Product, Scales, Source, activations
from fp8func.ops.casts import gated, launches, reference
from fp8func.ops.casts.producers import norm
from fp8func.ops.spec import round_up
from fp8func.recipe import ROW, Rule
from tests.helpers import assert_identical, error

GUARDED = Rule("delayed", "e4m3", margin=1, power_of_two=True, guard=True)
GRADIENT = GUARDED._replace(format="e5m2")
DYNAMIC = Rule("dynamic", "e4m3")
GIVEN = Rule("given", "e4m3")
ROWWISE = Rule("dynamic", "e4m3", ROW, power_of_two=True)
LINES, SQUARES = Rule("dynamic", "e4m3", (1, 128)), Rule("dynamic", "e4m3", (128, 128))
MICRO = Rule("dynamic", "e4m3", (1, 32), power_of_two=True)

SPECS = {
    "guarded": CastSpec(GUARDED, True, True, "state"),
    "guarded-rows": CastSpec(GUARDED, True, False, "amax"),
    "guarded-columns": CastSpec(GRADIENT, False, True, "probe"),
    "gradient": CastSpec(GRADIENT, True, True, "probes"),
    "classic": CastSpec(Rule("delayed", "e4m3"), True, True, "state"),
    "dynamic": CastSpec(DYNAMIC, True, True),
    "measure": CastSpec(DYNAMIC, report="amax"),
    "static": CastSpec(Rule("static", "e5m2", amax=3.3), True, True),
    "given": CastSpec(GIVEN, False, True),
    "rowwise": CastSpec(ROWWISE, True, True),
    "rowwise-rows": CastSpec(ROWWISE, True, False),
    "rowwise-columns": CastSpec(ROWWISE, False, True),
    "lines": CastSpec(LINES, True, True),
    "lines-rows": CastSpec(LINES, True, False),
    "lines-columns": CastSpec(LINES, False, True),
    "mx": CastSpec(MICRO, True, True),
    "mx-rows": CastSpec(MICRO, True, False),
    "mx-columns": CastSpec(MICRO, False, True),
    "squares": CastSpec(SQUARES, True, True),
    "squares-columns": CastSpec(SQUARES, False, True),
}
SPECS |= {
    f"{name}-weight": SPECS[name]._replace(rule=SPECS[name].rule._replace(via_bfloat16=True))
    for name in ("guarded", "guarded-rows", "dynamic", "given", "rowwise", "rowwise-rows", "lines", "squares", "mx")
}
PRODUCERS = {
    "rms_norm": CastSpec(GUARDED, True, False, "state", producer="rms_norm", eps=1e-6),
    "rms_norm-dynamic": CastSpec(DYNAMIC, True, False, producer="rms_norm", eps=1e-6),
    "rms_norm_again": CastSpec(GIVEN, False, True, producer="rms_norm_again"),
    "layer_norm": CastSpec(GUARDED, True, False, "amax", producer="layer_norm", eps=1e-6),
    "layer_norm-dynamic": CastSpec(DYNAMIC, True, False, producer="layer_norm", eps=1e-6),
    "layer_norm-rowwise": CastSpec(ROWWISE, True, False, producer="layer_norm", eps=1e-6),
    "layer_norm-measure": CastSpec(DYNAMIC, producer="layer_norm", eps=1e-6),
    "layer_norm_again": CastSpec(GIVEN, False, True, producer="layer_norm_again"),
    "layer_norm_again-rowwise": CastSpec(ROWWISE, False, True, producer="layer_norm_again"),
    "layer_norm_again-lines": CastSpec(LINES, True, False, producer="layer_norm_again"),
    "swiglu": CastSpec(GUARDED, True, False, "state", producer="merged", activation="silu"),
    "swiglu_grad": CastSpec(GRADIENT, True, False, "probe", producer="merged_grad", activation="silu", hidden="e4m3"),
    "flipped": CastSpec(GUARDED, True, False, "state", producer="flipped", activation="silu"),
    "flipped_grad": CastSpec(GRADIENT, True, False, "probe", producer="flipped_grad", activation="silu", hidden="e4m3"),
    "swiglu_grad-dynamic": CastSpec(DYNAMIC, True, False, producer="merged_grad", activation="silu", hidden="e4m3"),
    "centred": CastSpec(GUARDED, True, True, "amax", producer="centred"),
    "centred-squares": CastSpec(SQUARES, True, True, producer="centred"),
    "softmax": CastSpec(GIVEN._replace(format="e5m2"), True, True, producer="softmax"),
    "softmax-rowwise": CastSpec(ROWWISE, True, True, producer="softmax", eps=1e-4, cap=3.0),
    "softmax-lines": CastSpec(LINES, True, True, producer="softmax"),
    "rms_norm-rowwise": CastSpec(ROWWISE, True, False, producer="rms_norm", eps=1e-6),
    "rms_norm-measure": CastSpec(DYNAMIC, producer="rms_norm", eps=1e-6),
    "rms_norm_again-lines": CastSpec(LINES, False, True, producer="rms_norm_again"),
    "merged-rowwise": CastSpec(ROWWISE, True, False, producer="merged", activation="silu"),
    "up_grad": CastSpec(GRADIENT, True, True, "probes", producer="activated", activation="silu"),
    "gate_grad-rowwise": CastSpec(ROWWISE, True, True, producer="activated_grad", activation="silu"),
    "gate_grad-lines": CastSpec(LINES, True, True, producer="activated_grad", activation="gelu"),
    "gate_grad-mx": CastSpec(MICRO, True, True, producer="activated_grad", activation="silu"),
    "gathered": CastSpec(GRADIENT, True, True, "probes", producer="gathered"),
    "gathered-rowwise": CastSpec(ROWWISE, True, True, producer="gathered"),
    "gathered-lines": CastSpec(LINES, True, True, producer="gathered"),
    "weighted": CastSpec(GIVEN, False, True, producer="merged", activation="silu"),
    "weighted_grad": CastSpec(
        GRADIENT, True, False, "probe", producer="weighted_grad", activation="silu", hidden="e4m3"
    ),
    "ungated": CastSpec(GIVEN, False, True, producer="activated", activation="relu2"),
    "ungated-rowwise": CastSpec(ROWWISE, False, True, producer="activated", activation="relu2"),
    "ungated-lines": CastSpec(LINES, False, True, producer="activated", activation="relu2"),
    "ungated_grad": CastSpec(
        GRADIENT, True, False, "probe", producer="ungated_grad", activation="relu2", hidden="e4m3"
    ),
}
# Both casts of gpt-oss's activation in each recipe. About a tenth of normal values are beyond this limit.
_CLAMPED = CastSpec(GUARDED, True, producer="clamped", activation="quick_gelu", cap=1.6)
PRODUCERS["clamped"] = _CLAMPED._replace(report="amax")
PRODUCERS["clamped-rowwise"], PRODUCERS["clamped-lines"] = (_CLAMPED._replace(rule=rule) for rule in (ROWWISE, LINES))
for name, rule in [("given", GIVEN), ("rowwise", ROWWISE), ("lines", LINES)]:
    PRODUCERS[f"clamped-{name}-columns"] = _CLAMPED._replace(rule=rule, rows=False, columns=True)
for name in activations.NAMES:  # "gelu" stands for those without `up`
    PRODUCERS[name] = CastSpec(GUARDED, True, False, "amax", producer="activated", activation=name)
    PRODUCERS[f"{name}_grad"] = CastSpec(
        GRADIENT, True, True, "probes", producer="activated_grad", activation=name, hidden="e4m3"
    )
# Each cast of a grad_output, as it also sums the columns for a bias's gradient.
_GRAD_OUTPUTS = (
    "gradient", "guarded-rows", "guarded-columns", "dynamic", "static", "rowwise", "rowwise-rows", "rowwise-columns",
    "lines", "lines-rows", "lines-columns", "mx", "squares",
)  # fmt: skip
_INNER_GRAD_OUTPUTS = (
    "gelu_grad", "relu_grad", "up_grad", "swiglu_grad", "swiglu_grad-dynamic", "gate_grad-rowwise", "gate_grad-lines",
    "gate_grad-mx",
)  # fmt: skip
SUMMED = {name: SPECS[name]._replace(column_sums="float32") for name in _GRAD_OUTPUTS}
SUMMED_PRODUCERS = {name: PRODUCERS[name]._replace(column_sums="float32") for name in _INNER_GRAD_OUTPUTS}
# How the predicted scale relates to the right one; 0 is a fresh state.
PREDICTIONS = {"hit": 2.0, "would clip": 2.0**-4, "would underflow": 2.0**12, "fresh": 0.0}
JUNK = (torch.nan, torch.inf, -torch.inf, -3.0, 0.0, 1e-42, 3e38)


def junk_arguments(x, spec):
    """Arguments with each kind of junk in the history and the scale, under each kind of flag."""
    for junk, flag in itertools.product(JUNK, (0, 1, 254)):
        source, scales, earlier = arguments(x, spec)
        for leaf in (scales.history, scales.scale):
            leaf.fill_(junk)
        scales.initialized.view(torch.uint8).fill_(flag)
        yield source, scales, earlier


def arguments(x, spec, prediction=2.0):
    """Arguments around `x`, with a predicted scale of `prediction` times the right one."""
    batch, (rows, columns), options = x.shape[:-2], x.shape[-2:], {"device": x.device}
    source, scales, earlier = {}, {}, Amaxes()
    if spec.rule.kind in ("delayed", "given"):
        right = scaling.scale_of(scaling.block_amax(x, (0, 0)), spec.rule)
        scales["scale"] = right.clamp(2.0**-120, 2.0**110) * prediction
    if spec.rule.kind == "delayed":
        scales["initialized"] = torch.full(batch, prediction > 0, **options)
    if spec.report == "state":
        scales["history"] = torch.rand(*batch, 300, **options)
    if spec.report == "probes":
        earlier = Amaxes(*torch.rand(2, *batch, **options))
    if "norm" in spec.producer:
        source["gain"] = torch.randn(columns, dtype=x.dtype, **options)
    if spec.producer.startswith("layer_norm"):
        source["shift"] = torch.randn(columns, dtype=x.dtype, **options)
    if spec.producer.endswith("_again"):
        source["moments"] = torch.rand(rows, 1 + ("shift" in source), **options)
    is_ungated_expert = spec.producer == "activated" and not spec.rows
    if spec.producer.startswith("activated") and spec.activation != "gelu" and not is_ungated_expert:
        source["up"] = torch.randn_like(x)
    if spec.producer.endswith("_grad"):
        source["grad"] = torch.randn(rows, columns // (1 + (spec.producer[0] in "mwfc")), dtype=x.dtype, **options)
    is_cast_again = is_ungated_expert or (spec.producer in ("merged", "clamped") and spec.columns)
    if is_cast_again or spec.producer in ("weighted_grad", "ungated_grad", "clamped_grad"):
        source["weight"] = torch.rand(rows, **options)
    if spec.producer == "gathered":
        source["picks"] = torch.randint(-1, rows, (384,), dtype=torch.int32, **options)
        source["weight"] = None if spec.rule.block == (1, 0) else 0.5 ** torch.randint(4, (384,), **options)
    if spec.hidden:
        source["hidden_scale"] = torch.tensor(2.0**-5, **options)
    if spec.producer == "centred":
        source["centre"] = torch.randn(columns, **options)
    if spec.producer == "softmax":
        source["target"] = torch.randint(-5, columns + 5, (rows,), dtype=torch.int32, **options)
        source["lse"], source["weight"] = x.float().logsumexp(1), torch.randn(rows, **options)
    return Source(x, **source), Scales(**scales), earlier


def gated_calls(x, activation="silu", hidden="e4m3", predictions=(2.0, 2.0), sums=("", "")):
    """The casts of a gate's gradient and of up's, whose states and weights' amaxes differ."""
    spec = PRODUCERS["silu_grad"]._replace(hidden=hidden)
    source, *state = arguments(x, spec, predictions[0])
    gate = CastCall(spec._replace(activation=activation, column_sums=sums[0]), source, *state)
    up_state = arguments(4 * x, PRODUCERS["up_grad"], predictions[1])[1:]
    up_spec = PRODUCERS["up_grad"]._replace(activation=activation, column_sums=sums[1])
    return gate, CastCall(up_spec, Source(x, up=source.grad), *up_state)


# The casts that a stage's passes join: weights and an input; or grad_outputs and the casts that are made again.
JOINED = {
    "forward": ("guarded-rows-weight", "guarded-rows-weight", "guarded-rows"),
    "forward of one layer": ("guarded-rows-weight", "guarded"),
    "backward": ("gradient", "gradient-added", "given-weight", "given"),
}


def joined_calls(name, matrices, predictions=(2.0, 2.0**-4, 0.0)):
    """By default one's prediction hits, one's would clip, and one has none."""
    calls = []
    for kind, x, prediction in zip(JOINED[name], itertools.cycle(matrices), itertools.cycle(predictions)):
        spec = SPECS[kind.removesuffix("-added")]
        source, scales, earlier = arguments(x, spec, 0.5 if spec.rule.kind == "given" else prediction)
        if kind.endswith("-added"):
            spec, earlier = spec._replace(report="added"), earlier._replace(probes=torch.rand(3, 1024, device=x.device))
        calls.append(CastCall(spec, source, scales, earlier))
    return calls


@tracing.planned
def cast_all(specs, matrices):
    return [launches.cast(spec, *own) for spec, own in zip(specs, matrices, strict=True)]


def joined_and_by_reference(calls):
    """Each with what it has added to the probes."""
    specs, matrices = tuple(call.spec for call in calls), [call[1:] for call in calls]
    copies = tree.map(lambda leaf: leaf.to("cpu", copy=True), matrices)
    got = cast_all(specs, matrices), [call.earlier for call in calls]
    plan = tracing.find((cast_all.__wrapped__, specs), (matrices,))[0]
    assert "joint_first_pass" in plan.source and " first_pass(" not in plan.source and " guard(" not in plan.source
    expected = [reference.cast(spec, *own) for spec, own in zip(specs, copies, strict=True)]
    return on_cpu(got), (expected, [own[2] for own in copies])


def like_products(form, tokens, dtype, device, features=(400, 48, 144), width=272):
    """One of the three GEMMs of layers on one input, with scales that differ."""

    def operand(rows, depth, kind=torch.float8_e4m3fn):
        data = torch.zeros(round_up(rows, 16), round_up(depth, 16))
        data[:rows, :depth] = torch.randn(rows, depth)
        return Float8(data.to(device, kind), 2.0 ** torch.randint(-6, 0, (), device=device))

    if form == "output":
        x, biased = operand(tokens, width), dtype != torch.float32
        biases = [torch.randn(n).to(device, dtype) if biased and i else None for i, n in enumerate(features)]
        return [
            Product(x, operand(n, width), Extent(tokens, n, width), bias)
            for n, bias in zip(features, biases, strict=True)
        ]
    if form == "grad_input":
        return [
            Product(operand(tokens, n, torch.float8_e5m2), operand(width, n), Extent(tokens, width, n))
            for n in features
        ]
    x, totals = (
        operand(width, tokens),
        [torch.randn(n, width).to(device, dtype) if i else None for i, n in enumerate(features)],
    )
    return [
        Product(operand(n, tokens, torch.float8_e5m2), x, Extent(n, width, tokens), None, total)
        for n, total in zip(features, totals, strict=True)
    ]


def one_by_one(spec, products, is_summed):
    outs = []
    for product in products:
        addend = outs.pop() if is_summed and outs else None if product.addend is None else product.addend.clone()
        outs.append(ops.matmul(spec, *product._replace(addend=addend)))
    return outs


# Each norm, with the parameters that it has.
NORMS = ["rms gain", "rms", "layer gain shift", "layer gain", "layer shift", "layer"]


def torch_norm(kind, x, gain, shift, eps):
    if kind.startswith("layer"):
        return F.layer_norm(x, x.shape[-1:], gain, shift, eps)
    return F.rms_norm(x, x.shape[-1:], gain, eps)


def norm_source(kind, rows, columns, dtype, gain_dtype, device):
    """The rows' means differ, and are not small."""
    x = torch.randn(rows, columns, device=device) * 3 + torch.randn(rows, 1, device=device) * 3
    names = kind.split()[1:]
    return Source(x.to(dtype), **{name: torch.randn(columns, dtype=gain_dtype, device=device) for name in names})


def assert_norm_cast(kind, source):
    """The cast is torch's norm in float8; and the cast that is made again from its moments has the same bytes."""
    name = kind.split()[0] + "_norm"
    exact = [None if tensor is None else tensor.double().cpu() for tensor in (source.x, source.gain, source.shift)]
    normed = torch_norm(kind, *exact, 0.1).to(source.x.dtype)
    rows, columns = normed.shape
    for prediction in PREDICTIONS.values():
        scales = arguments(normed.to(source.x.device), SPECS["guarded-rows"], prediction)[1]
        first = launches.cast(PRODUCERS[name]._replace(eps=0.1, report="amax"), source, scales, Amaxes())
        given = source._replace(moments=first["byproduct"]), Scales(None, first["scale"]), Amaxes()
        assert_identical(launches.cast(PRODUCERS[name + "_again"], *given)["data_t"], first["data"].T)
        expected = (normed.float() / first["scale"].cpu()).to(torch.float8_e4m3fn).float()
        data = first["data"].cpu().float()
        # A sum's last bit may move the odd value by one float8 step.
        assert (data[:rows, :columns] != expected).float().mean() < 1e-3
        assert error(data[:rows, :columns], expected) < 1e-2
        assert not (data[rows:].any() or data[:, columns:].any())


def norm_case(kind, rows, columns, dtype, gain_dtype, device, grad_dtype=None):
    """What a norm's backward pass is given, and autograd's gradients for that in float64."""
    source = norm_source(kind, rows, columns, dtype, gain_dtype, device)
    grad = (torch.randn(rows, columns, device=device) * 3 + 1).to(grad_dtype or dtype)
    exact = [None if each is None else each.double().requires_grad_() for each in (source.x, source.gain, source.shift)]
    torch_norm(kind, *exact, 0.1).backward(grad.double())
    x = source.x.double()
    if kind.startswith("layer"):
        moments = torch.stack([(x.var(1, correction=0) + 0.1).rsqrt(), x.mean(1)], 1)
    else:
        moments = (x.square().mean(1, keepdim=True) + 0.1).rsqrt()
    return source._replace(moments=moments.float(), grad=grad), [None if each is None else each.grad for each in exact]


def assert_norm_gradients(source, expected, least_error):
    inputs = source.x, source.gain, source.shift
    for got, like, wanted in zip(norm.gradients_by_kernel(None, source), inputs, expected, strict=True):
        if like is None:
            assert got is None
        else:
            assert got.dtype == like.dtype
            assert error(got, wanted) < max(least_error, torch.finfo(got.dtype).eps)


def assert_column_sums(spec, x, tolerance=0.0):
    """Whether or not the guard casts again, the sums are the reference's, and all else is as it is without them."""
    for prediction in (2.0, 2.0**-4, 0.0) if spec.rule.kind == "delayed" else [2.0]:
        args = arguments(x, spec, prediction)
        got, expected = by_kernel(spec, args), by_reference(spec, args)["column_sums"]
        if x.is_cuda:  # the order of its programs must not matter
            assert_identical(by_kernel(spec, args), got)
        sums = got.pop("column_sums")
        assert sums.dtype == expected.dtype and error(sums, expected) <= tolerance
        assert_identical(got, by_kernel(spec._replace(column_sums=""), args))


def assert_gated_sums(x, sums, tolerance):
    for predictions in [(64.0, 2.0**-4), (0.0, 64.0)]:
        calls = gated_calls(x, "relu2", predictions=predictions, sums=sums)
        for got, call in zip(by_gated_kernel(*calls), calls, strict=True):
            if call.spec.column_sums:
                assert error(got.pop("column_sums"), by_reference(call.spec, call[1:])["column_sums"]) <= tolerance
            assert_identical(got, by_kernel(call.spec._replace(column_sums=""), call[1:]))


def assert_joined_sums(matrices):
    """As those of q, k and v are. The matrices hold small integers, whose sums are exact in any order."""
    calls = joined_calls("backward", matrices)
    calls[:2] = [call._replace(spec=call.spec._replace(column_sums="float32")) for call in calls[:2]]
    assert_identical(*joined_and_by_reference(calls))


def on_cpu(tensors):
    return tree.map(torch.Tensor.cpu, tensors)


def by_kernel(spec, args):
    return on_cpu(launches.cast(spec, *args))


def by_gated_kernel(gate, up):
    return on_cpu(gated.cast_gated((gate.spec, up.spec), gate[1:], up[1:]))


def by_reference(spec, args):
    return reference.cast(spec, *on_cpu(args))
