"""Where a checkpoint loads besides quantkit, in the words of its report and its card.

What it says of vLLM 0.36 and SGLang 1.0 is from their source. No checkpoint has been served there.
"""

from collections.abc import Mapping
from math import gcd

from quantkit.formats.layouts import written_layout
from quantkit.formats.weight import Scheme
from quantkit.models.general.model import GeneralSpec
from quantkit.models.in_transformers import has_several_schemes, loading_fault
from quantkit.models.layers import Site
from quantkit.models.spec import ModelSpec

BY_EXPORT = "yes, after `quantkit export --format gguf`"
# The families whose embedding vLLM builds with no regard to the quantization_config.
_FLOAT_EMBEDDINGS = (
    *("gemma2", "glm4_moe", "gpt_oss", "granitemoe", "granitemoehybrid", "lfm2", "lfm2_moe"),
    *("mixtral", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
)
_MARLIN_GROUPS = (None, 32, 64, 128)
_TP_SIZES = (2, 4, 8)
_SPLIT_BY_INPUT = ("o", "down", "out_proj")  # the sites whose inputs tensor parallelism divides


def _in_transformers(spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool) -> str:
    fault = loading_fault(spec, schemes, kv_scales)
    answer = f"no, it cannot load {fault.what}: {fault.outcome}" if fault else "yes"
    if has_several_schemes(spec, schemes) and not (fault and fault.for_gguf):
        return f"{answer}. Never pass dequantize=True, which can silently give wrong weights"
    return answer


def _beyond_vllm(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str | None:
    """Also beyond SGLang, whose loader began as vLLM's."""
    if any(scheme.kind not in ("int", "float") for scheme in schemes.values()):
        return "llama.cpp's K-quants"
    tables = [schemes[table.name] for table in spec.tables if table.name in schemes]
    if spec.tied and spec.head.projection.name in schemes:
        return "a packed embedding that is tied to the head"
    if any(32 % scheme.bits or not scheme.symmetric for scheme in tables):
        return "a packed embedding, unless it is symmetric and of 2, 4 or 8 bits"
    if tables and spec.family in _FLOAT_EMBEDDINGS:
        return f"the packed embedding of {spec.family}"
    for site in spec.sites:
        if len({schemes.get(p.name) for p in site.projections if not p.sensitive}) > 1:
            return f"{site.name}, which it fuses, with only part of it quantized"
    transposed = (schemes.get(layer.name) for layer in spec.site_projections if layer.transposed)
    if any(scheme and not written_layout(scheme).packed for scheme in transposed):
        return "GPT-2 in FP8 or with int8 activations"
    return None


def _marlin_takes(scheme: Scheme) -> bool:
    number = scheme.bits == 4 or (scheme.bits == 8 and scheme.symmetric)
    return number and scheme.group_size in _MARLIN_GROUPS


def _shard_counts(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> tuple[list[int], list[int]]:
    """The sizes of tensor parallelism that the heads allow, and those that the groups do too."""
    heads = {(each.heads, each.kv_heads) for each in spec.attentions}
    by_heads = [n for n in _TP_SIZES if not any(q % n or (kv % n and n % kv) for q, kv in heads)]
    groups = 0  # divides each count of groups that is shared out
    for site in spec.sites:
        scheme = schemes.get(site.projections[0].name)
        if scheme and scheme.group_size and site.name.rpartition(".")[2] in _SPLIT_BY_INPUT:
            groups = gcd(groups, site.inputs // scheme.group_size)
    return by_heads, [size for size in by_heads if groups % size == 0]


def _tensor_parallelism(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str:
    by_heads, allowed = _shard_counts(spec, schemes)
    sizes = f"Its tensor parallel size can be {', '.join(map(str, [1, *allowed]))}"
    if allowed == by_heads:
        return sizes
    return f"{sizes}: more GPUs would cut groups of weights, which a smaller group size may mend"


def _in_vllm(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str:
    if what := _beyond_vllm(spec, schemes):
        return f"no, by its source it cannot load {what}"
    facts = ["by its source it takes the format"]
    used = dict.fromkeys(schemes.get(layer.name) for layer in spec.site_projections)
    used |= {schemes.get(spec.head.projection.name): None}
    integers = (x for x in used if x and _is_packed_integer(x))
    if slow := [str(scheme) for scheme in integers if not _marlin_takes(scheme)]:
        facts[0] += ", on CUDA only"
        facts.append(f"Marlin, its fast kernel, does not take {' or '.join(slow)}")
    if not isinstance(spec, GeneralSpec):  # whose heads and sites' roles are not known
        facts.append(_tensor_parallelism(spec, schemes))
    return ". ".join([*facts, "That has not been run"])


def _is_packed_integer(scheme: Scheme) -> bool:
    return scheme.kind == "int" and not scheme.activations


def _fits_marlin_tiles(site: Site) -> bool:
    """SGLang pads the outputs to a multiple of 64, but not the inputs."""
    return site.inputs % 128 == 0 or (site.inputs % 64 == 0 and -(-site.outputs // 64) % 2 == 0)


def _beyond_sglang(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str | None:
    """It has only Marlin for integers, and fewer formats for experts than for other layers."""
    if any(table.name in schemes for table in spec.tables):
        return "a packed embedding"
    used = dict.fromkeys(schemes.values())
    for scheme in used:
        if _is_packed_integer(scheme) and not _marlin_takes(scheme):
            return str(scheme)
        if scheme.block_rows and not scheme.activations:
            return "FP8 by block with float activations"
    for site in spec.sites:
        if not (own := schemes.get(site.projections[0].name)):
            continue
        if not site.experts:
            if _is_packed_integer(own) and not _fits_marlin_tiles(site):
                return f"the shape of {site.name}, which its Marlin kernel has no tiles for"
        elif _is_packed_integer(own):
            if not all(map(_is_packed_integer, used)):
                return "integer experts beside layers of another format"
        elif own.bits == 8 and not (own.kind == "float" and own.activations):
            return f"experts in {own}"
    return _beyond_vllm(spec, schemes)


def _in_sglang(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str:
    if what := _beyond_sglang(spec, schemes):
        return f"no, by its source it cannot load {what}"
    return "by its source it takes the format. That has not been run"


def where_it_loads(
    spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool
) -> dict[str, str]:
    """By runtime, whether a checkpoint with these schemes by module loads there.

    An answer that starts with "no" is a refusal.
    """
    for_gguf = any(scheme.is_k_quant for scheme in schemes.values())
    return {
        **({"llama.cpp": BY_EXPORT} if for_gguf else {}),
        "transformers": _in_transformers(spec, schemes, kv_scales),
        "vLLM": _in_vllm(spec, schemes),
        "SGLang": _in_sglang(spec, schemes),
    }
