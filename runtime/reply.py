"""What the engine asks about an answer's form. These continue a prompt, and chats extend them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from quantkit.runtime.params import Completion, SamplingParams


class Parser:
    """Divides one answer's text, as it comes, among the fields of its outputs."""

    thinking = False  # whether the text so far leaves the model within its reasoning
    called = False  # whether the answer has a whole tool call

    def __init__(self, params: SamplingParams) -> None:
        self._skip_special_tokens = params.skip_special_tokens

    def push(self, text: str, special: bool, output: Completion) -> None:
        """`special` text is a special token, spelled out."""
        if not (special and self._skip_special_tokens):
            output.text += text

    def flush(self, output: Completion) -> None:
        """The answer has ended, so give what was held back."""


class Reply:
    """One serves all the answers to a prompt."""

    new_turn = False  # the text does not continue the prompt's last word or line
    end_of_thinking: Sequence[int] = ()  # the tokens that close the reasoning at its budget

    def grammar(self, answer: str | None) -> str | None:
        """The Lark grammar of the whole reply, given the expression that its answer must match."""
        return answer and f"start: {answer}"

    def parser(self, params: SamplingParams) -> Parser:
        return Parser(params)


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    reply: Reply = field(default_factory=Reply)
