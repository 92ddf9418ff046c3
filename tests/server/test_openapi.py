"""The description against what the server does, by jsonschema and by schemathesis."""

import os
import re
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator
from serving import ASK, TOOLS, WEATHER, call, running

SCRIPT = f"<think>Hm.</think>Wait.{call('Oslo')}"
FLAT = [{"type": "function", **WEATHER}]
CLAUDES = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
RICH = [
    (
        "/v1/chat/completions",
        {"messages": ASK, "tools": TOOLS, "logprobs": True, "top_logprobs": 1},
    ),
    ("/v1/chat/completions", {"messages": ASK, "functions": [WEATHER]}),
    ("/v1/completions", {"prompt": "Hi", "echo": True, "logprobs": 1}),
    ("/v1/responses", {"input": "Hi", "tools": FLAT}),
    ("/v1/messages", {"messages": ASK, "tools": CLAUDES}),
]


def closed(schema):
    """Where fields are listed, no others may come, so that one that is left out is noticed."""
    if isinstance(schema, dict):
        inner = {key: closed(value) for key, value in schema.items()}
        return {"additionalProperties": False} | inner if "required" in schema else inner
    return [*map(closed, schema)] if isinstance(schema, list) else schema


@pytest.fixture(scope="module")
def description(agent):
    return agent.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def check(description):
    components = closed(description["components"])
    return lambda schema, value: Draft202012Validator(schema | {"components": components}).validate(
        value
    )


def test_every_route_is_described_and_its_example_works(agent, description, check):
    paths = description["paths"]
    routes = {(r.path_format, m.lower()) for r in agent.server.app.routes for m in r.methods}
    assert routes == {(path, method) for path in paths for method in paths[path]}
    for path, method in routes:
        operation = paths[path][method]
        given = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        reply = agent.http.request(method, path.format(name="tiny"), json=given.get("example"))
        assert reply.status_code == 200, reply.text
        if method != "head":
            kind = reply.headers["content-type"].split(";")[0]
            if schema := operation["responses"]["200"]["content"][kind].get("schema"):
                check(schema, reply.json())
        if given:
            check(given["schema"], given["example"])
            refusal = agent.http.post(path, json=[]).json()
            check(operation["responses"]["400"]["content"]["application/json"]["schema"], refusal)


@pytest.mark.parametrize(("path", "body"), RICH)
def test_answers_and_events_have_the_shapes_described(agent, description, check, path, body):
    operation, body = description["paths"][path]["post"], body | {"max_tokens": 150}
    check(operation["requestBody"]["content"]["application/json"]["schema"], body)
    content = operation["responses"]["200"]["content"]
    data = content["text/event-stream"]["x-itemSchema"]["properties"]["data"]
    with agent.saying(SCRIPT):
        check(content["application/json"]["schema"], agent.http.post(path, json=body).json())
        events = agent.events(path, body | {"stream_options": {"include_usage": True}})
        with agent.failing(after=2):
            events += agent.events(path, body)
    for event in events:
        check(data.get("anyOf", [data])[0]["contentSchema"], event)


def test_the_routes_that_need_the_key_say_so(tiny):
    with running(tiny(), key="secret") as served:
        for path, operations in served.http.get("/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                refused = served.http.request(method, path).status_code == 401
                assert refused == ("security" in operation) == ("401" in operation["responses"])


def test_the_page_has_every_route_and_loads_nothing(agent, description):
    reply = agent.http.get("/docs")
    assert all(f" {path}</h3>" in reply.text for path in description["paths"])
    targets = {f"#{name}" for name in re.findall(r' id="(.*?)"', reply.text)}
    assert set(re.findall(r'(?:href|src)="(.*?)"', reply.text)) - targets == {
        "data:,",
        "openapi.json",
    }
    assert "default-src 'none'; script-src 'none'" in reply.headers["content-security-policy"]


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_nothing_undescribed(tiny, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_headers_conformance,response_schema_conformance"
    examples = os.environ.get("QUANTKIT_FUZZ_EXAMPLES", "10")
    with running(tiny(), max_model_len=64) as served:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json"]
        command += ["--checks", checks, "--phases", "examples,fuzzing", "--seed", "0"]
        command += ["--max-examples", examples, "--generation-database", "none"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert re.search(r"Tested: 1[45]\b", done.stdout), done.stdout
