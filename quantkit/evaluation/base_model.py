"""The model that a baseline's KL is measured from: finding it again, and knowing it when found."""

import math
from pathlib import Path

import numpy as np
import xxhash

from quantkit.errors import QuantkitError
from quantkit.evaluation import statistics
from quantkit.evaluation.baseline import Base, find_file, name_file
from quantkit.evaluation.comparable import not_comparable
from quantkit.evaluation.scorer import Scores
from quantkit.models.model import Model

_SLICE = 1 << 22  # numbers that are widened at a time
_DRIFT = 0.02  # in its loss, which is far more than other kernels explain


def find_base(old: Base, path: Path) -> tuple[str, str | None]:
    """The name and revision of the base of the baseline at `path`."""
    if old.revision:
        return old.name, old.revision
    if not (folder := find_file(old.name, path)).exists():
        cause = f"the baseline's base model is not at {folder}"
        raise QuantkitError(f"Not comparable: {cause}. Give its place as --base.")
    return str(folder), None


def weights_digest(model: Model) -> str:
    """Of the values alone, so that other shards, names or a wider dtype leave it the same."""
    files, digests = model.files, set()
    for stored in {key for name, _ in model.shapes() for key in model.checkpoint.holders(name)}:
        digest = xxhash.xxh3_128()
        for part in files.read(stored).flatten().split(_SLICE):
            digest.update(part.float().numpy().tobytes())
        digests.add(digest.digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def describe_base(model: Model, digest: str, scores: Scores, path: Path) -> Base:
    source = model.source
    perplexity = statistics.perplexity(scores.base_losses, scores.tokens)[0]
    if not math.isfinite(perplexity):
        raise QuantkitError(
            f"The base {source.name} has losses that are not finite. Download it again."
        )
    with np.errstate(invalid="ignore"):
        deviation = float(np.concatenate([np.asarray(x) for x in scores.divergences]).std())
    return Base.model_construct(  # unchecked, since a broken model's KL may be NaN
        name=source.name if source.revision else name_file(source.name, path),
        revision=source.revision,
        weights_xxh3=digest,
        perplexity=round(perplexity, 3),
        kl_deviation=round(deviation, 6),
    )


def require_weights(old: Base, digest: str, name: str) -> None:
    if digest != old.weights_xxh3:
        cause = f"the base {name} has other weights than the baseline's base, {old.name}"
        raise not_comparable(cause, "Give that model as --base")


def require_predictions(old: Base, new: Base) -> None:
    if abs(math.log(new.perplexity / old.perplexity)) > _DRIFT:
        cause = (
            f"the base has a perplexity of {new.perplexity:.3f}, where it had {old.perplexity:.3f} "
            "with the same weights, so its config or the code that runs it has changed"
        )
        raise not_comparable(cause, "Restore that")
