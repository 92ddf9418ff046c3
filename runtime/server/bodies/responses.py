"""OpenAI's Responses API, as a chat request. Nothing is stored, so each has its whole history."""

from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, field_validator, model_validator

from quantkit.runtime.chat.effort import Effort
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.server.bodies.base import (
    Body,
    Fields,
    Items,
    Json,
    Unsupported,
    at_most,
    refuse,
)
from quantkit.runtime.server.bodies.constraints import Format
from quantkit.runtime.server.bodies.generation import ChatRequest, Conversation
from quantkit.runtime.server.bodies.turns import (
    Turn,
    function_tool,
    named_tool,
    text_message,
    tool_result,
)

_SEND_HISTORY = (
    "quantkit stores nothing, so send the earlier input and output items in input, and set store "
    "to false."
)
_Label = Annotated[str, Field(max_length=1024)]
_USE_CHAT = "Get logprobs from /v1/chat/completions."


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Parts = Items[Annotated[_Text | _Refusal, Discriminator("type")]]


def _texts(content: str | _Parts) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


class _Message(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | _Parts


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: _Parts | None = None
    summary: _Parts | None = None


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: str | _Parts


def _item_type(item: object) -> str | None:
    """A message and a reference may each leave it out."""
    if not isinstance(item, dict):
        return getattr(item, "type", None)
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind == "item_reference" and "id" in item:
        raise refuse("item_reference", _SEND_HISTORY)
    return str(kind) if item else None


_Item = (
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
)


def _is_assistants(item: _Item) -> bool:
    if isinstance(item, _Message):
        return item.role == "assistant"
    return isinstance(item, _Reasoning | _Call)


class _Tool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _is_function(cls, kind: object) -> object:
        if kind != "function":
            raise ValueError(
                f"quantkit runs no tools itself, and lacks the type {kind!r:.60}. Offer it as a "
                "function, and run that in your application"
            )
        return kind

    @model_validator(mode="before")
    @classmethod
    def _is_flat(cls, given: object) -> object:
        if isinstance(given, dict) and "function" in given and "name" not in given:
            raise ValueError('in this API, the fields of "function" go beside "type"')
        return given


class _NamedTool(BaseModel):
    type: Literal["function"]
    name: str


class _AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[_NamedTool]


_ToolsChoice = Annotated[_NamedTool | _AllowedTools, Discriminator("type")]


class _TextOptions(Fields):
    format: Format | None = None
    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",)}


class _ReasoningOptions(Fields):
    effort: Effort | None = None
    unsupported: ClassVar[Unsupported] = {"mode": ("standard",), "context": ("auto",)}


class ResponsesBody(Conversation):
    input: str | Items[Annotated[_Item, Discriminator(_item_type)]]
    instructions: str | None = None
    tools: Items[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _ToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    max_output_tokens: int | None = None
    include: Items[str] | None = None
    metadata: Annotated[dict[_Label, _Label], at_most(64)] | None = None  # the response repeats it

    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        "background": (False,),
        "context_management": ([],),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
    }
    fixes: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _SEND_HISTORY,
        "conversation": _SEND_HISTORY,
        "prompt": "quantkit stores no prompts, so send its text as instructions and input.",
        "background": "quantkit stores nothing, so wait for the response, or stream it.",
        "top_logprobs": _USE_CHAT,
    }

    @property
    def effort(self) -> Effort | None:
        return (self.reasoning.effort if self.reasoning else None) or self.reasoning_effort

    def formats(self) -> dict[str, Format | None]:
        return {**super().formats(), "text.format": self.text.format if self.text else None}

    def chat_request(self) -> ChatRequest:
        if "message.output_text.logprobs" in (self.include or ()):
            raise refuse("message.output_text.logprobs", _USE_CHAT)
        tools = [
            function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools or ()
        ]
        options = ChatOptions(
            tools=tools or None,
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=self.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return ChatRequest(
            self._messages(), options, self.sampling(max_tokens=self.max_output_tokens)
        )

    def _tool_choice(self) -> str | Json | None:
        match choice := self.tool_choice:
            case _NamedTool():
                return named_tool(choice.name)
            case _AllowedTools():
                allowed = {"mode": choice.mode, "tools": [named_tool(t.name) for t in choice.tools]}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        return choice

    def _messages(self) -> list[Json]:
        messages = [text_message("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, text_message("user", [self.input])]
        for assistants, items in groupby(self.input, _is_assistants):
            turn = Turn()
            for item in items:
                match item:
                    case _Message() if not assistants:
                        messages.append(text_message(item.role, _texts(item.content)))
                    case _CallOutput():
                        messages.append(tool_result(item.call_id, _texts(item.output)))
                    case _Message():
                        turn.texts += _texts(item.content)
                    case _Reasoning():
                        turn.reasoning += _texts(item.content or item.summary or [])
                    case _Call():
                        turn.call(item.call_id, item.name, item.arguments)
            if assistants:
                messages.append(turn.message())
        return messages
