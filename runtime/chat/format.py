"""How a model writes a reply. The strings here are markers, as `markers.py` has them."""

from dataclasses import dataclass
from typing import Literal

from quantkit.models.dialect import CALL_CLOSE, CALL_OPEN
from quantkit.runtime.chat.markers import NAME, Alphabet, split


@dataclass(frozen=True)
class Literals:
    """Values in brackets: JSON, Python's literals, or Gemma's bare keys and raw strings."""

    style: Literal["json", "python", "bare"] = "json"
    quote: str = ""  # around a raw string
    comma: str = ", "
    colon: str = ": "


@dataclass(frozen=True)
class Tags:
    """Each argument between markers, with a string as it is and other values as `literals`."""

    first_key: str
    next_key: str
    before_string: str
    before_other: str
    after_value: str
    no_arguments: str = ""
    literals: Literals = Literals()
    cdata: bool = False  # a string may be wrapped as XML's character data


@dataclass(frozen=True)
class Head:
    """What comes before a call's arguments, divided where the tool's name first stands."""

    opening: str
    naming: str  # begins with NAME


@dataclass(frozen=True)
class Calls:
    """A head and arguments, then `between`, a head's naming and arguments as often, then `last`."""

    heads: tuple[Head, ...]  # the template's, then others that such models write
    arguments: Literals | Tags
    between: str | None  # None where a reply has one call
    last: str
    short_ids: bool = False  # an id has nine letters or digits
    example: str = ""  # a call as the template prints it, for a prompt that has to teach it
    within_text: bool = False  # calls are part of the text, even where that has its own markers
    optional_id: str = ""  # may follow the arguments
    name_last: Head | None = None  # the other order of JSON's keys, with `naming` after arguments

    @property
    def stand_alone(self) -> bool:
        """Each call has all of its markers, as opposed to sharing a list or a section."""
        whole = self.last + self.heads[0].opening
        return "".join((self.between or "").split()) == "".join(whole.split())


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    in_template: bool = True  # else only the vocabulary hints that the model may reason
    closes_alone: bool = False  # a reply with no reasoning begins with `closing`


@dataclass(frozen=True)
class ReplyFormat:
    alphabet: Alphabet
    reasoning: Reasoning | None = None
    text_openings: tuple[str, ...] = ()  # the answer's, then that of a remark before calls
    text_closing: str = ""
    calls: Calls | None = None

    @property
    def calls_apart(self) -> bool:
        """A reply is a series of messages, each of which is reasoning, text or calls."""
        return bool(self.text_openings) and not (self.calls and self.calls.within_text)

    def is_announced(self, head: Head) -> bool:
        """Whether a trigger tells such a call from text. Others can only begin a message."""
        trigger = split(head.opening)[1]
        like_json = trigger.lstrip("[ \n")[:1] in ("", "{")
        return not (self.calls_apart or like_json)


def prompted_calls(alphabet: Alphabet) -> Calls:
    """The format that the prompt teaches a model whose template has none."""
    opening, last = alphabet.read(f'{CALL_OPEN}\n{{"name": "'), alphabet.read(f"}}\n{CALL_CLOSE}")
    head = Head(opening, f'{NAME}", "arguments": ')
    return Calls((head,), Literals(), f"{last}\n{opening}", last, within_text=True)
