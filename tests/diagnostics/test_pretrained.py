"""The figures in docs/quality.md. Run with `-m slow -s` to see them."""

from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F

import fp8func
from fp8func.diagnostics import diagnose

NAME = "distilbert/distilgpt2"


def spearman(a, b):
    return torch.corrcoef(torch.stack([a, b]).argsort().argsort().double())[0, 1].item()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_the_ranking_agrees_with_converting_one_layer_at_a_time(recipe, device):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).to(device).eval()
    text = " ".join(topics["execmodel"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    seen, held_out = tokens[0, :1024].view(2, 4, 128).to(device)
    report = diagnose(model, lambda m: m(seen, labels=seen).loss, recipes=[recipe])

    @torch.no_grad()
    def predict():
        return model(held_out).logits.log_softmax(-1).flatten(0, 1)

    def divergence(filter_fn):
        fp8func.convert(model, recipe, filter_fn=filter_fn)
        rounded = predict()
        fp8func.revert(model)
        return F.kl_div(rounded, exact, log_target=True, reduction="batchmean").item()

    def only(*names):
        return lambda module, name: name in names

    exact, names = predict(), [row["layer"] for row in report.rows]
    estimated = torch.tensor([row["loss_cost"] for row in report.rows])
    measured = torch.tensor([divergence(only(name)) for name in names])
    for row, value in zip(report.rows, measured, strict=True):
        errors = [f"{row[f'{gemm}_error']:.3f}" for gemm in ("output", "grad_input", "grad_weight")]
        print(f"{row['layer']:30} estimate {row['loss_cost']:.5f}  KL {value:.5f}  GEMM errors", *errors)
    filters = {"every layer": None, "max_cost=0.005": report.filter_fn(recipe, max_cost=0.005)}
    filters |= {f"all but the costliest {count}": only(*names[count:]) for count in (1, 3)}
    results = {title: divergence(filter_fn) for title, filter_fn in filters.items()}
    for title, keep in filters.items():
        print(f"{title}: {sum(not keep or keep(None, n) for n in names)} layers, KL {results[title]:.4f}")
    print(f"{recipe}: Spearman {spearman(estimated, measured):.2f}, total estimate {estimated.sum():.4f}")

    assert spearman(estimated, measured) > 0.8
    assert measured.argmax() == 0
    assert (estimated / measured).log2().abs().max() < 2
    assert results["all but the costliest 3"] < 0.6 * results["every layer"]
    assert results["max_cost=0.005"] < 0.8 * results["every layer"]
