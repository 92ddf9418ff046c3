"""Check tool calls and reasoning against a folder of chat templates, given as .jinja files.

Each template renders replies with awkward arguments. A reply must parse back to what was rendered,
whole, token by token and at random cuts, and the grammars must accept it. This is done with the
template's tags as special tokens, and again with them as plain text. No weights are needed.
"""

import argparse
import json
import logging
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import groupby, takewhile
from pathlib import Path

import tokenizers

from quantkit import QuantkitError, SamplingParams
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.chat.prompt import Chat, ChatOptions, ChatReply
from quantkit.runtime.detokenizer import Detokenizer
from quantkit.runtime.grammar.compiler import GrammarCompiler
from quantkit.runtime.params import Completion

TAG = re.compile(r"<\|\"\|>|<[^<>\s'\"{}=\\]+>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~b\]")
# A template does not say which of its tags end a reply, as a generation config would.
END = re.compile(
    r"im_end|eot|eom_id|eos|(?i:end.of.(turn|text|sentence|msg))|\|return\||\|calls?\||<turn\||</s>"
    r"|e~|role_end|message_sep|</assistant>|end_sampling|SPECIAL_12|<sep>|<\|tool_response>"
)
STRING = {"type": "string", "description": "Any text"}
PLACE = {"type": "object", "properties": {"city": STRING, "floors": {"type": "array"}}}
PROPERTIES = {
    "body": STRING,
    "code": STRING,
    "count": {"type": "integer", "description": "How many"},
    "place": {**PLACE, "description": "Where"},
    "urgent": {"type": "boolean", "description": "Whether it is"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": schema}}
    for name, schema in [
        ("send", {"type": "object", "properties": PROPERTIES, "required": ["body"]}),
        ("send_all", {"type": "object", "properties": {}}),
    ]
]
MARKERS = "</tool_call> <tool_call> </think> [TOOL_CALLS] <|call|> <tool_call|> </function> }] )"
PLACED = {"city": 'Zürich, "old" town', "floors": [1, -2.5, "3", {"lift": False}, []]}
HARD = {"body": "a \"b\" 'c' \\ {d}\n\n  é 日本 🙂", "code": "007", "count": 12, "place": PLACED}
CASES = {
    "plain": [("send", {"body": "Hello", "urgent": True})],
    "hard": [("send", HARD)],
    "markers": [("send", {"body": MARKERS, "code": "12"})],
    "parallel": [("send", {"body": "true"}), ("send_all", {}), ("send", {"body": "", "count": 0})],
}
THOUGHT, QUESTION = "First, think.\n\nThen call.", {"role": "user", "content": "Go on."}


def save_tokenizer(folder: Path, template: str, special: bool) -> Tokenizer:
    """One token for each byte, and one for each end tag, or with `special` for every tag."""
    tags = sorted({"</s>", *TAG.findall(template)})
    ends = [tag for tag in tags if END.search(tag)]
    if "<|end|>" in tags and not {"<|start|>", "<|begin|>"} & {*tags}:
        ends.append("<|end|>")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", *(tags if special else ends)])
    core.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ids = {"eos_token_id": [core.token_to_id(tag) for tag in ends]}
    (folder / "generation_config.json").write_text(json.dumps(ids))
    return Tokenizer(folder)


def parse(reply: ChatReply, spans: list[tuple[str, bool]]) -> tuple[str, str, list[tuple]]:
    output = Completion(index=0, text="", token_ids=[], finish_reason=None, prompt_token_ids=[])
    parser = reply.parser(SamplingParams())
    for span in spans:
        parser.push(*span, output)
    parser.flush(output)
    return output.reasoning, output.text, [(c.name, c.arguments) for c in output.tool_calls]


def recut(spans: list[tuple[str, bool]], rng: random.Random, most: int) -> list[tuple[str, bool]]:
    cut = []
    for special, run in groupby(spans, key=lambda span: span[1]):
        pieces = [text for text, _ in run]
        while pieces:
            count = 1 if special else rng.randint(1, most)
            cut.append(("".join(pieces[:count]), special))
            del pieces[:count]
    return cut


class Subject:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.chat = tokenizer, Chat(tokenizer)
        self.compiler = GrammarCompiler(tokenizer, max(tokenizer.added) + 1)

    def reply_to(self, message: dict, choice: str) -> tuple[ChatReply, list[int]] | None:
        """The reply's tokens, under whichever effort gives a prompt that they continue."""
        for effort in (None, "high", "none", None):
            options = ChatOptions(tools=TOOLS, tool_choice=choice, reasoning_effort=effort)
            prompt = self.chat.encode([QUESTION], options)
            whole = replace(options, add_generation_prompt=False)
            ids = self.chat.encode([QUESTION, message], whole).ids
            if ids[: len(prompt.ids)] == prompt.ids:
                return prompt.reply, self.to_end(ids[len(prompt.ids) :])
        # Some templates open the reasoning in a prompt, but print none in a finished reply.
        expected = prompt.reply.expected
        if (reasoning := expected.format.reasoning) and not message["reasoning"]:
            before = self.tokenizer.decode(prompt.ids)
            opening = expected.format.alphabet.spell(reasoning.opening).strip()
            start = self.tokenizer.encode(before[: before.rfind(opening)], special=False)
            if ids[: len(start)] == start:
                reply = ChatReply(replace(expected, start="thought"), True, False)
                return reply, self.to_end(ids[len(start) :])
        return None

    def to_end(self, ids: list[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self.tokenizer.eos_ids, ids))

    def fault(self, calls: list[tuple], thought: str, text: str, choice: str) -> str | None:
        """Nothing if all is well, and None if the template cannot show this reply."""
        listed = [{"function": {"name": name, "arguments": given}} for name, given in calls]
        message = {"role": "assistant", "content": text, "reasoning": thought, "tool_calls": listed}
        if not (found := self.reply_to(message, choice)):
            return None
        reply, ids = found
        form = reply.expected.format.calls
        if len(calls) > 1 and (not form.between or (form.within_text and choice == "required")):
            return None
        detokenizer, rng = Detokenizer(self.tokenizer), random.Random(0)
        spans = [span for token in ids for span in detokenizer.push(token)]
        read = parse(reply, spans)
        if any(parse(reply, recut(spans, rng, most)) != read for most in (2, 5, 20, 10**6)):
            return "depends on the cuts"
        try:
            got = (read[0], read[1].strip(), [(name, json.loads(text)) for name, text in read[2]])
        except ValueError:
            got = read
        written = self.tokenizer.decode(ids)
        if got != (thought if thought and thought in written else "", text, calls):
            logging.debug(f"{written!r}\n  was read as {read}")
            return "misread"
        matcher = self.compiler.compile(reply.grammar(None)).matcher
        taken = matcher.try_consume_tokens(ids)
        if taken < len(ids) or not matcher.is_accepting():
            logging.debug(f"{written!r}\n  was refused at token {taken}, with {choice}")
            return "not in the grammar"
        return ""


def check(template: str, special: bool) -> tuple[str, list[str]]:
    """Whose format the calls have, and the faults."""
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(save_tokenizer(Path(folder), template, special))
    try:
        prompt = subject.chat.encode([QUESTION], ChatOptions(tools=TOOLS))
    except QuantkitError:
        return "no chat", []
    prompted = prompt.reply.expected.format.calls.within_text
    trials = [("text", [], "Done.", "auto")]
    trials += [
        (name, c, "", choice) for name, c in CASES.items() for choice in ("auto", "required")
    ]
    results = [
        (name, subject.fault(calls, thought, text, choice))
        for name, calls, text, choice in trials
        for thought in ("", THOUGHT)
    ]
    faults = [f"{name} {fault}" for name, fault in dict.fromkeys(results) if fault]
    if all(fault is None for name, fault in results if name != "text"):
        faults.append("no rendered call continues its prompt")
    return "prompt" if prompted else "own", faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the names of templates")
    parser.add_argument("--verbose", action="store_true", help="print each reply that has a fault")
    options = parser.parse_args()
    logging.basicConfig(
        level=logging.DEBUG if options.verbose else logging.ERROR, format="%(message)s"
    )
    totals: Counter[str] = Counter()
    print("| Template | Format of calls | Faults |\n|---|---|---|")
    for path in sorted(options.folder.glob("*.jinja")):
        if re.search(options.only, path.stem):
            results = [
                check(path.read_text(encoding="utf-8"), special) for special in (True, False)
            ]
            kind = " or ".join(dict.fromkeys(kind for kind, _ in results))
            faults = "; ".join(dict.fromkeys(fault for _, each in results for fault in each))
            totals[kind + (", with faults" if faults else "")] += 1
            print(f"| {path.stem} | {kind} | {faults} |", flush=True)
    if not totals:
        sys.exit(f"{options.folder} has no such .jinja file.")
    print("\n" + "\n".join(f"{count} {kind}" for kind, count in totals.most_common()))


if __name__ == "__main__":
    main()
