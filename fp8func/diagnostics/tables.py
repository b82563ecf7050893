"""Tables as text and as HTML, and those of a report."""

import html
import itertools
from typing import NamedTuple

from fp8func.diagnostics.names import shown
from fp8func.diagnostics.rows import MAX_ERROR, Row, by_layer, largest_error
from fp8func.recipe import GEMMS, OPERANDS

_LEGEND = (
    "Worst first. cost: the estimated rise in loss from this layer alone. error: the largest relative error of "
    f"its three GEMMs, starred above {MAX_ERROR:g}. large: enough work in this batch to gain speed."
)
# Colours are translucent or the notebook's own, so that they suit dark themes too.
_STYLE = """<style>
.fp8func .scroll {max-height: 30em; overflow: auto; margin: .5em 0; width: fit-content; max-width: 100%}
.fp8func table {border-collapse: separate; border-spacing: 0; margin: 0; table-layout: auto;
  font-size: 12px; font-variant-numeric: tabular-nums}
.fp8func th, .fp8func td {padding: 2px 8px; text-align: right; white-space: nowrap}
.fp8func thead {position: sticky; top: 0; background: var(--jp-layout-color0, var(--vscode-editor-background, Canvas))}
.fp8func th[colspan] {text-align: center}
.fp8func thead tr:last-child th {border-bottom: 1px solid #888}
.fp8func tr > :first-child, .fp8func .prose tr > :last-child {text-align: left}
.fp8func tbody tr:nth-child(odd) {background: #8881}
.fp8func .edge {border-left: 1px solid #8886}
.fp8func .over {background: #e6550d55}
.fp8func summary {cursor: pointer}
</style>"""


class Table(NamedTuple):
    columns: list[tuple[str, str]]  # each column's group and title
    lines: list[list[str]]
    prose: bool = False  # whether the last column is aligned left

    def groups(self) -> list[tuple[str, range]]:
        """Each group of neighbouring columns, with their indices."""
        groups = []
        for group, run in itertools.groupby(range(len(self.columns)), lambda i: self.columns[i][0]):
            places = list(run)
            groups.append((group, range(places[0], places[-1] + 1)))
        return groups


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else "0" if value == 0 else format(value, form)


def _error(value: float | None) -> str:
    return ("" if value is None or value <= MAX_ERROR else "*") + _number(value, ".3f")


def _share(value: float | None) -> str:
    return "<0.01%" if value and value < 1e-4 else _number(value, ".2%")


def _summary(rows: list[Row], labels: list[str]) -> Table:
    lines = []
    for label in labels:
        own = [row for row in rows if row["recipe"] == label]
        cost = sum(row["loss_cost"] or 0.0 for row in own)
        within = sum(largest_error(row) <= MAX_ERROR for row in own)
        lines.append([label, _number(cost, ".1e"), f"{within} of {len(own)}", shown(own[0]["layer"])])
    titles = ("recipe", "total cost", f"layers within {MAX_ERROR:g}", "worst layer")
    return Table([("", title) for title in titles], lines)


def _overview(rows: list[Row], labels: list[str]) -> Table:
    lines = []
    for layer, own in by_layer(rows).items():
        any_row = own[labels[0]]
        shape = "{tokens} x {in_features} x {out_features}".format_map(any_row)
        lines.append([shown(layer), shape, "yes" if any_row["large_enough"] else "no"])
        for label in labels:
            lines[-1] += [_number(own[label]["loss_cost"], ".1e"), _error(largest_error(own[label]))]
    columns = [("", title) for title in ("layer", "tokens x in x out", "large")]
    return Table(columns + list(itertools.product(labels, ("cost", "error"))), lines)


def _details(rows: list[Row], label: str) -> Table:
    lines = []
    for row in (row for row in rows if row["recipe"] == label):
        lines.append([shown(row["layer"]), *(_error(row[f"{gemm}_error"]) for gemm in GEMMS)])
        for name in OPERANDS:
            shares = _share(row[f"{name}_underflow"]), _share(row[f"{name}_saturation"])
            lines[-1] += [_number(row[f"{name}_amax"], ".3g"), *shares, _error(row[f"{name}_cast_error"])]
    columns = [("", "layer"), *(("GEMM error", gemm) for gemm in GEMMS)]
    return Table(columns + list(itertools.product(OPERANDS, ("amax", "underflow", "saturation", "error"))), lines)


def table_text(table: Table) -> str:
    lines = [[title for _, title in table.columns], *table.lines]
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    heading = ""
    for group, places in table.groups():
        widths[places[0]] += max(0, len(group) + 2 - sum(widths[i] for i in places))
        heading += group.rjust(sum(widths[i] for i in places))
    if table.prose:
        lines = [[*line[:-1], f"  {line[-1]}".rstrip()] for line in lines]
        widths[-1] = 0
    body = [line[0].ljust(widths[0]) + "".join(map(str.rjust, line[1:], widths[1:])) for line in lines]
    return "\n".join([heading, *body] if heading.strip() else body)


def as_text(rows: list[Row], labels: list[str], skipped: dict[str, str]) -> str:
    notes = [_LEGEND, *(f"Not measured: {shown(name)}: {reason}" for name, reason in skipped.items())]
    return "\n\n".join([table_text(_summary(rows, labels)), table_text(_overview(rows, labels)), "\n".join(notes)])


def table_html(table: Table) -> str:
    groups = table.groups()
    edges = {places[0] for _, places in groups[1:]}

    def line(tag: str, cells: list[str]) -> str:
        parts = []
        for i, cell in enumerate(cells):
            classes = " ".join(["edge"] * (i in edges) + ["over"] * (i > 0 and cell.startswith("*")))
            opening = f'{tag} class="{classes}"' if classes else tag
            parts.append(f"<{opening}>{html.escape(cell)}</{tag}>")
        return f"<tr>{''.join(parts)}</tr>\n"

    spans = "".join(f'<th colspan="{len(places)}">{html.escape(group)}</th>' for group, places in groups)
    head = (f"<tr>{spans}</tr>" if edges else "") + line("th", [title for _, title in table.columns])
    body = "".join(line("td", cells) for cells in table.lines)
    return (
        f'<div class="scroll{" prose" * table.prose}"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'
    )


def as_html(rows: list[Row], labels: list[str], skipped: dict[str, str]) -> str:
    folded = {f"{label}: each GEMM and operand": table_html(_details(rows, label)) for label in labels}
    if skipped:
        items = (html.escape(f"{shown(name)}: {reason}") for name, reason in skipped.items())
        folded[f"Not measured: {len(skipped)}"] = f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"
    parts = [table_html(_summary(rows, labels)), f"<p>{_LEGEND}</p>", table_html(_overview(rows, labels))]
    parts += [f"<details><summary>{html.escape(title)}</summary>{body}</details>" for title, body in folded.items()]
    return page(*parts)


def page(*parts: str) -> str:
    # The last two classes keep MathJax from reading dollar signs in names as formulas.
    return f'{_STYLE}<div class="fp8func tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
