"""`--push`: uploading a finished checkpoint to the Hugging Face Hub, in one commit."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub import errors as hub
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from quantkit.errors import QuantkitError
from quantkit.evaluation.card import CHART
from quantkit.evaluation.repeat import RECIPE_FILE
from quantkit.formats.foreign import ADAPTER_CONFIG, DRAFT_CONFIG, INDEX
from quantkit.formats.licence import CARD, LICENCE_FILES
from quantkit.formats.source import COMPANIONS, METADATA_FILE, Source
from quantkit.phrases import first_line, name_some

_log = logging.getLogger(__name__)
_OF_ANY_MODEL = ("config.json", ADAPTER_CONFIG, DRAFT_CONFIG, "*.safetensors", "*.bin", "*.gguf")
# What an earlier checkpoint may have had. Its owner may have added the licence, so that stays.
_OF_A_CHECKPOINT = (
    *("model*.safetensors", INDEX, "quantkit.*", RECIPE_FILE, CHART),
    *(pattern for pattern in COMPANIONS if pattern not in LICENCE_FILES),
)
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write to it."


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """A pattern starts at the repository's root, and its * crosses no folder."""
    return [x for x in names if any(PurePosixPath("/", x).match(f"/{each}") for each in patterns)]


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause(error: Exception) -> str:
    if isinstance(error, hub.LocalTokenNotFoundError):
        return f"There is no token for the Hub. {_LOG_IN}"
    said = getattr(error, "server_message", None) or first_line(error) or type(error).__name__
    if _status(error) in (401, 403):
        return f"The Hub does not let this token write there ({said}). {_LOG_IN}"
    return f"The request to the Hub failed ({said}). Check the network and HF_HUB_OFFLINE."


class Repository:
    """Where a checkpoint of `source` goes. Making one checks only the form of its name."""

    def __init__(self, name: str, source: Source) -> None:
        try:
            validate_repo_id(name)
        except hub.HFValidationError as error:
            raise QuantkitError(
                f"--push {name!r} is no name on the Hub. Give OWNER/NAME. {first_line(error)}"
            ) from None
        self.name, self._source, self._api = name, source, HfApi()
        self._files: list[str] | None = None  # None while it does not exist
        self._added: list[str] = []

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client's errors share no base class with OSError
            cause = error if isinstance(error, QuantkitError) else _cause(error)
            raise QuantkitError(f"Cannot push to {self.name}. {cause}") from None

    def _list(self) -> None:
        """Only a checkpoint of quantkit's is ever replaced, and never the model itself."""
        try:
            self._files = self._api.list_repo_files(self.name)
        except hub.RepositoryNotFoundError:
            self._files = None
        files = self._files or []
        if self._source.revision and self.name.casefold() == self._source.name.casefold():
            raise QuantkitError("It is the model that is being quantized. Give another name.")
        theirs = _matching(files, _OF_ANY_MODEL)
        if theirs and not {METADATA_FILE, "config.json"} <= {*files}:
            raise QuantkitError(
                f"It holds {name_some(theirs)}, of a model that is no checkpoint of quantkit's. "
                "Give another name, or delete those files."
            )

    def check(self) -> None:
        """All that can be known without creating anything. A bare name becomes the user's."""
        with self._asking():
            user = self._api.whoami()
            if "/" not in self.name:
                self.name = f"{user['name']}/{self.name}"
            if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise QuantkitError(f"The token can only read. {_LOG_IN}")
            self._list()
            if self._files is not None:
                self._check_write_access()
        if self._files and METADATA_FILE in self._files:
            _log.warning(f"The push will replace the checkpoint that {self.name} holds.")
        elif self._files and CARD in self._files:
            _log.warning(f"The push will replace the {CARD} of {self.name}.")

    def _check_write_access(self) -> None:
        try:
            self._api.auth_check(self.name, write=True)
        except hub.HfHubHTTPError as error:
            if _status(error) != 404:  # a Hub of one's own may lack the route
                raise

    @property
    def plan(self) -> str:
        """For people, after `check`."""
        kind = "a new private repository" if self._files is None else "whose visibility is kept"
        return f"{self.name}, {kind}"

    def create(self) -> None:
        """Nothing else shows whether a token may. It is private, as publishing cannot be undone."""
        if self._files is None:
            with self._asking():
                self._api.create_repo(self.name, private=True, exist_ok=True)
            _log.info(f"Created {self.name} as a private repository.")

    def add(self, staged: Path) -> None:
        """Note the checkpoint's files, before they move into a folder that may have others."""
        paths = (path for path in sorted(staged.rglob("*")) if path.is_file())
        self._added = [path.relative_to(staged).as_posix() for path in paths]

    def _stale(self) -> list[str]:
        """Loaders would take an earlier checkpoint's shards or templates for this one's."""
        files = self._files if self._files and METADATA_FILE in self._files else []
        return [name for name in _matching(files, _OF_A_CHECKPOINT) if name not in self._added]

    def _by_hand(self, folder: Path) -> str:
        deletions = (word for name in self._stale() for word in ("--delete", name))
        command = ["hf", "upload", self.name, str(folder), ".", "--private", *deletions]
        return (
            f"The checkpoint is kept in {folder}, with its quality report in {CARD}. "
            f"To upload it, run: {shlex.join(command)}"
        )

    def upload(self, folder: Path) -> None:
        _log.info(f"Uploading {folder} to {self.name}.")
        try:
            with self._asking():
                self._list()  # again, since hours may have passed
                added = [CommitOperationAdd(name, folder / name) for name in self._added]
                deleted = [CommitOperationDelete(name) for name in self._stale()]
                message = "Upload a checkpoint with quantkit"
                self._api.create_commit(self.name, [*deleted, *added], commit_message=message)
        except QuantkitError as error:
            raise QuantkitError(f"{error} {self._by_hand(folder)}") from None
        except (KeyboardInterrupt, SystemExit):
            _log.info(self._by_hand(folder))
            raise
