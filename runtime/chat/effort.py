"""Gives `reasoning_effort` to a chat template, in the variables that the template reads."""

import re
from typing import Any, Literal, get_args

from quantkit.errors import QuantkitError
from quantkit.models.chat_template import ChatTemplate
from quantkit.models.dialect import ASKED, said

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)
_USUAL = ("low", "medium", "high")  # a template that only prints the value was trained on these
# Variables, each with its values for reasoning and for none.
_SWITCHES: list[tuple[str, Any, Any]] = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
]
SWITCH_NAMES = frozenset(name for name, _, _ in _SWITCHES)


def check_effort(effort: object) -> None:
    if effort is not None and effort not in EFFORTS:
        raise QuantkitError(
            f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}."
        )


class Efforts:
    def __init__(self, template: ChatTemplate) -> None:
        def prompt(name: str, value: Any) -> str:
            variables: dict[str, Any] = {name: value}
            return template.probe([said("user", ASKED)], prompt=True, **variables)

        def quoted(word: Any) -> bool:
            return not isinstance(word, str) or bool(re.search(f"[\"']{word}[\"']", source))

        source = template.source
        self.on: dict[str, Any] = {}
        self.off: dict[str, Any] = {}
        for name, on, off in _SWITCHES:
            if name in source and name not in self.on and quoted(off):
                one, other = prompt(name, on), prompt(name, off)
                if one and other and one != other:
                    self.on[name], self.off[name] = on, off
        levels = [e for e in EFFORTS if "reasoning_effort" in source and (e in _USUAL or quoted(e))]
        self._levels = [level for level in levels if prompt("reasoning_effort", level)]
        if "none" in self._levels:
            self._levels.remove("none")
            self.on.setdefault("reasoning_effort", self._levels[-1] if self._levels else "high")
            self.off.setdefault("reasoning_effort", "none")

    def variables(self, effort: str) -> dict[str, Any]:
        """A level that the template lacks becomes the nearest that it has."""

        def distance(level: str) -> int:
            return abs(EFFORTS.index(level) - EFFORTS.index(effort))

        level = {"reasoning_effort": min(self._levels[::-1], key=distance)} if self._levels else {}
        return level | self.off if effort == "none" else self.on | level
