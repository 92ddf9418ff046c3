"""Works out how a model writes replies, by rendering its chat template and comparing the texts."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quantkit.models.dialect import (
    ASKED,
    IDS,
    KEY,
    NAMES,
    PROBE_TOOLS,
    SAID,
    THOUGHT,
    VALUE,
    said,
)
from quantkit.models.messages import REASONING_FIELDS, Call
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.chat.format import Calls, Head, Literals, Reasoning, ReplyFormat, Tags
from quantkit.runtime.chat.markers import (
    COUNT,
    ID,
    NAME,
    SPECIAL,
    Alphabet,
    common_end,
    common_start,
    last_tag,
    split,
)
from quantkit.runtime.chat.parser import ChatParser, Expected
from quantkit.runtime.chat.tools import read_tools
from quantkit.runtime.params import Completion, SamplingParams

_OTHER_KEY, _OTHER_VALUE = "qzkeyb", "Qzvalueb"
_ONE, _TWO = {KEY: VALUE}, {KEY: VALUE, _OTHER_KEY: _OTHER_VALUE}
_NESTED = {KEY: VALUE, _OTHER_KEY: [7, {"qzinner": True, "qzword": "a b"}], "qzkeyc": 7.5}
_KNOWN_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<|channel>thought\n", "<channel|>"),
)
# gpt-oss's opening and closing of reasoning, and the opening of its answer.
_CHANNELS = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)
_ODD_TAG = re.compile(r"[^\w\s]+\w+[^\w\s]+\s*$")
_NAME_LAST = re.compile(
    rf'(?s)(?<=\{{)(\s*)("\w+": ?\{{.*?\}})(,\s*)("\w+": ?"(?:{"|".join(NAMES)})")'
)
_BRACKETED = (
    ("json", rf'\{{\s*"{KEY}"(?P<colon>:\s*)"{VALUE}"\s*\}}'),
    ("python", rf"""\({KEY}=(["']){VALUE}\1\)"""),
    ("bare", rf"\{{{KEY}(?P<colon>: ?)(?P<quote>[^\w\s]\S*?){VALUE}(?P=quote)\}}"),
)


class Analysis:
    """`switches` are the template's variables that turn reasoning on."""

    def __init__(self, tokenizer: Tokenizer, alphabet: Alphabet, switches: dict[str, Any]) -> None:
        self._tokenizer, self._template = tokenizer, tokenizer.template
        self._alphabet, self._switches = alphabet, switches
        self._tools = PROBE_TOOLS if self._template.with_tools.prints_tools else None
        self._dialect = self._template.with_tools if self._tools else self._template.plain
        self._prompt = self._render()
        self._header = self._prompt  # what comes before every reply
        self._unread_opening = (
            False  # plain text comes before an answer, and could be a tool's name
        )

    def _render(
        self, content: str | None = None, calls: Sequence[dict[str, Any]] = (), thinks: bool = False
    ) -> str:
        """What follows the user's words: a reply, or with no content the prompt for one."""
        template, turns = self._template, [said("user", ASKED)]
        if content is not None:
            turns.append(said("assistant", content))
        if thinks:
            turns[-1] |= dict.fromkeys(REASONING_FIELDS, THOUGHT)
        if calls:
            listed = zip(IDS, NAMES, calls, strict=False)
            turns[-1]["tool_calls"] = [Call(*call, None) for call in listed]
        turns = self._dialect.adapt(turns)
        text = template.probe(turns, self._tools, content is None, **self._switches)
        return self._alphabet.read(text.partition(ASKED)[2])

    def text_format(self) -> ReplyFormat:
        """All but the calls."""
        reasoning, opening = self._rendered_reasoning()
        if not reasoning and _CHANNELS[2] in self._alphabet.spell(self._render(SAID)):
            *markers, opening = map(self._alphabet.read, _CHANNELS)
            reasoning = Reasoning(markers[0], markers[1])
        if not reasoning:
            reasoning = self._known_reasoning()
            if reasoning and (at := self._prompt.rfind(reasoning.opening.strip())) >= 0:
                self._header = self._prompt[:at]
        before, _, after = self._without_header(self._render(SAID), reasoning).partition(SAID)
        # A model that does not reason keeps its plain text, whatever the template adds.
        is_tag = reasoning and reasoning.in_template and before and before == last_tag(before)
        if not opening and (is_tag or re.fullmatch(f"{SPECIAL}+", before)):
            opening = before
        self._unread_opening = bool(before.strip()) and not opening
        closing = self._alphabet.before_end(after)
        closing = (split(after)[1] if opening else "") if closing is None else closing
        wraps = opening or (reasoning and re.search(r"\S", split(reasoning.closing)[2]))
        openings = (opening,) if opening and self._alphabet.before_end(opening) is None else ()
        return ReplyFormat(self._alphabet, reasoning, openings, closing.strip() if wraps else "")

    def _rendered_reasoning(self) -> tuple[Reasoning | None, str]:
        """Also what opens the text of a reply, if anything does."""
        spoken = self._render(SAID, thinks=True)
        calling = self._render("", [_ONE], thinks=True) if self._dialect.prints_calls else ""
        before, found, after = (spoken if THOUGHT in spoken else calling).partition(THOUGHT)
        header = common_start(self._prompt, before)
        opening = before[len(header) :]
        if not opening.strip():
            tag = last_tag(before) or "".join(_ODD_TAG.findall(before))
            opening = self._prompt[len(header) :].strip() or tag
            header = self._prompt[: self._prompt.rfind(opening.strip())]
        if not (found and opening.strip()):
            return None, ""
        plain = self._render(SAID).partition(SAID)[0]
        bare = plain[len(common_start(header, plain)) :]
        to_call = calling.partition(THOUGHT)[2]
        if SAID not in after:  # it prints reasoning only beside calls
            closing = between = "".join(split(after)[:2])
        else:
            closing = between = after.partition(SAID)[0]
            if bare.strip() and between.endswith(bare) and between.removesuffix(bare).strip():
                closing = between.removesuffix(bare)
            elif (shared := common_start(between, to_call)).strip():
                closing = shared if between[len(shared) :].strip() else between
        if not closing.strip() or self._alphabet.before_end(closing) is not None:
            return None, ""
        self._header = header
        alone = bare.strip() == closing.strip()
        return Reasoning(opening, closing, closes_alone=alone), between[len(closing) :]

    def _known_reasoning(self) -> Reasoning | None:
        """Tags that the template mentions, or else that the vocabulary has."""
        source, added = self._template.source, set(self._tokenizer.added.values())
        known = {pair: [split(marker)[1] for marker in pair] for pair in _KNOWN_TAGS}
        mentioned = [pair for pair, tags in known.items() if any(tag in source for tag in tags)]
        pairs = mentioned or [pair for pair, tags in known.items() if added.issuperset(tags)]
        if not pairs:
            return None
        opening, closing = map(self._alphabet.read, pairs[0])
        return Reasoning(opening, closing, in_template=bool(mentioned))

    def _without_header(self, text: str, reasoning: Reasoning | None) -> str:
        """Also without empty reasoning, which some templates put before every reply."""
        text = text[len(common_start(self._header, text)) :]
        if reasoning:
            opening, closing = (
                re.escape(m.strip()) for m in (reasoning.opening, reasoning.closing)
            )
            text = re.sub(rf"^\s*({opening}\s*({closing})?|{closing})", "", text)
        return text

    def _calls_text(self, form: ReplyFormat, *calls: dict[str, Any]) -> str:
        """What the model would write, up to its end token, with names before arguments."""
        text = self._without_header(self._render("", calls), form.reasoning)
        text = _NAME_LAST.sub(r"\1\4\3\2", text)
        if (whole := self._alphabet.before_end(text)) is not None:
            return whole
        return text.removesuffix(common_end(text, self._render(SAID).partition(SAID)[2]))

    def _pattern(self, form: ReplyFormat, *calls: dict[str, Any]) -> str:
        text = re.sub("|".join(NAMES), NAME, self._calls_text(form, *calls))
        return re.sub(r"(?<![\w.])[012](?![\w.])", COUNT, re.sub("|".join(IDS), ID, text))

    def calls(self, form: ReplyFormat) -> Calls | None:
        """None unless the parser can then read back what the template writes."""
        if not self._dialect.prints_calls or self._unread_opening:
            return None
        one = self._pattern(form, _ONE)
        found = self._bracketed(form, one) or self._tagged(form, one)
        if not found or NAME not in (head := one.partition(found[1])[0]):
            return None
        syntax, written = found
        opening, _, naming = head.partition(NAME)
        between, last = None, one.partition(written)[2]
        parts = self._pattern(form, _ONE, _ONE).split(written)
        if self._dialect.takes_several_calls and len(parts) == 3:
            between = parts[1].removesuffix(NAME + naming)
        short_ids = not self._dialect.takes_any_id
        example = self._alphabet.spell(self._calls_text(form, _ONE)).strip()
        for word, meaning in ((NAMES[0], "tool_name"), (KEY, "argument"), (VALUE, "its value")):
            example = example.replace(word, meaning)
        calls = Calls((Head(opening, NAME + naming),), syntax, between, last, short_ids, example)
        return calls if self._reads_back(replace(form, calls=calls)) else None

    def _literals(self, form: ReplyFormat) -> Literals:
        """How a template prints a value that is not a string, among tags."""
        nested = self._pattern(form, _NESTED)
        return Literals("python" if "'qzinner': True" in nested else "json")

    def _bracketed(self, form: ReplyFormat, one: str) -> tuple[Literals | Tags, str] | None:
        for style, pattern in _BRACKETED:
            if found := re.search(pattern, one):
                parts: dict[str, Any] = {"style": style, **found.groupdict()}
                comma = re.search(rf",( ?)\W*{_OTHER_KEY}", self._pattern(form, _TWO))
                return Literals(**parts, comma="," + (comma[1] if comma else " ")), found[0]
        return None

    def _tagged(self, form: ReplyFormat, one: str) -> tuple[Literals | Tags, str] | None:
        pattern = f"(?s){NAME}([^{NAME}]*){KEY}(.+){VALUE}(.+){_OTHER_KEY}(.+){_OTHER_VALUE}(.+)"
        two = re.search(pattern, self._pattern(form, _TWO))
        number = re.search(f"(?s){KEY}(.+?)7357", self._pattern(form, {KEY: 7357}))
        if not (two and number):
            return None
        to_key, before_string, to_next, _, to_end = two.groups()
        empty = self._pattern(form, {}).rpartition(NAME)[2]
        # What they share may run on into the start of the next tag.
        naming = re.sub(rf"\s*(<{SPECIAL}?)?$", "", common_start(to_key, empty))
        after_value = re.sub(rf"\s*(<{SPECIAL}?)?$", "", common_start(to_next, to_end))
        first_key, next_key = to_key[len(naming) :], to_next[len(after_value) :]
        markers = (first_key, next_key, before_string, number[1], after_value)
        if not all(marker.strip() for marker in markers):
            return None
        padding = empty[len(naming) :].removesuffix(to_end[len(after_value) :])
        tags = Tags(*markers, padding if padding.isspace() else "", self._literals(form))
        tags = replace(tags, cdata="<![CDATA[" in self._pattern(form, {KEY: "<\n&"}))
        return tags, f"{first_key}{KEY}{before_string}{VALUE}{after_value}"

    def _reads_back(self, form: ReplyFormat) -> bool:
        assert form.calls
        arguments: list[dict[str, Any]] = [_NESTED, {}] if form.calls.between else [_NESTED]
        free = [{"function": {"name": name, "parameters": {"type": "object"}}} for name in NAMES]
        parser = ChatParser(SamplingParams(), Expected(form, tools=read_tools(free, None, True)))
        output = Completion(index=0, text="", token_ids=[], finish_reason=None, prompt_token_ids=[])
        parser.push(self._calls_text(form, *arguments), False, output)
        parser.flush(output)
        try:
            read = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
        except ValueError:
            return False
        return read == list(zip(NAMES, arguments, strict=False)) and not output.text
