"""The compressed-tensors format: its `quantization_config`, which gives each layer a `Layout`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

from torch import Tensor

from quantkit.formats.coding import (
    HEAD,
    Coding,
    Shape,
    StoredLayer,
    note_unknown,
    unsupported,
)
from quantkit.formats.config_groups import Group, group_config, read_arguments, read_group
from quantkit.formats.layouts import written_layout
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.weight import (
    QuantizedWeight,
    Scheme,
)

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
# Early releases left the status at "frozen" as they packed, so the tensors' dtypes decide.
_STATUSES = (None, "initialized", "calibration", "frozen", "compressed", "decompressed")
FP4_INPUTS = (
    "It asks for FP4 activations (W4A4). quantkit leaves them unrounded, so it loses less here "
    "than in a runtime that rounds them."
)
_NESTED = "model.language_model."
_EXPERT = re.compile(r"layers\.(\d+)\.(.*\.)?experts\.\d+\.")
# By one layer of a site that servers fuse: a pattern for its name and the fused one.
_FUSED = {"self_attn.q_proj": r"self_attn\.q(kv)?_proj", "mlp.up_proj": r"mlp\.(gate_)?up_proj"}
_IN_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.(\w+\.\w+)$")


def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that store one module's weight, by their names within the module."""
    tensors = written_layout(weight.scheme).encode(weight)
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def layout(scheme: Scheme, outputs: int, inputs: int) -> dict[str, Shape]:
    """The shapes of what `encode` returns, without a weight at hand."""
    return written_layout(scheme).shapes(outputs, inputs)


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


def _with_fused_names(lists: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each list of modules, with patterns that also match qkv_proj and gate_up_proj.

    SGLang asks for those. Listing them by name would make transformers warn of each, so the
    pattern takes the place of q_proj or up_proj.
    """
    place = {x: at.groups() for each in lists for x in each if (at := _IN_LAYER.search(x))}
    places = [{place[name] for name in names if name in place} for names in lists]
    homes, result = Counter(each for own in places for each in own), []
    for names, own in zip(lists, places, strict=True):
        fused = {each for each in own if each[1] in _FUSED and homes[each] == 1}
        result.append([name for name in names if place.get(name) not in fused])
        for tail, pattern in _FUSED.items():
            if layers := sorted((layer for layer, each in fused if each == tail), key=int):
                result[-1].append(rf"re:(.*\.)?layers\.({'|'.join(layers)})\.{pattern}$")
    return result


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
    ignored, *targets = _shortened([list(ignore), *modules.values()])
    ignored, *targets = map(_also_as_text_only, [ignored, *_with_fused_names(targets)])
    # Readers disagree on which group wins when targets overlap, so those of several never do.
    every = ["Linear", *({HEAD} & schemes.keys())]  # to vLLM, a head is no Linear
    groups = [
        group_config(scheme, names if len(modules) > 1 else every)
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


class _Targets(Generic[_Value]):
    """Gives a module the value of its closest target: its name, a pattern, or else its class."""

    def __init__(self, targets: Sequence[tuple[str, _Value]], module_class: str) -> None:
        self._class = module_class
        self._named = dict(reversed(targets))  # of two that are as close, the first wins
        self._patterns = [(re.compile(t[3:]), value) for t, value in targets if t.startswith("re:")]

    def find(self, *names: str) -> _Value | None:
        """For a module that goes by any of these names."""
        named = (self._named[name] for name in names if name in self._named)
        matched = (value for pattern, value in self._patterns if any(map(pattern.match, names)))
        return next(chain(named, matched), self._named.get(self._class))


def _has_codes(layer: StoredLayer) -> bool:
    if layer.shape("weight") is None:
        return layer.shape("weight_packed") is not None
    # Reading a tensor checks all its bytes, which a large float head should not wait for here.
    return layer.shape("weight_scale") is not None and layer.read("weight").itemsize == 1


def _has_index(layer: StoredLayer) -> bool:
    """Some releases stored one for every layer, and left it at -1 where it had no use."""
    return bool(layer.shape("weight_g_idx") and (layer.read("weight_g_idx") != -1).any())


class Quantization:
    """What a `quantization_config` says. An empty one is that of a float model."""

    def __init__(
        self,
        config: Mapping[str, Any],
        names: Callable[[str], Sequence[str]] = lambda name: [name],
        module_class: str = "Linear",
    ) -> None:
        """`names` gives all those that the config may have for a module of `module_class`."""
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
        kv = read_arguments(config, "kv_cache_scheme")
        if kv and any(kv.get(key, value) != value for key, value in _KV_SCHEME.items()):
            raise unsupported(f"the kv_cache_scheme {kv}")
        targets: list[tuple[str, Group]] = []
        for label, stated in (config.get("config_groups") or {}).items():
            if isinstance(stated, list):
                raise unsupported(f"the preset {label} in place of a scheme's settings")
            if listed := stated.get("targets"):
                group = read_group(stated, config.get("format"))
                targets += ((name, group) for name in listed)
        self._targets = _Targets(targets, module_class)
        self._ignored = _Targets(
            [(name, True) for name in config.get("ignore") or ()], module_class
        )
        if any(group.fp4_inputs for _, group in targets):
            self.notes.append(FP4_INPUTS)
        self.has_codes, self.kv_scales = bool(targets), bool(kv)

    def scheme(self, module: str) -> Scheme | None:
        names = self._names(module)
        group = None if self._ignored.find(*names) else self._targets.find(*names)
        return group.layout.scheme if group else None

    def coding(self, layer: StoredLayer) -> Coding | None:
        names, sizes = self._names(layer.name), (layer.outputs, layer.inputs)
        group = self._targets.find(*names)
        # A pattern for the router, such as re:.*gate, also matches a name that w1 may have.
        if group is None or (self._ignored.find(*names) and not _has_codes(layer)):
            return None
        stored, scheme = group.layout, group.layout.scheme
        if scheme.number is FP4 and layer.inputs % (scheme.group_size or 1):
            raise unsupported(f"{scheme} on {layer.inputs} inputs, which make no whole groups")
        coding = Coding(
            scheme,
            stored.shapes(*sizes),
            partial(stored.unpack, *sizes),
            dtypes=stored.dtypes(),
            idle=["input_global_scale"] if group.fp4_inputs else (),
        )
        return coding.evened(layer, "weight_g_idx" if group.indexed or _has_index(layer) else None)
