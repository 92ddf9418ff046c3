"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from huggingface_hub import errors as hub
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from quantkit.errors import QuantkitError
from quantkit.formats.coding import HEAD
from quantkit.formats.files import check_version, read_json, write_json
from quantkit.formats.tensors import TensorFiles
from quantkit.phrases import first_line, name_some

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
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
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)
ADAPTER_CONFIG, DRAFT_CONFIG = "adapter_config.json", "draft.json"
METADATA_FILE = "quantkit.json"  # our own record, beside a checkpoint or an adapter
_METADATA_VERSION = 1
# Some quantizers keep their settings in a file of their own, and AutoGPTQ names its weights.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_AUTO_GPTQ_WEIGHTS = "gptq_model-*.safetensors"
_OTHER_WEIGHTS = re.compile(r"(?!training_args\.).*\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack)")
_ONLY_SAFETENSORS = (
    "quantkit reads only the safetensors that transformers' `save_pretrained` writes, and never a "
    "pickle (.bin, .pt), which can run code. Convert the model with that."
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
    write_json(folder / METADATA_FILE, {"format_version": _METADATA_VERSION, **metadata})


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


def _read_config(folder: Path) -> dict[str, Any]:
    """config.json, with all that is said of the quantization under `quantization_config`."""
    config = read_json(folder / "config.json")
    if "compression_config" in config and not config.get("quantization_config"):
        config["quantization_config"] = config.pop("compression_config")
    text = config.get("text_config")
    if isinstance(text, dict) and (inner := text.pop("quantization_config", None)):
        config["quantization_config"] = config.get("quantization_config") or inner
    for name, method in _SETTINGS_FILES.items():
        stated = config.get("quantization_config") or {}
        ours = isinstance(stated, dict) and stated.get("quant_method", method) == method
        if ours and (folder / name).is_file():
            beside = read_json(folder / name)
            config["quantization_config"] = {"quant_method": method} | beside | stated
    # transformers saves a multimodal config as tied by default, and unties a head that is stored.
    if isinstance(text, dict) and text.get("tie_word_embeddings") is False and _has_head(folder):
        config["tie_word_embeddings"] = False
    return config


def _has_head(folder: Path) -> bool:
    """As far as the files that are here tell."""
    whole = [folder / WEIGHTS] if (folder / WEIGHTS).is_file() else []
    names = TensorFiles(whole).entries or read_json(folder / INDEX, optional=True).get("weight_map")
    return any(f"{HEAD}." in name for name in names or ())


def _not_a_model(name: str, folder: Path) -> str:
    if (folder / ADAPTER_CONFIG).exists():
        return f"{name} is an adapter. Give the model that it is for, with --adapter {name}."
    if (folder / DRAFT_CONFIG).exists():
        return f"{name} holds draft heads. Give their model, with --speculate {name}."
    return (
        f"{name} has no config.json, so it is not a Hugging Face model. "
        "Give a folder written by `save_pretrained` or by `quantkit quantize`."
    )


class _NoBar(tqdm):
    """Hides the progress of small downloads, or every command would start with empty bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


class Source:
    """A model's folder. From the Hub, small files come at once and weights when they are needed."""

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        self.name = str(name)
        self.revision: str | None = None  # the commit, for a model from the Hub
        try:
            self.folder = Path(name).expanduser()
            is_file = self.folder.is_file()
        except (OSError, RuntimeError) as error:  # too long, forbidden, or ~ of an unknown user
            reason = getattr(error, "strerror", None) or error
            raise QuantkitError(
                f"Cannot open the model {self.name!r:.80} ({reason}). Give a folder or a Hub name."
            ) from None
        if is_file:
            raise QuantkitError(f"{name} is a file. Give the folder that holds config.json.")
        if not self.folder.is_dir():
            if not HUB_NAME.fullmatch(self.name):
                raise QuantkitError(f"There is no folder {name}. Check the path.")
            # Pickles and Python files are never fetched.
            small = ["config.json", INDEX, "quantkit.*", *_SETTINGS_FILES, *COMPANIONS]
            self.folder = self._download(revision, small, _NoBar)
            self.revision = self.folder.name
        elif revision is not None:
            raise QuantkitError(f"{name} is a folder, which has no revisions. Drop --revision.")
        if not (self.folder / "config.json").is_file():
            raise QuantkitError(_not_a_model(self.name, self.folder))
        self.config = _read_config(self.folder)

    def as_float(self) -> Self:
        """The config of the model that it was made from, as far as this one tells."""
        plain = copy.copy(self)
        plain.config = {key: x for key, x in self.config.items() if key != "quantization_config"}
        return plain

    @property
    def short_name(self) -> str:
        """For files that get published: without its owner on the Hub, or a local path."""
        return self.name.rpartition("/")[2] if self.revision else self.folder.resolve().name

    @property
    def has_weights(self) -> bool:
        """Whether all the weight files are on this machine."""
        return all((self.folder / name).is_file() for name in shard_names(self.folder))

    @property
    def has_no_weights(self) -> bool:
        """Whether none of them is. With only some, the folder is damaged."""
        return not any((self.folder / name).is_file() for name in shard_names(self.folder))

    @property
    def weights_refusal(self) -> str | None:
        """Why not, if the folder has weights, but only in files that quantkit does not read."""
        found = sorted(x.name for x in self.folder.iterdir() if _OTHER_WEIGHTS.fullmatch(x.name))
        # A snapshot of the Hub may hold what another tool fetched, and lack what we would.
        if self.revision or not found or not self.has_no_weights:
            return None
        return f"{self.name} has {name_some(found)}, but no {WEIGHTS}. {_ONLY_SAFETENSORS}"

    def shards(self) -> list[Path]:
        """The weight files, downloaded if need be."""
        for wanted in shard_names(self.folder), [_AUTO_GPTQ_WEIGHTS]:  # the second is a last resort
            if self.revision and not self.has_weights:
                self._download(self.revision, wanted)
        paths = [self.folder / name for name in shard_names(self.folder)]
        missing = [path.name for path in paths if not path.is_file()]
        if missing == [WEIGHTS]:
            absent = f"{self.name} has no {WEIGHTS}. {_ONLY_SAFETENSORS}"
            raise QuantkitError(self.weights_refusal or absent)
        if missing:
            raise QuantkitError(
                f"{self.name} lacks {', '.join(missing)}, which its {INDEX} lists. "
                "Copy or download the model again."
            )
        return paths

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
            reason = first_line(error.__cause__ or error)
            cause = (
                f"{self.name} is not a folder, and the Hugging Face Hub did not supply it "
                f"({reason}). Check the name, the network and HF_TOKEN, or give a local folder."
            )
        else:
            return Path(folder)
        raise QuantkitError(cause)
