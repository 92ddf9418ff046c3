"""The manual stays true: its commands parse, their files exist by then, and its links resolve."""

import argparse
import os
import re
import runpy
import shlex
import textwrap
from pathlib import Path
from string import Template

import pytest
from torch.distributed.run import get_args_parser

from quantkit.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
HUB = re.compile(r"(HuggingFaceTB|ibm-granite|openai-community)/[\w.-]+")
FILE = re.compile(r"[\w.-]+(/[\w.-]+)+|[\w.-]+\.(txt|jsonl?|yaml|gguf|py)")
# We cannot check their options, nor tell what they read from what they write.
OTHERS = re.compile(r"cat|curl|docker|echo|lm_eval|pip|pytest|source|llama-\w+")
WRITES = {"-o", "--out", "--json"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def commands(page):
    """The words of each command, with variables filled in and what only wraps it left out."""
    variables = {}
    for language, block in FENCE.findall(page.read_text(encoding="utf-8")):
        assert language, f"A block has no language, so its commands would go unchecked: {block}"
        script = re.sub(r"<<'END'\n.*?\nEND", "", block.replace("\\\n", ""), flags=re.DOTALL)
        for line in script.splitlines() if language == "sh" else ():
            words = shlex.split(Template(line).substitute(variables), comments=True)
            while words and re.match(r"\w+=", words[0]):
                variables.update([words.pop(0).split("=", 1)])
            if words[:2] == ["/usr/bin/time", "-v"]:
                del words[:2]
            if words:
                yield words[:-1] if words[-1] == "&" else words


def parse_quantkit(name, *arguments):
    command = main.get_command(None, name)
    assert command, f"There is no command {name}"
    given = command.make_context(name, list(arguments)).params
    for model in given.get("models") or [given["model"]]:
        assert FILE.fullmatch(model), f"{model} is a placeholder"


class Parsed(Exception):
    pass


def parse_script(monkeypatch, script, *arguments):
    """Run it as far as its own parser."""

    def parse_and_stop(parser):
        _, unknown = parser.parse_known_args(arguments)
        assert not unknown
        raise Parsed

    with monkeypatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(os, "environ", os.environ.copy())
        patch.syspath_prepend((ROOT / script).parent)
        with pytest.raises(Parsed):
            runpy.run_path(str(ROOT / script), run_name="__main__")


@each_page
def test_every_command_parses(page, monkeypatch):
    for program, *arguments in commands(page):
        program = Path(program).name
        if program == "quantkit":
            parse_quantkit(*arguments)
        elif program == "torchrun":
            launch = get_args_parser().parse_args(arguments)
            assert (launch.module, launch.training_script) == (True, "quantkit")
            parse_quantkit(*launch.training_script_args)
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python" and arguments[0].startswith("benchmarks/"):
            parse_script(monkeypatch, *arguments)
        else:
            assert program == "python" or OTHERS.fullmatch(program)


@each_page
def test_every_file_is_in_the_clone_or_was_made_earlier_on_the_page(page):
    made = [Path("out/demo"), Path(".venv")]
    for words in commands(page):
        foreign = OTHERS.fullmatch(words[0]) or words[1:3] == ["-m", "venv"]
        writes = WRITES | ({"--baseline"} if "--update" in words else set())
        for before, word in zip(["", *words], words, strict=False):
            if not FILE.fullmatch(word) or HUB.fullmatch(word):
                continue
            if word.startswith("out/") and (foreign or before in writes):
                made.append(Path(word))
            assert any(map(Path(word).is_relative_to, made)) or (
                not word.startswith("out/") and (ROOT / word).exists()
            ), f"Nothing has made {word} before: {shlex.join(words)}"


def test_no_two_commands_write_to_one_place():
    """quantkit never overwrites, so the second would fail."""
    outputs = [
        words[words.index("-o") + 1]
        for page in PAGES
        for words in commands(page)
        if "quantkit" in words and "-o" in words
    ]
    assert outputs
    assert not {out for out in outputs if outputs.count(out) > 1}


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_and_source_paths_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    folders = "benchmarks|calibration|docs|kernels|quantkit|recipes|runtime|tests"
    for path in re.findall(rf"`((?:{folders})/[\w./-]*)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_the_example_of_a_family_is_its_whole_file():
    source = (ROOT / "quantkit/models/families/qwen3_vl.py").read_text(encoding="utf-8")
    assert textwrap.indent(source, "   ") in (ROOT / "docs/architecture.md").read_text("utf-8")


def test_the_readme_lists_every_page():
    listed = prose(ROOT / "README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in listed]
