"""The public names and signatures are a promise, and docs/api.md is where they are pinned.

An edit to that page may add a name or an optional argument. Anything else breaks users' programs.
"""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fp8func
from fp8func.cli.main import main

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
PINNED = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", PAGE, re.MULTILINE))
METHODS = {
    "Recipe": ["delayed", "dynamic", "rowwise", "blockwise", "mxfp8"],
    "QuantizedTensor": ["dequantize"],
    "diagnostics.Report": ["filter_fn", "plot"],
}
PARTS = ("distributed", "diagnostics", "hf")
# Users receive these and never build them.
OPAQUE = {"GEMM_OPS", "QuantizedWeight", "diagnostics.Report", "tree"}


def public():
    names = [name for name in fp8func.__all__ if name not in PARTS]
    names += [f"{part}.{name}" for part in PARTS for name in getattr(fp8func, part).__all__]
    return names + [f"{owner}.{method}" for owner, methods in METHODS.items() for method in methods]


def signature(name):
    if name in OPAQUE:
        return ""
    value = fp8func
    for part in name.split("."):
        value = getattr(value, part)
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])).replace("'", '"')


def test_names_and_signatures():
    assert {name: signature(name) for name in public()} == PINNED


def test_fields():
    def fields(cls):
        return [field.name for field in dataclasses.fields(cls)]

    assert fields(fp8func.LinearState) == ["input", "weight", "grad_output", "recipe"]
    assert fields(fp8func.ScaleState) == ["amax_history", "scale", "initialized"]


FLAGS = {
    "train": "recipe text plot seed device width hidden experts layers context batch steps lr",
    "quality": "recipes seeds json no-graph device width hidden experts layers context batch steps lr",
    "bench": "json plot profile only skip warm lap rounds device tiny",
    "check": "device recipes dtypes",
}


def test_command_flags(capsys):
    for command, flags in FLAGS.items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(re.findall(r"--([a-z][\w-]*)", capsys.readouterr().out)) >= set(flags.split())


PROGRAM = """
import sys, torch, torch._dynamo
owner, _, name = sys.argv[1].rpartition(".")
delattr(eval(owner), name)
import fp8func
layer = fp8func.Linear(16, 16, recipe=fp8func.Recipe(emulate=True))
layer(torch.ones(2, 16)).sum().backward()
try:
    eval(sys.argv[2])
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("torch._foreach_copy_", "fp8func.update_model(layer)"),
        ("torch._C._DisableFuncTorch", "fp8func.remat(torch.sin)(torch.ones(1))"),
    ],
)
def test_a_private_name_that_disappears_breaks_only_its_feature(name, feature):
    message = subprocess.check_output([sys.executable, "-c", PROGRAM, name, feature], text=True)
    assert f"needs {name}" in message and "upgrade fp8func" in message


def test_no_private_name_is_reached_for_on_import():
    """Every `torch._name` goes through `compat.private`."""
    sources = [path.read_text(encoding="utf-8") for path in Path(fp8func.__file__).parent.rglob("*.py")]
    assert not [
        line for text in sources for line in text.splitlines() if re.search(r"(?<![\w.])torch\.(\w+\.)*_[A-Za-z]", line)
    ]
