"""Finding the text or the conversation in a row of a table."""

import ast
import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

from quantkit.data.textfile import NoTextError
from quantkit.models.messages import complete_function

_log = logging.getLogger(__name__)
_warn_once = cache(_log.warning)

Conversation = list[dict[str, Any]]
Row = dict[str, Any]


class WithTools(Conversation):
    """A conversation, and the tools that its assistant may call."""

    def __init__(self, turns: Conversation, tools: list[Row]) -> None:
        super().__init__(turns)
        self.tools = tools


def tools_of(chat: Conversation) -> list[Row] | None:
    return chat.tools if isinstance(chat, WithTools) else None


# Names of columns, the most telling first.
_CHATS = ("messages", "conversations", "conversation", "chat", "dialogue", "chosen")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "user")
_ANSWERS = ("output", "response", "completion", "answer", "solution", "assistant")
_TEXTS = ("text", "content", "body", "document", "article", "sentence", "texts")
_KNOWN = {*_CHATS, *_QUESTIONS, *_ANSWERS, *_TEXTS}
_SIDES = ("user", "assistant")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "bard", "bing", "model", "ai"), "assistant"),
}
_ROWS_TO_GUESS_FROM = 100


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\"'\ufeff\xa0").casefold())


def _by_plain_name(row: Row) -> Row:
    return {_plain(name): cell for name, cell in row.items()}


def is_known(name: str, column: str | None = None, *, sure: bool = False) -> bool:
    """Whether text is read from a column of this name. `sure` leaves out the everyday words."""
    names = {"text", "messages", "conversations"} if sure else _KNOWN
    return _plain(name) in names or (column is not None and _plain(name) == _plain(column))


def _is_turn(value: object) -> bool:
    return isinstance(value, dict) and any(_plain(name) in ("role", "from") for name in value)


def is_chat(values: list[Any]) -> bool:
    """Messages, and not rows that happen to have a column called "from" or "role"."""
    return all(map(_is_turn, values)) and any(_turn(value)["role"] in _SIDES for value in values)


def _text(cell: object) -> str:
    if isinstance(cell, list):  # of lines, or of the parts of a message
        parts = (part.get("text") if isinstance(part, dict) else part for part in cell)
        return "\n".join(filter(None, map(_text, parts)))
    if not isinstance(cell, str):
        return ""
    return cell.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _said(cell: object) -> str:
    """An answer may be a number or an object, which is then written as JSON. NaN is a gap."""
    if isinstance(cell, dict | int) or (isinstance(cell, float) and math.isfinite(cell)):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    return _text(cell)


def _from_json(cell: object) -> object:
    """Tables often hold nested values as text."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return cell


def _turn(value: Row) -> Row:
    """From OpenAI's form (role, content) or ShareGPT's (from, value). Tool calls pass through."""
    turn = {name: cell for name, cell in _by_plain_name(value).items() if cell is not None}
    role = _plain(turn.pop("role", None) or turn.pop("from", "user"))
    if isinstance(parts := turn.get("content"), list):
        thoughts = [part.get("thinking") for part in parts if isinstance(part, dict)]
        if thought := _text(thoughts):
            turn.setdefault("reasoning_content", thought)
    contents = [_said(turn.pop(name, None)) for name in ("content", "value", "text")]
    if isinstance(calls := _from_json(turn.get("tool_calls")), list):
        # Some data sets keep only the fact that there was a call.
        turn["tool_calls"] = [{"name": "", **c} if isinstance(c, dict) else c for c in calls]
    return {"role": _ROLES.get(role, role), "content": next(filter(None, contents), ""), **turn}


def _document(cell: object) -> str | Conversation:
    if isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["']\w+["']\s*:""", cell):
        for parse in (json.loads, ast.literal_eval):  # a list, as a CSV cell has to hold it
            try:
                parsed = parse(cell)
            except (ValueError, SyntaxError, TypeError):
                continue
            cell = parsed if isinstance(parsed, list) and all(map(_is_turn, parsed)) else cell
            break
    if isinstance(cell, list) and cell and all(map(_is_turn, cell)):
        turns = [_turn(value) for value in cell]
        return turns if any(turn["content"].strip() for turn in turns) else ""
    return _text(cell)


def _exchange(row: Row, question: str, answer: str) -> str | Conversation:
    """Alpaca's form, and the others that have a column for each side."""
    cells = ([cell] if is_chat([cell]) else cell for cell in (row[question], row[answer]))
    asked, reply = (_document(cell) or _said(cell) for cell in cells)
    if isinstance(asked, str):
        extra = [_text(row.get(name)) for name in ("input", "context") if name != question]
        asked = [{"role": "user", "content": "\n\n".join(filter(str.strip, [asked, *extra]))}]
    if isinstance(reply, str):
        reply = [{"role": "assistant", "content": reply}] if reply.strip() else []
    return _document(asked + reply)


def _by_name(row: Row) -> str | Conversation | None:
    """None if the row's columns have none of the usual names."""
    chats = (_document(row[name]) for name in _CHATS if name in row)
    question, answer, text = (
        next((name for name in names if name in row), None)
        for names in (_QUESTIONS, _ANSWERS, _TEXTS)
    )
    found: str | Conversation
    if chat := next((chat for chat in chats if isinstance(chat, list)), None):
        found = chat
    elif question and answer and text != "text":
        found = _exchange(row, question, answer)
    elif text:
        found = _document(row[text])
    else:
        return None
    system = _text(row.get("system", row.get("system_prompt")))
    if isinstance(found, list) and system.strip() and found[0]["role"] != "system":
        return [{"role": "system", "content": system}, *found]
    return found


def _tool_turn(turn: Row) -> Row:
    """ShareGPT has roles for a call and for its result."""
    if turn["role"] == "observation":
        return turn | {"role": "tool"}
    if turn["role"] == "function_call" and isinstance(
        calls := _from_json(turn["content"]), dict | list
    ):
        calls = [calls] if isinstance(calls, dict) else calls
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return turn


def _with_tools(chat: Conversation, cell: object, source: str) -> Conversation:
    listed = _from_json(cell)
    if not listed or (isinstance(listed, float) and math.isnan(listed)):
        return chat
    tools = [*map(_from_json, listed if isinstance(listed, list) else [listed])]
    functions = [tool.get("function") or tool for tool in tools if isinstance(tool, dict)]
    if len(functions) < len(tools) or not all(
        isinstance(f, dict) and f.get("name") for f in functions
    ):
        _warn_once(f"Where the column 'tools' of {source} does not define tools, it is not read.")
        return chat
    shown = (complete_function(f | {"strict": None}) for f in functions)  # no prompt has strict
    wrapped = [{"type": "function", "function": function} for function in shown]
    return WithTools([_tool_turn(turn) for turn in chat], wrapped)


def _guess_column(rows: list[Row], source: str) -> str:
    """The column that holds far more text than any other."""
    sizes: Counter[str] = Counter()
    for row in rows:
        for name, cell in row.items():
            sizes[name] += sum(map(str.isalpha, str(_document(cell))))
    (best, most), (_, second) = [*sizes.most_common(2), ("", 0), ("", 0)][:2]
    if most <= 3 * second:
        raise NoTextError(
            f"Cannot tell which column of {source} holds the text. "
            f"Give --column with one of: {', '.join(sizes)}."
        )
    if len(sizes) > 1:
        _log.info(f"Reading the column {best!r} of {source}. --column chooses another.")
    return best


def read_rows(
    values: Iterable[Any], source: str, column: str | None
) -> Iterator[str | Conversation]:
    """The text or conversation of each row that has one. There is at least one, or an error."""
    # A bare string or list of messages is a row with one column.
    rows = (value if isinstance(value, dict) else {column or "text": value} for value in values)
    rows = (row for row in rows if any(cell not in (None, "", []) for cell in row.values()))
    head = list(islice(rows, _ROWS_TO_GUESS_FROM))
    names = list(dict.fromkeys(name for row in head for name in row))
    if not head:
        raise NoTextError(f"{source} has no rows, or only blank ones. Give a file with text in it.")
    if column is None and all(_by_name(_by_plain_name(row)) is None for row in head):
        column = _guess_column(head, source)
    elif column is not None and _plain(column) not in map(_plain, names):
        raise NoTextError(
            f"{source} has no column {column!r}. Give --column with one of: {', '.join(names)}."
        )
    used = skipped = 0
    for row in chain(head, rows):
        cells = _by_plain_name(row)
        if column is None:
            document = _by_name(cells)
        else:
            document = _document(row.get(column, cells.get(_plain(column))))
        if document and isinstance(document, list):
            document = _with_tools(document, cells.get("tools"), source)
        if document and (isinstance(document, list) or document.strip()):
            used += 1
            yield document
        else:
            skipped += 1
    if not used:
        where = f"The column {column!r} of {source}" if column else source
        raise NoTextError(
            f"{where} holds no text, only blank rows or other values. "
            f"Give other data, or --column with one of: {', '.join(names)}."
        )
    if skipped:
        _log.warning(f"Left out {skipped:,} of the {used + skipped:,} rows of {source}: no text.")
