"""What a model's layers ran as in its last step, and why anything is off. The model does not run here."""

import itertools
import re
from typing import Any

import torch
from torch import nn

from fp8func import compat, scaling
from fp8func.diagnostics import tables
from fp8func.diagnostics.gathers import fsdp_versions, gather_status
from fp8func.diagnostics.names import label_of, shown
from fp8func.diagnostics.rows import Row
from fp8func.fusion.status import Status, float8_layers_of, fusion_status
from fp8func.nn.candidates import candidates, count_weights, is_linear, stacked_experts
from fp8func.nn.experts import Float8Experts
from fp8func.nn.grouped import GroupedLinear
from fp8func.nn.inference import InferenceLayer
from fp8func.ops import probe, support
from fp8func.recipe import resolve

FLAGS = ("float8", "fused", "native")
_OVERDUE = 100  # backward passes without an update, after which a note says so; few runs accumulate for longer


class Description:
    """A model's layers. Prints as a table, and shows as HTML in a notebook."""

    rows: list[Row]
    """One flat dict for each linear layer and module of experts, in the model's order."""
    totals: dict[str, float]
    """The share of those layers' weights that is `float8`, `fused` and `native`."""

    def __init__(self, rows: list[Row]) -> None:
        whole = sum(row["weights"] for row in rows) or 1
        self.rows, self.totals = rows, {flag: sum(r["weights"] for r in rows if r[flag]) / whole for flag in FLAGS}

    def _table(self) -> tables.Table:
        """The table, in which layers share a line if they differ only in the numbers in their names."""
        alike: dict[tuple[str, ...], list[str]] = {}
        extras = ["gather"] if any(row.get("gather") for row in self.rows) else []
        for row in self.rows:
            flags = ["yes" if row[flag] else "no" for flag in FLAGS]
            cells = (row["recipe"] or "-", *flags, *(row[name] or "-" for name in extras), row["note"])
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", row["name"])
            alike.setdefault((pattern, *cells), []).append(row["name"])
        lines = [
            [pattern if len(names) > 1 else shown(names[0]), str(len(names)), *cells]
            for (pattern, *cells), names in alike.items()
        ]
        titles = ("layer", "count", "recipe", *FLAGS, *extras, "note")
        return tables.Table([("", title) for title in titles], lines, prose=True)

    def _summary(self) -> str:
        return "Of these layers' weights: " + ", ".join(f"{share:.1%} {flag}" for flag, share in self.totals.items())

    def __repr__(self) -> str:
        return f"{tables.table_text(self._table())}\n\n{self._summary()}"

    def _repr_html_(self) -> str:
        return tables.page(tables.table_html(self._table()), f"<p>{self._summary()}</p>")


def _state_note(layer: Any) -> str:
    """What is wrong with how a layer's state is updated; "" if nothing is."""
    if layer.fp8_probes is None:
        return ""
    state, probes = layer.fp8_state(), layer.fp8_probes
    operands = [operand for operand in (state.input, state.weight, state.grad_output) if operand is not None]
    if isinstance(layer, InferenceLayer) and not (compat.has_memory(probes.grad) and probes.grad.any()):
        return ""  # a frozen layer may be used only for inference, which needs no update
    if any(operand.scale.is_meta for operand in operands):
        return "has not run in training"
    pending = torch.zeros(1, probe.BUCKETS) if probes.grad is None else probes.grad
    if any(scaling.prediction(operand.scale, operand.initialized) > 0 for operand in operands):
        # Each backward pass adds about one amax to the probes, so their sum over the amax counts the passes.
        passes = int((pending.sum(-1) / probe.decode(pending)).nan_to_num(0.0, 0.0).max())
        problem = f"its state was last updated about {passes} backward passes ago" if passes >= _OVERDUE else ""
    elif pending.any() or any(scaling.sound_amaxes(operand.amax_history[0]) > 0 for operand in operands):
        problem = "its state has never been updated"
    else:
        return "has not run in training"
    if layer.fp8_clock is not None and not layer.fp8_clock.wait:
        return ""  # its steps end by themselves, from the second on
    return problem and f"{problem}: call update_model after each step"


def _why_left_out(module: nn.Module) -> str:
    if reason := vars(module).get("fp8_left_out"):
        return f"prepare left it out: {reason}"
    return "convert left it out" if is_linear(module) else "convert left it out: see experts=True"


def _row(name: str, module: nn.Module, obstacle: str | None, status: Status, fsdp_version: int | None) -> Row:
    fused, fusion_note, is_bypassed = status
    grouped = isinstance(module, Float8Experts | GroupedLinear)
    layers = float8_layers_of(module)
    row: Row = {"name": name, "recipe": None, "float8": False, "fused": fused, "native": False}
    notes = [obstacle or _why_left_out(module)]
    if layers:
        recipe = layers[0].recipe
        device = next(itertools.chain(module.parameters(), module.buffers())).device
        emulated = support.why_emulated(recipe, device, grouped=grouped)
        has_float8 = resolve(recipe.key).has_float8_gemm
        float8 = has_float8 and not is_bypassed
        row |= {"recipe": label_of(recipe), "float8": float8, "native": float8 and not emulated}
        notes = [
            f"emulated: {emulated}" if emulated else "",
            "" if has_float8 else "its recipe has no float8 GEMM",
        ]
        if not emulated and any(parameter.dtype == torch.float32 for parameter in module.parameters()):
            notes.append(support.why_emulated(recipe, device, True, grouped) or "")
        notes += [_state_note(layer) for layer in layers if has_float8]
    notes.append(f"not fused: {fusion_note}" if fusion_note and not fused else fusion_note)
    row["gather"], gather_note = gather_status(layers, fsdp_version)
    if gather_note:
        notes.append(f"gathered in high precision: {gather_note}")
    return row | {"weights": count_weights(module), "note": "; ".join(dict.fromkeys(filter(None, notes)))}


@torch.no_grad()
def describe(model: nn.Module) -> Description:
    """For each linear layer and module of experts: whether it is in float8, fused and native, and if not, why.

    Under FSDP it also tells in which precision each weight is gathered.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> [row["name"] for row in describe(model).rows]
    ['0']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"describe takes a torch.nn.Module, got {type(model).__name__}")
    obstacles = dict.fromkeys(stacked_experts(model), "convert takes only transformers' and torchtitan's experts")
    obstacles |= {module: reason for _, module, reason in candidates(model, experts=True)}  # type: ignore[misc]
    status, versions = fusion_status(model), fsdp_versions(model)
    rows = [
        _row(name, module, obstacles[module], status.get(module, Status(False, "")), versions.get(module))
        for name, module in model.named_modules()
        if module in obstacles
    ]
    if not rows:
        raise ValueError("describe found no nn.Linear, Conv1D or module of experts in this model")
    return Description(rows)
