"""Producers, by the names that specs give them. `base.Producer` says what one is."""

from fp8func.ops.casts.producers import activated, centred, clamped, gathered, layer_norm, plain, rms_norm, softmax
from fp8func.ops.spec import CastSpec, layout
from fp8func.recipe import TENSOR
from fp8func.tracing import Buffer

PRODUCERS = {
    "plain": plain.PLAIN,
    **rms_norm.PRODUCERS,
    **layer_norm.PRODUCERS,
    "activated": activated.FORWARD,
    "activated_grad": activated.BACKWARD,
    "merged": activated.MERGED,
    "merged_grad": activated.MERGED_BACKWARD,
    "flipped": activated.FLIPPED,
    "flipped_grad": activated.FLIPPED_BACKWARD,
    "weighted_grad": activated.WEIGHTED_BACKWARD,
    "weighted_blocks_grad": activated.WEIGHTED_BLOCKS_BACKWARD,
    "ungated_grad": activated.UNGATED_BACKWARD,
    "clamped": clamped.FORWARD,
    "clamped_grad": clamped.BACKWARD,
    "gathered": gathered.GATHERED,
    "centred": centred.CENTRED,
    "softmax": softmax.GRADIENT,
}


def buffers_for(spec: CastSpec, shape: tuple[int, ...], history_len: int) -> dict[str, Buffer]:
    """All the buffers of a cast whose source has this shape."""
    producer = PRODUCERS[spec.producer]
    buffers = layout((*shape[:-1], shape[-1] // producer.reads * producer.writes), history_len, spec)
    buffers |= {"sums": producer.sums[1](shape)} if producer.sums else {}
    if spec.hidden and spec.rule.block != TENSOR:  # the activation is cast by the gradient's rule
        hidden = layout((*shape[:-1], shape[-1] // producer.reads), 0, CastSpec(spec.rule, columns=True))
        return buffers | {"byproduct": hidden["data_t"], "byproduct_scale": hidden["scale_t"]}
    return buffers if (byproduct := producer.byproduct(shape, spec)) is None else buffers | {"byproduct": byproduct}
