"""Reading tensors from a set of safetensors files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, I32, F8_E4M3


class TensorFiles:
    """Opening checks every header against its file's length, and reads no tensor."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.entries: dict[str, Entry] = {}
        self.size = sum(file.stat().st_size for file in files)
        for file in files:
            try:
                with safe_open(file, "pt") as handle:
                    for name in handle.offset_keys():
                        part = handle.get_slice(name)
                        self.entries[name] = Entry(file, tuple(part.get_shape()), part.get_dtype())
            except (SafetensorError, OSError) as error:
                raise QuantkitError(
                    f"{file} is truncated or damaged ({error}). Copy or download it again."
                ) from None

    def read(self, name: str) -> Tensor:
        """Each tensor has a mapping of its own, so its pages leave memory when it is dropped."""
        with safe_open(self.entries[name].file, "pt") as handle:
            tensor: Tensor = handle.get_tensor(name)
        return tensor
