"""What each rank would hold and send, from a model's config alone."""

from quantkit.formats.weight import Scheme
from quantkit.kernels.served import keeps_float_head
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.models.weights import int8_scheme
from quantkit.runtime.parallel.layout import UNCUT, Layout, Slices

_FLOAT = 4  # bytes, of an activation that travels
_GROUP = 4  # bytes, of a scale and its zero point


def _bytes(layer: Projection, scheme: Scheme | None, float_bytes: int) -> int:
    if scheme is None:
        return layer.outputs * layer.inputs * float_bytes
    groups = -(-layer.inputs // (scheme.group_size or layer.inputs))
    return layer.outputs * (layer.inputs * scheme.bits // 8 + groups * _GROUP)


def estimate_rank(model: Model, layout: Layout, rank: int) -> dict[str, int]:
    """A row of `inspect`'s table of ranks, under its JSON keys."""
    spec, tp, float_bytes = model.spec, layout.tp, model.spec.dtype.itemsize

    def scheme_of(layer: Projection) -> Scheme | None:
        return model.checkpoint.stated_scheme(layer.name.removeprefix(UNCUT))

    slices = Slices(spec, layout, rank, scheme_of)
    weights = sum(
        _bytes(layer, slices.by_module[layer.name].regrouped(scheme_of(layer)), float_bytes)
        for sublayer in slices.sublayers
        for layer in sublayer.projections
    )
    if slices.has_head:
        head = slices.head.projection
        floats = keeps_float_head(model) or not model.quantization.has_codes
        rounded = None if floats else int8_scheme(head.inputs)
        weights += _bytes(head, scheme_of(head) or rounded, float_bytes)
    tables = slices.embedding.tables[spec.tied :] if slices.embedding else ()  # or else the head's
    layers = [table.projection for table in tables]
    if own := slices.per_layer:
        layers += [own.projection, *(table.projection for table in own.tables)]
    weights += sum(_bytes(layer, scheme_of(layer), float_bytes) for layer in layers)

    row, sums = spec.width * _FLOAT, (len(slices.sublayers) + 1) * (tp > 1)
    summed = 1 + sum(sublayer.block.partial_sums for sublayer in slices.sublayers)
    sent = summed * 2 * row * (tp - 1) // tp  # as a ring does it, with or without sp
    if not slices.has_head or (slices.embedding and slices.stage):
        sent += row // tp
    if slices.has_head:  # rank 0 hands out the hidden state, and gets logits back
        sent += len(slices.tokens) * _FLOAT if rank else row * (tp - 1)
    attentions = [each for sub in slices.sublayers for each in sub.block.attentions]
    stateful = [each for sub in slices.sublayers for each in sub.block.stateful]
    return {
        "rank": rank,
        "stage": slices.stage,
        "first_layer": slices.sublayers[0].layer,
        "last_layer": slices.sublayers[-1].layer,
        "heads": max((each.heads for each in attentions), default=0),
        "kv_heads": max((each.kv_heads for each in attentions), default=0),
        "weight_bytes": weights,
        "kv_bytes_per_token": sum(2 * each.kv_width for each in attentions),  # in 16 bits
        "state_bytes_per_sequence": sum(each.state_bytes for each in stateful),
        "collectives_per_step": sums * (1 + layout.sp),
        "traffic_bytes_per_step": sent,  # for each sequence that the step decodes
    }
