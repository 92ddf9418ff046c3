"""Other tools' names for `-r`. Each is our recipe for the same format, or is refused for ours.

The names are those of compressed-tensors' presets, `llama-quantize`'s types and vLLM's methods.
"""

import logging
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from quantkit.errors import QuantkitError

_log = logging.getLogger(__name__)


class Alias(NamedTuple):
    recipe: str  # a built-in one
    meaning: str
    scheme: dict[str, Any] | None = None  # in place of that recipe's


def _preset(bits: int) -> Alias:
    # Under 4 bits, `auto` would take narrower groups even where 128 fits.
    size, otherwise = ("auto", ", or the largest that fit") if bits >= 4 else (128, "")
    meaning = f"symmetric {bits}-bit weights in groups of 128{otherwise}"
    return Alias("int4", meaning, {"bits": bits, "group_size": size})


def _blocks_of_32(bits: int, symmetric: bool) -> Alias:
    meaning = f"{'' if symmetric else 'a'}symmetric {bits}-bit weights in groups of 32"
    scheme = {"bits": bits, "symmetric": symmetric, "group_size": 32}
    return Alias("int4-sym" if symmetric else "int4", meaning, scheme)


def _k_quant(bits: int) -> Alias:
    meaning = (
        f"Q{bits}_K blocks in every layer, where llama-quantize may mix types, and a Q6_K head"
    )
    return Alias("q4_k", meaning, None if bits == 4 else {"bits": bits, "type": "k-quant"})


_W8A8 = Alias("smoothquant", "int8 weights by row, and int8 activations by token")
ALIASES = {
    **{f"W{bits}A16": _preset(bits) for bits in (2, 3, 4, 5, 6, 8)},
    "W4A16_ASYM": Alias(
        "int4", "asymmetric 4-bit weights in groups of 128, or the largest that fit"
    ),
    "W8A8": _W8A8,
    "INT8": _W8A8,
    "FP8_DYNAMIC": Alias("fp8", "FP8 weights by row, and FP8 activations by token"),
    "FP8_BLOCK": Alias("fp8-block", "FP8 weights by block, and FP8 activations by group"),
    "NVFP4A16": Alias("nvfp4", "NVFP4 weights, and float activations"),
    "MXFP4A16": Alias("mxfp4", "MXFP4 weights, and float activations"),
    "Q4_0": Alias("int4-sym", "symmetric 4-bit weights in groups of 32"),
    **{f"Q{bits}_0": _blocks_of_32(bits, True) for bits in (5, 8)},
    **{f"Q{bits}_1": _blocks_of_32(bits, False) for bits in (4, 5)},
    **{f"Q{bits}_K": _k_quant(bits) for bits in (2, 3, 4, 5, 6)},
}

_EXPORT = ", and then `quantkit export --format gguf`"
# By pattern: what the name stands for, and the nearest that we have. \1 is the pattern's group.
_REFUSED = {
    "FP8": (
        "llm-compressor's FP8 with one static scale for each tensor",
        "`-r fp8`, in lower case, with scales for each row and token",
    ),
    "(NVFP4|MXFP4)": (
        "llm-compressor's format with 4-bit activations too",
        r"`-r \1A16`, which is weight-only",
    ),
    "MXFP4(XFP8|_MOE)": ("a mix of MXFP4 and 8-bit types", "`-r mxfp4`"),
    r"MXFP6\w*": ("a 6-bit float format", "`-r W6A16`"),
    r"MXFP8\w*|FP8_(STATIC|E5M2)|(FBGEMM|MODELOPT|W8A8)_FP8": ("another FP8 format", "`-r fp8`"),
    "MODELOPT_FP4": ("ModelOpt's NVFP4, with 4-bit activations too", "`-r nvfp4`"),
    "W7A(8|16)": ("a 7-bit format", "`-r int4 --bits 7`, which mixes widths to that mean"),
    "W([2-6])A(?:4|8|FP8)": (
        "a format with quantized activations beside narrow weights",
        r"`-r W\1A16`, which is weight-only",
    ),
    r"LUTB\w*": ("a 3-bit codebook format", "`-r int4 --bits 3`"),
    "(?:UD_)?Q([2-6])_K_(?:S|M|L|XL)": (
        "a mix of llama.cpp's types by a rule of its own",
        r"`-r Q\1_K`, with that type in every layer" + _EXPORT,
    ),
    r"(?:UD_)?IQ([2-4])_\w+": ("one of llama.cpp's codebook types", r"`-r Q\1_K`" + _EXPORT),
    r"(?:UD_)?IQ1_\w+|TQ[12]_0|Q[12]_0": (
        "one of llama.cpp's smallest types",
        "`-r Q2_K`" + _EXPORT,
    ),
    "NF4|FP4|(BNB|BITSANDBYTES)(_4BIT|_NF4|_FP4)?|LOAD_IN_4BIT": (
        "a format of bitsandbytes",
        "`-r int4`, or `-r rtn`, which needs no calibration",
    ),
    "(BNB|BITSANDBYTES|LOAD_IN)_8BIT|LLM[._]INT8": ("a format of bitsandbytes", "`-r W8A8`"),
    "AUTO_?GPTQ|GPTQ_?(MODEL|MARLIN)": ("another tool's packing of GPTQ", "`-r gptq`"),
    "AUTO_?AWQ|AWQ_MARLIN": ("another tool's packing of AWQ", "`-r awq`"),
    "AUTO_?ROUND|HQQ|MARLIN|INT4_WEIGHT_ONLY|COMPRESSED_TENSORS": (
        "another tool's name for a method or a layout",
        "`-r int4`",
    ),
    "INT8_WEIGHT_ONLY": ("torchao's layout", "`-r W8A16`"),
    "EXL[23]": ("a format of ExLlama", "`-r int4 --bits B`, for a mean of B bits"),
    "GGUF": ("a file format", "`-r q4_k`" + _EXPORT),
    "F16|FP16|BF16|F32|FP32|UNQUANTIZED": (
        "a float type",
        "`quantkit export --format gguf` or `--format dense`, of the model as it is",
    ),
}


def _spelling(name: str) -> str:
    return name.upper().replace("-", "_")


def look_up(name: str, built_in: Collection[str]) -> tuple[str, dict[str, Any]] | None:
    """The built-in recipe that `name` stands for, and the keys to change. None if it is unknown."""
    spelt = _spelling(name)
    if alias := ALIASES.get(spelt):
        method = (
            f"with the passes of {alias.recipe}" if alias.scheme else f"which is {alias.recipe}"
        )
        _log.info(f"Taking {name} as {alias.meaning}, {method}.")
        return alias.recipe, {"name": spelt, "scheme": alias.scheme} if alias.scheme else {}
    # In upper case, these three of ours are also llm-compressor's presets for other formats.
    ours = [x for x in built_in if _spelling(x) == spelt and x not in ("fp8", "nvfp4", "mxfp4")]
    if ours:
        _log.info(f"Taking {name} as {ours[0]}.")
        return ours[0], {}
    if match := re.fullmatch(r"(W[2-68]A16(?:_ASYM)?)_G(\d+)", spelt):
        raise QuantkitError(
            f"{name} has a group size in its name. Give `-r {match[1]} --group-size {match[2]}`."
        )
    for pattern, (what, nearest) in _REFUSED.items():
        if match := re.fullmatch(pattern, spelt):
            raise QuantkitError(
                f"{name} is {what}, which `quantize` does not write. "
                f"The nearest is {match.expand(nearest)}."
            )
    return None
