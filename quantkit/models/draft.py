"""Draft heads, and draft models cut to a draft vocabulary, as models that any back end opens.

A head reads a token with the target's hidden state one position earlier, as `Backend.forward`
returns it. EAGLE has one head, which attends to earlier rows, and whose own hidden state stands in
for the target's in its next step. Medusa has a head for each place ahead.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.coding import INDICES, PLAIN
from quantkit.formats.compressed import Quantization
from quantkit.formats.files import check_version, read_json, write_json
from quantkit.formats.foreign import DRAFT_CONFIG
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.formats.zero_tail import check_tail
from quantkit.models.draft_spec import METHODS, HeadShape, draft_vocabulary_site, head_specs
from quantkit.models.identity import ancestor
from quantkit.models.layers import Projection
from quantkit.models.model import DerivedModel, Model
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear, int8_scheme, round_to_int8
from quantkit.phrases import name_some

FORMAT_VERSION = 1
CONFIG, WEIGHTS = DRAFT_CONFIG, "draft.safetensors"
_TOKENS = "shortlist"  # the stored name of the draft vocabulary


def head_rows(model: Model, tokens: Tensor) -> Tensor:
    """The rows of a model's output layer that score `tokens`."""
    if model.spec.tied:  # a packed table decodes only these
        return model.table(model.spec.embedding.tokens)[tokens.cpu()]
    return model.linear(model.spec.head.projection).matrix[tokens]


class DraftModel(DerivedModel):
    """Logit i is that of `tokens[i]`. What is not among its `own` tensors is read from `base`.

    Its own linear layers and its output layer are rounded to int8, whatever `base` is: an error
    costs only a rejected draft token.
    """

    def __init__(
        self, base: Model, spec: ModelSpec, tokens: Tensor, own: Mapping[str, Tensor]
    ) -> None:
        super().__init__(base, spec)
        self.tokens, self._own = tokens, own
        if own:
            self.quantization = Quantization({})

    def tensor(self, name: str) -> Tensor:
        return self._own[name] if name in self._own else self.base.tensor(name)

    def _is_own(self, projection: Projection) -> bool:
        return bool(self._own) and projection.name not in self.checkpoint.tables

    def scheme(self, projection: Projection) -> Scheme | None:
        if self._is_own(projection) or projection == self.spec.head.projection:
            return int8_scheme(projection.inputs)
        return self.base.scheme(projection)

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        if projection == self.spec.head.projection:
            weight = head_rows(self.base, self.tokens)
        elif self._is_own(projection):
            weight = self._own[f"{projection.name}.weight"]
        else:
            return self.base.linear(projection, device)
        bias = self._own[f"{projection.name}.bias"].to(device).float() if projection.bias else None
        return Linear(round_to_int8(weight.to(device)), bias)


def with_draft_vocabulary(model: Model, tokens: Tensor) -> DraftModel:
    """`model` with logits for `tokens` alone."""
    head = replace(model.spec.head, site=draft_vocabulary_site(model.spec.width, len(tokens)))
    return DraftModel(model, replace(model.spec, head=head), tokens, {})


@dataclass(frozen=True)
class DraftHeads:
    method: str
    tokens: Tensor  # the draft vocabulary, in ascending order
    models: tuple[DraftModel, ...]


def holds_heads(folder: str | Path) -> bool:
    try:
        return any((Path(folder).expanduser() / name).exists() for name in (CONFIG, WEIGHTS))
    except (OSError, RuntimeError):  # not a path that we can open
        return False


def _identity(model: Model) -> dict[str, Any]:
    """The same for a model and its quantized checkpoints."""
    spec, signs = model.spec, ancestor(model)["embedding_signs"]
    sizes = {"width": spec.width, "vocabulary": spec.vocabulary}
    return {"family": spec.family, **sizes, "embedding_signs": signs}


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
    check_tail(files.entries)
    for name, entry in files.entries.items():
        if entry.dtype not in (INDICES if name == _TOKENS else PLAIN):
            raise _damaged(folder, f"{name} is stored as {entry.dtype}")
    tensors = {name: files.read(name) for name in files.entries}
    tokens = tensors.pop(_TOKENS, torch.empty(0)).long().flatten()
    known = len(tokens) and tokens[0] >= 0 and tokens[-1] < target.spec.vocabulary
    if not (known and (tokens.diff() > 0).all()):
        raise _damaged(folder, "their draft vocabulary is not a sorted set of the model's tokens")
    specs = head_specs(target.spec, shape, len(tokens))
    shapes = {name: size for spec in specs for name, size in spec.stored_shapes().items()}
    for name, size in shapes.items():
        if name not in tensors or tensors[name].shape != size:
            raise _damaged(folder, f"{WEIGHTS} has no {name} of the shape {list(size)}")
        if not tensors[name].float().isfinite().all():
            raise _damaged(folder, f"{name} holds NaN or infinity")
    if others := [name for name in tensors if name not in shapes]:
        raise _damaged(folder, f"{WEIGHTS} holds {name_some(others)}, which {CONFIG} does not")
    models = tuple(DraftModel(target, spec, tokens, tensors) for spec in specs)
    return DraftHeads(shape.method, tokens, models)


def _damaged(folder: Path, fault: str) -> QuantkitError:
    return QuantkitError(
        f"The draft heads in {folder} are damaged: {fault}. Copy or train them again."
    )
