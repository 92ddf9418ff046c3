"""The model card of a checkpoint: what it lost, where, and how to make it again."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from quantkit.evaluation import markup
from quantkit.evaluation.quality import QualityReport
from quantkit.evaluation.reading import read_kl
from quantkit.evaluation.repeat import RECIPE_FILE, Words, local_inputs, script
from quantkit.formats.files import read_json
from quantkit.formats.licence import CARD, Licence, front_matter, licence_files, read_licence
from quantkit.formats.source import Source
from quantkit.models.in_transformers import LoadingFault, auto_class
from quantkit.phrases import describe_floats

CHART = "error-by-sublayer.png"
_COLOURS = ("#0072b2", "#d55e00")  # told apart under every common colour blindness
_NOT_SHOWN = ("format_version", "source", "ancestor")

_CARD = """\
{metadata}
# {name}, {treatment}

{origin}, {treatment} with quantkit{storage}. {licence}
{fault}{dense}
## Where it loads

| Runtime | Whether it loads |
|---|---|
| quantkit | yes |
{runtimes}{examples}
## What it lost

| | Original | This checkpoint |
|---|---:|---:|
| Size of the weights | {before:,.1f} MB | {after:,.1f} MB ({fraction:.0%}) |
| KL divergence from the original, nats a token | | {report.kl:.4f}{error} |
| Same likeliest token as the original | | {report.top1:.1%} |
| Perplexity | {report.base_perplexity:.2f} | {report.perplexity:.2f} |
{experts}
{reading}
{warning}
Measured on the saved files, through {runner}, on {report.tokens:,} tokens of
{report.text}. The sample is small, and ± is one standard error.
To measure on your own text, run `quantkit eval {model} --base {base} --data FILE`.
{general}{chart}
## How to repeat it
{commands}
{provenance}
"""
_DENSE_SECTION = """\
For transformers, and for tools that are built on it, write plain weights first:

```sh
quantkit export {model} --format dense -o dense
```
"""
# By runtime. {model} is the checkpoint's name on the Hub, or the working folder.
_EXAMPLES = {
    "quantkit": """```sh
quantkit chat {model}     # or: quantkit serve {model}
```""",
    "transformers": """```python
from transformers import {auto}, AutoTokenizer{needs}

tokenizer = AutoTokenizer.from_pretrained("{model}")
model = {auto}.from_pretrained("{model}")
inputs = tokenizer("The sky is blue because", return_tensors="pt", return_token_type_ids=False)
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))
```""",
    "vLLM": """```sh
vllm serve {model}
```""",
    "SGLang": """```sh
python -m sglang.launch_server --model-path {model}
```""",
    "llama.cpp": """```sh
quantkit export {model} --format gguf -o model.gguf
llama-server -m model.gguf
```""",
}
_COMMANDS_SECTION = """
Run this in the checkpoint's folder. With the same hardware, versions and number of processes, it
writes the same weights.
{local}
{script}
"""
_GENERAL_SECTION = """
## What is not quantized

quantkit has no kernels for this model, and runs it on transformers. The embedding, the head and the
norms are in float.
"""
_CHART_SECTION = f"""
## Error by sublayer

![Relative error of each sublayer]({CHART})

The relative error of each sublayer: of its output on calibration text or, with no calibration, of
its weights. A tall bar marks a sublayer that quantizes badly.
"""


def _draw(errors: Mapping[str, float], path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which keeps global state
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    # Names run layers.0.attention, layers.0.mlp, layers.1.attention and so on.
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in errors))
    figure = Figure(figsize=(8, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for i, kind in enumerate(kinds):
        bars = [(at, errors[name]) for at, name in enumerate(errors) if name.endswith(kind)]
        axes.bar(
            [(at + 0.5) / len(kinds) - 0.5 for at, _ in bars],
            [error for _, error in bars],
            width=0.85 / len(kinds),
            color=_COLOURS[i % len(_COLOURS)],
            label=kind.replace("mlp", "MLP"),
        )
    axes.set(xlabel="Layer", ylabel="Relative error", axisbelow=True)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0.01)
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(kinds), frameon=False)
    figure.savefig(path, metadata={"Software": None})


def _expert_rows(report: QualityReport, fewest_tokens: int | None) -> str:
    rows = ""
    if report.routing_changed is not None:
        rows += f"| Choices of an expert that changed | | {report.routing_changed:.1%} |\n"
    if fewest_tokens is not None:
        rows += f"| Fewest calibration tokens that an expert saw | | {fewest_tokens:,} |\n"
    return rows


def _general_section(floats: Mapping[str, str], unscaled: Sequence[str]) -> str:
    section = _GENERAL_SECTION
    if floats:
        lines = markup.block("\n".join(describe_floats(floats)))
        section += f"\nThese could not be quantized:\n\n{lines}\n"
    if unscaled:
        names = ", ".join(map(markup.code, unscaled))
        section += (
            f"\nThese have no channel scales, as folding them would change the outputs: {names}.\n"
        )
    return section


def _licence_sentence(folder: Path, licence: Licence) -> str:
    stated = licence.get("license_name") or licence.get("license") or []
    names = " and ".join(map(markup.code, [stated] if isinstance(stated, str) else stated))
    files = ", ".join(f"[{markup.name(x)}]({quote(os.fsencode(x))})" for x in licence_files(folder))
    sentence = "The licence of the original applies" + (f": {names}." if names else ".")
    return f"{sentence} See {files}." if files else sentence


def _examples(folder: Path, model: str, loads_in: Mapping[str, str]) -> str:
    """How to load it in each runtime that can."""
    able = ["quantkit", *(name for name, answer in loads_in.items() if not answer.startswith("no"))]
    coded = "quantization_config" in read_json(folder / "config.json", optional=True)
    words = {
        "model": model,
        "auto": auto_class(folder) if "transformers" in able else "",
        "needs": "  # needs compressed-tensors>=0.21" * coded,
    }
    where = "\nThese run in the checkpoint's folder.\n" * (model == ".")
    examples = (f"\n### {name}\n\n{_EXAMPLES[name].format(**words)}\n" for name in able)
    return where + "".join(examples)


def _commands_section(commands: Sequence[Words]) -> str:
    local = ""
    if names := " and ".join(map(markup.code, local_inputs(commands))):
        local = (
            f"It reads {names}, which the checkpoint does not hold. Change any path that differs.\n"
        )
    return _COMMANDS_SECTION.format(local=local, script=markup.block(script(commands), "sh"))


def write_card(
    folder: Path,
    *,
    source: Source,
    report: QualityReport,
    sizes: tuple[int, int],
    errors: Mapping[str, float],
    provenance: Mapping[str, Any],
    treatment: str = "quantized",
    fewest_expert_tokens: int | None = None,
    fault: LoadingFault | None = None,
    loads_in: Mapping[str, str] | None = None,
    floats: Mapping[str, str] | None = None,
    unscaled: Sequence[str] = (),
    commands: Sequence[Words] = (),
    recipe: str | None = None,
    warning: str | None = None,
    repository: str | None = None,
) -> None:
    """`sizes` are bytes before and after. `errors` are relative, in the order of the sublayers.

    Only a model of the general path has `floats`, with their reasons, and `unscaled` sites.
    `recipe` is the YAML that the `commands` read, and `repository` is where it will go.
    """
    coded = "quantized" in treatment
    licence, model = read_licence(source.folder) or read_licence(folder), repository or "."
    metadata: dict[str, Any] = {
        **licence,
        "library_name": "quantkit" if fault else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["quantkit", "compressed-tensors"] if coded else ["quantkit"],
    }
    if source.revision:
        base = source.name
        origin = f"[{markup.name(base)}](https://huggingface.co/{base}/tree/{source.revision})"
        metadata |= {
            "base_model": base,
            "base_model_relation": "quantized" if coded else "finetune",
        }
    else:
        base, origin = "ORIGINAL", markup.name(source.short_name)
    if errors:
        _draw(errors, folder / CHART)
    if recipe:
        (folder / RECIPE_FILE).write_text(recipe, encoding="utf-8")
    shown = {k: v for k, v in provenance.items() if k not in _NOT_SHOWN}
    plain = json.loads(json.dumps(shown, default=str))  # plain YAML has no tuples or paths
    record = yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, width=1000)
    card = _CARD.format(
        metadata=front_matter(metadata),
        name=markup.name(source.short_name),
        origin=origin,
        treatment=treatment,
        storage=" and stored as compressed-tensors" * coded,
        licence=_licence_sentence(folder, licence),
        fault=f"\n**{fault}**\n" if fault else "",
        dense=_DENSE_SECTION.format(model=model) if fault and fault.exports else "",
        examples=_examples(folder, model, loads_in or {}),
        reading=read_kl(report.kl),
        warning=f"\n**{warning}**\n" if warning else "",
        commands=_commands_section(commands) if commands else "",
        model=model,
        runtimes="".join(f"| {name} | {answer} |\n" for name, answer in (loads_in or {}).items()),
        runner="quantkit's kernels" if floats is None else "transformers",
        general="" if floats is None else _general_section(floats, unscaled),
        base=base,
        before=sizes[0] / 1e6,
        after=sizes[1] / 1e6,
        fraction=sizes[1] / sizes[0],
        report=report,
        experts=_expert_rows(report, fewest_expert_tokens),
        error="" if report.kl_stderr is None else f" ± {report.kl_stderr:.4f}",
        chart=_CHART_SECTION if errors else "",
        provenance=markup.block(record.rstrip(), "yaml"),
    )
    (folder / CARD).write_text(card, encoding="utf-8")
