"""Embedding tables that are stored packed: what a config says of them, and decoding their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantkit.formats import compressed
from quantkit.formats.coding import HEAD, Coding, Read, unsupported
from quantkit.formats.weight import QuantizedWeight, Scheme

_CLASS = "Embedding"  # as a config's targets call any table
_PIECE_WEIGHTS = 1 << 22
_ZEROS = "weight_zero_point"
_NOT_BY_ROW = ("weight_shape", _ZEROS)


def table_quantization(
    config: Mapping[str, Any], names: Callable[[str], Sequence[str]]
) -> compressed.Quantization:
    """What a `quantization_config` says of tables. Only compressed-tensors can pack them."""
    stated = config if config.get("quant_method") == "compressed-tensors" else {}
    return compressed.Quantization(stated, names, _CLASS)


def write_config(
    schemes: Mapping[str, Scheme],
    tables: Sequence[str],
    tied: bool,
    ignore: Sequence[str],
    kv_scales: bool,
) -> dict[str, Any]:
    """As `compressed.write_config`, where the `schemes` may also name some of a model's `tables`.

    The first of those is the token embedding.
    """
    tokens = schemes.get(tables[0])
    # llm-compressor too names a tied head, and stores the matrix once.
    named = {**schemes, HEAD: tokens} if tokens and tied else schemes
    floats = [name for name in (*ignore, *(tables if tokens else ())) if name not in named]
    config = compressed.write_config(named, floats, kv_scales)
    # Most of vLLM's models know a table only by its class.
    for group in config["config_groups"].values() if tokens else ():
        if {"Linear", tables[0]} & {*group["targets"]}:
            group["targets"] = [*group["targets"], _CLASS]
    return config


def check_table(module: str, coding: Coding) -> None:
    """Refuse the layouts in which a row cannot be decoded on its own."""
    scheme, shapes = coding.scheme, coding.shapes
    by_row = all(len(shape) == 2 for key, shape in shapes.items() if key not in _NOT_BY_ROW)
    packed = "weight_packed" in shapes and scheme.kind != "float"
    if scheme.activations or not (packed and by_row and coding.groups is None):
        raise unsupported(
            f"an embedding table ({module}: {scheme}) that is not packed weight-only integers, "
            "with scales for each row or for equal groups"
        )


@dataclass(frozen=True)
class PackedTable:
    """N rows in G groups. Indexing it gives rows in float32, so it can stand in for a tensor."""

    tensors: Mapping[str, Tensor]  # by their names in the module, with a row for each of the N
    coding: Coding
    width: int

    @staticmethod
    def read(coding: Coding, width: int, read: Read) -> "PackedTable":
        """All but the zero points, which are packed down the columns, stay mapped from the file."""
        tensors = {key: read(key) for key in coding.shapes if key not in _NOT_BY_ROW}
        if _ZEROS in coding.shapes:
            rows = len(tensors["weight_packed"])
            tensors[_ZEROS] = coding.scheme.number.unpack(read(_ZEROS).T, rows).T.contiguous()
        return PackedTable(tensors, coding, width)

    @property
    def scheme(self) -> Scheme:
        return self.coding.scheme

    @property
    def words(self) -> Tensor:
        """[N, words], as the number format packs them."""
        return self.tensors["weight_packed"]

    @property
    def scales(self) -> Tensor:
        """[N, G], as they are stored."""
        return self.tensors["weight_scale"]

    @property
    def zeros(self) -> Tensor | None:
        """[N, G], in int8."""
        return self.tensors.get(_ZEROS)

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: Tensor | slice | tuple[Tensor, slice]) -> Tensor:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return self.unpack(rows).dequantize()[:, columns]

    def unpack(self, index: Tensor | slice) -> QuantizedWeight:
        part = self._map(lambda tensor: tensor[index])
        if part.zeros is None:
            return self.coding.decode(part.tensors.__getitem__)
        codes = self.scheme.number.unpack(part.words, self.width)
        return QuantizedWeight(codes, part.scales, part.zeros, self.scheme)

    def pieces(self) -> Iterator[QuantizedWeight]:
        """All its rows, a few at a time."""
        count = -(-_PIECE_WEIGHTS // self.width)
        return (self.unpack(slice(start, start + count)) for start in range(0, len(self), count))

    def rows(self, start: int, stop: int) -> "PackedTable":
        return self._map(lambda tensor: tensor[start:stop])

    def to(self, device: torch.device | str) -> "PackedTable":
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedTable":
        return replace(self, tensors={key: change(x) for key, x in self.tensors.items()})
