"""Reading `quant_method: fp8`, as DeepSeek, Qwen and Mistral publish it: by block or by tensor."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from quantkit.formats.coding import HEAD, note_unknown, unsupported
from quantkit.formats.scaled_floats import Names, ScaledFloats
from quantkit.formats.stack import Stack
from quantkit.formats.weight import Scheme

METHOD = "fp8"
_VALUES = {
    "activation_scheme": ("dynamic", "static"),
    "fmt": ("e4m3", "float8_e4m3fn"),
    "scale_fmt": ("float", "ue8m0"),  # the scales' own dtype says how to read them
    "expert_dtype": ("fp8",),
    "kv_cache_scheme": ("static",),
}
KEYS = (
    *("quant_method", "weight_block_size", "modules_to_not_convert", "ignored_layers"),
    *("modules_to_convert", "dequantize", *_VALUES),
)


def read_scheme(config: Mapping[str, Any]) -> Scheme:
    for key, known in _VALUES.items():
        if (value := config.get(key)) is not None and str(value).lower() not in known:
            raise unsupported(f"FP8 with the {key} {value!r}")
    static = str(config.get("activation_scheme")).lower() == "static"
    scheme = Scheme(8, "float", activations="static" if static else "dynamic")
    match config.get("weight_block_size"):
        case None:
            return scheme
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return replace(scheme, group_size=columns, block_rows=rows)
        case other:
            raise unsupported(f"the weight_block_size {other!r}")


class Fp8(ScaledFloats):
    """For all its name, `weight_scale_inv` multiplies."""

    renames: ClassVar = {
        ".weight_scale": ".weight_scale_inv",
        ".input_scale": ".activation_scale",
        ".k_scale": ".kv_scale",
        ".v_scale": ".kv_scale",
    }

    def __init__(self, config: Mapping[str, Any], names: Names) -> None:
        super().__init__(
            config.get("modules_to_not_convert") or config.get("ignored_layers"), names
        )
        self._scheme, self.kv_scales = read_scheme(config), bool(config.get("kv_cache_scheme"))
        self.notes += note_unknown(config, KEYS)

    def stated(self, names: Sequence[str]) -> Scheme | None:
        return self._scheme

    def scheme(self, module: str) -> Scheme | None:
        return None if module == HEAD else super().scheme(module)

    def scale_stacks(self, stacks: Iterable[Stack]) -> Iterator[Stack]:
        """Where experts are stacked, their blocks' scales are stacked in the same way."""
        rows, columns = self._scheme.block_rows, self._scheme.group_size
        for stack in stacks:
            if not (rows and columns and stack.members[0][0].endswith(".weight")):
                continue
            outputs, inputs = stack.member_shape
            # A block must not span gate and up, which are read apart.
            if not stack.interleaved and (outputs % rows == 0 or len(stack.members[0]) == 1):
                yield replace(
                    stack,
                    name=f"{stack.name}_scale_inv",
                    members=tuple(tuple(f"{x}_scale" for x in each) for each in stack.members),
                    member_shape=(-(-outputs // rows), -(-inputs // columns)),
                    required=False,
                )
