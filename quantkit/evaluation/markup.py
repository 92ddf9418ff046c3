"""Putting text that we did not write into Markdown and XML, where it must stay text."""

import re

# Control codes, what XML forbids, and marks that would reorder the text around them.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_PLAIN = re.compile(r"[^\W_]+([-._/ ][^\W_]+)*")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    """Inside a code span no HTML, link or mention counts."""
    text = one_line(text) or " "
    pad = " " if "`" in (text[0], text[-1]) else ""
    return f"{_fence(text, 1)}{pad}{text}{pad}{_fence(text, 1)}"


def name(text: str) -> str:
    """As code only if it could be taken for markup."""
    return text if _PLAIN.fullmatch(text) else code(text)


def block(text: str, language: str = "text") -> str:
    return f"{_fence(text, 3)}{language}\n{printable(text)}\n{_fence(text, 3)}"


def table(alignments: str, rows: list[list[str]]) -> str:
    """The first row has the headings. `alignments` has an l or an r for each column."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    rule = "".join("|---:" if side == "r" else "|---" for side in alignments) + "|"
    return "\n".join([lines[0], rule, *lines[1:]])
