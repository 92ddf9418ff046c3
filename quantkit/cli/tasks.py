"""What `eval` and `check` share for tasks: their options, and a list of flipped answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from quantkit.cli import options, terminal

if TYPE_CHECKING:
    from quantkit.evaluation.tasks.results import Flip, Metric

SETTINGS = ("limit", "num_fewshot", "apply_chat_template")
_SHOWN = 5


def _names(_ctx: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if given and not names:
        raise click.BadParameter("It names no task. Give a name, a YAML file or a folder.")
    return names or None


task_options = options.group(
    options.option(
        "--tasks",
        metavar="TASKS",
        multiple=True,
        callback=_names,
        help="Names of lm-eval's tasks, or YAML files or folders of your own, between commas.",
    ),
    options.count("--limit", help="Run only the first N examples of each task.", unset="all"),
    options.count(
        "--num-fewshot", least=0, help="Solved examples in each prompt.", unset="the task's"
    ),
    options.option(
        "--apply-chat-template",
        is_flag=True,
        callback=lambda _ctx, _, given: given or None,
        help="Put each task's prompts to the model as a chat.",
    ),
)


def print_flips(found: "Sequence[tuple[Metric, Sequence[Flip] | None]]") -> None:
    from quantkit.evaluation.tasks.results import first_flips

    flips = first_flips(found, _SHOWN + 1)
    for name, flip in flips[:_SHOWN]:
        expected = f", not {flip.expected!r}" if flip.now == "wrong" else ""
        terminal.write(f"\nNow {flip.now}: {name}, example {flip.example}\n")
        terminal.write(f"  {flip.prompt!r}\n  answered {flip.answer!r}{expected}\n")
    if flips[_SHOWN:]:
        terminal.write("\n--json lists every answer that flipped.\n")
