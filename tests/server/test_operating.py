"""What an operator sees: the log, ids, cached tokens, metrics, and browsers' origins."""

import logging
import re
from http.client import HTTPResponse
from unittest import mock

import pytest
from adapters import TOKENS, save_adapter
from click.testing import CliRunner
from serving import ASK, running, uncached, until

from quantkit.cli import main, terminal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of completions
SECRET = [{"role": "user", "content": "My password is hunter2. " * 3}]
PAGE = {"Origin": "http://localhost:3000"}


@pytest.fixture
def logged(caplog):
    """Waits for the line of a request, and gives its facts."""
    caplog.set_level(logging.INFO, "quantkit")

    def facts(request_id):
        until(lambda: f" id={request_id} " in caplog.text)
        [line] = [each for each in caplog.messages if f" id={request_id} " in each]
        return dict(pair.split("=", 1) for pair in line.split()[1:])

    return facts


def test_a_request_has_one_line_with_its_counts_and_none_of_its_text(agent, logged, caplog):
    first = agent.chat(SECRET)
    chunks = agent.chat(SECRET, stream=True, stream_options={"include_usage": True})
    usage, facts = [*chunks][-1].usage, logged(chunks.response.headers["x-request-id"])
    assert 0 <= float(facts.pop("first_token_seconds")) <= float(facts.pop("seconds"))
    assert facts == {
        "id": mock.ANY,
        "method": "POST",
        "route": "/v1/chat/completions",
        "status": "200",
        "model": "tiny",
        "prompt_tokens": str(usage.prompt_tokens),
        "cached_tokens": str(usage.prompt_tokens_details.cached_tokens),
        "completion_tokens": str(usage.completion_tokens),
    }
    assert logged(first._request_id)["cached_tokens"] == "0" != facts["cached_tokens"]
    assert "hunter2" not in caplog.text


def test_a_hang_up_is_logged_with_the_work_that_it_had_cost(agent, logged, caplog):
    with agent.paused(after=3) as held:
        with agent.send({"prompt": "Hi", "ignore_eos": True}):
            until(held)
        until(lambda: "status=499" in caplog.text)
    facts = logged(re.search(r"id=(\S+) .*status=499", caplog.text)[1])
    assert (facts["prompt_tokens"], facts["completion_tokens"]) == ("2", "3")
    assert facts["cut_short"] == "hung_up"


def test_ids_paths_and_methods_cannot_forge_a_line_or_a_label(agent, logged, caplog):
    assert agent.http.get("/", headers={"X-Request-Id": "a-1"}).headers["x-request-id"] == "a-1"
    before = agent.metric("http_requests_total", route="other", status="404")
    for given in ("a status=forged", "forged\tb", "forged" * 22):
        reply = agent.http.request("FORGED", "/%0Aforged?forged", headers={"X-Request-Id": given})
        facts = logged(reply.headers["x-request-id"])
        assert (facts["method"], facts["route"], facts["status"]) == ("other", "other", "404")
    reply = agent.http.get("/v1/models/forged")
    assert logged(reply.headers["x-request-id"])["route"] == "/v1/models/{name}"
    assert agent.metric("http_requests_total", route="other", status="404") == before + 3
    ours = "".join(each.getMessage() for each in caplog.records if "quantkit" in each.name)
    assert "forged" not in (ours + agent.http.get("/metrics").text).lower()


def test_what_is_not_http_gets_an_id_and_a_line(agent, logged):
    with agent.connect(b"Hello\r\n\r\n") as connection:
        reply = HTTPResponse(connection)
        reply.begin()
        assert logged(reply.headers["x-request-id"])["status"] == str(reply.status) == "400"


def test_the_command_prints_every_line_remembers_none_and_obeys_its_level(capsys):
    logger, requests = logging.getLogger("quantkit"), logging.getLogger("quantkit.requests")
    with mock.patch.object(logger, "handlers", []), mock.patch.object(logger, "level"):
        terminal.set_up()
        requests.info("same")
        requests.info("same")
        terminal.set_log_level("warning")
        requests.info("hidden")
        assert not logger.handlers[0]._shown
    logger.setLevel(logger.level)  # which clears what loggers remember of levels
    assert capsys.readouterr().err == "same\nsame\n"


def test_every_api_reports_cached_tokens_and_salts_keep_them_apart(agent):
    def chat(salt):
        usage = agent.chat(SECRET, n=2, extra_body=salt).usage
        return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens

    def response(salt):
        ask = {"model": "tiny", "input": SECRET, "max_output_tokens": 1}
        usage = agent.client.responses.create(**ask, extra_body=salt).usage
        return usage.input_tokens, usage.input_tokens_details.cached_tokens

    def message(salt):
        ask = {"model": "tiny", "messages": SECRET, "max_tokens": 1}
        usage = agent.anthropic.messages.create(**ask, extra_body=salt).usage
        return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens

    count = agent.http.post("/tokenize", json={"messages": SECRET}).json()["count"]
    for ask in (chat, response, message):
        salt = uncached()
        assert [ask(salt), ask(salt)] == [(count, 0), (count, (count - 1) // 16 * 16)]


def test_model_chooses_an_adapter(tiny, tmp_path, logged):
    expected = save_adapter(tiny(), tmp_path).log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    with running(tiny(), adapter={"poet": tmp_path}) as served:
        assert [model.id for model in served.client.models.list()] == ["tiny", "poet"]
        assert served.client.models.retrieve("poet").id == "poet"
        ask = {"prompt": list(TOKENS), "echo": True, "logprobs": 0, "max_tokens": 0}
        base, poet = (served.complete(model=name, **ask) for name in ("tiny", "poet"))
        unnamed = served.http.post("/v1/completions", json=ask).json()
        unknown = served.http.post("/v1/completions", json=ask | {"model": "other"})
    plain, adapted = (each.choices[0].logprobs.token_logprobs[1:] for each in (base, poet))
    assert adapted == pytest.approx(expected.tolist(), abs=0.01) != plain
    assert unnamed["choices"][0]["logprobs"]["token_logprobs"][1:] == plain
    assert poet.model == logged(poet._request_id)["model"] == "poet"
    assert (unknown.status_code, "'tiny' or 'poet'" in unknown.text) == (404, True)


def test_browsers_are_not_allowed_by_default(agent):
    assert "access-control-allow-origin" not in agent.http.get("/v1/models", headers=PAGE).headers


def test_an_allowed_origin_passes_preflight_and_can_read_every_error(tiny):
    with running(tiny(), key="secret", origins=[PAGE["Origin"]]) as served:
        asks = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization, x-stainless-os",
        }
        path, keyed = "/v1/chat/completions", PAGE | {"x-api-key": "secret"}
        replies = [
            served.http.options(path, headers=PAGE | asks),
            served.http.post(path, headers=keyed, json={"messages": ASK, "stream": True}),
            served.http.post(path, headers=keyed, json={}),
            served.http.post(path, headers=PAGE, json={}),
            served.http.get("/nowhere", headers=keyed),
        ]
        stranger = served.http.options(path, headers=asks | {"Origin": "http://localhost:1"})
        with mock.patch.object(served.engine, "make_request", side_effect=ZeroDivisionError):
            replies.append(served.http.post(path, headers=keyed, json={"messages": ASK}))
    assert [reply.status_code for reply in replies] == [200, 200, 400, 401, 404, 500]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {PAGE["Origin"]}
    assert len({reply.headers["x-request-id"] for reply in replies}) == len(replies)
    assert "x-request-id" in replies[-1].headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in stranger.headers


@pytest.mark.parametrize("origin", ["localhost:3000", "http://localhost/", "http://a,"])
def test_an_origin_that_could_never_match_is_refused(tiny, origin):
    result = CliRunner().invoke(main, ["serve", str(tiny()), "--allowed-origins", origin])
    assert result.exit_code == 2
    assert "is not an origin" in result.output
