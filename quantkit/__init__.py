"""Quantize a Hugging Face language model, measure what it lost, and serve it.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    pass

__version__ = "0.1.0"
__all__ = ["QuantkitError"]

# Imported on first use, so that `quantkit --help` does not wait for torch.
_HOMES: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
