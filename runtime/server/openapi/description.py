"""/openapi.json. FastAPI cannot write it, since the routes read their own bodies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from quantkit import __version__
from quantkit.runtime.params import SAMPLING_RANGES
from quantkit.runtime.server.access import ID_PATTERN
from quantkit.runtime.server.bodies.base import Body, Json
from quantkit.runtime.server.bodies.completions import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from quantkit.runtime.server.bodies.foreign import ALIASES, UNLIMITED
from quantkit.runtime.server.bodies.messages import MessagesBody
from quantkit.runtime.server.bodies.responses import ResponsesBody
from quantkit.runtime.server.formatters.base import dumps
from quantkit.runtime.server.guards import OPEN_PATHS
from quantkit.runtime.server.openapi.shapes import SHAPES, TEXT, either, fields, many, maybe, ref

_JSON = "application/json"
_ERRORS = {
    400: "The JSON or a value is bad or not implemented, or the request is over a limit.",
    401: "The API key is missing or wrong.",
    404: "This server has no such model.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    429: "The queue, or the memory for bodies or answers, is full. Try again shortly.",
    500: "The model's logits are not finite for this request.",
    503: "The engine has died.",
}
_HEADERS = {
    "X-Request-Id": {
        "description": f"The request's own if it matches {ID_PATTERN}, or else a new one.",
        "required": True,
        "schema": TEXT,
    },
    "X-Ignored-Fields": {"description": "Fields of the body that are unknown.", "schema": TEXT},
}
_ASK = {"messages": [{"role": "user", "content": "Hello"}]}


@dataclass(frozen=True)
class _Route:
    name: str
    summary: str
    answer: str  # the name of its shape, or else its media type
    body: type[Body] | None = None
    example: Mapping[str, object] | None = None
    errors: tuple[int, ...] = ()


_ROUTES = {
    "/v1/chat/completions": _Route(
        "chat", "OpenAI's chat completions.", "ChatCompletion", ChatBody, _ASK | {"max_tokens": 16}
    ),
    "/v1/completions": _Route(
        "complete", "OpenAI's completions.", "Completion", CompletionBody, {"prompt": "Hello"}
    ),
    "/v1/responses": _Route(
        "respond",
        "OpenAI's Responses, with nothing stored.",
        "Response",
        ResponsesBody,
        {"input": "Hello", "max_output_tokens": 16},
    ),
    "/v1/messages": _Route(
        "message", "Anthropic's Messages.", "Message", MessagesBody, _ASK | {"max_tokens": 16}
    ),
    "/v1/messages/count_tokens": _Route(
        "count_tokens", "Count the tokens of a conversation.", "TokenCount", MessagesBody, _ASK
    ),
    "/tokenize": _Route(
        "tokenize", "Turn prompt, or else messages, into tokens.", "Tokens", TokenizeBody, _ASK
    ),
    "/detokenize": _Route(
        "detokenize", "Turn tokens into text.", "Detokenized", DetokenizeBody, {"tokens": [40]}
    ),
    "/v1/models": _Route("models", "List the model and its adapters.", "Models"),
    "/v1/models/{name}": _Route("model", "Describe one of them.", "Model", errors=(404,)),
    "/health": _Route("health", "Whether the engine is alive.", "Health", errors=(503,)),
    "/metrics": _Route("metrics", "Metrics for Prometheus.", "text/plain"),
    "/": _Route("page", "The chat page.", "text/html"),
    "/docs": _Route("docs", "This description as a page.", "text/html"),
    "/openapi.json": _Route("description", "This description.", _JSON),
}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        """Private classes get their API's name, which also tells two of one name apart."""
        module, _, bare = name.rpartition(".")
        api = module.rpartition(".")[2].title()
        return super().normalize_name(api + bare.lstrip("_") if api else bare.replace("_", "Input"))


def _other_fields(body: type[Body]) -> str:
    own = body.model_fields
    aliases = [f"{alias} for {name}" for alias, name in ALIASES.items() if name in own]
    refused = [
        f"{name} ({' or '.join(map(dumps, values))})" if values else name
        for name, values in sorted(body.unsupported.items())
        if name not in own
    ]
    return (
        (f"It also takes {', '.join(aliases)}. " if aliases else "")
        + f"These are refused unless they are null or as shown: {', '.join(refused)}. "
        + "Any other field is accepted, and named in X-Ignored-Fields if it is unknown."
    )


def _add_ranges(properties: Json) -> None:
    """`SamplingParams` checks these, and not the bodies."""
    also = {"top_logprobs": "logprobs", "best_of": "n"}
    also |= dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "max_tokens")
    for name, shape in properties.items():
        limits, number = SAMPLING_RANGES.get(also.get(name, name)), shape.get("anyOf", [shape])[0]
        if limits and number.get("type") in ("integer", "number"):
            number["minimum"] = -1 if name in UNLIMITED else limits[1]
            if limits[2] != math.inf:
                number["maximum"] = limits[2]


def _schemas() -> Json:
    bodies = list(dict.fromkeys(route.body for route in _ROUTES.values() if route.body))
    schemas: Json = models_json_schema(
        [(body, "validation") for body in bodies],
        ref_template=ref("{model}")["$ref"],
        schema_generator=_Untitled,
    )[1]["$defs"]
    for schema in schemas.values():  # docstrings are for those who read the code
        del schema["title"]
        schema.pop("description", None)
    for body in bodies:
        schema = schemas[body.__name__]
        schema["description"] = _other_fields(body)
        _add_ranges(schema["properties"])
        if issubclass(body, ChatBody):
            schema["properties"]["messages"] = many(ref("ChatMessage"))
            schema["properties"]["tools"] = maybe(many(ref("ChatTool")))
    return schemas | SHAPES


def _response(description: str, content: Mapping[str, Json]) -> Json:
    headers = {name: {"$ref": f"#/components/headers/{name}"} for name in _HEADERS}
    return {"description": description, "headers": headers, "content": dict(content)}


def _operation(path: str, route: _Route, keyed: bool) -> Json:
    error = ref("AnthropicError" if "/v1/messages" in path else "OpenAIError")
    errors, answer = set(route.errors), "The answer."
    content: dict[str, Json] = {route.answer: {}}
    if route.answer in SHAPES:
        content = {_JSON: {"schema": ref(route.answer)}}
    if (event := f"{route.answer}Event") in SHAPES:
        errors |= {500, 503}
        answer = (
            "The answer, or with stream, events whose data are JSON. A failure is an event too."
        )
        failure = ref("ResponseError") if route.answer == "Response" else error
        data = TEXT | {"contentMediaType": _JSON, "contentSchema": either(ref(event), failure)}
        if "Completion" in event:
            data = either(data, {"enum": ["[DONE]"]})
        # OpenAPI 3.1 has no word for the shape of one event, so this is 3.2's.
        content["text/event-stream"] = {"x-itemSchema": fields({"event": TEXT}, data=data)}
    operation: Json = {"operationId": route.name, "summary": route.summary}
    if route.body:
        errors |= {400, 404, 408, 413, 429}
        given = {"schema": ref(route.body.__name__), "example": route.example}
        operation["requestBody"] = {"required": True, "content": {_JSON: given}}
    if "{name}" in path:
        operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": TEXT}]
    if keyed and path not in OPEN_PATHS:
        errors.add(401)
        operation["security"] = [{"bearer": []}, {"apiKey": []}]
    if "/v1/messages" not in path:  # with the header anthropic-version
        error = either(error, ref("AnthropicError"))
    failures = {str(n): _response(_ERRORS[n], {_JSON: {"schema": error}}) for n in sorted(errors)}
    return operation | {"responses": {"200": _response(answer, content), **failures}}


def describe(keyed: bool) -> Json:
    """`keyed` says whether this server asks for an API key."""
    paths = {
        path: {"post" if route.body else "get": _operation(path, route, keyed)}
        for path, route in _ROUTES.items()
    }
    statuses = {"200": _response("It is.", {}), "503": _response(_ERRORS[503], {})}
    summary = "The same, with no body."
    paths["/health"]["head"] = {"operationId": "ping", "summary": summary, "responses": statuses}
    components: Json = {"schemas": _schemas(), "headers": _HEADERS}
    if keyed:
        components["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
    about = "A language model behind OpenAI's and Anthropic's APIs."
    info = {"title": "quantkit", "version": __version__, "description": about}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}
