"""Options that several commands share. Their names are the keywords of `quantkit.LLM`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _group(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = _group(
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
)

revision_option = _group(
    click.option("--revision", help="Branch, tag or commit of a model on the Hub.")
)

backend_options = _group(
    revision_option,
    click.option(
        "--device",
        default="auto",
        show_default=True,
        help="auto, cpu, cuda or cuda:N. auto takes a GPU if there is one.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(min=1),
        metavar="N",
        help="CPU threads.  [default: the cores that this process may use]",
    ),
    click.option(
        "--kv-cache",
        type=click.Choice(["auto", "float", "fp8", "int8"]),
        default="auto",
        show_default=True,
        help="Type of the KV cache. auto is fp8 if the checkpoint has scales for it, else float.",
    ),
)

rank_options = _group(
    click.option(
        "--tp",
        type=click.IntRange(min=1),
        metavar="N",
        default=1,
        help="Divide each layer among N ranks. Ranks are processes that start here, or torchrun's.",
    ),
    click.option(
        "--pp",
        type=click.IntRange(min=1),
        metavar="N",
        default=1,
        help="Divide the layers into a pipeline of N stages, each of --tp ranks.",
    ),
    click.option("--sp", is_flag=True, help="With --tp, divide norms and residuals too, by token."),
)

engine_options = _group(
    backend_options,
    click.option(
        "--kv-memory",
        metavar="SIZE",
        help="Size of the KV pool, such as 700MB.  "
        "[default: up to half the free memory; on a GPU, 90%]",
    ),
    click.option(
        "--max-model-len",
        type=click.IntRange(min=2),
        metavar="N",
        help="Most tokens in a prompt and its answer.  [default: the model's context]",
    ),
    click.option(
        "--max-requests",
        type=click.IntRange(min=1),
        metavar="N",
        help="Most requests that run at once. Others wait.  [default: 64]",
    ),
    click.option(
        "--speculate",
        metavar="ngram|PATH",
        help="Guess tokens ahead for speed, with no change to answers: by looking them up in the "
        "prompt, or with a smaller model or heads from train-draft.",
    ),
    click.option("--adapter", metavar="DIR", help="A LoRA adapter to run beside the weights."),
    rank_options,
)

sampling_options = _group(
    click.option(
        "--temperature",
        type=click.FloatRange(min=0),
        metavar="T",
        help="0 takes the likeliest token.  [default: the model's; else 0, or 1 with --seed]",
    ),
    click.option("--seed", type=int, metavar="N", help="Makes sampling repeatable."),
)
