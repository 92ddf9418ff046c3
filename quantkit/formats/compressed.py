"""The compressed-tensors format: its tensors, and its `quantization_config`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantkit.errors import QuantkitError
from quantkit.formats.weight import FP8, QuantizedWeight, Scheme

_KV_SCHEME = {
    "num_bits": 8,
    "type": "float",
    "symmetric": True,
    "strategy": "tensor",
    "dynamic": False,
}


def _format(scheme: Scheme) -> str:
    if scheme.kind == "float":
        return "float-quantized"
    return "int-quantized" if scheme.activations else "pack-quantized"


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Signed codes [N, K] as int32 words: made unsigned, with column 0 in the lowest bits."""
    unsigned = codes.view(torch.uint8) + (1 << bits - 1)
    unsigned = pad(unsigned, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        unsigned = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return unsigned.reshape(-1).view(torch.int32).view(len(codes), -1)


def _unpack(words: Tensor, bits: int, columns: int) -> Tensor:
    unsigned = words.reshape(-1).view(torch.uint8)
    if bits == 4:  # spreading nibbles within int16 is several times as fast as interleaving
        wide = unsigned.to(torch.int16)
        for piece in wide.split(1 << 19):  # each stays in cache through its passes
            piece.bitwise_or_(piece << 4).bitwise_and_(0x0F0F).view(torch.uint8).sub_(8)
        codes = wide.view(torch.int8)
    else:
        codes = (unsigned - 128).view(torch.int8)
    return codes.view(len(words), -1)[:, :columns].contiguous()


def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The tensors that store one module's weight, by their names within the module."""
    scheme = weight.scheme
    tensors = {"weight_scale": weight.scales}
    if _format(scheme) == "pack-quantized":
        tensors["weight_packed"] = _pack(weight.codes, scheme.bits)
        tensors["weight_shape"] = torch.tensor(weight.codes.shape)
        if not scheme.symmetric:
            tensors["weight_zero_point"] = _pack(weight.zeros.T, scheme.bits).T
    else:
        tensors["weight"] = weight.codes
    if weight.input_scale is not None:
        tensors["input_scale"] = weight.input_scale
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def layout(scheme: Scheme, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
    """The shapes of what `encode` returns, without a weight at hand."""
    groups = inputs // (scheme.group_size or inputs)
    shapes: dict[str, tuple[int, ...]] = {"weight_scale": (outputs, groups)}
    if _format(scheme) == "pack-quantized":
        shapes["weight_packed"] = (outputs, -(-inputs * scheme.bits // 32))
        shapes["weight_shape"] = (2,)
        if not scheme.symmetric:
            shapes["weight_zero_point"] = (-(-outputs * scheme.bits // 32), groups)
    else:
        shapes["weight"] = (outputs, inputs)
    if scheme.activations == "static":
        shapes["input_scale"] = (1,)
    return shapes


def decode(
    read: Callable[[str], Tensor], scheme: Scheme, outputs: int, inputs: int
) -> QuantizedWeight:
    """The inverse of `encode`. `read` takes a name within the module."""
    scales = read("weight_scale")
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    if _format(scheme) == "pack-quantized":
        codes = _unpack(read("weight_packed"), scheme.bits, inputs)
        if not scheme.symmetric:
            zeros = _unpack(read("weight_zero_point").T, scheme.bits, outputs).T.contiguous()
    else:
        codes = read("weight").to(FP8 if scheme.kind == "float" else torch.int8)
    input_scale = read("input_scale") if scheme.activations == "static" else None
    return QuantizedWeight(codes, scales, zeros, scheme, input_scale)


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


def write_config(
    schemes: Mapping[str, Scheme], ignore: Iterable[str], kv_scales: bool
) -> dict[str, Any]:
    """The config for these quantized modules. `ignore` names every linear layer left dense."""
    modules: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        modules.setdefault(scheme, []).append(name)
    # Readers disagree on which group wins when targets overlap, so several groups list full names.
    groups = [
        _group_config(scheme, names if len(modules) > 1 else ["Linear"])
        for scheme, names in modules.items()
    ]
    formats = {group["format"] for group in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": list(ignore),
        "kv_cache_scheme": dict(_KV_SCHEME) if kv_scales else None,
    }


def _unsupported(what: str) -> QuantkitError:
    return QuantkitError(
        f"This checkpoint uses {what}, which quantkit cannot run. "
        "Run `quantkit quantize` on the float model that it was made from."
    )


def _read_scheme(group: Mapping[str, Any], stored_as: str | None) -> Scheme:
    weights: Any = group.get("weights") or {}
    inputs = group.get("input_activations")
    kind, bits, strategy = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
    if (kind, bits) not in {("int", 4), ("int", 8), ("float", 8)}:
        raise _unsupported(f"{bits}-bit {kind} weights")
    if strategy != "channel" and (kind, strategy) != ("int", "group"):
        raise _unsupported(f"{kind} weights with the scale strategy {strategy!r}")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _unsupported("groups permuted by g_idx")
    if group.get("output_activations"):
        raise _unsupported("output_activations")
    scheme = Scheme(
        bits,
        kind,
        weights.get("symmetric", True),
        weights["group_size"] if strategy == "group" else None,
        ("dynamic" if inputs.get("dynamic") else "static") if inputs else None,
    )
    if inputs:
        known = _group_config(scheme, [])["input_activations"]
        if any(inputs.get(key, value) != value for key, value in known.items()):
            raise _unsupported(f"the input_activations {inputs}")
    stored_as = group.get("format") or stored_as
    if stored_as != _format(scheme) or not (scheme.symmetric or stored_as == "pack-quantized"):
        raise _unsupported(f"the format {stored_as!r} for its weights ({scheme})")
    return scheme


def _closeness(target: str, module: str) -> int:
    """An exact name beats a pattern, which beats the class name. 0 is no match."""
    if target.startswith("re:"):
        return 2 if re.match(target[3:], module) else 0
    return 3 if target == module else int(target == "Linear")


@dataclass(frozen=True)
class Quantization:
    """What a `quantization_config` says. The default is a float model."""

    targets: tuple[tuple[str, Scheme], ...] = ()
    ignore: tuple[str, ...] = ()
    kv_scales: bool = False

    @staticmethod
    def read(config: Mapping[str, Any] | None) -> "Quantization":
        if not config:
            return Quantization()
        if config.get("quant_method") != "compressed-tensors":
            raise _unsupported(f"the quant_method {config.get('quant_method')!r}")
        if config.get("transform_config") or (config.get("sparsity_config") or {}).get("targets"):
            raise _unsupported("a transform_config or sparsity_config")
        kv = config.get("kv_cache_scheme")
        if kv and any(kv.get(key, value) != value for key, value in _KV_SCHEME.items()):
            raise _unsupported(f"the kv_cache_scheme {kv}")
        targets = tuple(
            (target, _read_scheme(group, config.get("format")))
            for group in (config.get("config_groups") or {}).values()
            for target in group.get("targets", ())
        )
        ignore = tuple(config.get("ignore") or ())
        for target in (*ignore, *dict(targets)):
            _closeness(target, "")  # a broken pattern fails now, not at its first use
        return Quantization(targets, ignore, bool(kv))

    def scheme(self, module: str) -> Scheme | None:
        if not self.targets or any(_closeness(target, module) for target in self.ignore):
            return None
        target, scheme = max(self.targets, key=lambda entry: _closeness(entry[0], module))
        return scheme if _closeness(target, module) else None
