"""JSON Schemas of what has no pydantic model: the answers, and the parts that the engine checks."""

from quantkit.runtime.server.bodies.base import Json

TEXT, WHOLE, NUMBER, FLAG, OBJECT, NULL = (
    {"type": kind} for kind in ("string", "integer", "number", "boolean", "object", "null")
)


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def fields(optional: Json | None = None, /, **required: Json) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def many(item: Json) -> Json:
    return {"type": "array", "items": item}


def either(*shapes: Json) -> Json:
    return {"anyOf": list(shapes)}


def maybe(shape: Json) -> Json:
    return either(shape, NULL)


def word(*values: str | None) -> Json:
    return {"enum": list(values)}


_FUNCTION = fields(name=TEXT, arguments=TEXT)
_CALL = fields(id=TEXT, type=word("function"), function=_FUNCTION)
_FUNCTION_DELTA = fields({"name": TEXT}, arguments=TEXT)
_CALL_DELTA = fields({"id": TEXT, "type": word("function")}, index=WHOLE, function=_FUNCTION_DELTA)
_REASONING = {"reasoning": TEXT, "reasoning_content": TEXT}
_FINISH = ("stop", "length", "tool_calls", "function_call")
_TOKEN: Json = {"token": TEXT, "logprob": NUMBER, "bytes": many(WHOLE)}
_TEXT_PART = fields(type=word("text"), text=TEXT)


def _choices(kind: str, choice: Json, streamed: bool) -> Json:
    head = {"id": TEXT, "object": word(kind), "created": WHOLE, "model": TEXT}
    finish = word(*_FINISH, None) if streamed else word(*_FINISH)
    choices = many(fields(index=WHOLE, finish_reason=finish, **choice))
    if streamed:
        return fields({"usage": maybe(ref("Usage"))}, **head, choices=choices)
    return fields(**head, choices=choices, usage=ref("Usage"))


_CHAT_SCORES = maybe(ref("ChatLogprobs"))
_COMPLETION = {"text": TEXT, "logprobs": maybe(ref("CompletionLogprobs"))}
_CHOICES = {
    "ChatMessage": fields(
        {
            "content": either(TEXT, many(_TEXT_PART), NULL),
            "name": maybe(TEXT),
            "tool_calls": maybe(many(OBJECT)),
            "tool_call_id": maybe(TEXT),
            "reasoning_content": maybe(TEXT),
        },
        role=TEXT | {"examples": ["system", "developer", "user", "assistant", "tool"]},
    ),
    "ChatTool": fields(
        type=word("function"),
        function=fields(
            {"description": maybe(TEXT), "parameters": maybe(OBJECT), "strict": maybe(FLAG)},
            name=TEXT,
        ),
    ),
    "Usage": fields(
        prompt_tokens=WHOLE,
        completion_tokens=WHOLE,
        total_tokens=WHOLE,
        prompt_tokens_details=fields(cached_tokens=WHOLE),
        completion_tokens_details=fields(reasoning_tokens=WHOLE),
    ),
    "ChatLogprobs": fields(content=many(fields(**_TOKEN, top_logprobs=many(fields(**_TOKEN))))),
    "ChatAnswer": fields(
        {**_REASONING, "tool_calls": many(_CALL), "function_call": _FUNCTION},
        role=word("assistant"),
        content=maybe(TEXT),
    ),
    "ChatDelta": fields(
        {"role": word("assistant"), "content": maybe(TEXT), **_REASONING}
        | {"tool_calls": many(_CALL_DELTA), "function_call": _FUNCTION_DELTA}
    ),
    "ChatCompletion": _choices(
        "chat.completion", {"message": ref("ChatAnswer"), "logprobs": _CHAT_SCORES}, False
    ),
    "ChatCompletionEvent": _choices(
        "chat.completion.chunk", {"delta": ref("ChatDelta"), "logprobs": _CHAT_SCORES}, True
    ),
    "CompletionLogprobs": fields(
        tokens=many(TEXT),
        token_logprobs=many(maybe(NUMBER)),
        top_logprobs=many(maybe(OBJECT | {"additionalProperties": NUMBER})),
        text_offset=many(WHOLE),
    ),
    "Completion": _choices("text_completion", _COMPLETION, False),
    "CompletionEvent": _choices("text_completion", _COMPLETION, True),
}

_ITEM = {"id": TEXT, "status": word("in_progress", "incomplete", "completed")}
_OUTPUT_TEXT = fields(
    type=word("output_text"), text=TEXT, annotations=many(OBJECT), logprobs=many(OBJECT)
)
_THOUGHT = fields(type=word("reasoning_text"), text=TEXT)
_STAGES = ("created", "in_progress", "completed", "incomplete", "failed")
_TEXTS = ("reasoning_text", "output_text", "function_call_arguments")
_STEPS = {
    **dict.fromkeys(("output_item", "content_part"), ("added", "done")),
    **dict.fromkeys(_TEXTS, ("delta", "done")),
}
_RESPONSES = {
    "OutputItem": either(
        fields(type=word("message"), **_ITEM, role=word("assistant"), content=many(_OUTPUT_TEXT)),
        fields(type=word("reasoning"), **_ITEM, summary=many(OBJECT), content=many(_THOUGHT)),
        fields(type=word("function_call"), **_ITEM, call_id=TEXT, name=TEXT, arguments=TEXT),
    ),
    "ResponseUsage": fields(
        input_tokens=WHOLE,
        input_tokens_details=fields(cached_tokens=WHOLE, cache_write_tokens=WHOLE),
        output_tokens=WHOLE,
        output_tokens_details=fields(reasoning_tokens=WHOLE),
        total_tokens=WHOLE,
    ),
    "Response": fields(
        {"completed_at": WHOLE},
        id=TEXT,
        object=word("response"),
        created_at=WHOLE,
        model=TEXT,
        status=word(*_STAGES[1:]),
        output=many(ref("OutputItem")),
        usage=maybe(ref("ResponseUsage")),
        error=maybe(fields(code=TEXT, message=TEXT)),
        incomplete_details=maybe(fields(reason=word("max_output_tokens"))),
        instructions=maybe(TEXT),
        max_output_tokens=maybe(WHOLE),
        temperature=maybe(NUMBER),
        top_p=maybe(NUMBER),
        tools=many(OBJECT),
        tool_choice=either(TEXT, OBJECT),
        parallel_tool_calls=FLAG,
        text=fields(format=OBJECT),
        reasoning=fields(effort=maybe(TEXT), summary=NULL),
        metadata=OBJECT,
        previous_response_id=NULL,
        store=FLAG,
        truncation=word("disabled"),
    ),
    "ResponseEvent": fields(
        {
            "response": ref("Response"),
            "item": ref("OutputItem"),
            "part": either(_OUTPUT_TEXT, _THOUGHT),
            **dict.fromkeys(("output_index", "content_index"), WHOLE),
            **dict.fromkeys(("item_id", "delta", "text", "name", "arguments"), TEXT),
            "logprobs": many(OBJECT),
        },
        type=word(
            *(f"response.{stage}" for stage in _STAGES),
            *(f"response.{what}.{step}" for what, steps in _STEPS.items() for step in steps),
        ),
        sequence_number=WHOLE,
    ),
}

_STOP = {
    "stop_reason": word(
        *("end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"),
        None,
    ),
    "stop_sequence": maybe(TEXT),
}
_BLOCK_DELTA = fields(
    dict.fromkeys(("text", "thinking", "signature", "partial_json"), TEXT),
    type=word("text_delta", "thinking_delta", "signature_delta", "input_json_delta"),
)
_MESSAGES = {
    "ContentBlock": either(
        _TEXT_PART,
        fields(type=word("thinking"), thinking=TEXT, signature=TEXT),
        fields(type=word("tool_use"), id=TEXT, name=TEXT, input=OBJECT),
    ),
    "MessageUsage": fields(
        {"output_tokens_details": fields(thinking_tokens=WHOLE)},
        input_tokens=WHOLE,
        cache_read_input_tokens=WHOLE,
        cache_creation_input_tokens=WHOLE,
        output_tokens=WHOLE,
    ),
    "Message": fields(
        id=TEXT,
        type=word("message"),
        role=word("assistant"),
        model=TEXT,
        content=many(ref("ContentBlock")),
        **_STOP,
        usage=ref("MessageUsage"),
    ),
    "MessageEvent": either(
        fields(type=word("message_start"), message=ref("Message")),
        fields(type=word("content_block_start"), index=WHOLE, content_block=ref("ContentBlock")),
        fields(type=word("content_block_delta"), index=WHOLE, delta=_BLOCK_DELTA),
        fields(type=word("content_block_stop"), index=WHOLE),
        fields(type=word("message_delta"), delta=fields(**_STOP), usage=ref("MessageUsage")),
        fields(type=word("message_stop")),
    ),
}

_FAULT = {"message": TEXT, "param": maybe(TEXT), "code": maybe(TEXT)}
SHAPES: dict[str, Json] = {
    **_CHOICES,
    **_RESPONSES,
    **_MESSAGES,
    "TokenCount": fields(input_tokens=WHOLE),
    "Tokens": fields(tokens=many(WHOLE), count=WHOLE, max_model_len=WHOLE),
    "Detokenized": fields(prompt=TEXT),
    "Model": fields(
        id=TEXT, object=word("model"), created=WHOLE, owned_by=TEXT, max_model_len=WHOLE
    ),
    "Models": fields(object=word("list"), data=many(ref("Model"))),
    "Health": fields(status=word("ok")),
    "OpenAIError": fields(error=fields(type=TEXT, **_FAULT)),
    "ResponseError": fields(
        type=word("error"), **_FAULT, error=fields(type=TEXT, **_FAULT), sequence_number=WHOLE
    ),
    "AnthropicError": fields(type=word("error"), error=fields(type=TEXT, message=TEXT)),
}
