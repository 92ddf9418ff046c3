"""Unknown routes, the chat page's headers, and what all bodies and block formatters share."""

import base64
import hashlib
from html.parser import HTMLParser

import pytest
from pydantic import ValidationError
from serving import running

from quantkit.runtime.params import Completion, ToolCall
from quantkit.runtime.server.bodies.completions import ChatBody
from quantkit.runtime.server.bodies.messages import MessagesBody
from quantkit.runtime.server.bodies.responses import ResponsesBody
from quantkit.runtime.server.formatters.responses import ResponsesFormatter


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "Did you mean /v1/chat/completions? The base URL"),
        ("/v1/v1/messages", "Did you mean /v1/messages? The base URL"),
        ("/v1//completions", "Did you mean /v1/completions?"),
        ("/v1/chat/completions/chat/completions", "Did you mean /v1/chat/completions?"),
        ("/v1/tokenize", "Did you mean /tokenize? The routes"),
        ("/v1/responses/resp_1/cancel", "stores no responses"),
        ("/v1/embeddings", "only generates text"),
        ("/v1/images", "no route POST /v1/images. The routes"),
    ],
)
def test_an_unknown_route_lists_those_that_exist(agent, path, hint):
    reply = agent.http.post(path, json={})
    message = reply.json()["error"]["message"]
    assert reply.status_code == 404
    assert hint in message
    assert "POST /v1/responses, POST /v1/messages," in message


def test_a_wrong_method_is_told_the_right_one(agent):
    reply = agent.http.get("/v1/responses")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert "takes POST, not GET. The routes are" in reply.json()["error"]["message"]


def test_the_page_is_open_and_allows_only_its_own_script_and_style(tiny):
    with running(tiny(), key="secret") as served:
        reply = served.http.get("/")
    hashes = {}

    class Hasher(HTMLParser):
        def handle_data(self, data):
            if self.cdata_elem:
                digest = base64.b64encode(hashlib.sha256(data.encode()).digest()).decode()
                hashes[self.cdata_elem] = f"'sha256-{digest}'"

    Hasher().feed(reply.text)
    policy = dict(
        rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; ")
    )
    assert (policy["script-src"], policy["style-src"]) == (hashes["script"], hashes["style"])
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert reply.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize(
    ("kind", "field"),
    [(ChatBody, "messages"), (ResponsesBody, "input"), (MessagesBody, "messages")],
)
def test_lists_are_checked_only_as_far_as_their_first_bad_item(kind, field):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(dict.fromkeys((field, "tools", "stop"), [1] * 1000))
    assert caught.value.error_count() < 10


def test_one_token_may_end_a_call_and_begin_other_blocks():
    def piece(text, *arguments, finish_reason=None):
        calls = [ToolCall(index=i, id=str(i), name="f", arguments=a) for i, a in arguments]
        tokens = {"token_ids": [1], "prompt_token_ids": [1]}
        return Completion(
            index=0, text=text, tool_calls=calls, finish_reason=finish_reason, **tokens
        )

    formatter = ResponsesFormatter("tiny", ResponsesBody(input="a"))
    formatter.add(piece("", (0, "{")))
    formatter.add(piece("and", (0, "}"), (1, "")))
    formatter.add(piece("", (1, "{}"), finish_reason="tool_calls"))
    assert [block.text for block in formatter.blocks] == ["{}", "and", "{}"]
