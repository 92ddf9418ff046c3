"""Reading NVIDIA ModelOpt's FP8 and NVFP4, alone or mixed."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from quantkit.formats import fp8
from quantkit.formats.coding import HEAD, note_unknown, unsupported
from quantkit.formats.compressed import FP4_INPUTS
from quantkit.formats.scaled_floats import Names, ScaledFloats, enclosing
from quantkit.formats.weight import NVFP4, Scheme

_MIXED = "MIXED_PRECISION"
_SCHEMES = {
    "FP8": Scheme(8, "float", activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(8, "float", activations="dynamic"),
    "FP8_PB_WO": Scheme(8, "float", group_size=128, block_rows=128),
    "MXFP8": Scheme(8, "float", group_size=32, block_rows=1),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "W4A8_NVFP4_FP8": NVFP4,
}
_UNROUNDED = "It asks for {} activations. quantkit leaves them unrounded, so it loses less here."
_NOTES = {
    "NVFP4": FP4_INPUTS,
    "MXFP8": _UNROUNDED.format("MXFP8"),
    "W4A8_NVFP4_FP8": _UNROUNDED.format("FP8"),
}
# config.json repeats `quant_algo` as `config_groups`, for readers of compressed-tensors.
_KEYS = (
    *("quant_method", "producer", "quantization", "quant_algo", "moe_quant_algo", "group_size"),
    *("quantized_layers", "config_groups", "exclude_modules", "ignore", "kv_cache_quant_algo"),
    "kv_cache_scheme",
)


def wrote(config: Mapping[str, Any]) -> bool:
    """It keeps the `quant_method` of an FP8 model of which it quantized a part again."""
    method = str(config.get("quant_method"))
    return method.startswith("modelopt") or (method == fp8.METHOD and "quant_algo" in config)


def _kv_algorithm(config: Mapping[str, Any]) -> str | None:
    stated = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    if isinstance(stated, Mapping) and (stated.get("type"), stated.get("num_bits")) == ("float", 8):
        return "FP8"
    return str(stated).upper() if stated else None


class ModelOpt(ScaledFloats):
    renames: ClassVar = {
        ".weight_scale": ".weight_scale_inv",
        ".k_scale": ".k_proj.k_scale",
        ".v_scale": ".v_proj.v_scale",
    }

    def __init__(self, config: Mapping[str, Any], names: Names) -> None:
        # hf_quant_config.json has its settings one level down.
        config = {**(config.get("quantization") or {}), **config}
        super().__init__(config.get("exclude_modules") or config.get("ignore"), names)
        mixed = str(config.get("quant_algo")).upper() == _MIXED
        listed = (config.get("quantized_layers") or {}).items()
        self._by_module = {module: self._read_scheme(each) for module, each in listed}
        self._rest = None if mixed or not config.get("quant_algo") else self._read_scheme(config)
        self._base = fp8.read_scheme(config) if config["quant_method"] == fp8.METHOD else None
        self.has_codes = bool(mixed or self._rest or self._base)
        self.kv_scales = (kv := _kv_algorithm(config)) == "FP8"
        if kv and not self.kv_scales:
            self.notes.append(f"It asks for a KV cache in {kv}, which quantkit does not have.")
        self.notes += note_unknown(config, (*_KEYS, *(fp8.KEYS if self._base else ())))

    def _read_scheme(self, settings: Mapping[str, Any]) -> Scheme:
        if (algorithm := str(settings.get("quant_algo")).upper()) not in _SCHEMES:
            raise unsupported(f"ModelOpt's quant_algo {settings.get('quant_algo')!r}")
        scheme, size = _SCHEMES[algorithm], settings.get("group_size")
        if size and scheme.group_size not in (None, size):
            raise unsupported(f"{algorithm} with the group_size {size!r}")
        if (note := _NOTES.get(algorithm)) and note not in self.notes:
            self.notes.append(note)
        return scheme

    def _listed(self, names: Sequence[str]) -> Scheme | None:
        homes = (each for name in names for each in enclosing(name))
        return next((self._by_module[each] for each in homes if each in self._by_module), None)

    def stated(self, names: Sequence[str]) -> Scheme | None:
        return self._listed(names) or self._rest or self._base

    def scheme(self, module: str) -> Scheme | None:
        return self._listed(self._names(module)) if module == HEAD else super().scheme(module)
