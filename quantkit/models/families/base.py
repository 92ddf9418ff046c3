"""What a family is: it reads a config, composes blocks, and maps them to tensor names."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from quantkit.errors import NoFamilyError, QuantkitError
from quantkit.formats.coding import HEAD
from quantkit.formats.stack import Stack
from quantkit.models.layers import ActivationFunction, Norm, Projection, Site
from quantkit.models.rope import check_layer_types, longest_context
from quantkit.models.spec import Embedding, Head, ModelSpec, Sublayer

FAMILIES: dict[str, type["Family"]] = {}  # by model_type
# Where a multimodal checkpoint keeps its language model, and where older ones do.
LANGUAGE_MODEL = "model.language_model."
LANGUAGE_MODEL_ALIASES = {LANGUAGE_MODEL: "language_model.model.", HEAD: f"language_model.{HEAD}"}
_SIZES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size")
_ACTIVATIONS: dict[str, ActivationFunction] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def refuse(setting: str, value: object) -> NoFamilyError:
    return NoFamilyError(
        f"config.json sets {setting} to {value!r}, which changes the model's mathematics in a "
        "way that quantkit does not implement. Use a model without it.",
        setting,
    )


def read_float(entry: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes one as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if "__float__" in entry else entry


def _check_sizes(config: Any) -> None:
    for setting in _SIZES:
        if (size := getattr(config, setting, None)) is not None and size < 1:
            raise QuantkitError(f"config.json sets {setting} to {size}. It must be 1 or more.")


class Family(ABC):
    """A subclass names its `model_type` as a class keyword, which registers it."""

    # Prefixes of module names, each with one that checkpoints may have in its place.
    aliases: ClassVar[Mapping[str, str]] = {}
    # Parts of tensor names, each with what transformers has in memory, which some tools save.
    renames: ClassVar[Mapping[str, str]] = {}
    # Settings that would change the mathematics in ways that the family does not implement.
    refused: ClassVar[Sequence[str]] = (
        "add_cross_attention",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    )
    # Settings of published configs that transformers does not read, though their makers' code may.
    # Each has the one value that the family implements.
    assumed: ClassVar[Mapping[str, object]] = {}
    default_dtype: ClassVar[torch.dtype] = torch.float32
    # The settings that pruning rewrites: the MLP's width, and lists with an item for each layer.
    mlp_width_setting: ClassVar[str] = "intermediate_size"
    layer_settings: ClassVar[Sequence[str]] = ("layer_types",)

    def __init_subclass__(cls, model_type: str | None = None) -> None:
        if model_type:
            FAMILIES[model_type] = cls

    def __init__(self, raw: Mapping[str, Any], context: int | None) -> None:
        from transformers import AutoConfig  # slow, and description.py can often do without

        # transformers fills in defaults, and reads old spellings such as rope_scaling.
        settings = json.loads(json.dumps(raw), object_hook=read_float)
        settings.pop("quantization_config", None)
        self.raw, self.whole = raw, AutoConfig.for_model(**settings)
        self.config = self.whole.get_text_config()  # in a multimodal model, a part of the whole
        for setting in self.refused:
            if value := getattr(self.config, setting, None):
                raise refuse(setting, value)
        for setting, assumed in {"is_causal": True, **self.assumed}.items():
            if (value := getattr(self.config, setting, assumed)) != assumed:
                raise refuse(setting, value)
        for layer in range(max(self.config.num_hidden_layers, 1)):
            _check_sizes(self.layer_config(layer))
        check_layer_types(self.config, raw.get("text_config") or raw)
        longest = longest_context(self.config)
        self.context, self.width = min(context or longest, longest), self.config.hidden_size

    def layer_config(self, layer: int) -> Any:
        """The config with the sizes of this layer, in a family whose layers differ."""
        return self.config

    def mlp_width_settings(self, channels: int) -> dict[str, Any]:
        """What a config must say for its MLPs to have this width."""
        return {self.mlp_width_setting: channels}

    def stacks(self, spec: ModelSpec) -> Sequence[Stack]:
        """The 3-D tensors in which checkpoints may keep its experts."""
        return ()

    @abstractmethod
    def embedding(self) -> Embedding: ...

    @abstractmethod
    def sublayers(self, layer: int) -> Sequence[Sublayer]: ...

    @abstractmethod
    def final_norm(self) -> Norm: ...

    def head(self) -> Head:
        table = self.embedding().tokens
        name = table.name if self.is_tied() else HEAD
        return Head(self.final_norm(), Site(HEAD, (Projection(name, table.width, table.rows),)))

    def is_tied(self) -> bool:
        return bool(self.whole.tie_word_embeddings)

    def positive(self, setting: str, default: float | None = None) -> float:
        """`default` is for a setting that the oldest transformers we take has no default for."""
        if not (value := getattr(self.config, setting, default) or 0) > 0:
            raise QuantkitError(f"config.json sets {setting} to {value}. It must be above 0.")
        return float(value)

    def count(self, setting: str) -> int:
        return int(self.positive(setting))

    def activation(self, setting: str) -> ActivationFunction:
        if (name := getattr(self.config, setting)) not in _ACTIVATIONS:
            raise refuse(setting, name)
        return _ACTIVATIONS[name]

    def spec(self) -> ModelSpec:
        layers = range(self.config.num_hidden_layers)
        sublayers = tuple(sublayer for layer in layers for sublayer in self.sublayers(layer))
        family, embedding = self.whole.model_type, self.embedding()
        dtype = self.whole.dtype or self.config.dtype or self.default_dtype
        return ModelSpec(family, dtype, self.context, embedding, sublayers, self.head())
