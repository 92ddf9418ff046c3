"""EAGLE-3 heads (Li et al., 2025), as the `speculators` library saves them.

The model's residual streams at three depths are projected to one vector of features. The head is
a decoder layer whose attention reads those features beside the next token's embedding. In its later
steps, its own hidden state stands in for them.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.coding import Shape
from quantkit.formats.compressed import Quantization
from quantkit.formats.source import Source
from quantkit.formats.table import PackedTable
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.description import describe
from quantkit.models.layers import Norm, Projection, Site, Table, Vector
from quantkit.models.model import DerivedModel, Model, checking_config
from quantkit.models.ops import Batch, Ops, T, normalize, project
from quantkit.models.spec import Embedding, Head, ModelSpec, Part, Sublayer
from quantkit.models.weights import Linear, int8_scheme, round_to_int8
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
KIND = "speculators_model_type"
_OWN = "eagle3."  # before the stored names, which could be the model's too
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_READ = ("transformer_layer_config", "draft_vocab_size", "target_hidden_size", KIND, *_SWITCHES)
_TAPS = "eagle_aux_hidden_state_layer_ids"
_FOR_TRAINING = (
    *("architectures", "auto_map", "speculators_config", "speculators_version", "dtype"),
    *("torch_dtype", "transformers_version", "has_no_defaults_at_init", "embed_requires_grad"),
    *("base_model_ep_plan", "tie_word_embeddings"),
)
_UNREAD_TENSORS = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


@dataclass(frozen=True)
class _Features(Head):
    """From the streams side by side. Its `norm` is for all of them, and is used if `normed`."""

    normed: bool = False
    each: tuple[Norm, ...] = ()  # for each stream, after that

    @property
    def norms(self) -> tuple[Norm, ...]:
        return *[self.norm] * self.normed, *self.each

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return tuple(vector for norm in self.norms for vector in norm.vectors)

    def forward(self, ops: Ops[T], x: T) -> T:
        x = normalize(ops, self.norm, x) if self.normed else x
        if self.each:
            parts = zip(self.each, ops.split(x, [x.width for x in self.each]), strict=True)
            x = ops.concat([normalize(ops, *part) for part in parts])
        return project(ops, self.site, x)


@dataclass(frozen=True)
class TappedSpec(ModelSpec):
    """Its hidden states are followed by the head's features."""

    taps: tuple[int, ...]  # the layers whose inputs are read
    features: _Features

    def forward(self, ops: Ops[T], batch: Batch[T]) -> T:
        x, inputs = self.first_states(ops, batch), dict[int, T]()
        self.embed_per_layer(ops, batch)
        for sublayer in self.sublayers:
            inputs.setdefault(sublayer.layer, x)
            x = sublayer.forward(ops, x, batch)
        streams = ops.concat([inputs.get(layer, x) for layer in self.taps])
        return ops.concat([x, self.features.forward(ops, streams)])

    @property
    def parts(self) -> tuple[Part, ...]:
        return *super().parts, self.features


@dataclass(frozen=True)
class _PairedAttention(Sublayer):
    """Its block reads the embedding, by `norm`, beside the features, by `of_features`."""

    of_features: Norm | None = None
    adds_to_normed: bool = False

    @property
    def norms(self) -> tuple[Norm, ...]:
        return *super().norms, *filter(None, [self.of_features])

    def pair(self, ops: Ops[T], embedded: T, features: T, batch: Batch[T]) -> T:
        normed = normalize(ops, self.of_features, features)
        y = self.run_block(ops, ops.concat([normalize(ops, self.norm, embedded), normed]), batch)
        return ops.add(normed if self.adds_to_normed else features, y)


@dataclass(frozen=True)
class _AfterNorm(Head):
    """For hidden states that have been through its norm."""

    def forward(self, ops: Ops[T], x: T) -> T:
        return self.logits(ops, x)


@dataclass(frozen=True)
class Eagle3Spec(ModelSpec):
    takes_hidden_states: ClassVar[bool] = True

    def forward(self, ops: Ops[T], batch: Batch[T]) -> T:
        attention, mlp = self.sublayers
        assert isinstance(attention, _PairedAttention)
        assert batch.hidden_states is not None, "a draft head reads its target's features"
        x = attention.pair(ops, self.embedding.forward(ops, batch), batch.hidden_states, batch)
        x = mlp.forward(ops, x, batch)
        return normalize(ops, self.head.norm, x) if isinstance(self.head, _AfterNorm) else x


class _WithOwn(DerivedModel):
    """Its `own` linear layers are rounded to int8: an error costs only a rejected draft token."""

    def __init__(self, base: Model, spec: ModelSpec, own: Mapping[str, Tensor]) -> None:
        super().__init__(base, spec)
        self._own = own

    def tensor(self, name: str) -> Tensor:
        return self._own[name] if name in self._own else self.base.tensor(name)

    def table(self, table: Table) -> Tensor | PackedTable:
        name = table.tensor_name
        return self._own[name] if name in self._own else super().table(table)

    def scheme(self, projection: Projection) -> Scheme | None:
        own = f"{projection.name}.weight" in self._own
        return int8_scheme(projection.inputs) if own else super().scheme(projection)

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        if (weight := self._own.get(f"{projection.name}.weight")) is None:
            return super().linear(projection, device)
        bias = self._own[f"{projection.name}.bias"].to(device).float() if projection.bias else None
        return Linear(round_to_int8(weight.to(device)), bias)


class Eagle3Head(NamedTuple):
    target: Model  # with a `TappedSpec`
    model: Model
    tokens: Tensor  # the draft vocabulary, in ascending order


def _renamed(part: Any) -> Any:
    """With the names that the head's files have, after `_OWN`."""
    if isinstance(part, tuple):
        return tuple(map(_renamed, part))
    if not hasattr(part, "__dataclass_fields__"):
        return part
    values = {field.name: _renamed(getattr(part, field.name)) for field in fields(part)}
    if isinstance(part, Projection | Norm | Table):
        values["name"] = _OWN + part.name.removeprefix("model.")
    return replace(part, **values)


def _head_spec(config: Mapping[str, Any], target: ModelSpec, own_table: bool) -> Eagle3Spec:
    settings: dict[str, Any] = {**config["transformer_layer_config"], "tie_word_embeddings": False}
    plain = describe(settings | {"architectures": None}, target.context).spec
    first, mlp = _renamed(plain.sublayers)
    block = first.block
    assert isinstance(block, SelfAttention)
    if "sliding_attention" in (settings.get("layer_types") or ()):  # which Llama itself never has
        block = replace(
            block, attention=replace(block.attention, window=settings["sliding_window"])
        )
    wide = tuple(replace(layer, inputs=2 * layer.inputs) for layer in block.qkv.projections)
    attention = _PairedAttention(
        *(first.name, 0, first.norm, replace(block, qkv=replace(block.qkv, projections=wide))),
        of_features=replace(first.norm, name=f"{_OWN}layers.0.hidden_norm"),
        adds_to_normed=bool(config.get("norm_before_residual")),
    )
    scored = Projection(f"{_OWN}lm_head", plain.width, config.get("draft_vocab_size") or 32000)
    kind = _AfterNorm if config.get("norm_output") else Head
    head = kind(_renamed(plain.head.norm), Site(scored.name, (scored,)))
    table = _renamed(plain.embedding.tokens) if own_table else target.embedding.tokens
    common = plain.family, target.dtype, plain.context
    return Eagle3Spec(*common, Embedding(table), (attention, mlp), head)


def _tapped_spec(config: Mapping[str, Any], target: ModelSpec, head: Eagle3Spec) -> TappedSpec:
    taps = tuple(config.get(_TAPS) or (2, target.depth // 2, target.depth - 3))
    width, norm = len(taps) * target.width, head.head.norm
    each = [replace(norm, name=f"{_OWN}fc_norm.{i}", width=target.width) for i in range(len(taps))]
    features = _Features(
        replace(norm, name=f"{_OWN}input_norm", width=width),
        Site(f"{_OWN}fc", (Projection(f"{_OWN}fc", width, head.head.projection.inputs),)),
        normed=bool(config.get("norm_before_fc")),
        each=tuple(each) if config.get("fc_norm") else (),
    )
    same = {field.name: getattr(target, field.name) for field in fields(ModelSpec)}
    return TappedSpec(**same, taps=taps, features=features)


def _shapes(head: Eagle3Spec, features: _Features) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    parts: list[Sublayer | Head] = [*head.sublayers, head.head, features]
    for part in parts:
        shapes |= {vector.name: vector.shape for vector in part.vectors}
        for layer in part.projections:
            shapes[f"{layer.name}.weight"] = layer.outputs, layer.inputs
            shapes |= {f"{layer.name}.bias": (layer.outputs,)} if layer.bias else {}
    if (table := head.embedding.tokens).name.startswith(_OWN):
        shapes[table.tensor_name] = table.rows, table.width
    return shapes


def _check_config(source: Source, target: Model) -> None:
    config, spec = source.config, target.spec
    layer = config.get("transformer_layer_config") or {}
    stated = config[KIND], layer.get("model_type"), layer.get("num_hidden_layers")
    if stated not in (("eagle3", "llama", 1), ("eagle3", "qwen3", 1)):
        raise QuantkitError(
            f"{source.name} is a speculator of the type {stated[0]}, with {stated[2]} layers of "
            f"{stated[1]}. Give one of the type eagle3, with one layer of llama or qwen3."
        )
    sizes = config.get("target_hidden_size") or layer["hidden_size"], layer["vocab_size"]
    deepest = max(config.get(_TAPS) or [3])
    if sizes != (spec.width, spec.vocabulary) or deepest > spec.depth:
        verifier = (config.get("speculators_config") or {}).get("verifier") or {}
        raise QuantkitError(
            f"The EAGLE-3 head {source.name} is for {verifier.get('name_or_path') or 'a model'}, "
            f"with {sizes[0]} channels, {sizes[1]} tokens and at least {deepest} layers, which "
            f"{target.source.name} is not. Give a head that was trained for it."
        )
    known = {*_READ, _TAPS, *_FOR_TRAINING}
    if unknown := [key for key, value in config.items() if value and key not in known]:
        _log.warning(f"{source.name} sets {name_some(unknown)}, which quantkit does not read.")


def open_eagle3(source: Source, target: Model) -> Eagle3Head:
    def damaged(fault: str) -> NoReturn:
        raise QuantkitError(
            f"The EAGLE-3 head {source.name} is damaged: {fault}. Copy or download it again."
        )

    with checking_config(source):
        _check_config(source, target)
    files = TensorFiles(source.shards())
    stored = (name for name in files.entries if name not in _UNREAD_TENSORS)
    own = {_OWN + name.replace("midlayer.", "layers.0."): files.read(name) for name in stored}
    with checking_config(source):
        head = _head_spec(source.config, target.spec, f"{_OWN}embed_tokens.weight" in own)
        tapped = _tapped_spec(source.config, target.spec, head)
    count, shapes = head.head.projection.outputs, _shapes(head, tapped.features)
    offsets = own.pop(f"{_OWN}d2t", torch.zeros(count)).long()
    for name, shape in shapes.items():
        if name not in own or own[name].shape != shape or not own[name].is_floating_point():
            damaged(f"it has no {name.removeprefix(_OWN)} of floats in the shape {list(shape)}")
        if not all(extreme.isfinite() for extreme in own[name].aminmax()):
            damaged(f"{name.removeprefix(_OWN)} holds NaN or infinity")
    if others := [name.removeprefix(_OWN) for name in own if name not in shapes]:
        damaged(f"it holds {name_some(others)}, which its config does not call for")
    if head.width != head.head.projection.inputs:
        damaged("it has no embed_tokens.weight, and the model's has another width")
    if offsets.shape != (count,):
        damaged(f"d2t does not list {count} tokens")
    tokens, order = (torch.arange(count) + offsets).sort()
    if tokens[0] < 0 or tokens[-1] >= target.spec.vocabulary or not tokens.diff().all():
        damaged("d2t does not name distinct tokens of the model")
    own[f"{_OWN}lm_head.weight"] = own[f"{_OWN}lm_head.weight"][order]
    model = _WithOwn(target, head, own)
    model.quantization = Quantization({})  # the model's KV scales are not the head's
    return Eagle3Head(_WithOwn(target, tapped, own), model, tokens)
