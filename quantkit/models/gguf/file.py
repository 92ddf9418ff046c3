"""Reading a GGUF file, or the parts of a split one.

The gguf package's reader makes several arrays for each token, which takes many seconds, and it
believes any count that a damaged file states. So only its decoders are used.
"""

import math
import re
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from torch import Tensor

from quantkit.errors import QuantkitError

FLOAT_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_MAGIC = b"GGUF"
_VERSIONS = 2, 3
_MOST_HEADER_BYTES = 1 << 26  # the largest vocabularies take a quarter of this
_MOST_AXES = 4
_DECODED_WEIGHTS = 1 << 20  # at a time, since the decoders make several copies
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_FOR_TEXT = {"qwen3vl": "qwen3", "qwen3vlmoe": "qwen3moe"}  # they differ only on images
_SCALARS = {
    kind: np.dtype(x).newbyteorder("<") for kind, x in gguf.GGUFReader.gguf_scalar_to_np.items()
}


def is_gguf(name: str | Path) -> bool:
    """Whether it is meant as one, by its first bytes or by a name that is no folder's."""
    try:
        path = Path(name).expanduser()
        if path.suffix.lower() == ".gguf" or not path.is_file():
            return path.suffix.lower() == ".gguf" and not path.is_dir()
        with path.open("rb") as stream:
            return stream.read(len(_MAGIC)) == _MAGIC
    except (OSError, RuntimeError):  # which opening it as a folder will report
        return False


@cache
def _decodable(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    start: int  # of its bytes
    shape: tuple[int, ...]  # outermost axis first, as in torch
    kind: Type

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def decodable(self) -> bool:
        return _decodable(self.kind)

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that holds its values exactly."""
        return next((x for x, kind in FLOAT_TYPES.items() if kind == self.kind), torch.float32)

    def read(self, part: int = 0, parts: int = 1) -> Tensor:
        """The values of one of its equal `parts`, such as an expert, as rows."""
        *axes, width = self.shape
        values = torch.empty(math.prod(axes) // parts, width, dtype=self.dtype)
        row_bytes = self.size // math.prod(axes)
        with self.file.open("rb") as stream:
            stream.seek(self.start + part * len(values) * row_bytes)
            for rows in values.split(-(-_DECODED_WEIGHTS // width)):
                data = np.fromfile(stream, np.uint8, len(rows) * row_bytes)
                with np.errstate(all="ignore"):  # a damaged scale shows in the scores
                    decoded = gguf.dequantize(data.reshape(len(rows), -1), self.kind)
                rows.copy_(torch.from_numpy(decoded))
        return values


@dataclass(frozen=True)
class _Half(StoredTensor):
    """The gates or the ups of experts that have both in one tensor."""

    whole: StoredTensor
    index: int

    def read(self, part: int = 0, parts: int = 1) -> Tensor:
        return self.whole.read(2 * part + self.index, 2 * parts)


def unfused(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """With the experts' gates and ups apart, as an export has them."""
    found = dict(tensors)
    for name, whole in tensors.items():
        if name.endswith("ffn_gate_up_exps.weight") and len(whole.shape) == 3:
            experts, rows, width = found.pop(name).shape
            for index, part in enumerate(("gate", "up")):
                half = _Half(whole.file, 0, (experts, rows // 2, width), whole.kind, whole, index)
                found[name.replace("gate_up", part)] = half
    return found


class _Header:
    """Raises EOFError past the file's end, and ValueError for anything else that is wrong."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.end = stream, stream.tell()

    def _take(self, size: int) -> bytes:
        self.end += size
        if self.end > _MOST_HEADER_BYTES:
            raise ValueError(f"its header claims more than {_MOST_HEADER_BYTES >> 20} MiB")
        if len(data := self._stream.read(size)) < size:
            raise EOFError
        return data

    def integers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(f"<{form}", self._take(struct.calcsize(f"<{form}")))

    def text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def value(self) -> Any:
        [kind], count = self.integers("I"), 1
        if listed := kind == GGUFValueType.ARRAY:
            kind, count = self.integers("IQ")
        if kind == GGUFValueType.STRING:
            values = [self.text() for _ in range(count)]
        elif dtype := _SCALARS.get(GGUFValueType(kind)):
            values = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        else:
            raise ValueError("its header has an array of arrays")
        return values if listed else values[0]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, [axes] = self.text(), self.integers("I")
        if not 1 <= axes <= _MOST_AXES:
            raise ValueError(f"{name!r:.80} has {axes} axes")
        *sizes, kind, offset = self.integers(f"{axes}QIQ")
        if not all(sizes):
            raise ValueError(f"{name!r:.80} is empty")
        return name, tuple(reversed(sizes)), kind, offset


def _parse(path: Path, stream: IO[bytes]) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    if stream.read(len(_MAGIC)) != _MAGIC:
        raise QuantkitError(
            f"{path} is not a GGUF file, since it does not begin with those letters. It may be a "
            "Git LFS pointer or an error page. Download it again."
        )
    header = _Header(stream)
    version, tensor_count, key_count = header.integers("IQQ")
    if version not in _VERSIONS:
        what = f"of version {version}" if version & 0xFFFF else "big-endian"
        raise QuantkitError(
            f"{path} is {what}, and quantkit reads little-endian GGUF of versions 2 and 3. "
            "Convert the model again with llama.cpp."
        )
    keys = {header.text(): header.value() for _ in range(key_count)}
    listed = [header.tensor() for _ in range(tensor_count)]
    alignment = keys.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.80}")
    data, length, tensors = header.end + -header.end % alignment, path.stat().st_size, {}
    for name, shape, kind, offset in listed:
        if kind not in gguf.GGML_QUANT_SIZES:
            raise QuantkitError(
                f"{name:.80} in {path} has the type {kind}, which the package gguf does not know. "
                "Upgrade that, or use a file that llama.cpp itself wrote."
            )
        tensors[name] = tensor = StoredTensor(path, data + offset, shape, Type(kind))
        if tensor.start + tensor.size > length:
            raise EOFError
    if len(tensors) < tensor_count or len(keys) < key_count:
        raise ValueError("its header has a name twice")
    return keys, tensors


def _read(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        with path.open("rb") as stream:
            return _parse(path, stream)
    except OSError as error:
        raise QuantkitError(f"Cannot open {path} ({error.strerror}). Check the path.") from None
    except (EOFError, ValueError) as error:
        fault = "truncated" if isinstance(error, EOFError) else f"damaged ({error})"
        raise QuantkitError(f"{path} is {fault}. Copy or download it again.") from None


def _parts(path: Path, count: Any) -> list[Path]:
    if not (isinstance(count, int) and count < 1 << 16 and _PART.search(path.name)):
        raise QuantkitError(
            f"{path} is one of {count!r:.20} parts, and its name does not lead to the others. "
            "Restore their names, which end as in -00001-of-00003.gguf."
        )
    endings = (f"-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1))
    return [path.with_name(_PART.sub(ending, path.name)) for ending in endings]


class GgufFile:
    """Opening checks the headers against the lengths of the files, and reads no tensor."""

    def __init__(self, name: str | Path) -> None:
        self.name, path = str(name), Path(name).expanduser()
        self.keys, self.tensors = _read(path)
        self.parts = [path]
        if (count := self.keys.get("split.count", 1)) not in (0, 1):
            self.parts = _parts(path, count)
            self.keys, self.tensors = _read(self.parts[0])
            for part in self.parts[1:]:
                self.tensors |= _read(part)[1]
        self.size = sum(part.stat().st_size for part in self.parts)
        stated = str(self.keys.get("general.architecture", "unknown"))
        self.architecture, own = _FOR_TEXT.get(stated, stated), f"{stated}."
        self.settings = {k.removeprefix(own): x for k, x in self.keys.items() if k.startswith(own)}
