"""Quantize a Hugging Face language model, measure what it lost, and serve it.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.evaluation.run import Evaluation, evaluate
    from quantkit.pipeline.run import QuantizeResult, quantize
    from quantkit.recipe import Recipe
    from quantkit.runtime.llm import LLM
    from quantkit.runtime.params import Completion, SamplingParams, TokenLogprob, ToolCall

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "Completion",
    "Evaluation",
    "QuantizeResult",
    "QuantkitError",
    "Recipe",
    "SamplingParams",
    "TokenLogprob",
    "ToolCall",
    "evaluate",
    "quantize",
]

# Imported on first use, so that `quantkit --help` does not wait for torch.
_HOMES: dict[str, str] = {
    "Evaluation": "quantkit.evaluation.run",
    "evaluate": "quantkit.evaluation.run",
    "LLM": "quantkit.runtime.llm",
    "Completion": "quantkit.runtime.params",
    "SamplingParams": "quantkit.runtime.params",
    "TokenLogprob": "quantkit.runtime.params",
    "ToolCall": "quantkit.runtime.params",
    "QuantizeResult": "quantkit.pipeline.run",
    "Recipe": "quantkit.recipe",
    "quantize": "quantkit.pipeline.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
