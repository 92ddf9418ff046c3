"""An answer in Anthropic's Messages API."""

import json

from pydantic_core import from_json

from quantkit.runtime.server.bodies.base import Json
from quantkit.runtime.server.bodies.messages import MessagesBody
from quantkit.runtime.server.errors import ApiError
from quantkit.runtime.server.formatters.base import dumps, new_id
from quantkit.runtime.server.formatters.blocks import Block, BlockFormatter, Events

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _input(arguments: str) -> Json:
    """Arguments that were cut short keep their whole values, as the SDK does with a stream."""
    try:
        value = from_json(arguments.encode(), allow_partial=True)
        json.dumps(value, allow_nan=False)  # 1e999 is JSON, but what it is read as is not
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _delta(block: Block, kind: str, name: str, value: str) -> Json:
    return {
        "type": "content_block_delta",
        "index": block.index,
        "delta": {"type": kind, name: value},
    }


class MessagesFormatter(BlockFormatter):
    def __init__(self, model: str, body: MessagesBody) -> None:
        super().__init__(body.stream)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._max_tokens = body.max_tokens
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")

    def response(self) -> tuple[str, str]:
        content = [self._content(block) for block in self.blocks]
        return dumps({**self._head, "content": content, **self._stop(), "usage": self._usage()}), ""

    def started(self) -> Events:
        usage = {**self._input_usage(), "output_tokens": 0}
        message = {**self._head, "content": [], **self._stop(), "usage": usage}
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Events:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grown(self, block: Block, delta: str) -> Events:
        if block.kind != "reasoning" or self._shows_thinking:
            yield _delta(block, *_DELTAS[block.kind], delta)

    def closed(self, block: Block) -> Events:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", block.id)
        yield {"type": "content_block_stop", "index": block.index}

    def end(self) -> str:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.encode([last, {"type": "message_stop"}])

    def fail(self, error: ApiError) -> str:
        return self.encode([error.for_anthropic()])

    def _content(self, block: Block) -> Json:
        if call := block.call:
            return {
                "type": "tool_use",
                "id": call.id,
                "name": call.name,
                "input": _input(block.text),
            }
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        # The signature proves nothing, but clients send back only the thinking that has one.
        thinking = block.text if self._shows_thinking else ""
        return {"type": "thinking", "thinking": thinking, "signature": block.id}

    def _stop(self) -> Json:
        reason = self.finish_reason and _STOP_REASONS[self.finish_reason]
        if reason == "end_turn" and self.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        if reason == "max_tokens" and self.usage.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _input_usage(self) -> Json:
        """In this API the three add up to the prompt."""
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        return {
            **self._input_usage(),
            "output_tokens": self.usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning_tokens},
        }
