"""The limits on a grammar, and the errors of one that passes them or does not compile."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from llguidance import LLParserLimits

MAX_CHARACTERS = 1_000_000
MAX_GBNF_RULES = 2000  # their conversion to Lark is quadratic, and holds the GIL
MAX_FORCED_BYTES = 20_000  # in a row: they are all tokenized at once, on the engine's thread
_MAX_SYMBOLS = 50_000  # in all rules, where a property of a schema takes about ten
_MAX_LEXER_STATES = 100_000  # of about a kilobyte each
_STACK_BYTES = 512 << 20  # of address space, which takes memory only as it is used
_stack_size_lock = threading.Lock()
_EXCERPT = re.compile(r"\s*\d* ?\||[\s^]*$")
T = TypeVar("T")


class GrammarError(QuantkitError):
    """A schema, pattern or grammar cannot be enforced."""


def check_text(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Send a smaller one."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise GrammarError(f"{what} is not valid Unicode. Give it as UTF-8.") from None


def parser_limits() -> "LLParserLimits":
    """llguidance's own bound the work of each mask to some milliseconds."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_grammar_size=_MAX_SYMBOLS, max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False
    )


def on_deep_stack(work: Callable[[], T]) -> T:
    """llguidance recurses along references, and a long chain of them would end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def reason(error: str) -> str:
    """llguidance's message without the excerpt of the grammar, which may be ours."""
    lines = (line.strip() for line in error.splitlines() if not _EXCERPT.match(line))
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(lines))
    return re.split("<backtrace>|<non-verbose/>", text)[0][:300].strip().rstrip(".")


def find_fault(grammar: str) -> str:
    """Why it does not compile, or nothing."""
    from llguidance import LLMatcher

    limits = parser_limits()
    return reason(on_deep_stack(lambda: LLMatcher.validate_grammar(grammar, limits=limits)))
