"""Finding lm-eval's tasks by name, and the user's own by path."""

import difflib
import logging
from collections.abc import Iterator, Mapping
from contextlib import chdir
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from quantkit.errors import QuantkitError
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
_ENDINGS = (".yaml", ".yml")


@cache
def _built_in() -> Any:
    """This reads thousands of files, so a task of the user's own does without it."""
    return TaskManager()


def locate(given: str) -> list[str | Path]:
    """A file or folder, or the names of lm-eval's tasks. As in lm-eval, a name goes first."""
    is_path = given.endswith(_ENDINGS) or "/" in given or given.startswith(".")
    if not is_path and (names := _built_in().match_tasks([given])):
        return list(names)
    if (path := Path(given).expanduser()).exists():
        return [path.resolve()]
    if is_path:
        raise QuantkitError(f"There is no task file or folder {given}. Check the path.")
    close = difflib.get_close_matches(given, _built_in().all_tasks)
    fix = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them."
    raise QuantkitError(f"lm-eval has no task {given!r:.80}, and it is no file or folder. {fix}")


def _configs(path: Path) -> list[tuple[Path, dict[str, Any]]]:
    """Groups come last, so that their settings for a task win. No code of theirs runs yet."""
    files = sorted(x for x in (path.iterdir() if path.is_dir() else [path]) if x.suffix in _ENDINGS)
    configs = [(file, load_yaml(file, resolve_func=False)) for file in files]
    if not (found := [pair for pair in configs if pair[1].keys() & {"task", "group"}]):
        raise QuantkitError(
            f"{path} defines no task. Give a YAML file that has the key `task`, as lm-eval's do, "
            "or a folder of such files."
        )
    return sorted(found, key=lambda pair: "group" in pair[1])


def _members(config: Mapping[str, Any]) -> Iterator[str]:
    listed = config.get("task")
    for member in listed if isinstance(listed, list) else [listed]:
        yield from _members(member) if isinstance(member, dict) else [str(member)]


def _find(file: Path, config: Mapping[str, Any]) -> tuple[Any, str]:
    """A manager, and what it calls the file. A group may name its folder's tasks, and lm-eval's."""
    if "group" not in config:
        return TaskManager(include_defaults=False), str(file)
    own = TaskManager(include_path=file.parent, include_defaults=False)
    if getattr(own.task_index.get(name := config["group"]), "yaml_path", None) != file:
        raise QuantkitError(
            f"lm-eval does not find the group of {file}. Give the file the ending .yaml, and the "
            "group a name that no other in its folder has."
        )
    named = {member for group in own.all_groups for member in _members(own.task_index[group].cfg)}
    return own if named <= set(own.all_tasks) else TaskManager(include_path=file.parent), name


def _refuse_unsafe(name: str, is_unsafe: object) -> None:
    if is_unsafe:
        raise QuantkitError(
            f"{name} runs code that the model writes, which quantkit never does. Run it in a "
            "sandbox, with lm-eval against `quantkit serve`."
        )


def _build(manager: Any, name: str) -> dict[str, Any]:
    if entry := manager.task_index.get(name):  # since merely loading such a task may fetch code
        _refuse_unsafe(name, (entry.cfg or {}).get("unsafe_code"))
    loaded: dict[str, Any] = manager.load([name])
    for each, task in loaded["tasks"].items():
        _refuse_unsafe(each, getattr(task, "UNSAFE_CODE", False))
    return loaded


def _check_columns(name: str, task: Any, limit: int | None) -> None:
    """lm-eval takes a misspelt column for text, and fails on a bad value without saying where."""
    columns, config = list(getattr(task, "features", ())), task.config
    is_index = config.output_type == "multiple_choice" and not config.process_results
    for key in "doc_to_text", "doc_to_target":
        if not (columns and isinstance(word := getattr(config, key), str)):
            continue
        if word not in columns and word.isidentifier():
            _log.warning(
                f"The data of {name} has no column {word}, so that word is the {key} of every "
                f"example. Its columns are {name_some(columns, 12)}."
            )
        elif word in columns and (key == "doc_to_text" or is_index):
            for number, row in enumerate(islice(task.eval_docs, limit), 1):
                if row[word] is None or isinstance(row[word], float):
                    raise QuantkitError(
                        f"In row {number:,} of the data of {name}, {word} is "
                        f"{'missing' if row[word] is None else row[word]}. Give every row a text "
                        "there, or the number of a choice with no decimal point."
                    )


def load(source: str | Path, limit: int | None) -> Iterator[dict[str, Any]]:
    """Tasks and groups by their names, as lm-eval's `evaluate` takes them."""
    if isinstance(source, str):
        yield _build(_built_in(), source)
        return
    for file, config in _configs(source):
        manager, name = _find(file, config)
        try:
            loaded = _build(manager, name)
        except FileNotFoundError:
            # lm-eval looks for data from the current folder. A baseline must work from any.
            with chdir(file.parent):
                loaded = _build(manager, name)
        for each, task in loaded["tasks"].items():
            _check_columns(each, task, limit)
        yield loaded
