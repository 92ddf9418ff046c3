"""From a conversation and its tools to a prompt, with the form that its reply will have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.models.tokenizer import Message, Tokenizer
from quantkit.runtime.reply import EncodedPrompt, Reply


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """Named and written as in OpenAI's chat completions, or else in vLLM's."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None


class _Turn(Reply):
    new_turn = True


class Chat:
    """One for each model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def prepare(self) -> None:
        """Do now what the first chat would otherwise wait for."""

    def encode(
        self, messages: Sequence[Message], options: ChatOptions | None = None
    ) -> EncodedPrompt:
        options = options or ChatOptions()
        variables = {"add_generation_prompt": not options.continue_final_message}
        if options.add_generation_prompt is not None:
            variables["add_generation_prompt"] = options.add_generation_prompt
        if options.continue_final_message:
            variables["continue_final_message"] = True
        messages = [
            {**m, "role": "system"} if m.get("role") == "developer" else m for m in messages
        ]
        ids = self._tokenizer.encode_chat(
            messages, **variables | dict(options.chat_template_kwargs or {})
        )
        return EncodedPrompt(ids, Reply() if options.continue_final_message else _Turn())
