"""The folder where a run keeps its finished work until the output is whole."""

import fcntl
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.files import check_version, folder_bytes, sync, write_json
from quantkit.formats.foreign import ADAPTER_CONFIG, DRAFT_CONFIG
from quantkit.phrases import format_bytes

_log = logging.getLogger(__name__)
_SUFFIX = ".partial"
_LOCK = "quantkit.lock"  # also marks the folder as ours to empty
_VERSION = 1
# Nothing loads a folder without one of these, so they go last.
_CONFIGS = ("config.json", ADAPTER_CONFIG, DRAFT_CONFIG)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Workspace:
    """OUT.partial, or OUT/.partial when OUT exists: that may be a mount, which no rename enters."""

    def __init__(self, out: str | Path) -> None:
        self.out = out = Path(out).expanduser()
        self.folder = out / _SUFFIX
        if out.name:
            beside = out.with_name(out.name + _SUFFIX)
            # Unlike Path's methods, these do not raise where we may not look.
            if not os.path.isdir(out) or os.path.exists(beside / _LOCK):  # noqa: PTH110, PTH112
                self.folder = beside
        self.staged = self.folder / "checkpoint"

    @property
    def free_bytes(self) -> int:
        """The free disk space, plus what an earlier attempt has already written."""
        return shutil.disk_usage(self.nearest_folder()).free + folder_bytes(self.folder)

    def require_space(self, needed: int, fewer: str | None = None) -> None:
        """`fewer` is an option that would lower the need."""
        if needed > (free := self.free_bytes):
            lower = f"use fewer {fewer}, " if fewer else ""
            raise QuantkitError(
                f"This run needs {format_bytes(needed)} beside {self.out}, and only "
                f"{format_bytes(free)} is free. Free some space, {lower}or give another -o."
            )

    def check(self, *inputs: str | Path | None) -> None:
        """Refuse an output that is occupied or cannot be written, leaving no trace.

        Nor may any of the run's `inputs` lie in the folder that it will empty.
        """
        for path in filter(None, inputs):
            if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.folder)):
                raise QuantkitError(
                    f"{path} lies in {self.folder}, which writing {self.out} would empty. "
                    "Move it, or give another output with -o."
                )
        try:
            ours = (self.folder / _LOCK).exists()
            if ours and self.out.is_dir():  # stray files must not cost the work that is done
                self._check_room()
            elif self._others() if self.out.is_dir() else os.path.lexists(self.out):
                raise QuantkitError(
                    f"{self.out} already exists and is not an empty folder. "
                    "Remove it, or give another output folder with -o."
                )
            if self.folder.exists() and not ours and any(self.folder.iterdir()):
                raise QuantkitError(
                    f"{self.folder} is needed for work in progress, but holds other files. "
                    "Move it, or give another output folder with -o."
                )
            tempfile.TemporaryFile(dir=self.nearest_folder()).close()
        except OSError as error:
            raise QuantkitError(
                f"Cannot write to {self.out}: {error.strerror}. Give another output folder with -o."
            ) from None

    @contextmanager
    def claim(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for one run. Earlier work is kept only if its `identity` is the same."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / _LOCK).open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise QuantkitError(
                        f"Another run is writing {self.out}. "
                        "Wait for it, or give another output folder with -o."
                    ) from None
                self._adopt(json.loads(json.dumps({"format_version": _VERSION, **identity})))
                yield
        except OSError as error:
            raise QuantkitError(
                f"The run stopped at a file error: {error}. Mend that and repeat the command; "
                f"the work so far is kept in {self.folder}."
            ) from None
        except (KeyboardInterrupt, SystemExit):
            if self.folder.exists():
                _log.info(f"The work so far is in {self.folder}. Repeat the command to resume.")
            raise

    def recall(self, name: str) -> Any:
        """What `record` stored, or None."""
        try:
            return json.loads((self.folder / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def record(self, name: str, content: object) -> None:
        write_json(self.folder / f"{name}.json", content)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Compute JSON data, unless an earlier attempt at this run did."""
        if self.recall(name) is None:
            self.record(name, compute())
        return self.recall(name)

    def stage(self) -> Path:
        """An empty folder to build the checkpoint in."""
        shutil.rmtree(self.staged, ignore_errors=True)
        self.staged.mkdir()
        return self.staged

    def publish(self) -> None:
        for path in self.staged.rglob("*"):
            sync(path)
        if self.out.is_dir():
            self._move_in()
        else:
            self.staged.rename(self.out)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _move_in(self) -> None:
        """Move file by file. A stop removes them again, or they would block the next attempt."""
        self._check_room()
        names = sorted((path.name for path in self.staged.iterdir()), key=_CONFIGS.__contains__)
        try:
            for name in names:
                shutil.move(self.staged / name, self.out / name)
        except BaseException:
            for name in reversed(names):
                _remove(self.out / name)
            raise

    def _others(self) -> list[Path]:
        return [
            path for path in self.out.iterdir() if path != self.folder and path.name != ".DS_Store"
        ]

    def _check_room(self) -> None:
        for path in self._others():
            of_a_model = path.name in _CONFIGS or ".safetensors" in path.name
            if of_a_model or (self.staged / path.name).exists():
                raise QuantkitError(
                    f"{path} has appeared where the checkpoint goes. Move it away and repeat the "
                    f"command; the work so far is kept in {self.folder}."
                )

    def _adopt(self, identity: dict[str, Any]) -> None:
        earlier = self.recall("run")
        if earlier == identity:
            return
        if earlier:
            check_version(self.folder / "run.json", earlier, _VERSION, f"remove {self.folder}")
            keys = identity | earlier
            changed = ", ".join(key for key in keys if earlier.get(key) != identity.get(key))
            _log.warning(f"Starting afresh: the run in {self.folder} differs in its {changed}.")
        (self.folder / "run.json").unlink(missing_ok=True)  # first, in case we are killed here
        for path in self.folder.iterdir():
            if path.name != _LOCK:
                _remove(path)
        self.record("run", identity)

    def nearest_folder(self) -> Path:
        return next(
            path for path in (self.folder, *self.folder.absolute().parents) if path.exists()
        )
