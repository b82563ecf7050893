import io
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import fp8func
from fp8func import Recipe
from fp8func.diagnostics import diagnose, plot_history

ODD_NAME = r"_<b>a&b</b>$\frac$"


class Branches(nn.ModuleDict):
    """Three equal layers. The odd one's input has a huge feature that its weight ignores."""

    def __init__(self):
        super().__init__({name: nn.Linear(32, 32) for name in ("first", ODD_NAME, "last")})
        self[ODD_NAME].weight.data[:, 0] = 0

    def forward(self, x):
        spiked = torch.cat([torch.full_like(x[:, :1], 1e7), x[:, 1:]], 1)
        return self["first"](x) + self[ODD_NAME](spiked) + self["last"](x)


def run(model):
    return (model(torch.randn(64, 32)) - torch.randn(64, 32)).square().mean()


@pytest.fixture
def report():
    return diagnose(Branches(), run)


def test_the_damaged_layer_comes_first_and_stays_unconverted(report):
    costs = [row["loss_cost"] for row in report.rows]
    assert costs == sorted(costs, reverse=True) and report.rows[0]["layer"] == ODD_NAME
    model = fp8func.convert(Branches(), filter_fn=report.filter_fn())
    assert set(fp8func.get_state(model)) == {"first", "last"}
    assert report.filter_fn(max_error=2)(None, ODD_NAME)


def test_the_filter_judges_the_backward_gemms_of_the_recipe_named():
    exact, forward = Recipe(high_precision=("output", "grad_input", "grad_weight")), Recipe(high_precision=("output",))
    report = diagnose(Branches(), run, recipes={"exact": exact, "mine": forward, "default": "delayed"})
    recipes = ("exact", exact, "mine", forward, "delayed", None)
    kept = [report.filter_fn(recipe, max_error=0.01)(None, "first") for recipe in recipes]
    assert kept == [True, True, False, False, False, False]
    with pytest.raises(ValueError, match=r"no rows for Recipe.rowwise\(\), only for exact, mine"):
        report.filter_fn("rowwise")
    with pytest.raises(ValueError, match="max_error"):
        report.filter_fn(max_error=float("nan"))


def test_the_filter_leaves_out_costly_and_small_layers():
    model = nn.Sequential(nn.Linear(16, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 16))
    report = diagnose(model, lambda m: m(torch.randn(4096, 16)).square().mean(), recipes=["delayed"])

    def kept(**options):
        return {name for name in "012" if report.filter_fn(**options)(None, name)}

    worst, second, _ = report.rows
    assert kept() == kept(max_cost=worst["loss_cost"]) == set("012")
    assert kept(max_cost=second["loss_cost"]) == set("012") - {worst["layer"]}
    assert kept(large_only=True) == {"1"} and kept(max_cost=0, large_only=True) == set()
    with pytest.raises(ValueError, match="max_cost must be a number"):
        kept(max_cost=-1)
    with pytest.raises(TypeError, match="large_only"):
        kept(large_only=2048)


def test_rows_suit_pandas(report):
    frame = pytest.importorskip("pandas").DataFrame(report.rows)
    assert frame.shape == (12, 22)
    assert frame.pivot(index="layer", columns="recipe", values="loss_cost").notna().all(axis=None)


def test_text_has_one_aligned_line_for_each_layer(report):
    lines = str(report).split("\n\n")[1].splitlines()
    assert len(lines) == 5 and len(set(map(len, lines))) == 1
    assert lines[2].startswith(ODD_NAME) and f"{report.rows[0]['loss_cost']:.1e}" in lines[2]
    assert "*" in lines[2] and "*" not in lines[3]


def test_names_stay_text_in_html():
    model = Branches()
    model["<i>unused"] = nn.Linear(1, 1)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(diagnose(model, run, recipes={"<u>mine": "delayed"})._repr_html_())
    assert "table" in tags and not tags & {"b", "i", "u"}
    assert texts.count(ODD_NAME) == 3 and "<u>mine" in texts


def test_the_plot_shows_the_rows_in_the_models_order(report):
    figure = report.plot()
    figure.savefig(io.BytesIO(), dpi=30)  # fails if a name is read as a formula
    costs = {row["layer"]: row["loss_cost"] for row in report.rows if row["recipe"] == "delayed"}
    assert list(figure.axes[0].lines[0].get_ydata()) == [costs[name] for name in ("first", ODD_NAME, "last")]
    assert "a&b" in figure.axes[1].get_yticklabels()[0].get_text()


def test_a_report_without_any_error_still_plots():
    report = diagnose(Branches(), run, recipes=Recipe(high_precision=("output", "grad_input", "grad_weight")))
    image = io.BytesIO()
    report.plot().savefig(image, dpi=30)
    assert image.getvalue().startswith(b"\x89PNG")


def history(amaxes, device="cpu"):
    states = [fp8func.init_state(device=device)]
    for amax in amaxes:
        ones = torch.ones(2, 2, device=device)
        states.append(fp8func.update_state(fp8func.linear(amax * ones, ones, states[-1])[1]))
    return states[1:]


def test_history_puts_each_amax_beside_the_ceiling_predicted_for_it(device):
    figure = plot_history({ODD_NAME: state} for state in history([7, 7, 448, 7], device))
    figure.savefig(io.BytesIO(), dpi=30)
    amax, ceiling = (list(line.get_ydata()) for line in figure.axes[0].lines)
    assert amax == [7, 7, 448, 7] and ceiling[1:] == [14, 14, 896]
    assert figure.axes[2].get_title() == "grad_output: nothing recorded"


def test_the_history_of_many_layers_is_an_image():
    figure = plot_history([{f"h.{i}": state for i in range(200)} for state in history([7, 7, 448])])
    assert figure.axes[0].images[0].get_array().tolist() == [[0, 0, 6]] * 200
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [f"h.{i}" for i in range(0, 200, 17)]


def test_histories_that_cannot_be_drawn_are_refused():
    state = fp8func.init_state()
    for states, kind, message in (
        (state, TypeError, "list of states"),
        ([], ValueError, "at least one"),
        ([{"a": state}, {"b": state}], ValueError, "same layers"),
        ([fp8func.init_state("dynamic")], ValueError, "only Delayed"),
        ([fp8func.tree.map(lambda t: t[None], state)], ValueError, "stacked"),
    ):
        with pytest.raises(kind, match=message):
            plot_history(states)


def test_importing_the_package_leaves_matplotlib_alone():
    code = "import sys, fp8func; fp8func.diagnostics.diagnose; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
