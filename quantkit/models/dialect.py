"""What a chat template can take, found by trying it, and conversations adapted to that."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from quantkit.models.messages import REASONING_FIELDS, Call, Turn

# Words that no template has, to be looked for in what it prints.
ASKED, SAID, THOUGHT, RESULT, RULE = "Qzasked", "Qzsaid", "Qzthought", "Qzresult", "Qzrule"
KEY, VALUE = "qzkeya", "Qzvaluea"
NAMES, IDS = ("qztoola", "qztoolb"), ("Qzcallida", "Qzcallidb")
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Qzpurpose",
            "parameters": {
                "type": "object",
                "properties": {KEY: {"type": "string", "description": "A word"}},
                "required": [KEY],
            },
        },
    }
    for name in NAMES
]
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"  # for tools that go through the prompt
TEXT_CALL = (
    f'{CALL_OPEN}\n{{"name": "tool_name", "arguments": {{"argument": "its value"}}}}\n{CALL_CLOSE}'
)

# Without this, a small model makes the same call again.
_AFTER_RESULTS = "Please explain the answer in plain words, unless you need another tool."
_CALLS = [Call(i, name, {KEY: VALUE}, None) for i, name in zip(IDS, NAMES, strict=True)]


def said(role: str, content: str | None, **fields: Any) -> Turn:
    return {"role": role, "content": content, **fields}


_USER, _REPLY, _SYSTEM = said("user", ASKED), said("assistant", SAID), said("system", RULE)


def _wire(call: Call, arguments: Any) -> dict[str, Any]:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _results(calls: Sequence[Call]) -> list[Turn]:
    return [said("tool", RESULT, name=call.name, tool_call_id=call.id) for call in calls]


def describe_tools(tools: Sequence[Any], example: str) -> str:
    """For a system message. `example` shows a call."""
    listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    return (
        "You can call these tools:\n" + "\n".join(listed) + "\n\nTo call a tool, write:\n"
        f"{example}\nIts result comes in the next message. Use that to answer in your own words."
    )


def _as_text(turn: Turn, names: dict[str | None, str]) -> Turn:
    """A result gets words and not tags, which a small model would copy in place of an answer."""
    if turn["role"] == "tool":
        name = turn.get("name") or names.get(turn.get("tool_call_id"))
        return said("user", f"Result of {name or 'the call'}:\n{turn['content']}", joins=True)
    if "tool_calls" not in turn:
        return turn
    calls = (
        f'{CALL_OPEN}\n{{"name": {json.dumps(call.name)}, "arguments": {call.json}}}\n{CALL_CLOSE}'
        for call in turn["tool_calls"]
    )
    # Many templates cut a reply at this tag.
    calls = (call.replace("</think>", "<\\/think>") for call in calls)
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *calls])), "joins": True}


def _all_as_text(turns: list[Turn]) -> Iterator[Turn]:
    for turn, results in _exchanges(turns):
        names = {call.id: call.name for call in turn.get("tool_calls", ())}
        yield from (_as_text(each, names) for each in (turn, *results))
        if results:
            yield said("user", _AFTER_RESULTS, joins=True)


def _join(turns: list[Turn]) -> list[Turn]:
    """A turn that we made joins its neighbours of that role, since roles may have to alternate."""
    joined: list[Turn] = []
    for _, group in groupby(turns, key=lambda turn: turn["role"]):
        run = list(group)
        if any(turn.get("joins") for turn in run):
            content = "\n\n".join(turn["content"] for turn in run if turn["content"])
            run = [{k: v for k, v in run[-1].items() if k != "joins"} | {"content": content}]
        joined += run
    return joined


def _exchanges(turns: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn, with the results that follow it if it has calls."""
    at = 0
    while at < len(turns):
        end = at + 1
        while "tool_calls" in turns[at] and end < len(turns) and turns[end]["role"] == "tool":
            end += 1
        yield turns[at], turns[at + 1 : end]
        at = end


class Dialect:
    """`render` gives the text of some turns, or nothing if the template refuses them.

    Each property is found when a conversation first needs it.
    """

    def __init__(self, render: Callable[[list[Turn]], str], source: str) -> None:
        self._render, self._source = render, source

    def adapt(
        self, turns: list[Turn], *, as_text: bool = False, system: bool = True, describe: str = ""
    ) -> list[Turn]:
        """`as_text` writes calls and results as content. `describe` joins the system message.

        Without `system`, such messages become the user's.
        """
        if as_text or (any("tool_calls" in turn for turn in turns) and not self.prints_calls):
            turns = list(_all_as_text(turns))
        else:
            turns = list(self._with_calls(turns))
        turns = [
            turn | {"role": "system"}
            if turn["role"] == "developer" and not self._developer
            else turn
            for turn in turns
        ]
        if describe:
            at = int(turns[0]["role"] == "system")
            turns.insert(at, said("system", describe, joins=True))
        turns = self._with_system(_join(turns), system)
        return [self._blank | turn if turn["role"] == "assistant" else turn for turn in turns]

    def _with_system(self, turns: list[Turn], allowed: bool) -> list[Turn]:
        places = [at for at, turn in enumerate(turns) if turn["role"] == "system"]
        allowed = bool(places) and allowed and self._system
        if not places or (allowed and (places == [0] or self._later_system)):
            return turns
        leading = sum(at == count for count, at in enumerate(places)) if allowed else 0
        return _join(
            [
                turn | {"role": "system" if at < leading else "user", "joins": True}
                if turn["role"] == "system"
                else turn
                for at, turn in enumerate(turns)
            ]
        )

    def _with_calls(self, turns: list[Turn]) -> Iterator[Turn]:
        count = 0
        for turn, results in _exchanges(turns):
            if "tool_calls" not in turn:
                yield turn
                continue
            calls, answers = self._pair(turn["tool_calls"], results, count)
            count += len(calls)
            if turn["content"] and turn.get("thinking") and not self._says_and_thinks:
                thought = f"{turn['thinking']}\n\n{turn['content']}"
                turn = turn | dict.fromkeys(REASONING_FIELDS, thought) | {"content": ""}
            if turn["content"] and not self._says_and_calls:
                first = next((each[0] for each in answers if each), None)
                if self._says_then_calls or first is None:
                    yield said("assistant", turn["content"])
                else:
                    first["content"] = f"(You wrote: {turn['content']})\n{first['content']}"
                turn = turn | {"content": ""}
            together = len(calls) == 1 or self.takes_several_calls
            for at in range(1 if together else len(calls)):
                span = slice(None) if together else slice(at, at + 1)
                own = said("assistant", "") if at else turn
                wired = [_wire(call, self._arguments(call)) for call in calls[span]]
                yield own | {"content": own["content"] or self._no_content, "tool_calls": wired}
                given = [result for each in answers[span] for result in each]
                yield from results if together else given

    def _pair(
        self, calls: list[Call], results: list[Turn], before: int
    ) -> tuple[list[Call], list[list[Turn]]]:
        """The calls with ids that suit, and each one's results, which get its id and name."""
        places = {call.id: at for at, call in enumerate(calls) if call.id}
        calls = [replace(call, id=self._id(call, before + at)) for at, call in enumerate(calls)]
        answers: list[list[Turn]] = [[] for _ in calls]
        for order, result in enumerate(results):
            at = places.get(result.get("tool_call_id", ""), min(order, len(calls) - 1))
            results[order] = {"name": calls[at].name} | result | {"tool_call_id": calls[at].id}
            answers[at].append(results[order])
        return calls, answers

    def _id(self, call: Call, number: int) -> str:
        if self._id_holds_name:
            return f"functions.{call.name}:{number}"
        if call.id and (re.fullmatch("[A-Za-z0-9]{9}", call.id) or self.takes_any_id):
            return call.id
        seed = f"{call.id} {number}".encode(errors="replace")
        return hashlib.sha256(seed).hexdigest()[:9]

    def _arguments(self, call: Call) -> Any:
        takes_text, takes_object = self._argument_forms
        return call.json if takes_text and (call.text or not takes_object) else call.arguments

    def _try(self, *turns: Turn) -> str:
        return self._render([self._blank | t if t["role"] == "assistant" else t for t in turns])

    def _calling(self, calls: Sequence[Call] = _CALLS[:1], content: str = "", **more: Any) -> Turn:
        wired = [_wire(call, self._arguments(call)) for call in calls]
        return said("assistant", content or self._no_content, tool_calls=wired, **more)

    def _loop(self, *turns: Turn) -> str:
        return self._try(_USER, *turns, *_results(_CALLS[:1]))

    def _call_with(self, arguments: Any, content: str | None) -> str:
        return self._loop(said("assistant", content, tool_calls=[_wire(_CALLS[0], arguments)]))

    @cached_property
    def _blank(self) -> Turn:
        """A few templates insist that every reply has reasoning, if only an empty one."""
        blank = dict.fromkeys(REASONING_FIELDS, "")
        insists = not self._render([_USER, _REPLY]) and self._render([_USER, _REPLY | blank])
        return blank if insists else {}

    @cached_property
    def _developer(self) -> bool:
        named = re.search("[\"']developer[\"']", self._source)
        later = self._try(_USER, _REPLY, said("developer", RULE), _USER)
        return bool(named) and RULE in self._try(said("developer", RULE), _USER) and RULE in later

    @cached_property
    def _system(self) -> bool:
        return RULE in self._try(_SYSTEM, _USER) or ASKED not in self._try(_USER)

    @cached_property
    def _later_system(self) -> bool:
        text = self._try(_SYSTEM, _SYSTEM, _USER, _REPLY, _SYSTEM, _USER)
        return text.count(RULE) >= 3

    @cached_property
    def _no_content(self) -> str | None:
        """Some templates print calls only beside a content of None."""
        forms = ({KEY: VALUE}, _CALLS[0].json)
        return "" if any(VALUE in self._call_with(form, "") for form in forms) else None

    @cached_property
    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether arguments come out right when given as JSON text, and as an object."""
        text = self._call_with(_CALLS[0].json, self._no_content)
        whole = self._call_with({KEY: VALUE}, self._no_content)
        takes_object = VALUE in whole and not (repr({KEY: VALUE}) in whole and VALUE in text)
        return (text == whole if takes_object else _CALLS[0].json in text), takes_object

    @cached_property
    def prints_calls(self) -> bool:
        return any(self._argument_forms) and RESULT in self._loop(self._calling())

    @cached_property
    def prints_tools(self) -> bool:
        return NAMES[1] in self._try(_USER)

    @cached_property
    def takes_several_calls(self) -> bool:
        return self._try(_USER, self._calling(_CALLS), *_results(_CALLS)).count(VALUE) >= 2

    @cached_property
    def takes_any_id(self) -> bool:
        calls = [replace(_CALLS[0], id="call_0123456789")]
        return VALUE in self._try(_USER, self._calling(calls), *_results(calls))

    @cached_property
    def _id_holds_name(self) -> bool:
        """Kimi's template prints a call's id, and the model reads the tool's name from that."""
        text = self._try(_USER, self._calling([replace(_CALLS[0], name="qzother")]))
        return IDS[0] in text and "qzother" not in text

    @cached_property
    def _says_and_calls(self) -> bool:
        text = self._loop(self._calling(content=SAID))
        return SAID in text and VALUE in text

    @cached_property
    def _says_then_calls(self) -> bool:
        loop = (_REPLY, self._calling(), *_results(_CALLS[:1]), said("assistant", "Done."))
        return SAID in self._try(_USER, *loop, _USER)

    @cached_property
    def _says_and_thinks(self) -> bool:
        thought: dict[str, Any] = dict.fromkeys(REASONING_FIELDS, THOUGHT)
        text = self._loop(self._calling(content=SAID, **thought))
        return SAID in text if self._says_and_calls else bool(text)
