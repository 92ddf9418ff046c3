"""The grammar of a whole reply: its reasoning, then text, an answer to a schema, or calls."""

import re
from contextlib import suppress
from dataclasses import replace

from quantkit.runtime.chat.argument_rules import ArgumentRules
from quantkit.runtime.chat.format import Head
from quantkit.runtime.chat.lark import ANY_TEXT, SPACE, Rules, accepts, either
from quantkit.runtime.chat.markers import NAME, SPECIAL, split
from quantkit.runtime.chat.parser import Expected
from quantkit.runtime.chat.schemas import ANY, Parameters
from quantkit.runtime.grammar.compiler import NO_FORCING
from quantkit.runtime.grammar.limits import MAX_CHARACTERS, GrammarError, find_fault

_MOST_OPTIONAL = 300_000  # characters of grammar for schemas that need not be enforced
_ANY_ARGUMENTS = Parameters(ANY, exact=False)
_JSON_TERMINALS = re.compile(r'("[^"]*"|: |, |[{}\[\]])')


def reply_grammar(expected: Expected, answer: str | None, pads_start: bool) -> str | None:
    """None if the reply is free. `pads_start` says that a first space will be dropped."""
    tools = expected.tools
    if not (answer or tools or not expected.may_think):
        return None
    if tools and not all(schema.exact for schema in tools.callable.values()):
        with suppress(GrammarError):
            # An answer's own rule is left out, so that it does not count against the tools.
            if not find_fault(
                trial := _Writer(expected, None, pads_start, _MOST_OPTIONAL).grammar()
            ):
                return _Writer(expected, answer, pads_start).grammar() if answer else trial
        schemas = {n: each if each.exact else _ANY_ARGUMENTS for n, each in tools.callable.items()}
        expected = replace(expected, tools=replace(tools, callable=schemas))
    return _Writer(expected, answer, pads_start).grammar()


def _is_plain(marker: str) -> bool:
    return not re.search(SPECIAL, marker)


class _Writer:
    def __init__(
        self, expected: Expected, answer: str | None, pads_start: bool, most: int = MAX_CHARACTERS
    ) -> None:
        self._expected, self._format, self._tools = expected, expected.format, expected.tools
        self._calls = self._format.calls if self._tools else None
        self._rules = Rules(
            self._format.alphabet, bool(self._calls and self._calls.short_ids), most
        )
        self._parallel = bool(self._tools and self._tools.parallel)
        self._required = bool(self._tools and self._tools.required)
        if self._required and self._calls and self._calls.within_text:
            self._parallel = False  # a model that was not trained to call would repeat itself
        self._answer, self._pads_start = None if self._required else answer, pads_start
        self._free = not (answer or self._required)
        self._has_schema = bool(answer)
        self._text = self._rules.terminal(ANY_TEXT)
        openings = () if expected.start == "text" else self._format.text_openings
        # Either each kind of message has its own opening, or one goes before text and calls alike.
        self._openings = openings if self._format.calls_apart else ()
        self._lead = "" if self._openings else "".join(openings[:1])
        # A model that calls by choice spaces its call as it likes. Else one spelling is forced.
        self._marker = (
            self._rules.spaced if self._free and not self._openings else self._rules.marker
        )
        self._arguments: dict[str, str] = {}
        if self._calls and self._tools:
            written: dict[int, str] = {}
            for name, schema in self._tools.callable.items():
                if id(schema) not in written:
                    written[id(schema)] = self._arguments_rule(name, schema)
                self._arguments[name] = written[id(schema)]

    def _arguments_rule(self, name: str, schema: Parameters) -> str:
        assert self._calls
        rules = ArgumentRules(self._rules, name, schema, self._calls.arguments, self._free)
        return self._rules.rule(rules.expression())

    def grammar(self) -> str:
        return (NO_FORCING if self._free else "") + self._rules.grammar(self._reply())

    def _reply(self) -> str:
        rules, expected, reasoning = self._rules, self._expected, self._format.reasoning
        body = self._free_body() if self._free else self._fixed_body()
        closing = self._format.text_closing
        if closing and not self._openings and len(self._format.text_openings) < 2:
            body = f"{body} ({rules.marker(closing)})?"
        body = rules.rule(f"{rules.marker(self._lead)} {body}")
        pad = '" "?' if self._pads_start and not (self._free and not self._openings) else ""
        spaced = bool(pad) and self._can_begin(" ")
        direct = f'" " {body}' if spaced else f"{pad} {body}"
        if not reasoning:
            return direct
        _, trigger, rest = split(reasoning.closing)
        if not (self._has_schema or self._openings or self._lead):
            rest = rest.rstrip()
        # Some text must come first, or the space to be dropped would be the answer's own.
        thought = f"{'/(?s:.)/' if spaced else ''} {rules.through(trigger)} {rules.marker(rest)}"
        after_opening = f"{thought} {body}"
        if self._free and expected.reasoning_may_stay_open:
            after_opening = either([after_opening, self._unclosed(body)])
        if expected.start == "thinking":
            return after_opening
        if not expected.can_open_reasoning(not self._free):
            return direct
        opening = reasoning.opening.strip()
        if self._free and not self._openings and _is_plain(opening):
            opened = rules.lazy(rules.loosely(opening))
        elif self._free and not self._openings:
            opened = f"{rules.terminal(SPACE)} {rules.marker(opening)}"
        else:
            space = split(reasoning.opening)[0]
            opened = f"{pad} {either([rules.marker(space + opening), rules.marker(opening)])}"
        thinking = f"{opened} {after_opening}"
        # If the answer could begin as reasoning does, only reasoning first leaves no doubt.
        if _is_plain(opening) and any(map(self._can_begin, {opening, reasoning.opening.rstrip()})):
            return thinking
        if reasoning.closes_alone:
            direct += f" | {rules.marker(reasoning.closing.strip())} {body}"
        return f"{thinking} | {direct}"

    def _unclosed(self, body: str) -> str:
        """Reasoning that is never closed. A special token in it is taken to open a call."""
        triggers = [split(head.opening)[1] for head in self._calls.heads] if self._calls else []
        return self._text if self._openings or any(map(_is_plain, triggers)) else body

    def _can_begin(self, text: str) -> bool:
        """Whether the answer, with no marker before it, can begin with this. JSON never can."""
        if not self._answer or self._answer.startswith("%json") or self._openings or self._lead:
            return False
        return accepts(self._answer, text)

    def _fixed_body(self) -> str:
        rules, options = self._rules, []
        if self._answer:
            opening = rules.marker(self._openings[0]) if self._openings else ""
            # Where the closing leads on to another message, the answer is the last one.
            closing = self._format.text_closing if len(self._openings) == 1 else ""
            options.append(f"{opening} {rules.rule(self._answer)} {rules.marker(closing)}")
        if self._calls:
            options.append(self._only_calls())
        return either(options)

    def _only_calls(self) -> str:
        """Calls from the start of a message, with nothing after them."""
        assert self._calls
        rules, calls = self._rules, self._calls
        space = rules.terminal(r"/[ \n]{1,4}/")
        starts = []
        for head in calls.heads:
            lead, trigger, rest = split(head.opening)
            if self._answer or self._openings:  # the answer's white space must stay its own
                opening = either([rules.marker(lead), ""]) if not self._openings else ""
                text = head.opening if self._openings else trigger + rest
            else:
                opening, text = f"{space}?", trigger + rest
            starts.append(f"{opening} {self._run(head, text)}")
        if not (calls.stand_alone and self._parallel):
            return f"{either(starts)} {space}?"
        usual = (head for head in calls.heads if head.opening == calls.heads[0].opening)
        again = either(self._run(head, head.opening.lstrip()) for head in usual)
        return f"{either(starts)} ({space}? {again})* {space}?"

    def _free_body(self) -> str:
        rules, form, calls = self._rules, self._format, self._calls
        if self._openings:
            closing = form.text_closing.rstrip()
            opening = either(map(rules.marker, self._openings if calls else self._openings[:1]))
            options = [f"{opening} {self._text}"]
            if calls:
                options.append(self._only_calls())
            if closing:
                after = f"({self._only_calls()})?" if calls else ""
                if len(self._openings) > 1:
                    answer = f"{rules.marker(self._openings[0])} {self._text}"
                    after = either([answer, self._only_calls()]) if calls else answer
                    opening = rules.marker(self._openings[1])
                if calls or len(self._openings) == 1:
                    options.append(f"{opening} {rules.text_before(closing)} {after}")
            return either(options)
        if not calls:
            return self._text_without_reasoning()
        options, announced = [self._text_without_reasoning()], []
        for head in calls.heads:
            if form.is_announced(head):
                _, trigger, rest = split(head.opening)
                announced.append(f"{rules.through(trigger)} {self._run(head, rest)}")
            else:
                options.append(self._run(head, head.opening, among_text=True))
        assert self._tools
        if calls.name_last and form.is_announced(calls.name_last) and not self._tools.any_exact:
            announced.append(self._name_last(calls.name_last, calls.last))
        if (
            announced
            and self._parallel
            and calls.between
            and (calls.last.strip() or calls.stand_alone)
        ):
            options.append(f"{either(announced)}+ {self._text}")
        elif announced:
            options.append(f"{either(announced)} {rules.terminal(SPACE)}")
        return either(options)

    def _name_last(self, head: Head, last: str) -> str:
        """The tool is not yet known, so its arguments are any object."""
        _, trigger, rest = split(head.opening)
        arguments = self._arguments_rule("", _ANY_ARGUMENTS)
        before, _, after = head.naming.partition(NAME)
        names = either(self._rules.marker(name + after) for name in self._arguments)
        markers = (rest, f" {before}", f" {last.rstrip()}")
        opening, to_name, closing = map(self._marker, markers)
        return f"{self._rules.through(trigger)} {opening} {arguments} {to_name} {names} {closing}"

    def _text_without_reasoning(self) -> str:
        reasoning = self._format.reasoning
        if self._expected.may_think or not reasoning or not _is_plain(reasoning.opening):
            return self._text
        opened = f"{self._rules.loosely(reasoning.opening)} {ANY_TEXT}"
        return self._rules.terminal(f"{ANY_TEXT} & ~({opened})")

    def _run(self, head: Head, opening: str, among_text: bool = False) -> str:
        """A call, from `opening` on, and those that share its list or section."""
        assert self._calls
        calls = self._calls
        like_json = opening.lstrip(" \n[")[:1] == "{"
        if among_text or self._openings or (like_json and not self._free):
            first = self._named(opening + head.naming, among_text)
        else:
            first = f"{self._marker(opening)} {self._named(head.naming)}"
        last = self._after_arguments(calls.last.rstrip())
        if not (self._parallel and calls.between) or (calls.stand_alone and not among_text):
            return f"{first} {last}"
        between = self._after_arguments(calls.between)
        return f"{first} ({between} {self._named(head.naming)})* {last}"

    def _after_arguments(self, marker: str) -> str:
        assert self._calls

        def write(text: str) -> str:
            return (
                self._rules.spaced(f" {text}") if self._free and text else self._rules.marker(text)
            )

        call_id = self._calls.optional_id and f"({write(self._calls.optional_id)})?"
        return f"{call_id} {write(marker)}"

    def _named(self, marker: str, among_text: bool = False) -> str:
        """Any tool's name within this marker, and then its arguments."""
        rules, options = self._rules, []
        for name, arguments in self._arguments.items():
            text = marker.replace(NAME, name)
            if among_text:  # it is text until all of this has matched, as it is to the parser
                plain = re.split(SPECIAL, text)[0].rstrip()
                head = f"{rules.lazy(rules.loosely(plain))} {self._marker(text[len(plain) :])}"
            elif self._answer and text.lstrip(" \n[")[:1] == "{":  # as a JSON answer is cut
                head = " ".join(map(rules.marker, _JSON_TERMINALS.split(text)))
            else:
                head = self._marker(text)
            options.append(f"{head} {arguments}")
        return rules.rule(" | ".join(options))
