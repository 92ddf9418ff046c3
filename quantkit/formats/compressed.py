"""The compressed-tensors format: its tensors, and its `quantization_config`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from quantkit.formats.coding import (
    FLOATS,
    HEAD,
    INDICES,
    Coding,
    Read,
    Shape,
    StoredLayer,
    note_unknown,
    unknown_keys,
    unsupported,
)
from quantkit.formats.weight import NUMBER_FORMATS, QuantizedWeight, Scheme

_Value = TypeVar("_Value")
_KV_SCHEME = {
    "num_bits": 8,
    "type": "float",
    "symmetric": True,
    "strategy": "tensor",
    "dynamic": False,
}
# The keys that are read, or that say only how the checkpoint was made or how to load it.
_CONFIG_KEYS = (
    *("quant_method", "format", "config_groups", "ignore", "kv_cache_scheme", "version"),
    *("quantization_status", "sparsity_config", "transform_config", "global_compression_ratio"),
    *("run_compressed", "dequantize", "use_optimized_inference"),
)
_GROUP_KEYS = ("targets", "format", "weights", "input_activations", "output_activations")
_ARGUMENT_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)
_ACTORDERS = (None, False, True, "group", "dynamic", "weight", "static")
# Early releases left the status at "frozen" as they packed, so the tensors' dtypes decide.
_STATUSES = (None, "initialized", "calibration", "frozen", "compressed", "decompressed")
_NESTED = "model.language_model."
_EXPERT = re.compile(r"layers\.(\d+)\.(.*\.)?experts\.\d+\.")


def _format(scheme: Scheme) -> str:
    if scheme.kind == "float":
        return "float-quantized"
    return "int-quantized" if scheme.activations else "pack-quantized"


def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that store one module's weight, by their names within the module."""
    scheme = weight.scheme
    tensors = {"weight_scale": weight.scales}
    if _format(scheme) == "pack-quantized":
        tensors["weight_packed"] = scheme.number.pack(weight.codes)
        tensors["weight_shape"] = torch.tensor(weight.codes.shape)
        if not scheme.symmetric:
            tensors["weight_zero_point"] = scheme.number.pack(weight.zeros.T).T
    else:
        tensors["weight"] = weight.codes
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


@dataclass(frozen=True)
class _Group:
    """How the layers of one of the `config_groups` are stored."""

    scheme: Scheme
    packed: bool
    one_scale: bool = False  # for the whole layer
    indexed: bool = False  # weight_g_idx gives each input its group

    def shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        scheme = self.scheme
        groups = -(-inputs // (scheme.group_size or inputs))
        shapes: dict[str, Shape] = {"weight_scale": (1,) if self.one_scale else (outputs, groups)}
        if self.packed:
            shapes["weight_packed"] = (outputs, -(-inputs * scheme.bits // 32))
            shapes["weight_shape"] = (2,)
        else:
            shapes["weight"] = (outputs, inputs)
        if not scheme.symmetric:
            rows = -(-outputs * scheme.bits // 32) if self.packed else outputs
            shapes["weight_zero_point"] = (rows, groups)
        if scheme.activations == "static":
            shapes["input_scale"] = (1,)
        return shapes

    def dtypes(self) -> dict[str, Sequence[str]]:
        return {
            "weight": ("I8",) if self.scheme.kind == "int" else ("F8_E4M3",),
            "weight_packed": ("I32",),
            "weight_shape": INDICES,
            "weight_zero_point": ("I32",) if self.packed else ("I8",),
            "weight_scale": FLOATS,
            "input_scale": FLOATS,
        }

    def unpack(self, outputs: int, inputs: int, read: Read) -> QuantizedWeight:
        scheme, scales = self.scheme, read("weight_scale")
        if self.one_scale:
            scales = scales.reshape(1, 1).repeat(outputs, 1)
        if self.packed:
            codes = scheme.number.unpack(read("weight_packed"), inputs)
        else:
            codes = read("weight").to(scheme.number.dtype)
        if scheme.symmetric:
            zeros = torch.zeros_like(scales, dtype=torch.int8)
        elif self.packed:
            zeros = scheme.number.unpack(read("weight_zero_point").T, outputs).T.contiguous()
        else:
            zeros = read("weight_zero_point").to(torch.int8)
        input_scale = read("input_scale").reshape(1) if scheme.activations == "static" else None
        return QuantizedWeight(codes, scales, zeros, scheme, input_scale)


def layout(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Shape]:
    """The shapes of what `encode` returns, without a weight at hand."""
    return _Group(scheme, _format(scheme) == "pack-quantized").shapes(outputs, inputs)


def _group_config(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    activations = scheme.activations and {
        "num_bits": 8,
        "type": scheme.kind,
        "symmetric": True,
        "strategy": "token" if scheme.activations == "dynamic" else "tensor",
        "dynamic": scheme.activations == "dynamic",
    }
    weights = {
        "num_bits": scheme.bits,
        "type": scheme.kind,
        "symmetric": scheme.symmetric,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    return {
        "targets": targets,
        "format": _format(scheme),
        "weights": weights,
        "input_activations": activations,
    }


def _shortened(lists: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each list of modules, with one pattern for the layers whose experts are all in it.

    Names would not do. transformers finds the experts' group by a pattern that says "experts", and
    vLLM asks for experts.0.gate_proj whatever the files call it, under a prefix of its own.
    """
    layer_of = {name: int(at[1]) for each in lists for name in each if (at := _EXPERT.search(name))}
    layers = [{layer_of[name] for name in names if name in layer_of} for names in lists]
    homes = Counter(layer for each in layers for layer in each)
    shortened = []
    for names, own in zip(lists, layers, strict=True):
        whole = {layer for layer in own if homes[layer] == 1}
        numbers = "|".join(map(str, sorted(whole)))
        patterns = [rf"re:(.*\.)?layers\.({numbers})\.(.*\.)?experts(\.|$)"] if whole else []
        shortened.append([name for name in names if layer_of.get(name) not in whole] + patterns)
    return shortened


def _also_as_text_only(names: Sequence[str]) -> list[str]:
    """AutoModelForCausalLM loads Qwen3.5 without its vision tower, and renames no targets then."""
    inner = (name.removeprefix(_NESTED) for name in names if name.startswith(_NESTED))
    return [*names, *(f"model.{name}" for name in inner)]


def write_config(
    schemes: Mapping[str, Scheme], ignore: Iterable[str], kv_scales: bool
) -> dict[str, Any]:
    """The config for these quantized modules. `ignore` names every linear layer left dense."""
    modules: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        modules.setdefault(scheme, []).append(name)
    ignored, *targets = map(_also_as_text_only, _shortened([list(ignore), *modules.values()]))
    # Readers disagree on which group wins when targets overlap, so those of several never do.
    every = ["Linear", *({HEAD} & schemes.keys())]  # to vLLM, a head is no Linear
    groups = [
        _group_config(scheme, names if len(modules) > 1 else every)
        for scheme, names in zip(modules, targets, strict=True)
    ]
    formats = {group["format"] for group in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
        "kv_cache_scheme": dict(_KV_SCHEME) if kv_scales else None,
    }


def _arguments(holder: Mapping[str, Any], key: str) -> Any:
    """How weights, activations or a KV cache are rounded. Empty if they are not."""
    stated = holder.get(key) or {}
    if unknown := unknown_keys(stated, _ARGUMENT_KEYS):
        raise unsupported(f"the setting {unknown[0]} of its {key}")
    allowed = {"symmetric": (True, False), "dynamic": (True, False, None, "local")}
    for name, values in (allowed | {"actorder": _ACTORDERS}).items():
        if name in stated and stated[name] not in values:
            raise unsupported(f"the {name} {stated[name]!r} for its {key}")
    return stated


def _read_group(group: Mapping[str, Any], stored_as: str | None) -> _Group:
    if unknown := unknown_keys(group, _GROUP_KEYS):
        raise unsupported(f"the setting {unknown[0]} in its config_groups")
    weights, inputs = _arguments(group, "weights"), _arguments(group, "input_activations")
    if weights.get("dynamic"):
        raise unsupported("weights whose scales are dynamic")
    kind, bits, strategy = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
    if (kind, bits) not in NUMBER_FORMATS:
        raise unsupported(f"{bits}-bit {kind} weights")
    if strategy not in ("channel", "tensor") and (kind, strategy) != ("int", "group"):
        raise unsupported(f"{kind} weights with the scale strategy {strategy!r}")
    if group.get("output_activations"):
        raise unsupported("output_activations")
    scheme = Scheme(
        bits,
        kind,
        weights.get("symmetric", True),
        weights["group_size"] if strategy == "group" and weights["group_size"] > 0 else None,
        ("dynamic" if inputs.get("dynamic") else "static") if inputs else None,
    )
    if inputs:
        known = _group_config(scheme, [])["input_activations"]
        if any(inputs.get(key, value) != value for key, value in known.items()):
            raise unsupported(f"the input_activations {inputs}")
    if not scheme.symmetric and (inputs or kind == "float" or strategy == "tensor"):
        raise unsupported(f"zero points on these weights ({scheme})")
    stored_as = group.get("format") or stored_as
    packed = (kind, stored_as) == ("int", "pack-quantized")
    if not packed and stored_as not in (f"{kind}-quantized", "naive-quantized"):
        raise unsupported(f"the format {stored_as!r} for its weights ({scheme})")
    indexed = weights.get("actorder") in ("group", "dynamic", True)
    return _Group(scheme, packed, strategy == "tensor", indexed)


class _Targets(Generic[_Value]):
    """Gives a module the value of its closest target: its name, a pattern, or else its class."""

    def __init__(self, targets: Sequence[tuple[str, _Value]]) -> None:
        self._named = dict(reversed(targets))  # of two that are as close, the first wins
        self._patterns = [(re.compile(t[3:]), value) for t, value in targets if t.startswith("re:")]

    def find(self, *names: str) -> _Value | None:
        """For a module that goes by any of these names."""
        named = (self._named[name] for name in names if name in self._named)
        matched = (value for pattern, value in self._patterns if any(map(pattern.match, names)))
        return next(chain(named, matched), self._named.get("Linear"))


def _has_codes(layer: StoredLayer) -> bool:
    if layer.shape("weight") is None:
        return layer.shape("weight_packed") is not None
    return layer.read("weight").itemsize == 1


def _has_index(layer: StoredLayer) -> bool:
    """Some releases stored one for every layer, and left it at -1 where it had no use."""
    return bool(layer.shape("weight_g_idx") and (layer.read("weight_g_idx") != -1).any())


class Quantization:
    """What a `quantization_config` says. An empty one is that of a float model."""

    def __init__(
        self, config: Mapping[str, Any], names: Callable[[str], Sequence[str]] = lambda name: [name]
    ) -> None:
        """`names` gives all those that the config may have for a module."""
        self._names = names
        if config and config.get("quant_method") != "compressed-tensors":
            raise unsupported(f"the quant_method {config.get('quant_method')!r}")
        if config.get("transform_config"):
            raise unsupported("a transform_config")
        sparsity = config.get("sparsity_config") or {}
        if sparsity.get("targets") and sparsity.get("format") != "dense":
            raise unsupported(f"a sparsity_config with the format {sparsity.get('format')!r}")
        if (status := config.get("quantization_status")) not in _STATUSES:
            raise unsupported(f"the quantization_status {status!r}")
        self.notes = note_unknown(config, _CONFIG_KEYS)
        kv = _arguments(config, "kv_cache_scheme")
        if kv and any(kv.get(key, value) != value for key, value in _KV_SCHEME.items()):
            raise unsupported(f"the kv_cache_scheme {kv}")
        targets: list[tuple[str, _Group]] = []
        for label, stated in (config.get("config_groups") or {}).items():
            if isinstance(stated, list):
                raise unsupported(f"the preset {label} in place of a scheme's settings")
            if listed := stated.get("targets"):
                group = _read_group(stated, config.get("format"))
                targets += ((name, group) for name in listed)
        self._targets = _Targets(targets)
        self._ignored = _Targets([(name, True) for name in config.get("ignore") or ()])
        self.has_codes, self.kv_scales = bool(targets), bool(kv)

    def scheme(self, module: str) -> Scheme | None:
        names = self._names(module)
        group = None if self._ignored.find(*names) else self._targets.find(*names)
        return group.scheme if group else None

    def coding(self, layer: StoredLayer) -> Coding | None:
        names, sizes = self._names(layer.name), (layer.outputs, layer.inputs)
        group = self._targets.find(*names)
        # A pattern for the router, such as re:.*gate, also matches a name that w1 may have.
        if group is None or (self._ignored.find(*names) and not _has_codes(layer)):
            return None
        unpack = partial(group.unpack, *sizes)
        coding = Coding(group.scheme, group.shapes(*sizes), unpack, dtypes=group.dtypes())
        return coding.evened(layer, "weight_g_idx" if group.indexed or _has_index(layer) else None)
