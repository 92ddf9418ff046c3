"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import copy
import fnmatch
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.checksums import Checksums
from quantkit.formats.files import check_version, read_json, refuse_impostor, write_json
from quantkit.formats.foreign import (
    ADAPTER_WEIGHTS,
    INDEX,
    WEIGHTS,
    list_files,
    not_a_folder,
    not_a_model,
)
from quantkit.formats.licence import CARD, LICENCE_FILES
from quantkit.formats.model_config import SETTINGS_FILES, read_config
from quantkit.formats.paths import folder_name, publishable
from quantkit.formats.tensors import Entry, TensorFiles, is_finite
from quantkit.formats.zero_tail import check_tail
from quantkit.phrases import first_line, name_some

_log = logging.getLogger(__name__)
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# The files that go with a model's weights. They are listed, as a folder may hold private ones too.
COMPANIONS = (
    "generation_config.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "*.tiktoken",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    *LICENCE_FILES,
)
METADATA_FILE = "quantkit.json"  # our own record, beside a checkpoint or an adapter
_METADATA_VERSION = 1
_AUTO_GPTQ_WEIGHTS = "gptq_model-*.safetensors"  # as AutoGPTQ names them
# Of the small files, those that an answer can depend on.
_TELLING = (
    *("generation_config.json", "tokenizer_config.json", "chat_template.j*", "quantkit.*"),
    *("additional_chat_templates/*", *SETTINGS_FILES),
)


def read_metadata(folder: Path) -> dict[str, Any]:
    """Empty for a folder that quantkit did not write."""
    path = folder / METADATA_FILE
    if not path.exists():
        return {}
    metadata = read_json(path)
    check_version(path, metadata, _METADATA_VERSION)
    return metadata


def write_metadata(folder: Path, metadata: Mapping[str, Any]) -> None:
    write_json(
        folder / METADATA_FILE, publishable({"format_version": _METADATA_VERSION, **metadata})
    )


def shard_names(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / INDEX).exists():
        named = [path.name for path in folder.glob(_AUTO_GPTQ_WEIGHTS)]
        return named if len(named) == 1 else [WEIGHTS]
    homes = read_json(folder / INDEX).get("weight_map")
    if not isinstance(homes, dict):
        raise QuantkitError(f"{folder / INDEX} has no weight_map. Restore or mend that file.")
    return sorted(set(map(str, homes.values())))


class _NoBar(tqdm):
    """Hides the progress of small downloads, or every command would start with empty bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


class Source:
    """A model's folder. From the Hub, small files come at once and weights when they are needed."""

    _config_only = False  # whether the folder's weights are those of another config

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        self.name = str(name)
        self.revision: str | None = None  # the commit, for a model from the Hub
        self._warned, self._found_nan = set[str](), False
        try:
            self.folder = Path(name).expanduser()
            is_file = self.folder.is_file()
        except (OSError, RuntimeError) as error:  # too long, forbidden, or ~ of an unknown user
            reason = getattr(error, "strerror", None) or error
            raise QuantkitError(
                f"Cannot open the model {self.name!r:.80} ({reason}). Give a folder or a Hub name."
            ) from None
        if is_file:
            raise QuantkitError(not_a_folder(self.folder))
        if not self.folder.is_dir():
            if not HUB_NAME.fullmatch(self.name):
                raise QuantkitError(f"There is no folder {name}. Check the path.")
            # Pickles and Python files are never fetched.
            small = ["config.json", INDEX, CARD, "quantkit.*", *SETTINGS_FILES, *COMPANIONS]
            self.folder = self._download(revision, small, _NoBar)
            self.revision = self.folder.name
            if self.unfetched(["config.json"]):
                raise self._offline("config.json")
            if absent := self.unfetched(_TELLING):
                self.warn(
                    f"The Hub cannot be reached, and the cache lacks {name_some(absent)}. Answers "
                    "may differ until it has been opened once online."
                )
        elif revision is not None:
            raise QuantkitError(f"{name} is a folder, which has no revisions. Drop --revision.")
        if not (self.folder / "config.json").is_file():
            refuse_impostor(self.folder / "config.json")
            raise QuantkitError(
                not_a_model(self.name, self._listing)
                or f"{name} has no config.json, so it is not a Hugging Face model. "
                "Give a folder written by `save_pretrained` or by `quantkit quantize`."
            )
        self.config = read_config(self.folder)

    def as_float(self) -> Self:
        """The config of the model that it was made from, as far as this one tells."""
        plain = copy.copy(self)
        plain.config = {key: x for key, x in self.config.items() if key != "quantization_config"}
        plain._config_only = True
        return plain

    @property
    def short_name(self) -> str:
        """For files that get published: without its owner on the Hub, or a local path."""
        return self.name.rpartition("/")[2] if self.revision else folder_name(self.folder)

    @property
    def has_weights(self) -> bool:
        """Whether all the weight files are on this machine."""
        paths = (self.folder / name for name in shard_names(self.folder))
        return not self._config_only and all(path.is_file() for path in paths)

    @property
    def has_no_weights(self) -> bool:
        """Whether none of them is. With only some, the folder is damaged."""
        return not any((self.folder / name).is_file() for name in shard_names(self.folder))

    @property
    def weights_refusal(self) -> str | None:
        """Why not, if it has weights, but only in files that quantkit does not read."""
        if not self.has_no_weights or set(shard_names(self.folder)) & {*self._listing}:
            return None
        if self.revision and not self._on_hub:  # the cache may hold what another tool fetched
            return None
        if self.revision and fnmatch.filter(self._listing, _AUTO_GPTQ_WEIGHTS):
            return None
        return not_a_model(self.name, self._listing)

    @cached_property
    def _on_hub(self) -> list[str]:
        """The repository's files, if the Hub's client has noted them. Early releases do not."""
        with suppress(AttributeError, getattr(hub, "CachedRepoTreeNotFoundError", OSError)):
            if self.revision:
                noted, cache = huggingface_hub.get_cached_repo_tree, self.folder.parents[2]
                return [x.path for x in noted(self.name, revision=self.revision, cache_dir=cache)]
        return []

    @property
    def _listing(self) -> list[str]:
        return self._on_hub or list_files(self.folder)

    def unfetched(self, patterns: Iterable[str]) -> list[str]:
        """Of the repository's files, those that the cache lacks, as it may when offline."""
        listed = (name for each in patterns for name in fnmatch.filter(self._on_hub, each))
        return [name for name in listed if not (self.folder / name).exists()]

    def warn(self, text: str) -> None:
        """Once, however often the model is opened from here."""
        if text not in self._warned:
            self._warned.add(text)
            _log.warning(f"{self.name}: {text}")

    @cached_property
    def checksums(self) -> Checksums:
        return Checksums(self.folder)

    @cached_property
    def files(self) -> TensorFiles:
        """The weights. Each tensor is checked when it is first read."""
        files = TensorFiles(shards := self.shards(), self._check_tensor)
        check_tail(files.entries)
        if twice := files.repeated:
            self.warn(f"Several of its files hold {name_some(twice)}. The last file's is read.")
        beside = (*self.folder.glob("model*.safetensors"), *self.folder.glob(ADAPTER_WEIGHTS))
        if unread := sorted(path.name for path in beside if path not in shards):
            adapter = " To run with its adapter, give the folder as --adapter too."
            self.warn(
                f"It also has {name_some(unread)}, which is not read as part of the model."
                + adapter * (ADAPTER_WEIGHTS in unread)
            )
        return files

    def _check_tensor(self, name: str, entry: Entry, tensor: Tensor) -> None:
        if self.checksums.vouches_for(name, entry, tensor) or self._found_nan:
            return
        # Single numbers may be open bounds. A request that meets a NaN fails, and others go on.
        if entry.shape and not is_finite(tensor):
            self._found_nan = True
            self.warn(f"{name} holds NaN or infinity, and so may others. Expect requests to fail.")

    def shards(self) -> list[Path]:
        """The weight files, downloaded if need be."""
        for wanted in shard_names(self.folder), [_AUTO_GPTQ_WEIGHTS]:  # the second is a last resort
            if self.revision and not self.has_weights:
                self._download(self.revision, wanted)
        paths = [self.folder / name for name in shard_names(self.folder)]
        missing = [path.name for path in paths if not path.is_file()]
        for name in missing:
            refuse_impostor(self.folder / name)
        if missing and (unfetched := self.unfetched([*missing, INDEX])):
            raise self._offline(name_some(unfetched))
        if missing == [WEIGHTS]:
            absent = f"{self.name} has no {WEIGHTS} or other safetensors. Give a model with those."
            raise QuantkitError(self.weights_refusal or absent)
        if missing:
            raise QuantkitError(
                f"{self.name} lacks {', '.join(missing)}, which its {INDEX} lists. "
                "Copy or download the model again."
            )
        return paths

    def _offline(self, lacking: str) -> QuantkitError:
        return QuantkitError(
            f"The Hugging Face Hub cannot be reached, and the cache of {self.name} lacks "
            f"{lacking}. Open it once with the network on and HF_HUB_OFFLINE unset."
        )

    def _download(self, revision: str | None, wanted: list[str], bar: Any = None) -> Path:
        try:
            folder = snapshot_download(
                self.name, revision=revision, allow_patterns=wanted, tqdm_class=bar
            )
        except hub.GatedRepoError:
            cause = (
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        except hub.RevisionNotFoundError:
            cause = f"{self.name} has no revision {revision!r}. Give a branch, tag or commit."
        except (hub.RepositoryNotFoundError, hub.HFValidationError):
            cause = (
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. "
                "Check the name. For a private model, run `hf auth login` or set HF_TOKEN."
            )
        except Exception as error:  # the HTTP client's errors share no base class with OSError
            if cached := getattr(error, "snapshot_path", None):  # offline, with some of the files
                return Path(cached)
            reason = first_line(error.__cause__ or error)
            cause = (
                f"{self.name} is not a folder, and the Hugging Face Hub did not supply it "
                f"({reason}). Check the name, the network and HF_TOKEN, or give a local folder."
            )
        else:
            return Path(folder)
        raise QuantkitError(cause)
