"""Divides a reply, as it comes, into reasoning, text and tool calls."""

import secrets
from dataclasses import dataclass
from typing import Literal

from quantkit.runtime.chat.arguments import ArgumentReader
from quantkit.runtime.chat.field import Field
from quantkit.runtime.chat.format import Calls, Head, ReplyFormat, Tags
from quantkit.runtime.chat.markers import split
from quantkit.runtime.chat.scanner import Reading, Scanner
from quantkit.runtime.chat.tools import Toolset
from quantkit.runtime.params import Completion, SamplingParams, ToolCall
from quantkit.runtime.reply import Parser

# Where the prompt leaves the model: before, within or after its reasoning, or within its text.
Start = Literal["open", "thinking", "thought", "text"]


@dataclass(frozen=True)
class Expected:
    """What one prompt's replies can hold. The parser and the grammar both follow it."""

    format: ReplyFormat
    start: Start = "open"
    tools: Toolset | None = None
    may_think: bool = True

    @property
    def reasoning_may_stay_open(self) -> bool:
        """No grammar holds the calls within it, so the request must not count on one."""
        return not self.tools or (self.tools.parallel and not self.tools.any_exact)

    def can_open_reasoning(self, constrained: bool) -> bool:
        """Under a constraint, a model that does not reason would take the tag as a way out."""
        reasoning = self.format.reasoning
        if not (reasoning and self.may_think) or self.start in ("thinking", "text"):
            return False
        return not constrained or (reasoning.in_template and self.start == "open")


class ChatParser(Parser):
    def __init__(self, params: SamplingParams, expected: Expected) -> None:
        super().__init__(params)
        self._expected, self._format = expected, expected.format
        self._calls = expected.format.calls if expected.tools else None
        self._exact = params.structured_outputs is not None  # the text must be left as it is
        self._scan = Scanner(expected.tools.callable if expected.tools else ())
        self._text, self._reasoning = Field(), Field()
        self._text.holds_space = bool(self._calls) and not self._exact
        self._reasoning.holds_space = True
        self._pieces: list[tuple[ToolCall, list[str]]] = []  # of calls, since the last output
        self._call: ToolCall | None = None
        self._reading = self._reply()
        next(self._reading, None)

    def push(self, text: str, special: bool, output: Completion) -> None:
        if special:
            unknown = "" if self._skip_special_tokens else text
            text = self._format.alphabet.by_spelling.get(text, unknown)
        self._scan.feed(text)
        self._advance(output)

    def flush(self, output: Completion) -> None:
        self._scan.ended = True
        self._advance(output)

    def _advance(self, output: Completion) -> None:
        next(self._reading, None)
        output.text += self._text.drain()
        output.reasoning += self._reasoning.drain()
        for call, parts in self._pieces:
            if not (output.tool_calls and output.tool_calls[-1].index == call.index):
                piece = ToolCall(index=call.index, id=call.id, name=call.name, arguments="")
                output.tool_calls.append(piece)
            output.tool_calls[-1].arguments += "".join(parts)
        self._pieces.clear()

    def _add_text(self, text: str) -> None:
        self._text.add(self._format.alphabet.spell(text, self._skip_special_tokens))

    def _add_reasoning(self, text: str) -> None:
        self._reasoning.add(self._format.alphabet.spell(text, self._skip_special_tokens))

    def _add_arguments(self, text: str) -> None:
        assert self._call
        if text and not (self._pieces and self._pieces[-1][0] is self._call):
            self._pieces.append((self._call, []))
        if text:
            self._pieces[-1][1].append(text)

    def _reply(self) -> Reading[None]:
        expected, scan = self._expected, self._scan
        if expected.start == "thinking":
            yield from self._think()
        may_think = expected.can_open_reasoning(self._exact)
        within_text = expected.start == "text"
        while (yield from scan.peek()):
            reasoning = self._format.reasoning
            if may_think and reasoning and (yield from self._opens(reasoning.opening)):
                yield from self._think()
                may_think = bool(self._format.text_openings) and not self._exact
                continue
            if may_think and reasoning and reasoning.closes_alone:
                closed = yield from self._opens(reasoning.closing)
                self._text.drops_space = closed and not self._exact
            called = not within_text and (yield from self._begin_message())
            # Where messages have openings, a call is one message and another may follow.
            if not (called and self._format.calls_apart):
                yield from self._read_text()
            within_text, may_think = False, may_think and bool(self._format.text_openings)
        if not self._call:
            self._text.release()

    def _opens(self, marker: str) -> Reading[bool]:
        """An exact answer may itself begin with white space, and then with anything."""
        if not self._exact:
            return (yield from self._scan.match(marker))
        skip = self._scan.skip
        return (yield from skip(marker.rstrip())) or (yield from skip(marker.strip()))

    def _think(self) -> Reading[None]:
        assert self._format.reasoning
        scan = self._scan
        _, trigger, rest = split(self._format.reasoning.closing)
        self.thinking = self._reasoning.drops_space = True
        if not (yield from self._read_reasoning(trigger)):
            return
        scan.take(len(trigger))
        self.thinking = False
        self._reasoning.trim()
        self._reasoning.add("\n\n")  # held, in case there is more reasoning
        if self._exact:
            yield from scan.skip(rest)
        else:
            yield from self._finish_marker(rest)
            self._text.drops_space = True

    def _read_reasoning(self, closing: str) -> Reading[bool]:
        """False if it is never closed. A call within it is then a call, and otherwise a draft."""
        scan, calls = self._scan, self._calls
        may_call = self._expected.reasoning_may_stay_open and not self._exact
        heads = (
            [h for h in calls.heads if self._format.is_announced(h)] if calls and may_call else []
        )
        triggers = [split(head.opening)[1] for head in heads]
        while found := (yield from scan.until([closing, *triggers], self._add_reasoning)):
            if found == closing:
                return True
            head = heads[triggers.index(found)]
            if (yield from scan.look(head.opening + head.naming)) is not None:
                held: list[str] = []
                closed = yield from scan.attempt(scan.until([closing], held.append))
                if closed:
                    self._add_reasoning("".join(held))
                self.thinking = closed
                return closed
            self._add_reasoning(scan.take(len(found)))
        return False

    def _finish_marker(self, marker: str) -> Reading[bool]:
        """Take a marker that is due. If the reply ends within it, that much is no text."""
        if (yield from self._scan.match(marker)):
            return True
        if self._scan.cut_short:
            yield from self._scan.until([], len)
        return False

    def _begin_message(self) -> Reading[bool]:
        """Take the opening of a text, or else any calls. True if there were calls."""
        scan = self._scan
        for opening in self._format.text_openings:
            if (yield from scan.match(opening)):
                yield from scan.skip(opening[len(opening.rstrip()) :])
                if self._format.calls_apart:
                    return False
                break
        return (yield from self._read_calls())

    def _read_text(self) -> Reading[None]:
        """Up to the end of the reply, or of one message where a reply has several."""
        scan, form = self._scan, self._format
        heads = self._calls.heads if self._calls and not self._exact else ()
        triggers = [split(head.opening)[1] for head in heads if form.is_announced(head)]
        closing = split(form.text_closing)[1]
        while found := (
            yield from scan.until([*triggers, *filter(None, [closing])], self._add_text)
        ):
            if found == closing and (yield from self._closes_text()):
                return
            if found == closing or not (yield from self._read_calls()):
                self._add_text(scan.take(len(found)))

    def _closes_text(self) -> Reading[bool]:
        scan, closing = self._scan, self._format.text_closing
        if not self._exact:
            scan.take(len(split(closing)[1]))
            yield from self._finish_marker(split(closing)[2])
            return True
        end = yield from scan.look(closing)
        if last := end is not None and len((yield from scan.peek(end + 1))) == end:
            scan.take(end or 0)
        return last

    def _read_calls(self) -> Reading[bool]:
        """False, with nothing taken, unless a call to a known tool begins here."""
        if not (calls := self._calls):
            return False
        for head in calls.heads:
            if (yield from self._open_call(calls, head.opening + head.naming)):
                break
        else:
            return (yield from self._read_name_last(calls))
        while (yield from self._read_arguments(calls)):
            self.called = True
            yield from self._finish_marker(calls.optional_id)
            if not (yield from self._next_call(calls, head)):
                yield from self._finish_marker(calls.last)
                break
        return True

    def _read_name_last(self, calls: Calls) -> Reading[bool]:
        """Such arguments wait for their name, and no tool's schema has held them."""
        scan, head, syntax, parts = self._scan, calls.name_last, calls.arguments, list[str]()
        assert self._expected.tools
        if not head or isinstance(syntax, Tags) or self._exact or self._expected.tools.any_exact:
            return False

        def call() -> Reading[bool]:
            reader = ArgumentReader(scan, self._format.alphabet, parts.append)
            return (
                (yield from scan.match(head.opening))
                and (yield from scan.look("{")) is not None
                and (yield from reader.literal(syntax))
                and (yield from scan.match(head.naming))
            )

        if not (yield from scan.attempt(call())):
            return False
        self._begin_call()
        self._add_arguments("".join(parts))
        self.called = True
        yield from self._finish_marker(calls.last)
        return True

    def _next_call(self, calls: Calls, head: Head) -> Reading[bool]:
        if calls.between is None:
            return False
        return (yield from self._open_call(calls, calls.between + head.naming))

    def _open_call(self, calls: Calls, marker: str) -> Reading[bool]:
        scan = self._scan
        if (end := (yield from scan.look(marker))) is None:
            return False
        if not isinstance(calls.arguments, Tags):
            bracket = "(" if calls.arguments.style == "python" else "{"
            if (yield from scan.look(bracket, end)) is None:
                return False
        scan.take(end)
        self._begin_call()
        return True

    def _begin_call(self) -> None:
        self._text.trim()
        self._exact, self._text.holds_space = False, True  # calls take the place of an answer
        index = self._call.index + 1 if self._call else 0
        call_id = f"call_{secrets.token_hex(12)}"
        self._call = ToolCall(index=index, id=call_id, name=self._scan.name, arguments="")
        self._pieces.append((self._call, []))

    def _read_arguments(self, calls: Calls) -> Reading[bool]:
        assert self._expected.tools
        reader = ArgumentReader(self._scan, self._format.alphabet, self._add_arguments)
        if not isinstance(calls.arguments, Tags):
            return (yield from reader.literal(calls.arguments))
        endings = [calls.last, *filter(None, [calls.between])]
        parameters = self._expected.tools.callable[self._scan.name]
        return (yield from reader.tagged(calls.arguments, parameters, endings))
