"""The file that `quantkit check` compares against: small JSON, with a line for each window."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from quantkit.errors import QuantkitError
from quantkit.formats.files import check_version, read_json, write_atomic

_VERSION = 1


class Settings(BaseModel):
    """What decides the windows, by the names of the options."""

    column: str | None
    seq_len: PositiveInt
    stride: PositiveInt
    windows: PositiveInt | None


class WindowLoss(BaseModel):
    tokens: PositiveInt
    loss: FiniteFloat  # the mean, in nats a token


class Baseline(BaseModel):
    model: str  # for people, as is the perplexity
    perplexity: float
    data: str  # a path from the baseline's folder, or a data set on the Hub
    data_on_hub: bool
    data_sha256: str
    tokenizer_sha256: str
    token_ids_sha256: str | None = None  # quantkit 0.1.0 neither writes nor reads it
    kv_cache: Literal["auto", "float", "fp8", "int8"]
    settings: Settings
    windows: Annotated[list[WindowLoss], Field(min_length=1)]

    def find_data(self, path: Path) -> str | Path:
        """For the baseline stored at `path`."""
        return self.data if self.data_on_hub else path.resolve().parent / self.data


def name_data(data: str | Path, path: Path) -> tuple[str, bool]:
    """`data` and `data_on_hub` of a baseline at `path`, which hold in any checkout."""
    file = Path(data).expanduser()
    if not file.exists():
        return str(data), True
    return os.path.relpath(file.parent.resolve() / file.name, path.resolve().parent), False


def read_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise QuantkitError(f"There is no baseline {path}. Record one with --data FILE --update.")
    content = read_json(path)
    check_version(path, content, _VERSION, "delete the file and record it with --update")
    try:
        return Baseline.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise QuantkitError(
            f"{path} is not a sound baseline ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "Restore it, or delete the file and record it with --update."
        ) from None


def write_baseline(path: Path, baseline: Baseline) -> None:
    content = {"format_version": _VERSION, **baseline.model_dump()}
    rows = ",\n".join(f"    {json.dumps(window)}" for window in content.pop("windows"))
    head = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in content.items())
    try:
        write_atomic(path, f'{{\n{head}  "windows": [\n{rows}\n  ]\n}}\n'.encode())
    except OSError as error:
        raise QuantkitError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
