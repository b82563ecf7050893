"""Producers, by the names that specs give them. `base.Producer` says what one is."""

from fp8func.ops.casts.producers import activated, centred, clamped, gathered, layer_norm, plain, rms_norm, softmax
from fp8func.ops.spec import CastSpec, layout
from fp8func.recipe import TENSOR
from fp8func.tracing import Buffer

PRODUCERS = {
    "plain": plain.PLAIN,
    **rms_norm.PRODUCERS,
    **layer_norm.PRODUCERS,
    **activated.PRODUCERS,
    **clamped.PRODUCERS,
    "gathered": gathered.GATHERED,
    "centred": centred.CENTRED,
    "softmax": softmax.GRADIENT,
}


def activation_producer(merged: bool, gate_last: bool, limit: float | None) -> str:
    """The name of the producer for an MLP's activation. The arguments are those of its `Call`."""
    if not merged:
        return "activated"
    if limit is not None:
        return "clamped"
    return "flipped" if gate_last else "merged"


def buffers_for(spec: CastSpec, shape: tuple[int, ...], history_len: int) -> dict[str, Buffer]:
    """All the buffers of a cast whose source has this shape."""
    producer = PRODUCERS[spec.producer]
    part_width = shape[-1] // producer.reads
    buffers = layout((*shape[:-1], part_width * producer.writes), history_len, spec)
    if producer.sums is not None:
        buffers["sums"] = producer.sums.layout(shape)
    if spec.hidden and spec.rule.block != TENSOR:  # the activation is cast by the gradient's rule
        hidden = layout((*shape[:-1], part_width), 0, CastSpec(spec.rule, columns=True))
        buffers["byproduct"], buffers["byproduct_scale"] = hidden["data_t"], hidden["scale_t"]
    elif (byproduct := producer.byproduct(shape, spec)) is not None:
        buffers["byproduct"] = byproduct
    return buffers
