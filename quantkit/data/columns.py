"""Finding the text or the conversation in a row. What is left in the row afterwards is counted."""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from quantkit.data.textfile import NoTextError
from quantkit.formats.json_text import parse_json
from quantkit.models.messages import TRAINING_FLAGS, complete_function
from quantkit.phrases import name_counts

_log = logging.getLogger(__name__)

Conversation = list[dict[str, Any]]
Row = dict[str, Any]

# Names of columns, the most telling first.
_CHATS = ("messages", "conversations", "conversation", "chat", "dialogue", "chosen")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "user")
_ANSWERS = ("output", "response", "completion", "answer", "solution", "assistant", "chosen")
_TEXTS = ("text", "content", "body", "document", "article", "sentence", "texts")
_SIDES = ("user", "assistant")
_ROLES = {"human": "user", "prompter": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "bard", "bing", "model", "ai"), "assistant")
_ID = re.compile(r"(.*_)?(u?u?id|idx|index)$")
_WORDS = re.compile(r"[^\W\d]\W*\s\W*[^\W\d]|[^\0-\x7f]|\S{200}")  # more than a number or a label


class WithTools(Conversation):
    tools: list[Row]  # that the assistant may call


@lru_cache(1024)  # every row repeats its names
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\"'\ufeff\xa0").casefold())


def keep_repeats(pairs: list[tuple[str, Any]]) -> Row:
    """Of two cells with one name the last is read, as is usual. The other stays, to be counted."""
    if len(row := dict(pairs)) == len(pairs):
        return row
    return row | {f"{name} (repeated)": cell for name, cell in pairs if cell is not row[name]}


def names_text(columns: Iterable[str], column: str | None, *, sure: bool = True) -> bool:
    """Whether these names say where the text is. Unless `sure`, a question or an answer will do."""
    names = {*map(_plain, columns)}
    sides = (all if sure else any)([names & {*_QUESTIONS}, names & {*_ANSWERS}])
    return _plain(column) in names if column else sides or bool(names & {*_CHATS, *_TEXTS})


def _has(value: object, *keys: str) -> bool:
    return isinstance(value, dict) and any(_plain(key) in keys for key in value)


def is_chat(values: list[Any]) -> bool:
    """Messages, and not rows that happen to have a column called "from" or "role"."""
    return any(turn["role"] in _SIDES for turn in _messages(values, set()))


def _listed(cell: Any) -> list[Any]:
    """Tables often hold lists and objects as text, in JSON or as Python prints them."""
    if isinstance(cell, str) and re.match(r"""\s*[\[{][\s\[{(]*["']""", cell):
        for parse in (parse_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return _listed(parse(cell))
    return cell if isinstance(cell, list) else [cell] if cell else []


def _said(cell: object) -> str:
    """A list of lines is joined, and other values are written as JSON. NaN is a gap."""
    if isinstance(cell, list) and all(isinstance(line, str) for line in cell):
        cell = "\n".join(filter(None, cell))
    elif not isinstance(cell, str):
        is_gap = cell is None or cell != cell
        cell = "" if is_gap else json.dumps(cell, ensure_ascii=False, default=str)
    return cell.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _take(row: Row, *names: str) -> Any:
    """Removes and gives the first cell with something in it, of those with one of these names."""
    return next((cell for name in names if (cell := row.pop(name, None)) not in (None, "", [])), "")


def _turn(value: Row, unread: set[str]) -> Row:
    """From OpenAI's form (role, content) or ShareGPT's (from, value). Other keys pass through."""
    turn = keep_repeats([(_plain(name), cell) for name, cell in value.items() if cell is not None])
    role = _plain(str(_take(turn, "role", "from") or "user"))
    content = _take(turn, "content", "value", "text")
    if isinstance(content, list) and any(_has(part, "type", "text") for part in content):
        parts, content = [dict(p) if isinstance(p, dict) else {"text": p} for p in content], []
        for part in parts:
            kind = part.pop("type", None) or "text"
            if kind in ("thinking", "reasoning") and "reasoning_content" not in turn:
                turn["reasoning_content"] = _said(_take(part, kind, "text", "value"))
            elif kind == "text" or part.get("text"):
                content.append(_said(_take(part, "text", "value")))
            unread.update(f"{key!r} in {kind} parts" for key in part if part[key])
    calls = _listed(content if role == "function_call" else turn.get("tool_calls"))
    if calls and all(isinstance(call, dict) for call in calls):  # some keep only the fact of one
        turn["tool_calls"] = [call if "function" in call else {"name": ""} | call for call in calls]
        if role == "function_call":
            role, content = "assistant", ""
    return {"role": _ROLES.get(role, role), "content": _said(content), **turn}


def _messages(cell: object, unread: set[str], role: str | None = None) -> Conversation:
    """Those that a cell holds. Given a `role`, any other cell is one message."""
    values = _listed(cell)
    are_turns = all(_has(value, "role", "from") for value in values)
    turns = [_turn(value, unread) for value in values if are_turns]
    # An object on its own may be an answer that happens to have the key "role" or "from".
    is_said = any(turn["role"] in _SIDES and turn["content"] for turn in turns)
    if turns and (is_said or isinstance(cell, list) or len(turns) > 1):
        return turns
    return [_turn({"role": role, "content": cell}, unread)] if role else []


def _document(cell: object, unread: set[str]) -> str | Conversation:
    text = isinstance(cell, str | list) and any(isinstance(x, str) or _has(x, "text") for x in cell)
    return _messages(cell, unread) or _turn({"text": cell if text else ""}, unread)["content"]


def _by_name(row: Row, unread: set[str]) -> str | Conversation:
    """Columns for the question and the answer make a conversation, or complete one."""
    name = next((name for name in _CHATS if name in row and _messages(row[name], set())), "")
    chat = _messages(_take(row, name), unread) if name else []
    asks, answers = row.keys() & _QUESTIONS, row.keys() & _ANSWERS
    if not chat and ("text" in row or not (asks and answers)):
        return _document(_take(row, *_TEXTS), unread)
    if asks and all(turn["role"] in ("assistant", "tool") for turn in chat):
        asked = _messages(_take(row, *_QUESTIONS), unread, "user")
        texts = (asked[-1]["content"], _said(_take(row, "input")), _said(_take(row, "context")))
        asked[-1]["content"] = "\n\n".join(filter(str.strip, texts))
        chat = asked + chat
    if chat[-1]["role"] != "assistant" and _said(reply := _take(row, *_ANSWERS)).strip():
        chat += _messages(reply, unread, "assistant")
    return chat


def _in_context(chat: Conversation, row: Row, unread: set[str]) -> Conversation:
    """With the row's history, system message and tools, where they have the usual forms."""
    pairs = _listed(row.get("history"))
    if chat[0]["role"] != "system" and all(isinstance(p, list) and len(p) == 2 for p in pairs):
        earlier = [{"role": _SIDES[i], "content": _said(p[i])} for p in pairs for i in (0, 1)]
        chat, row["history"] = earlier + chat, None
    if chat[0]["role"] != "system" and _said(rule := _take(row, "system", "system_prompt")).strip():
        chat = _messages(rule, unread, "system") + chat
    tools = [tool for item in _listed(row.get("tools")) for tool in _listed(item)]
    functions = [t.get("function") or t if isinstance(t, dict) else {} for t in tools]
    if functions and all(isinstance(f, dict) and f.get("name") for f in functions):
        chat, row["tools"] = WithTools(chat), None
        shown = (complete_function(f | {"strict": None}) for f in functions)  # no prompt has strict
        chat.tools = [{"type": "function", "function": function} for function in shown]
    return chat


def _read_row(row: Row, column: str | None, unread: set[str]) -> str | Conversation:
    cells = keep_repeats([(_plain(name), cell) for name, cell in row.items()])
    cell = column and row.get(column, _take(cells, _plain(column)))
    found = _document(cell, unread) if column else _by_name(cells, unread)
    texts = [found] if isinstance(found, str) else [turn["content"] for turn in found]
    if not any(map(str.strip, texts)):
        return ""
    if isinstance(found, list):
        found = _in_context(found, cells, unread)
    for name, cell in cells.items():
        rest = _said(cell).strip()
        matters = isinstance(found, list) or name in TRAINING_FLAGS or _WORDS.search(rest[:999])
        if matters and rest not in ("", "[]", "{}", *map(str.strip, texts)) and not _ID.match(name):
            unread.add(f"the column {name!r}")
    return found


def _guess_column(rows: list[Row], names: list[str]) -> str | None:
    """The column that holds far more text than any other, and not just labels."""
    texts = {name: "|".join(str(_document(row.get(name), set())) for row in rows) for name in names}
    sizes = Counter({name: sum(map(str.isalpha, text)) for name, text in texts.items()})
    (best, most), (_, second) = [*sizes.most_common(2), ("", 0)][:2]
    has_words = _WORDS.search(texts[best][:999])
    return best if len(names) == 1 or (has_words and most > 3 * second) else None


def read_rows(
    values: Iterable[Any], source: str, given: str | None
) -> Iterator[str | Conversation]:
    """The text or conversation of each row that has one. There is at least one, or an error."""
    # A bare string or list of messages is a row with one column.
    rows = (value if isinstance(value, dict) else {given or "text": value} for value in values)
    rows = (row for row in rows if any(cell not in (None, "", []) for cell in row.values()))
    head, column = list(islice(rows, 100)), given  # these rows settle the column
    names = list(dict.fromkeys(name for row in head for name in row))
    fix = f"Give --column with one of: {', '.join(names)}."
    if not head:
        raise NoTextError(f"{source} has no rows, or only blank ones. Give a file with text in it.")
    if given and not names_text(names, given):
        raise NoTextError(f"{source} has no column {given!r}. {fix}")
    has_text = {*map(_plain, names)} & {*_TEXTS}
    if not (given or has_text or any(_read_row(row, None, set()) for row in head)):
        if (column := _guess_column(head, names)) is None:
            raise NoTextError(f"Cannot tell which column of {source} holds the text. {fix}")
        _log.info(f"Reading the column {column!r} of {source}. --column chooses another.")
    used, total, counts = 0, 0, Counter[str]()
    try:
        for total, row in enumerate(chain(head, rows), 1):  # noqa: B007
            if document := _read_row(row, column, unread := set[str]()):
                used += 1
                counts.update(() if given and isinstance(document, str) else unread)
                yield document
    finally:  # also when only the first rows are wanted
        if 0 < used < total:
            _log.warning(f"Left out {total - used:,} of the {total:,} rows of {source}: no text.")
        if counts:
            advice = "Move what matters into the text or the messages, or choose with --column."
            _log.warning(f"Not read from {source}: {name_counts(counts, 'row')}. {advice}")
    if not used:
        where = f"The column {column!r} of {source}" if column else source
        raise NoTextError(f"{where} holds no text, only blank rows or other values. {fix}")
