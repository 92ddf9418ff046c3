"""The commands that make a checkpoint again, when they are typed in its folder.

They are `quantize`, and then any `finetune` of its result. Only the card holds them, since their
paths depend on where the checkpoint was written, and no other file does.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path

from quantkit.formats.licence import CARD
from quantkit.formats.paths import relative_path
from quantkit.formats.source import Source

RECIPE_FILE = "recipe.yaml"
_SCRIPT = re.compile(r"^## How to repeat it$.*?^```sh\n(.+?)\n```", re.DOTALL | re.MULTILINE)
_OUT = "repeated"
_BEFORE_INPUTS = ("quantize", "finetune", "--data", "--base")

Words = list[str]  # of a command, without `quantkit` and its output


def model_word(source: Source, out: Path) -> str:
    return source.name if source.revision else relative_path(source.name, out)


def data_word(data: str | Path | None, out: Path) -> str | None:
    if data is None or not Path(data).expanduser().exists():
        return data if data is None else str(data)
    return relative_path(data, out)


def machine_options(device: str, threads: int | None) -> dict[str, object]:
    """They change the order of sums, and so can change a code."""
    return {"--device": None if device == "auto" else device, "--threads": threads}


def command_words(command: str, model: str, options: Mapping[str, object]) -> Words:
    """Options that are None are left out."""
    given = (str(word) for pair in options.items() if pair[1] is not None for word in pair)
    return [command, model, *given]


def _is_local(before: str, word: str) -> bool:
    return before in _BEFORE_INPUTS and word.startswith(".")


def _with_previous(words: Words) -> Iterator[tuple[str, str]]:
    return zip(["", *words], words, strict=False)


def output_of(number: int) -> str:
    """Where a command writes that is not the last. They count from 1."""
    return f"{_OUT}-{number}"


def _on_the_card(folder: Path) -> list[Words]:
    """Empty unless they are as `script` writes them."""
    try:
        found = _SCRIPT.search((folder / CARD).read_text(encoding="utf-8"))
        lines = [shlex.split(line) for line in found[1].splitlines()] if found else []
    except (OSError, ValueError):
        return []
    commands = [words[1:-2] for words in lines]
    return commands if found and script(commands) == found[1] else []


def earlier_commands(folder: Path, out: Path) -> list[Words]:
    """Those of the checkpoint in `folder`, to be typed in `out`. Empty if it has none."""
    commands = _on_the_card(folder) if (folder / RECIPE_FILE).is_file() else []

    def moved(before: str, word: str) -> str:
        placed = _is_local(before, word) and not word.startswith("./")  # which gives only a name
        return relative_path(word, out, folder) if placed else word

    return [[*starmap(moved, _with_previous(words))] for words in commands]


def local_inputs(commands: Sequence[Words]) -> list[str]:
    pairs = (pair for words in commands for pair in _with_previous(words))
    return list(dict.fromkeys(word for before, word in pairs if _is_local(before, word)))


def script(commands: Sequence[Words]) -> str:
    outs = [*map(output_of, range(1, len(commands))), _OUT]
    pairs = zip(commands, outs, strict=True)
    return "\n".join(shlex.join(["quantkit", *words, "-o", out]) for words, out in pairs)
