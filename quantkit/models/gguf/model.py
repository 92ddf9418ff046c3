"""A GGUF file as a float model with exactly its weights, for scoring and describing it."""

import copy
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.files import write_json
from quantkit.formats.source import Source
from quantkit.formats.writer import copy_companions
from quantkit.models.gguf import settings, tokenizer
from quantkit.models.gguf.architecture import NAMES
from quantkit.models.gguf.contents import convert
from quantkit.models.gguf.conversion import Conversion
from quantkit.models.gguf.file import GgufFile
from quantkit.models.gguf.tensors import GgufTensors
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import first_line, name_some

_log = logging.getLogger(__name__)
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_SIZE = re.compile(r"_count|key_length|embedding_length$")  # of the settings that tensors bound


class NeedsBaseError(QuantkitError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Give the Hugging Face model that it was made from, with --base.")


class _Misfit(QuantkitError):
    """Why a config does not describe the file, as a clause."""


def _check_file(file: GgufFile) -> None:
    if (kind := file.keys.get("general.type", "model")) != "model":
        raise QuantkitError(
            f"{file.name} is of the type {kind!r:.40}. Give a language model's file."
        )
    if file.architecture not in NAMES:
        raise QuantkitError(
            f"{file.name} has the architecture {file.architecture!r:.40}, which quantkit does not "
            "read. Score it with llama.cpp's llama-perplexity."
        )
    for name, tensor in file.tensors.items():
        if not tensor.decodable:
            raise QuantkitError(
                f"{name:.80} in {file.name} is {tensor.kind.name}, which the package gguf cannot "
                "decode. Upgrade that, or score the file with llama.cpp's llama-perplexity."
            )
    if _EMBEDDING not in file.tensors:
        raise QuantkitError(f"{file.name} lacks {_EMBEDDING}. Give a language model's file.")
    most = max(len(file.tensors), *(size for x in file.tensors.values() for size in x.shape))
    for key, value in file.settings.items():
        limit = len(file.tensors) if key == "block_count" else most
        if _SIZE.search(key) and isinstance(value, int) and value > limit:
            raise QuantkitError(
                f"{file.name} is damaged: its {key} is {value}, which its tensors cannot hold. "
                "Copy or download it again."
            )


@contextmanager
def _reading_header(file: GgufFile) -> Iterator[None]:
    try:
        yield
    except QuantkitError:
        raise
    except Exception as error:  # any key can be missing or of any type
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise QuantkitError(
            f"The header of {file.name} is not valid ({reason}). Convert or download it again."
        ) from error


def _fitted(config: dict[str, Any], file: GgufFile) -> dict[str, Any]:
    """Converters pad or cut the vocabulary, and may store a tied head apart."""
    config = copy.deepcopy(config)
    config.pop("quantization_config", None)
    for part in (config, config.get("text_config") or {}):
        part.pop("torch_dtype", None)
        part |= {"dtype": "float32", "tie_word_embeddings": _HEAD not in file.tensors}
    (config.get("text_config") or config)["vocab_size"] = file.tensors[_EMBEDDING].shape[0]
    return config


class GgufModel(Model):
    """Its config and tokenizer are those of `base` if they fit, or else made from its header."""

    is_decoded = True

    def __init__(self, file: GgufFile, base: Source | None, context: int | None = None) -> None:
        self.file, self._base = file, base
        self._folder = tempfile.TemporaryDirectory(prefix="quantkit-")  # a Source is a folder
        _check_file(file)
        with _reading_header(file):
            self._open_either(context)

    def for_context(self, context: int) -> Model:
        return GgufModel(self.file, self._base, context)

    def _open_either(self, context: int | None) -> None:
        file, base, unlike = self.file, self._base, None
        if base:
            try:
                self._open(base.config, context)
            except _Misfit as misfit:
                unlike = f"The config of {base.name} does not fit {file.name}: {misfit}."
            else:
                return
        try:
            if (config := settings.guess_config(file)) is None:
                raise _Misfit(f"it has too few settings for the architecture {file.architecture}")
            self._open(config, context)
        except _Misfit as misfit:
            cause = f"quantkit cannot build {file.name} from its header alone: {misfit}."
            raise NeedsBaseError(unlike or cause) from None
        if unlike:
            _log.warning(f"{unlike} The file is read as its own header says.")

    def _open(self, config: dict[str, Any], context: int | None) -> None:
        file, folder = self.file, Path(self._folder.name)
        write_json(folder / "config.json", _fitted(config, file))
        source = Source(folder)
        source.name = file.name
        try:
            super().__init__(source, context=context)
            conversion = Conversion(self, note=lambda text: None)
            plan = convert(conversion)
        except QuantkitError as error:
            raise _Misfit(str(error).partition(". ")[0].rstrip(".")) from None
        tensors = GgufTensors(file, plan, dict(self.shapes()))
        if (depth := settings.depth(file)) != self.spec.depth:
            raise _Misfit(f"it has {depth} layers, not {self.spec.depth}")
        if file.architecture != (ours := conversion.architecture.name):
            raise _Misfit(f"its architecture is {file.architecture}, not {ours}")
        differs, unknown = settings.compare_settings(file, conversion)
        if fault := differs or next(tensors.faults(), None):
            raise _Misfit(fault)
        # llama.cpp passes over layers for multi-token prediction, and has no use for input scales.
        layers = "|".join(map(str, range(depth, file.settings["block_count"])))
        idle = re.compile(rf"blk\.({layers})\.|.*\.input_scale$")
        if others := [name for name in tensors.unread if not idle.match(name)]:
            raise _Misfit(f"it also has {name_some(others)}")
        self.unused = [*unknown, *tensors.unread]
        source.files = tensors

    def check_tokenizer(self) -> None:
        file, base = self.file, self._base
        with _reading_header(file):
            if base and (other := tokenizer.other_token(file, Tokenizer(base.folder))):
                raise NeedsBaseError(
                    f"{file.name} and {base.name} have different tokenizers ({other}), so their "
                    "scores cannot be compared."
                )
            if not base and (unknown := tokenizer.unknown_tokenizer(file)):
                raise NeedsBaseError(f"{file.name} has {unknown}, which quantkit cannot build.")

    def add_tokenizer(self) -> None:
        """Put one into its folder. That takes a second or two, and a description needs none."""
        self.check_tokenizer()
        if self._base:
            copy_companions(self._base.folder, self.source.folder, {})
            return
        with _reading_header(self.file):
            tokenizer.write_tokenizer(self.file, self.source.folder)
