"""The one reader behind `--data`: a file, a folder or a data set on the Hub, as documents."""

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quantkit.data.columns import Conversation, read_rows
from quantkit.data.tables import READERS, json_rows
from quantkit.data.textfile import COMPRESSED, NoTextError, TextFile
from quantkit.errors import QuantkitError

_log = logging.getLogger(__name__)

Document = str | Conversation | TextFile  # the first two are rows of a table
_HUB_CHARACTERS = 32_000_000  # where reading a stream stops, since some never end
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([^:]*))?(?::([^:]+))?")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
_HIDDEN = re.compile(r"(^|/)(\.|~\$)")
# What lies beside the tables of a data set, and is no part of it.
_ABOUT_TABLES = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_\w+|state)\.json", re.IGNORECASE)


def _reader(path: Path) -> Callable[[Path, str | None], Iterator[Any]] | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return READERS.get(name.suffix.lower())


def _read_file(path: Path, column: str | None) -> Iterator[Document]:
    if (reader := _reader(path)) is None:
        opening = next(filter(None, map(str.strip, TextFile(path))), "")
        if not opening or opening.startswith(("%PDF", "{\\rtf")):
            fault = "not plain text" if opening else "empty or blank"
            raise NoTextError(f"{path} is {fault}. Give a file with plain text in it.")
        if re.match(r'\[?\s*\{\s*"[^"\n]+"\s*:', opening) and path.suffix.lower() in ("", ".txt"):
            reader = json_rows  # saved by an editor that chose the suffix
    if reader:
        yield from read_rows(reader(path, column), str(path), column)
    elif column is None:
        yield TextFile(path)
    else:
        fix = "Drop --column, or give the file a table's suffix, such as .csv or .jsonl."
        raise NoTextError(f"{path} is read as plain text, which has no column {column!r}. {fix}")


def _one_split(folder: Path, paths: list[Path], held_out: bool) -> list[Path]:
    """Where files are named by split, calibration and evaluation must not share them."""
    splits: dict[str, list[Path]] = {}
    for path in paths:
        word = _SPLIT.search(path.relative_to(folder).as_posix().lower())
        if word and (_reader(path) or ".txt" in path.suffixes):
            splits.setdefault(word[1], []).append(path)
    if "train" not in splits or len(splits) == 1:
        return paths
    name = next(name for name in ("test", "val", "dev") if name in splits) if held_out else "train"
    _log.info(f"Reading only the {name} files of {folder}: {len(splits[name])} of {len(paths)}.")
    return splits[name]


def _read_folder(folder: Path, column: str | None, held_out: bool) -> Iterator[Document]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    paths = [path for path in files if not _HIDDEN.search(path.relative_to(folder).as_posix())]
    if any(map(_reader, paths)):
        paths = [path for path in paths if not _ABOUT_TABLES.fullmatch(path.name)]
    paths, faults = _one_split(folder, paths, held_out), []
    for path in paths:
        try:
            yield from _read_file(path, column)
        except NoTextError as error:
            faults.append(str(error))
    if len(faults) == len(paths):
        cause = faults[0] if faults else "Give a folder of text, JSON, CSV or Parquet files."
        raise QuantkitError(f"No file in {folder} has text to read. {cause}")
    if faults:
        _log.warning(f"Left out {len(faults)} of the {len(paths)} files in {folder}. {faults[0]}")


def _stream(name: str, config: str | None, split: str | None, held_out: bool) -> Iterator[Any]:
    import datasets

    try:
        if config and not split and config not in datasets.get_dataset_config_names(name):
            config, split = None, config
        splits = datasets.load_dataset(name, config or None, streaming=True)
        if split is None:
            liked = ("test", "valid", "dev", "") if held_out else ("train", "")
            split = next(found for start in liked for found in splits if found.startswith(start))
        if split not in splits:
            raise ValueError(f"it has no config or split {split!r}; splits: {', '.join(splits)}")
        _log.info(f"Streaming the {split} split of {name}.")
        rows = splits[split]
        yield from rows.decode(False) if rows.features else rows  # no pictures or sound
    except Exception as error:  # `datasets` passes on whatever its HTTP client raises
        reason = " ".join(str(error).split()).rstrip(".")
        raise QuantkitError(
            f"{name} is not a file or folder, and the Hugging Face Hub did not supply it as a data "
            f"set ({reason}). Check the name (NAME[:CONFIG][:SPLIT]), the network and HF_TOKEN."
        ) from None


def read_documents(
    data: str | Path, column: str | None = None, *, held_out: bool = False
) -> Iterator[Document]:
    """At least one document, or an error. `held_out` prefers a data set's test split to train."""
    path = Path(data).expanduser()
    hub = _HUB_NAME.fullmatch(data) if isinstance(data, str) and not path.exists() else None
    if not str(data).strip():
        raise QuantkitError("--data is empty. Give a file, a folder or a data set on the Hub.")
    if path.is_dir():
        yield from _read_folder(path, column, held_out)
    elif path.is_file():
        yield from _read_file(path, column)
    elif hub is None or path.suffix.lower() in (*READERS, *COMPRESSED, ".txt", ".md"):
        raise QuantkitError(
            f"There is no file or folder {data}. Check the path. Pipes are not read."
        )
    else:
        characters = 0
        for document in read_rows(_stream(hub[1], hub[2], hub[3], held_out), str(data), column):
            yield document
            characters += len(str(document))
            if characters > _HUB_CHARACTERS:
                _log.info(f"Using only the first {_HUB_CHARACTERS:,} characters of {data}.")
                break


def check_column(data: object, column: str | None) -> None:
    """For commands that can do without data."""
    if column is not None and data is None:
        raise QuantkitError("--column names a column of the data. Give --data too.")


def data_name(data: str | Path) -> str:
    """For files that get published or committed, which should not give away a local path."""
    path = Path(data).expanduser()
    return path.resolve().name if path.exists() else str(data)
