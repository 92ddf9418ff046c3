"""Where a checkpoint loads besides quantkit, in the words of its report and its card.

What it says of vLLM was read from the source of its version 0.36, and has not been run.
"""

from collections.abc import Mapping

from quantkit.formats.layouts import written_layout
from quantkit.formats.weight import Scheme
from quantkit.models.in_transformers import has_several_schemes, loading_fault
from quantkit.models.spec import ModelSpec

# The families whose embedding vLLM builds with no regard to the quantization_config.
_FLOAT_EMBEDDINGS = (
    *("gemma2", "glm4_moe", "gpt_oss", "granitemoe", "granitemoehybrid", "lfm2", "lfm2_moe"),
    *("mixtral", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
)


def _in_transformers(spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool) -> str:
    fault = loading_fault(spec, schemes, kv_scales)
    answer = f"no, it cannot load {fault.what}: {fault.outcome}" if fault else "yes"
    if has_several_schemes(spec, schemes) and not (fault and fault.for_gguf):
        return f"{answer}. Never pass dequantize=True, which can silently give wrong weights"
    return answer


def _beyond_vllm(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str | None:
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


def _in_vllm(spec: ModelSpec, schemes: Mapping[str, Scheme]) -> str:
    if what := _beyond_vllm(spec, schemes):
        return f"no, by its source it cannot load {what}"
    answer = "by its source it takes the format"
    integers = {(x.bits, x.symmetric) for x in schemes.values() if x.kind == "int"}
    if integers - {(4, False), (4, True), (8, True)}:
        answer += ", on CUDA only"
    return f"{answer}. That has not been run"


def where_it_loads(
    spec: ModelSpec, schemes: Mapping[str, Scheme], kv_scales: bool
) -> dict[str, str]:
    """By runtime, whether a checkpoint with these schemes by module loads there."""
    for_gguf = any(scheme.is_k_quant for scheme in schemes.values())
    return {
        **({"llama.cpp": "yes, after `quantkit export --format gguf`"} if for_gguf else {}),
        "transformers": _in_transformers(spec, schemes, kv_scales),
        "vLLM": _in_vllm(spec, schemes),
    }
