"""The public names and signatures are a promise, and docs/api.md is where they are pinned.

An edit to that page may add a name or an optional argument. Anything else breaks users' programs.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import fp8func
from fp8func.cli.main import main

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
PINNED = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", PAGE, re.MULTILINE))
METHODS = {
    "Recipe": ["delayed", "dynamic", "rowwise", "blockwise"],
    "QuantizedTensor": ["dequantize"],
    "diagnostics.Report": ["filter_fn", "plot"],
}
# Users receive these and never build them.
OPAQUE = {"QuantizedWeight", "diagnostics.Report", "tree"}


def public():
    names = [name for name in fp8func.__all__ if name not in ("distributed", "diagnostics")]
    names += [f"{part}.{name}" for part in ("distributed", "diagnostics") for name in getattr(fp8func, part).__all__]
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
    "train": "recipe text plot seed device width hidden layers context batch steps lr",
    "quality": "recipes seeds json no-graph device width hidden layers context batch steps lr",
    "bench": "json plot profile only skip warm lap rounds device tiny",
}


def test_command_flags(capsys):
    for command, flags in FLAGS.items():
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(re.findall(r"--([a-z][\w-]*)", capsys.readouterr().out)) >= set(flags.split())
