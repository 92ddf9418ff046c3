"""From a conversation and its tools to a prompt, with the form that its reply will have."""

import json
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.models.chat_template import TemplateRefusal
from quantkit.models.dialect import ASKED, KEY, TEXT_CALL, said
from quantkit.models.messages import Message
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import first_line
from quantkit.runtime.chat.analysis import Analysis
from quantkit.runtime.chat.effort import SWITCH_NAMES, Efforts, check_effort
from quantkit.runtime.chat.format import Calls, ReplyFormat, prompted_calls
from quantkit.runtime.chat.grammar import reply_grammar
from quantkit.runtime.chat.markers import MOST_SPACE, Alphabet, split
from quantkit.runtime.chat.parser import ChatParser, Expected, Start
from quantkit.runtime.chat.response_template import with_stated
from quantkit.runtime.chat.schemas import inline_references
from quantkit.runtime.chat.tools import Toolset, read_tools
from quantkit.runtime.chat.variants import in_either_order, with_variants
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.reply import EncodedPrompt, Parser, Reply

_log = logging.getLogger(__name__)
_LAST_TOKENS = 128  # of a prompt, which hold any marker that ends it


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Named and written as in OpenAI's chat completions, or else in vLLM's."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    check_text: Callable[[str], None] | None = None  # may refuse a prompt before it is tokenized


class ChatReply(Reply):
    def __init__(self, expected: Expected, new_turn: bool, pads_start: bool) -> None:
        self.expected, self.new_turn = expected, new_turn
        self._pads_start = pads_start and new_turn
        form = expected.format
        if form.reasoning:
            # With no call to choose, go on into the answer, or the model could reason again.
            answer = "" if expected.tools else "".join(form.text_openings[:1])
            self.end_of_thinking = form.alphabet.encode(form.reasoning.closing + answer)

    def grammar(self, answer: str | None) -> str | None:
        return reply_grammar(self.expected, answer, self._pads_start)

    def parser(self, params: SamplingParams) -> Parser:
        form = self.expected.format
        if form.reasoning or form.text_openings or self.expected.tools:
            return ChatParser(params, self.expected)
        return Parser(params)


@dataclass(frozen=True)
class _Findings:
    format: ReplyFormat
    prompted: Calls  # for tools that go through the prompt
    efforts: Efforts
    prints_definitions: bool  # the template shows a schema's $defs


def _analyse(tokenizer: Tokenizer) -> _Findings:
    template, alphabet = tokenizer.template, Alphabet(tokenizer)
    efforts, form = Efforts(template), ReplyFormat(alphabet)
    try:
        analysis = Analysis(tokenizer, alphabet, efforts.on)
        form = analysis.text_format()
        form = with_variants(replace(form, calls=analysis.calls(form)), tokenizer)
    except Exception as error:  # a template can print anything, and plain chat must go on
        _log.warning(f"Cannot analyse the model's chat template: {first_line(error)}")
    if tokenizer.response_template:
        try:
            form = with_stated(form, tokenizer.response_template)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            _log.warning(
                f"Cannot follow the model's response_template ({first_line(error)}), so its chat "
                "template decides how replies are read."
            )
    properties = {KEY: {"$ref": "#/$defs/a"}}
    schema = {"type": "object", "properties": properties, "$defs": {"a": {"enum": ["Qzdefined"]}}}
    tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}
    prints_definitions = "Qzdefined" in template.probe([said("user", ASKED)], [tool])
    return _Findings(form, in_either_order(prompted_calls(alphabet)), efforts, prints_definitions)


def _start(form: ReplyFormat, ids: list[int], begun: int | None) -> Start:
    """`begun` counts the characters of a final message that is to be continued."""
    outside: Start = "open" if begun is None else "text"
    if not form.reasoning:
        return outside
    opening, closing = form.reasoning.opening.strip(), form.reasoning.closing.strip()
    end = form.alphabet.decode(ids[-_LAST_TOKENS - 4 * (begun or 0) :]).rstrip()
    if begun:
        end = end[-begun - len(opening) - MOST_SPACE :]
        return "thinking" if end.rfind(opening) > end.rfind(split(closing)[1]) else "text"
    if form.text_openings and end.endswith(form.text_openings[0].strip()):
        return "text"
    if form.text_openings and not end.endswith((opening, opening + closing)):
        return "open"  # any message ends as reasoning does
    return "thinking" if end.endswith(opening) else "thought" if end.endswith(closing) else "open"


class Chat:
    """One for each model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, adapters: Mapping[str, "Chat"] | None = None) -> None:
        """`adapters` are those of the named adapters that bring a template of their own."""
        self._adapters = adapters or {}
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._findings: _Findings | None = None
        self._told = False

    def prepare(self) -> None:
        """Do now what the first chat would otherwise wait for."""
        if self._tokenizer.has_chat_template:
            self._found()

    def _found(self) -> _Findings:
        with self._lock:
            self._findings = self._findings or _analyse(self._tokenizer)
            return self._findings

    def encode(
        self,
        messages: Sequence[Message],
        options: ChatOptions | None = None,
        params: SamplingParams | None = None,
    ) -> EncodedPrompt:
        if params and (own := self._adapters.get(params.adapter or "")):
            return own.encode(messages, options, params)
        options = options or ChatOptions()
        wanted = (params and params.structured_outputs) or {}
        if not (messages and options.tools and wanted.keys() & {"json", "json_object"}):
            return self._encode(messages, options)
        try:
            return self._encode(_with_schema(messages, wanted), options)
        except QuantkitError:
            self._encode(messages, options)  # so that an error has the caller's own numbering
            raise

    def _encode(self, messages: Sequence[Message], options: ChatOptions) -> EncodedPrompt:
        tools = read_tools(options.tools, options.tool_choice, options.parallel_tool_calls)
        check_effort(effort := options.reasoning_effort)
        found, given = self._found(), options.chat_template_kwargs or {}
        if not isinstance(given, Mapping):
            raise QuantkitError("chat_template_kwargs must be a dict of the template's variables.")
        variables = found.efforts.variables(effort) if effort else {}
        chosen = SWITCH_NAMES.intersection(given, variables)
        if chosen and effort == "none":
            variables = {}
        elif chosen - {"reasoning_effort"}:  # the caller's own switch decides, at this level
            variables = {k: v for k, v in variables.items() if k == "reasoning_effort"}
        if options.continue_final_message:
            variables["continue_final_message"] = True
        variables |= given
        continues = bool(variables.get("continue_final_message"))
        prompts = options.add_generation_prompt
        prompts = variables.pop(
            "add_generation_prompt", not continues if prompts is None else prompts
        )
        ids, form = self._render(messages, variables, prompts, tools, options.check_text)
        begun = len(str(messages[-1].get("content") or "")) if continues else None
        expected = Expected(form, _start(form, ids, begun), tools)
        if effort == "none" and not chosen and (prompts or continues):
            ids, expected = self._without_reasoning(ids, expected)
        return EncodedPrompt(ids, ChatReply(expected, not continues, self._tokenizer.pads_start))

    def _render(
        self,
        messages: Sequence[Message],
        variables: dict[str, Any],
        prompts: bool,
        tools: Toolset | None,
        check_text: Callable[[str], None] | None,
    ) -> tuple[list[int], ReplyFormat]:
        found, fixed_date = self._found(), bool(variables.pop("fixed_date", False))

        def encode(definitions: Any = None, example: str | None = None) -> list[int]:
            return self._tokenizer.template.encode(
                messages,
                variables,
                add_generation_prompt=prompts,
                fixed_date=fixed_date,
                tools=definitions,
                example=example,
                check_text=check_text,
            )

        if not tools:
            return encode(), found.format
        calls, template = found.format.calls, self._tokenizer.template
        if calls and template.with_tools.prints_tools:
            shown = tools.definitions if found.prints_definitions else _inlined(tools.definitions)
            with suppress(TemplateRefusal):  # many cannot print every schema, and the prompt can
                return encode(shown), found.format
        if calls and calls.example and template.plain.prints_calls:
            return encode(tools.definitions, calls.example), found.format
        if not (calls or self._told):
            self._told = True
            _log.warning(
                "This model's chat template has no form of tool calls that quantkit can follow, "
                "so tools are described in the system message."
            )
        return encode(tools.definitions, TEXT_CALL), replace(found.format, calls=found.prompted)

    def _without_reasoning(self, ids: list[int], expected: Expected) -> tuple[list[int], Expected]:
        """Close it in the prompt, where the template has not. Else the grammar keeps it shut."""
        form, start = expected.format, expected.start
        if not (reasoning := form.reasoning) or start == "text":
            return ids, expected
        habitual = reasoning.in_template and not self._found().efforts.off
        if start == "thinking" or (start == "open" and habitual):
            opening = reasoning.opening if start == "open" else ""
            ids, start = ids + form.alphabet.encode(opening + reasoning.closing), "thought"
        return ids, replace(expected, start=start, may_think=False)


def _with_schema(messages: Sequence[Message], wanted: Mapping[str, Any]) -> list[Message]:
    """Tells a model that has tools of the JSON that it must answer in.

    Else, when it wants to answer in prose, its likeliest allowed token is often another call, and
    the caller's tool loop never ends.
    """
    schema = wanted.get("json", {"type": "object"})
    text = (
        schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, default=str)
    )
    note = said("system", f"Give your final answer as JSON that fits this schema: {text}")
    roles = (each.get("role") if isinstance(each, Mapping) else None for each in messages)
    leading = len([*takewhile(lambda role: role in ("system", "developer"), roles)])
    return [*messages[:leading], note, *messages[leading:]]


def _inlined(definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    functions = (tool["function"] for tool in definitions)
    return [
        {"type": "function", "function": f | {"parameters": inline_references(f["parameters"])}}
        for f in functions
    ]
