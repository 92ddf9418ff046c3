"""Reading tensors from a set of safetensors files."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.files import refuse_impostor

# In the metadata of the weight files that quantkit writes. Other writers drop it.
SEAL = {"written_by": "quantkit"}
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: BF16, I32, F8_E4M3
    span: range  # of its bytes in the file
    sealed: bool = False  # whether no tool has rewritten its file since quantkit wrote it


Check = Callable[[str, Entry, Tensor], None]


def _read_header(file: Path) -> dict[str, Entry]:
    """In the order of their places in the file."""
    with safe_open(file, "pt") as checked, file.open("rb") as raw:
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        start, entries = raw.tell(), {}
        sealed = SEAL.items() <= (checked.metadata() or {}).items()
        for name in checked.offset_keys():
            stated = header[name]
            span = range(*(start + offset for offset in stated["data_offsets"]))
            entries[name] = Entry(file, tuple(stated["shape"]), stated["dtype"], span, sealed)
    return entries


class TensorFiles:
    """Opening checks every header against its file's length, and reads no tensor.

    Of two tensors with one name, the later file's is read. `check` sees each before its first use.
    """

    def __init__(self, files: Sequence[Path], check: Check | None = None) -> None:
        self.entries: dict[str, Entry] = {}
        self.repeated: list[str] = []
        self._check, self._checked = check, set[str]()
        self.size = sum(file.stat().st_size for file in files)
        for file in files:
            try:
                entries = _read_header(file)
            except (SafetensorError, OSError) as error:
                refuse_impostor(file)
                raise QuantkitError(
                    f"{file} is truncated or damaged ({error}). Copy or download it again."
                ) from None
            self.repeated += [name for name in entries if name in self.entries]
            self.entries |= entries

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        if self._check and name not in self._checked:
            self._check(name, entry, map_tensor(name, entry))
            self._checked.add(name)
        return map_tensor(name, entry)


def map_tensor(name: str, entry: Entry) -> Tensor:
    """Each tensor has a mapping of its own, so its pages leave memory when it is dropped."""
    # The library parses the whole header for each mapping, and experts make a header long.
    if (dtype := DTYPES.get(entry.dtype)) and entry.span.start % dtype.itemsize == 0:
        data = torch.from_file(str(entry.file), False, entry.span.stop, dtype=torch.uint8)
        # With a storage that starts where it does, bytes can be viewed as wider words.
        own = data.untyped_storage()[entry.span.start :]
        return torch.empty(0, dtype=dtype).set_(own).view(entry.shape)
    with safe_open(entry.file, "pt") as handle:
        tensor: Tensor = handle.get_tensor(name)
    return tensor


def is_finite(tensor: Tensor) -> bool:
    """In one pass, and with no copy."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # its NaNs are the highest byte of each sign
        return bool(tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255)
    bounds = (tensor.float() if tensor.itemsize == 1 else tensor).aminmax()
    return all(bound.isfinite() for bound in bounds)


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
