"""Dividing a model's layers into the stages of a pipeline."""

from itertools import pairwise

from quantkit.errors import QuantkitError
from quantkit.models.spec import Attention, ModelSpec


def divide_stages(spec: ModelSpec, stages: int) -> list[range]:
    """Each stage's part of `spec.sublayers`: whole layers, and at least one.

    The last stage also runs the head, so it gets fewer. The busiest does as little as it can.
    """
    sublayers = spec.sublayers
    starts = [i for i, sublayer in enumerate(sublayers) if isinstance(sublayer.mix, Attention)]
    if stages > len(starts):
        raise QuantkitError(
            f"--pp is {stages}, and the model has {len(starts)} layers. Give at most that."
        )
    layer = spec.site_parameters / len(starts)
    head = spec.width * spec.vocabulary / layer  # its multiplies, in layers
    counts = [1] * stages
    for _ in range(len(starts) - stages):
        counts[min(range(stages), key=lambda i: counts[i] + head * (i == stages - 1))] += 1
    edges = [starts[sum(counts[:i])] for i in range(stages)]
    return [range(*pair) for pair in pairwise([*edges, len(sublayers)])]
