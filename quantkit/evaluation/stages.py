"""A large checkpoint in pipeline stages, so that its report need not hold all of it in memory."""

from dataclasses import replace

from quantkit.models.model import DerivedModel, Model
from quantkit.runtime.parallel.layout import Layout, Slices, divide_stages
from quantkit.runtime.parallel.shard import ShardModel

STAGE_BYTES = 3_000_000_000  # about the most of a checkpoint's layers that is loaded at a time


def in_stages(model: Model) -> list[Model]:
    """The first reads tokens, and each of the others the hidden states of the one before it."""
    if model.is_general:  # whose back end keeps to a budget instead
        return [model]
    spec = model.spec
    bits = sum(
        p.inputs * p.outputs * (each.bits if (each := model.scheme(p)) else 8 * spec.dtype.itemsize)
        for p in spec.site_projections
    )
    layout = Layout(pp=min(-(-bits // (8 * STAGE_BYTES)), spec.depth))
    if layout.pp == 1:
        return [model]
    # With the head, since a tied embedding is read from it.
    first = replace(spec, sublayers=spec.sublayers[: divide_stages(spec, layout.pp)[0].stop])
    ranks = (layout.ranks(stage).start for stage in range(1, layout.pp))
    later = (ShardModel(model, Slices(spec, layout, rank, model.scheme), None) for rank in ranks)
    return [DerivedModel(model, first), *later]
