"""What commands share, declared once. An option's name is a keyword of the library."""

import os
import re
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]


class _Command(click.Command):
    allow_extra_args = True  # so as to refuse them with advice

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        dashed = any(re.match(r"-[^=]*\s", word) for word in args)
        try:
            extra = super().parse_args(ctx, args)
        except click.NoSuchOption:
            if dashed:
                ctx.fail(
                    "Text that starts with - reads as an option. Put it last, after a bare --."
                )
            raise
        if extra and not ctx.resilient_parsing:
            ctx.fail(
                f"{extra[0]!r} is one argument too many. Put quotes around text with spaces, "
                "and an option's name before its value."
            )
        return extra


def subcommand(word: str, summary: str) -> Callable[[Callable[..., None]], click.Command]:
    epilog = "MODEL is a folder, or a name on the Hugging Face Hub."
    return click.command(word, cls=_Command, short_help=summary, epilog=epilog)


def _whole(least: int, most: int | None) -> Callable[[str], int]:
    """A type of option. click's own would fill the help with ranges."""

    def number(text: str) -> int:
        given = int(text) if str(text).removeprefix("-").isdecimal() else None
        if given is None or given < least or (most is not None and given > most):
            bounds = f"from {least} to {most}" if most else f"of {least} or more"
            raise click.BadParameter(f"{text!r} will not do. Give a whole number {bounds}.")
        return given

    return number


def name(text: str) -> str:
    """The type of most arguments. An empty one would stand for the current folder."""
    if not text:
        raise click.BadParameter("It is empty. If it comes from a shell variable, set that.")
    if os.path.expanduser(text).startswith("~"):  # noqa: PTH111
        raise click.BadParameter(
            f"{text} is in the home of no user. Start it with ~/ or ./ instead."
        )
    return text


def _output(text: str) -> str:
    """safetensors would refuse such a path only after the work is done."""
    try:
        os.fsencode(name(text)).decode()
    except UnicodeError:
        raise click.BadParameter(
            "The name is not valid UTF-8. Give one in plain letters."
        ) from None
    return text


def _one_adapter(_ctx: click.Context, _: click.Parameter, given: tuple[str, ...]) -> str | None:
    if len(given) > 1:
        raise click.BadParameter("Only serve takes several adapters. Give one.")
    return given[0] if given else None


def _named_adapters(
    _ctx: click.Context, _: click.Parameter, given: tuple[str, ...]
) -> str | dict[str, str] | None:
    folders: dict[str, str] = {}
    for text in given:
        label, equals, folder = text.partition("=")
        path = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
        if not equals or os.path.exists(path):  # noqa: PTH110
            if len(given) == 1:
                return text
            label, folder = Path(path).name, text
        if not (label and folder):
            raise click.BadParameter(f"{text!r} lacks a name or a folder. Give NAME=DIR.")
        if label in folders:
            raise click.BadParameter(
                f"Two adapters are named {label!r}. Give each its own name, as NAME=DIR."
            )
        folders[label] = name(folder)
    return folders or None


def check_served_name(served: str, adapters: object) -> None:
    if isinstance(adapters, dict) and served in adapters:
        raise click.UsageError(
            f"An adapter and the model are both named {served!r}. Give the adapter another name, "
            "as --adapter NAME=DIR, or the model another with --served-model-name."
        )


def option(*names: str, help: str, also: str = "", unset: str = "", **settings: Any) -> Decorator:
    """`also` adds what holds for one command, and `unset` puts the default into words."""
    text = f"{help} {also}".strip() + (f"  [default: {unset}]" if unset else "")
    if not settings.get("is_flag"):
        settings = {"type": name, "show_default": not unset} | settings
    return click.option(*names, help=text, **settings)


def count(*names: str, least: int = 1, most: int | None = None, **settings: Any) -> Decorator:
    return option(*names, type=_whole(least, most), metavar="N", **settings)


def group(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, each: each(inner), reversed(options), command)


# A command calls these with its own default, or with `required`.
out = partial(option, "-o", "--out", type=_output, metavar="OUT", help="A new or empty folder.")
seed = partial(option, "--seed", type=int, metavar="N", help="Fixes every random choice.")
steps = partial(count, "--steps", help="Training steps.")
seq_len = partial(count, "--seq-len", least=2, help="Most tokens in a sample or window.")
max_tokens = partial(count, "--max-tokens", help="Most tokens in an answer.")
max_model_len = partial(
    count,
    "--max-model-len",
    least=2,
    help="Most tokens in a prompt and its answer.",
    unset="the model's context",
)
kv_cache = partial(
    option,
    "--kv-cache",
    type=click.Choice(["auto", "float", "fp8", "int8"]),
    metavar="TYPE",
    help="Of the KV cache: float, fp8, int8, or auto, which is fp8 if the checkpoint has scales "
    "for it, else float.",
)


def data(**settings: Any) -> Decorator:
    forms = "Text, JSON, JSONL, CSV, Parquet, a folder, or a Hub data set: NAME[:CONFIG][:SPLIT]."
    column = "The column that holds the text or the messages."
    return group(
        option("--data", metavar="FILE|DATASET", help=forms, **settings),
        option("--column", metavar="NAME", help=column, unset="found unaided"),
    )


def base(**settings: Any) -> Decorator:
    return group(
        option("--base", metavar="MODEL", help="The original, unquantized model.", **settings),
        option("--base-revision", metavar="REV", help="As --revision, for the base."),
    )


model = click.argument("model", type=name)
json = option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
revision = option("--revision", metavar="REV", help="Branch, tag or commit of MODEL on the Hub.")
_ADAPTER = "A LoRA adapter in PEFT's format, to run beside the weights."
adapter = option(
    "--adapter",
    metavar="DIR",
    multiple=True,  # or click would keep the last in silence
    callback=_one_adapter,
    help=_ADAPTER,
)
_adapters = option(
    "--adapter",
    metavar="DIR",
    multiple=True,
    callback=_named_adapters,
    help=_ADAPTER,
    also="One alone answers every request. Repeat it, or give NAME=DIR, and a request's model "
    "chooses an adapter or MODEL itself. NAME defaults to the folder's.",
)
device = option(
    "--device",
    metavar="NAME",
    default="auto",
    help="cpu, cuda, cuda:N, or auto, which takes a GPU if there is one.",
)
threads = count(
    "--threads", most=1024, help="CPU threads.", unset="the cores that this process may use"
)
temperature = option(
    "--temperature",
    type=float,
    metavar="T",
    help="0 takes the likeliest token.",
    unset="the model's; else 0, or 1 with --seed",
)
pp = count("--pp", default=1, help="Divide the layers into a pipeline of N stages.")

loading = group(revision, device, threads)

ranks = group(
    count(
        "--tp",
        default=1,
        help="Divide each layer among N ranks: processes that start here, or torchrun's.",
    ),
    pp,
    option("--sp", is_flag=True, help="With --tp, divide norms and residuals too, by token."),
)

WINDOW_SETTINGS = ("column", "seq_len", "stride", "windows")  # the first comes with `data`
windows = group(
    seq_len(unset="2048, or the model's context if less"),
    count("--stride", help="Tokens from one window's start to the next's.", unset="no overlap"),
    count("--windows", help="Score only this many, evenly spaced.", unset="all"),
)

_engine = group(
    loading,
    kv_cache(default="auto"),
    option(
        "--kv-memory",
        metavar="SIZE",
        help="Size of the KV pool, such as 700MB.",
        unset="up to half the free memory; on a GPU, 90%",
    ),
    max_model_len(),
    count("--max-requests", help="Most requests that run at once. Others wait.", unset="64"),
    option(
        "--speculate",
        metavar="off|ngram|PATH",
        help="Draft tokens ahead for speed, with no change to answers: by looking them up in the "
        "prompt, or with a smaller model or draft heads.",
        unset="looking up, except in bench and on a GPU",
    ),
)
engine = group(_engine, adapter, ranks)
served_engine = group(_engine, _adapters, ranks)
