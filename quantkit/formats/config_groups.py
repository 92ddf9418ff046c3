"""One of the `config_groups` of compressed-tensors, to and from the layout that it states."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantkit.formats.coding import unknown_keys, unsupported
from quantkit.formats.k_quants import K_QUANTS
from quantkit.formats.layouts import Layout, written_layout
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.weight import MXFP4_GROUP, NUMBER_FORMATS, NVFP4_GROUP, Scheme

_GROUP_KEYS = ("targets", "format", "weights", "input_activations", "output_activations")
_ARGUMENT_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)
_ACTORDERS = (None, False, True, "group", "dynamic", "weight", "static")


def _activations_config(scheme: Scheme) -> dict[str, Any] | None:
    if not scheme.activations:
        return None
    dynamic = scheme.activations == "dynamic"
    config = {
        "num_bits": 8,
        "type": scheme.kind,
        "symmetric": True,
        "strategy": "token" if dynamic else "tensor",
        "dynamic": dynamic,
    }
    if scheme.input_group:
        config |= {"strategy": "group", "group_size": scheme.input_group}
    return config


def _weights_config(scheme: Scheme) -> dict[str, Any]:
    config: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": scheme.kind,
        "symmetric": scheme.symmetric,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    if scheme.is_nvfp4:
        config |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif scheme.is_mxfp4:
        config |= {"scale_dtype": "torch.uint8"}
    elif scheme.block_rows and scheme.group_size:
        block = [scheme.block_rows, scheme.group_size]
        config |= {"strategy": "block", "group_size": None, "block_structure": block}
    return config


def group_config(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    return {
        "targets": targets,
        "format": written_layout(scheme).format,
        "weights": _weights_config(scheme),
        "input_activations": _activations_config(scheme),
    }


def read_arguments(holder: Mapping[str, Any], key: str) -> Any:
    """How weights, activations or a KV cache are rounded. Empty if they are not."""
    stated = holder.get(key) or {}
    if unknown := unknown_keys(stated, _ARGUMENT_KEYS):
        raise unsupported(f"the setting {unknown[0]} of its {key}")
    allowed = {"symmetric": (True, False), "dynamic": (True, False, None, "local")}
    for name, values in (allowed | {"actorder": _ACTORDERS}).items():
        if name in stated and stated[name] not in values:
            raise unsupported(f"the {name} {stated[name]!r} for its {key}")
    return stated


@dataclass(frozen=True)
class Group:
    """One of the `config_groups`."""

    layout: Layout
    indexed: bool = False  # weight_g_idx gives each input its group
    fp4_inputs: bool = False  # which quantkit leaves in float


def _block_structure(weights: Mapping[str, Any]) -> tuple[int, int]:
    stated = weights.get("block_structure")
    if isinstance(stated, str) and (sizes := re.fullmatch(r"(\d{1,9})x(\d{1,9})", stated)):
        stated = [int(size) for size in sizes.groups()]  # as early releases wrote it
    match stated:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise unsupported(f"the block_structure {stated!r}")


def _read_scheme(weights: Mapping[str, Any]) -> Scheme:
    if weights.get("dynamic"):
        raise unsupported("weights whose scales are dynamic")
    stated: Any = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
    kind, bits, strategy = stated
    if (kind, bits) not in NUMBER_FORMATS:
        raise unsupported(f"{bits}-bit {kind} weights")
    scheme, size = Scheme(bits, kind, weights.get("symmetric", True)), weights.get("group_size")
    if scheme.is_k_quant:
        return K_QUANTS[bits]
    if scheme.number is FP4:
        if (strategy, size) not in (("tensor_group", NVFP4_GROUP), ("group", MXFP4_GROUP)):
            raise unsupported(f"FP4 weights with the strategy {strategy!r} and groups of {size}")
        return replace(scheme, group_size=size)
    if strategy in ("channel", "tensor"):
        return scheme
    if (kind, strategy) == ("int", "group"):
        return replace(scheme, group_size=size if weights["group_size"] > 0 else None)
    if (kind, strategy) == ("float", "block"):
        rows, columns = _block_structure(weights)
        return replace(scheme, group_size=columns, block_rows=rows)
    raise unsupported(f"{kind} weights with the scale strategy {strategy!r}")


def read_group(group: Mapping[str, Any], stored_as: str | None) -> Group:
    if unknown := unknown_keys(group, _GROUP_KEYS):
        raise unsupported(f"the setting {unknown[0]} in its config_groups")
    weights, inputs = read_arguments(group, "weights"), read_arguments(group, "input_activations")
    scheme, one_scale = _read_scheme(weights), weights.get("strategy") == "tensor"
    if group.get("output_activations"):
        raise unsupported("output_activations")
    fp4 = scheme.number is FP4
    if inputs and scheme.is_k_quant:
        raise unsupported(f"input_activations beside {scheme}")
    if inputs:
        known: Any = {"num_bits": 4, "type": "float"}
        if not fp4:
            scheme = replace(scheme, activations="dynamic" if inputs.get("dynamic") else "static")
            known = _activations_config(scheme)
        if any(inputs.get(key, value) != value for key, value in known.items()):
            raise unsupported(f"the input_activations {inputs}")
    if not scheme.symmetric and (inputs or scheme.kind == "float" or one_scale):
        raise unsupported(f"zero points on these weights ({scheme})")
    stored_as = group.get("format") or stored_as
    packed = (scheme.kind, stored_as) == ("int", "pack-quantized")
    one_layout = fp4 or scheme.is_k_quant
    stored = written_layout(scheme) if one_layout else Layout(scheme, packed, one_scale)
    if stored_as != stored.format and (one_layout or stored_as != "naive-quantized"):
        raise unsupported(f"the format {stored_as!r} for its weights ({scheme})")
    indexed = weights.get("actorder") in ("group", "dynamic", True)
    return Group(stored, indexed, fp4 and bool(inputs))
