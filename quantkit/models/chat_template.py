"""A model's chat template, given conversations in the form that it needs."""

import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import tokenizers

from quantkit.errors import QuantkitError
from quantkit.models.chat import FIXED_DATE, ChatEncoder
from quantkit.models.dialect import PROBE_TOOLS, TEXT_CALL, Dialect, describe_tools
from quantkit.models.messages import Message, Turn, Verbatim, normalise
from quantkit.models.survival import left_out
from quantkit.phrases import first_line

Tools = Sequence[Mapping[str, Any]]


class TemplateRefusal(QuantkitError):
    """The template raised an error, or left a message out."""


def _is_ordinary(turns: list[Turn]) -> bool:
    """What every template prints whole."""
    later = turns[turns[0]["role"] == "system" :]
    return all(turn["role"] in ("user", "assistant") for turn in later)


class ChatTemplate:
    """Threads may share one. transformers renders it, and never sees the vocabulary."""

    def __init__(self, core: Any, source: Any, roles: Mapping[str, str]) -> None:
        from transformers import PreTrainedTokenizerFast  # slow, and a plain prompt needs none

        self._core, self._roles = core, dict(roles)
        self.source = "\n".join(source.values()) if isinstance(source, dict) else str(source)
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        self._renderer = PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=source)
        # These would reach transformers, not the template, and one replaces the template.
        names = inspect.signature(self._renderer.apply_chat_template).parameters
        self._reserved = {*names, "messages", "conversations"} - {"continue_final_message"}
        self._stand_in = f"Qz{secrets.token_hex(12)}"  # for a `Verbatim` reply
        # Many templates take another path when there are tools.
        self.plain = Dialect(self.probe, self.source)
        self.with_tools = Dialect(partial(self.probe, tools=PROBE_TOOLS), self.source)

    def encode(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        check_text: Callable[[str], None] | None = None,
        **options: Any,
    ) -> list[int]:
        """The tokens of `render`. `check_text` may refuse the prompt before it is tokenized."""
        text = self.render(messages, variables, **options)
        if check_text:
            check_text(text)
        return self._encoder.encode(text)

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
        fixed_date: bool = False,
        tools: Tools | None = None,
        example: str | None = None,
    ) -> str:
        """Control tokens typed in a message are marked. Tools are described in the system message
        if there is an `example` of a call to show with them, or the template would not print them.
        """
        if reserved := sorted(self._reserved.intersection(variables)):
            raise QuantkitError(f"{reserved[0]} is not a variable of a chat template. Drop it.")
        try:
            turns = [self._protect(turn) for turn in normalise(messages)]
            variables, tools = self._encoder.protect(variables), self._encoder.protect(tools or [])
        except RecursionError:
            raise QuantkitError("A message or a variable nests too deeply. Flatten it.") from None
        reply = turns[-1]["content"]
        if isinstance(messages[-1].get("content"), Verbatim):
            reply, turns[-1]["content"] = self._encoder.trust_think_tags(reply), self._stand_in
        if tools and not example and not self.with_tools.prints_tools:
            example = TEXT_CALL
        described, as_text = describe_tools(tools, example) if example else "", example == TEXT_CALL
        native = None if described else tools or None
        dialect = self.with_tools if native else self.plain

        def render(as_text: bool, system: bool, turns: list[Turn]) -> str:
            adapted = dialect.adapt(turns, as_text=as_text, system=system, describe=described)
            return self._render(adapted, native, add_generation_prompt, fixed_date, variables)

        # Whatever the probes found, a template may not take these messages in this order.
        has_tools = any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        has_system = any(turn["role"] in ("system", "developer") for turn in turns)
        texts = [as_text, True] if has_tools and not as_text else [as_text]
        systems = [True, False] if has_system and not _is_ordinary(turns) else [True]
        refusals = []
        for way in product(texts, systems):
            try:
                text = self._render_whole(turns, partial(render, *way))
            except TemplateRefusal as refusal:
                refusals.append(refusal)
            else:
                return text.replace(self._stand_in, reply)
        raise refusals[0]

    def left_out(self, messages: Sequence[Message], tools: Tools | None) -> set[tuple[int, str]]:
        """The place and the key of each part of a finished conversation that is not printed."""
        render = partial(self.render, variables={}, add_generation_prompt=False, tools=tools)
        return left_out(messages, render, self.source)

    def probe(
        self, turns: list[Turn], tools: Tools | None = None, prompt: bool = False, **variables: Any
    ) -> str:
        """The text of turns that need no protection, or nothing if they are refused."""
        try:
            return self._render(turns, tools, prompt, True, variables)
        except TemplateRefusal:
            return ""

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self._core, self.source)

    def _protect(self, turn: Turn) -> Turn:
        protect = self._encoder.protect
        calls = turn.pop("tool_calls", ())
        safe: Turn = protect(turn, reply=turn["role"] == "assistant")
        if calls:
            safe["tool_calls"] = [replace(call, **protect(vars(call))) for call in calls]
        return safe

    @staticmethod
    def _render_whole(turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
        """A second rendering, with numbers for the messages, shows any that are left out."""
        text = render(turns)
        if _is_ordinary(turns):
            return text
        # Templates drop parts of the assistant's earlier turns on purpose.
        asked = {at for at, t in enumerate(turns) if t["role"] != "assistant" and t["content"]}
        numbered = [
            t | {"content": f"Qz{at}zQ"} if at in asked else t for at, t in enumerate(turns)
        ]
        try:
            lost = asked - set(map(int, re.findall(r"Qz(\d{1,9})zQ", render(numbered))))
        except TemplateRefusal:  # it reads the contents, so the numbers tell nothing
            return text
        if lost:
            raise TemplateRefusal(
                f"messages[{min(lost)}]: The model's chat template leaves out this message, whose "
                f"role is {turns[min(lost)]['role']!r:.40}. Give it the role system, user, "
                "assistant or tool, or move it."
            )
        return text

    def _render(
        self,
        turns: list[Turn],
        tools: Tools | None,
        prompt: bool,
        fixed_date: bool,
        variables: Mapping[str, Any],
    ) -> str:
        try:
            chosen = self._renderer.get_chat_template(tools=tools) if fixed_date else None
            text: str = self._renderer.apply_chat_template(
                turns,
                tools=tools,
                chat_template=chosen and FIXED_DATE + chosen,
                tokenize=False,
                add_generation_prompt=prompt,
                **self._roles | dict(variables),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = self._encoder.unmark(first_line(error)).rstrip(".")
            raise TemplateRefusal(
                f"The model's chat template refused these messages: {reason}."
            ) from None
        return text
