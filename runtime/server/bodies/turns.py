"""Messages and tools in the form of chat completions, which the other APIs are turned into."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from quantkit.runtime.server.bodies.base import Json


def text_message(role: str, texts: Sequence[str]) -> Json:
    parts = [{"type": "text", "text": text} for text in texts]
    return {"role": role, "content": parts if len(texts) > 1 else "".join(texts)}


def tool_result(call_id: str, texts: Sequence[str]) -> Json:
    return {**text_message("tool", texts), "tool_call_id": call_id}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def function_tool(
    name: str, description: str | None, schema: Json | None, strict: bool | None
) -> Json:
    given = {
        "name": name,
        "description": description,
        "parameters": schema,
        "strict": strict or None,
    }
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


@dataclass
class Turn:
    """Gathers an assistant's reasoning, text and calls into one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": call_id, "type": "function", "function": function})

    def message(self) -> Json:
        message = text_message("assistant", [text for text in self.texts if text])
        if reasoning := "\n".join(filter(None, self.reasoning)):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return message
