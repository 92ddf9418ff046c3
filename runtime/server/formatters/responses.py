"""An answer in OpenAI's Responses API, where each block is an output item."""

import time
from collections.abc import Iterable
from itertools import count

from quantkit.runtime.server.bodies.base import Json
from quantkit.runtime.server.bodies.responses import ResponsesBody
from quantkit.runtime.server.errors import ApiError
from quantkit.runtime.server.formatters.base import dumps, new_id
from quantkit.runtime.server.formatters.blocks import Block, BlockFormatter, Events

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENT_NAMES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block, opening: bool = False) -> Json:
    status = "in_progress" if opening else "incomplete" if block.cut_short else "completed"
    item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
    if call := block.call:
        named = {"call_id": call.id, "name": call.name}
        return {"type": "function_call", **item, **named, "arguments": block.text}
    content = [] if opening else [_part(block)]
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": content}
    return {"type": "message", **item, "role": "assistant", "content": content}


def _place(block: Block) -> Json:
    place = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.call else {**place, "content_index": 0}


def _text_event(block: Block, stage: str, **fields: str) -> Json:
    logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
    return {"type": f"{_EVENT_NAMES[block.kind]}.{stage}", **_place(block), **fields, **logprobs}


def _settings(body: ResponsesBody) -> Json:
    """What a response repeats of its request."""
    repeated = {"instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"}
    given = body.model_dump(include=repeated)
    wanted: Json = {"type": "text"}
    if body.text and (asked := body.text.format):
        wanted = {"type": asked.type}
        if asked.type == "json_schema":
            wanted |= {
                "name": asked.name or "answer",
                "schema": asked.schema_,
                "strict": asked.strict,
            }
    return given | {
        "tools": given["tools"] or [],
        "tool_choice": given["tool_choice"] or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": wanted},
        "reasoning": {"effort": body.effort, "summary": None},
        "metadata": body.metadata or {},
        "previous_response_id": None,
        "store": False,
        "truncation": "disabled",
    }


class ResponsesFormatter(BlockFormatter):
    def __init__(self, model: str, body: ResponsesBody) -> None:
        super().__init__(body.stream)
        self._numbers = count()
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **_settings(body),
        }

    def response(self) -> tuple[str, str]:
        return dumps(self._finished()), ""

    def encode(self, events: Iterable[Json]) -> str:
        return super().encode({**each, "sequence_number": next(self._numbers)} for each in events)

    def begin(self) -> str:
        response = self._response("in_progress") | {"usage": None}
        stages = ("response.created", "response.in_progress")
        return self.encode({"type": stage, "response": response} for stage in stages)

    def opened(self, block: Block) -> Events:
        item = _item(block, opening=True)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield {"type": "response.content_part.added", **_place(block), "part": _part(block)}

    def grown(self, block: Block, delta: str) -> Events:
        yield _text_event(block, "delta", delta=delta)

    def closed(self, block: Block) -> Events:
        if block.call:
            yield _text_event(block, "done", name=block.call.name, arguments=block.text)
        else:
            yield _text_event(block, "done", text=block.text)
            yield {"type": "response.content_part.done", **_place(block), "part": _part(block)}
        yield {
            "type": "response.output_item.done",
            "output_index": block.index,
            "item": _item(block),
        }

    def end(self) -> str:
        response = self._finished()
        return self.encode([{"type": f"response.{response['status']}", "response": response}])

    def fail(self, error: ApiError) -> str:
        if self.blocks:
            self.blocks[-1].cut_short = True
        code = "invalid_prompt" if error.status < 500 else "server_error"
        cause = {"code": code, "message": error.message}
        # The event's fields are documented as flat, but the SDK raises only on a nested error.
        event = {"type": "error", **cause, "param": error.param, **error.for_openai()}
        response = self._response("failed") | {"error": cause}
        return self.encode([event, {"type": "response.failed", "response": response}])

    def _finished(self) -> Json:
        if self.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete") | {"incomplete_details": details}
        return self._response("completed") | {"completed_at": int(time.time())}

    def _response(self, status: str) -> Json:
        usage = {
            "input_tokens": self.usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self.usage.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": self.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
            "total_tokens": self.usage.total_tokens,
        }
        return self._head | {
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [_item(block) for block in self.blocks],
            "usage": usage,
        }
