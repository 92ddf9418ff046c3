"""Anthropic's Messages API, as a chat request."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, Discriminator, Field, field_validator, model_validator

from quantkit.runtime.chat.effort import Effort
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.server.bodies.base import Body, Fields, Items, Json, Unsupported
from quantkit.runtime.server.bodies.constraints import Format
from quantkit.runtime.server.bodies.generation import ChatRequest, Conversation
from quantkit.runtime.server.bodies.turns import (
    Turn,
    function_tool,
    named_tool,
    text_message,
    tool_result,
)
from quantkit.runtime.server.errors import ApiError


class _Text(BaseModel):
    type: Literal["text"]
    text: str


_Texts = str | Items[Annotated[_Text, Discriminator("type")]]


def _texts(content: _Texts | None) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content or ()]


class _Thinking(BaseModel):
    """Its signature is not checked. A redacted one is another server's, and has nothing to read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts | None = None
    is_error: bool | None = None

    def message(self) -> Json:
        first, *rest = _texts(self.content) or [""]
        # Chat templates have no such flag, so the model is told in words.
        return tool_result(self.tool_use_id, [f"Error: {first}" if self.is_error else first, *rest])


_Block = _Text | _Thinking | _ToolUse | _ToolResult
_ROLES = {_Thinking: "assistant", _ToolUse: "assistant", _ToolResult: "user"}


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[_Block, Discriminator("type")]]

    @property
    def blocks(self) -> list[_Block]:
        content = self.content
        return [_Text(type="text", text=content)] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _blocks_suit_role(self) -> Self:
        for block in self.blocks:
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self


def _assistant_message(blocks: Iterable[_Block]) -> Json:
    turn = Turn()
    for block in blocks:
        match block:
            case _Text():
                turn.texts.append(block.text)
            case _Thinking():
                turn.reasoning.append(block.thinking)
            case _ToolUse():
                turn.call(block.id, block.name, block.input)
    return turn.message()


def _other_messages(role: str, blocks: list[_Block]) -> Iterator[Json]:
    """Results come first, since templates expect them right after their calls."""
    results = [block.message() for block in blocks if isinstance(block, _ToolResult)]
    yield from results
    if (texts := [block.text for block in blocks if isinstance(block, _Text)]) or not results:
        yield text_message(role, texts)


class _Tool(Fields):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    unsupported: ClassVar[Unsupported] = {"input_examples": ([],)}

    @field_validator("type", mode="before")
    @classmethod
    def _is_custom(cls, kind: object) -> object:
        if kind not in (None, "custom"):
            raise ValueError(
                f"quantkit has no built-in tools, so it lacks {kind!r:.60}. Give a tool no type, "
                "but a name and an input_schema, and run it in your application"
            )
        return kind


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('give a name with the type "tool", and with no other')
        return self

    def for_chat(self) -> str | Json:
        if self.name is not None:
            return named_tool(self.name)
        return "required" if self.type == "any" else self.type


class _ThinkingOptions(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] | None = None


class _OutputConfig(Fields):
    format: Format | None = None
    effort: Effort | None = None
    unsupported: ClassVar[Unsupported] = {"task_budget": ()}


_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}  # an edit that does nothing


class MessagesBody(Conversation):
    messages: Items[_Message] = Field(min_length=1)
    system: _Texts | None = None
    tools: Items[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None  # the older place of output_config.format
    stop_sequences: Items[str] | None = None

    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        **dict.fromkeys(("container", "compaction", "resumption", "thread"), ()),
    }

    def formats(self) -> dict[str, Format | None]:
        newer = self.output_config.format if self.output_config else None
        own = {"output_config.format": newer, "output_format": self.output_format}
        return super().formats() | own

    def chat_request(self) -> ChatRequest:
        messages = self._messages()
        if prefill := messages[-1]["role"] == "assistant":
            self._check_prefill(messages[-1])
            if not messages[-1]["content"]:
                messages, prefill = messages[:-1], False
        choice, thinking = self.tool_choice, self.thinking
        tools = [
            function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools or ()
        ]
        options = ChatOptions(
            tools=tools or None,
            tool_choice=choice.for_chat() if choice else None,
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            reasoning_effort=self._effort(),
            continue_final_message=prefill,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        budget = thinking.budget_tokens if thinking and thinking.type != "disabled" else None
        params = self.sampling(stop=self.stop_sequences, thinking_token_budget=budget)
        return ChatRequest(messages, options, params)

    def _effort(self) -> Effort | None:
        effort = (
            self.output_config.effort if self.output_config else None
        ) or self.reasoning_effort
        if not self.thinking:
            return effort
        return "none" if self.thinking.type == "disabled" else effort or "medium"

    def _check_prefill(self, message: Json) -> None:
        if "tool_calls" in message:
            fault = (
                "The last message has a tool_use block. Add a user message with its tool_result."
            )
        elif message["content"] and self.constraint():
            fault = "An output format covers the whole answer. Drop it, or the assistant's prefill."
        else:
            return
        raise ApiError(400, fault, param="messages")

    def _messages(self) -> list[Json]:
        messages = [text_message("system", _texts(self.system))] if self.system else []
        for role, run in groupby(self.messages, lambda message: message.role):  # a run is one turn
            blocks = [block for message in run for block in message.blocks]
            if role == "assistant":
                messages.append(_assistant_message(blocks))
            else:
                messages += _other_messages(role, blocks)
        return messages
