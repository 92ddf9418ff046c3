"""Draft heads, and with_draft_vocabulary draft models, as ordinary models that any back end opens.

A head reads a token with the target's hidden state one position earlier, as `Backend.forward`
returns it. EAGLE has one head, which attends to earlier rows, and whose own hidden state stands in
for the target's in its next step. Medusa has a head for each place ahead.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.compressed import Quantization
from quantkit.formats.files import check_version, read_json, write_json
from quantkit.formats.source import DRAFT_CONFIG
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.models.heads import METHODS, HeadShape, head_specs, stored_shapes, with_shortlist
from quantkit.models.model import Model, Part
from quantkit.models.spec import ModelSpec, Projection
from quantkit.models.weights import Linear, int8_scheme, round_to_int8

FORMAT_VERSION = 1
CONFIG, WEIGHTS = DRAFT_CONFIG, "draft.safetensors"
_TOKENS = "shortlist"


def head_rows(model: Model, tokens: Tensor) -> Tensor:
    """The rows of a model's output layer that score `tokens`."""
    layer = model.linear(model.spec.head.projection)
    return (layer.weight if isinstance(layer.weight, Tensor) else layer.dense)[tokens]


class DraftModel(Model):
    """Logit i is that of `tokens[i]`. What is not among its `own` tensors is read from `base`.

    Its own linear layers and the shortlist are rounded to int8, whatever `base` is: an error in a
    draft costs only a guess.
    """

    def __init__(
        self, base: Model, spec: ModelSpec, tokens: Tensor, own: Mapping[str, Tensor]
    ) -> None:
        self.source, self.spec, self.tokens = base.source, spec, tokens
        self.quantization = Quantization() if own else base.quantization
        self._base, self._own = base, own

    @property
    def parts(self) -> tuple[Part, ...]:
        return (
            (*super().parts, self.spec.input_projection)
            if self.spec.input_projection
            else super().parts
        )

    @property
    def files(self) -> TensorFiles:
        return self._base.files

    def tensor(self, name: str) -> Tensor:
        return self._own[name] if name in self._own else self._base.tensor(name)

    def stored_name(self, name: str) -> str:
        return self._base.stored_name(name)

    def scheme(self, projection: Projection) -> Scheme | None:
        if self._own or projection == self.spec.head.projection:
            return int8_scheme(projection.inputs)
        return self._base.scheme(projection)

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        if projection == self.spec.head.projection:
            weight = head_rows(self._base, self.tokens)
        elif self._own:
            weight = self._own[f"{projection.name}.weight"]
        else:
            return self._base.linear(projection, device)
        bias = self._own[f"{projection.name}.bias"].to(device).float() if projection.bias else None
        return Linear(round_to_int8(weight.to(device)), bias)


def with_draft_vocabulary(model: Model, tokens: Tensor) -> DraftModel:
    """`model` with logits for `tokens` alone."""
    head = with_shortlist(model.spec.head, len(tokens))
    return DraftModel(model, replace(model.spec, head=head), tokens, {})


@dataclass(frozen=True)
class DraftHeads:
    method: str
    tokens: Tensor  # the shortlist, in ascending order
    models: tuple[DraftModel, ...]


def holds_heads(folder: str | Path) -> bool:
    try:
        return any((Path(folder).expanduser() / name).exists() for name in (CONFIG, WEIGHTS))
    except (OSError, RuntimeError):  # not a path that we can open
        return False


def _identity(model: Model) -> dict[str, Any]:
    """The same for a model and its quantized checkpoints, which all keep its embedding table."""
    spec = model.spec
    table = model.tensor(spec.embedding.tokens.tensor_name)
    signs = table[:: max(1, len(table) // 128)].signbit()  # they survive a change of dtype
    digest = hashlib.sha256(signs.numpy().tobytes()).hexdigest()
    sizes = {"width": spec.width, "vocabulary": spec.vocabulary}
    return {"family": spec.family, **sizes, "embedding_signs": digest}


def save_heads(
    folder: Path,
    target: Model,
    shape: HeadShape,
    tokens: Tensor,
    tensors: Mapping[str, Tensor],
    training: Mapping[str, Any] | None = None,
) -> None:
    """`training` is a record for people, which nothing reads back."""
    source = target.source
    stored = {name: each.detach().to("cpu", torch.bfloat16) for name, each in tensors.items()}
    stored = {name: each.contiguous() for name, each in stored.items()}
    # `save_file` would leave it readable by its owner alone.
    (folder / WEIGHTS).write_bytes(save(stored | {_TOKENS: tokens.to("cpu", torch.int32)}))
    name = source.name if source.revision else source.folder.resolve().name
    model = {"name": name, "revision": source.revision, **_identity(target)}
    config = {"format_version": FORMAT_VERSION, **asdict(shape), "model": model}
    write_json(folder / CONFIG, config | {"training": training})


def open_heads(folder: str | Path, target: Model) -> DraftHeads:
    """Check the heads in `folder` against `target`, without loading the rest of its weights."""
    folder = Path(folder).expanduser()
    config = read_json(folder / CONFIG)
    check_version(folder / CONFIG, config, FORMAT_VERSION)
    shape, made_for = HeadShape.read(config), config.get("model")
    if shape is None or not isinstance(made_for, dict):
        raise _damaged(folder, f"{CONFIG} does not describe {' or '.join(METHODS)} heads")
    if any(made_for.get(key) != value for key, value in _identity(target).items()):
        raise QuantkitError(
            f"The draft heads in {folder} are for {made_for.get('name')}, and "
            f"{target.source.name} is another model. Run `quantkit train-draft` on it."
        )
    if not (folder / WEIGHTS).is_file():
        raise _damaged(folder, f"there is no {WEIGHTS}")
    files = TensorFiles([folder / WEIGHTS])
    tensors = {name: files.read(name) for name in files.entries}
    tokens = tensors.pop(_TOKENS, torch.empty(0)).long().flatten()
    known = len(tokens) and tokens[0] >= 0 and tokens[-1] < target.spec.vocabulary
    if not (known and (tokens.diff() > 0).all()):
        raise _damaged(folder, "their shortlist is not a sorted set of the model's tokens")
    specs = head_specs(target.spec, shape, len(tokens))
    for name, size in (item for spec in specs for item in stored_shapes(spec).items()):
        if name not in tensors or tensors[name].shape != size:
            raise _damaged(folder, f"{WEIGHTS} has no {name} of the shape {list(size)}")
        if not tensors[name].float().isfinite().all():
            raise _damaged(folder, f"{name} holds NaN or infinity")
    models = tuple(DraftModel(target, spec, tokens, tensors) for spec in specs)
    return DraftHeads(shape.method, tokens, models)


def _damaged(folder: Path, fault: str) -> QuantkitError:
    return QuantkitError(
        f"The draft heads in {folder} are damaged: {fault}. Copy or train them again."
    )
