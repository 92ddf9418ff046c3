"""Do ordinary applications work with only their base URL changed? Prints a line for each call.

Each SDK and framework finishes a tool loop and returns a typed object, on each API that it speaks.
Run it in an environment that has them, against a model that can call tools:

    pip install openai anthropic langchain langchain-openai langchain-anthropic pydantic-ai-slim
    python benchmarks/clients.py http://127.0.0.1:8000
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from arguments import script_parser
from pydantic import BaseModel

QUESTION = "What is the weather in Paris? Use the tool."
EXTRACT = "Extract the person: Ada is 36 years old."
DEGREES = 23
MAX_TOKENS = 128
MAX_TURNS = 4
Calls = Iterator[tuple[str, Callable[[], object]]]


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    model: str


class Person(BaseModel):
    """A person."""

    name: str
    age: int


class Weather(BaseModel):
    """The final answer about the weather."""

    city: str
    degrees: int


class GetWeather(BaseModel):
    """Get the current weather in a city."""

    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is {DEGREES} degrees in {city}."


def user(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def is_right(result: object) -> bool:
    """Only the tool knows the degrees, so an answer that has them went round the whole loop."""
    if isinstance(result, Person):
        return result == Person(name="Ada", age=36)
    return isinstance(result, str | Weather) and str(DEGREES) in str(result)


def chat_completions(server: Server) -> Calls:
    import openai

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)
    options = {"model": server.model, "temperature": 0, "max_completion_tokens": MAX_TOKENS}

    def ask(stream: bool, **more: Any) -> Any:
        if not stream:
            return client.chat.completions.parse(**options, **more).choices[0].message
        with client.chat.completions.stream(**options, **more) as events:
            return events.get_final_completion().choices[0].message

    def loop(stream: bool) -> object:
        messages, tools = user(QUESTION), [openai.pydantic_function_tool(GetWeather)]
        for _ in range(MAX_TURNS):
            messages.append(reply := ask(stream, messages=messages, tools=tools))
            if not reply.tool_calls:
                return reply.content
            for call in reply.tool_calls:
                result = get_weather(call.function.parsed_arguments.city)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return None

    def typed(stream: bool) -> object:
        return ask(stream, messages=user(EXTRACT), response_format=Person).parsed

    yield from whole_and_streamed(loop, typed)


def responses(server: Server) -> Calls:
    import openai

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)
    options = {"model": server.model, "temperature": 0, "max_output_tokens": MAX_TOKENS}

    def ask(stream: bool, **more: Any) -> Any:
        if not stream:
            return client.responses.parse(**options, **more)
        with client.responses.stream(**options, **more) as events:
            return events.get_final_response()

    def loop(stream: bool) -> object:
        items, tools = user(QUESTION), [openai.pydantic_function_tool(GetWeather)]
        for _ in range(MAX_TURNS):
            reply = ask(stream, input=items, tools=tools)
            items += reply.output
            if not (calls := [item for item in reply.output if item.type == "function_call"]):
                return reply.output_text
            for call in calls:
                result = {
                    "call_id": call.call_id,
                    "output": get_weather(call.parsed_arguments.city),
                }
                items.append({"type": "function_call_output", **result})
        return None

    def typed(stream: bool) -> object:
        return ask(stream, input=EXTRACT, text_format=Person).output_parsed

    yield from whole_and_streamed(loop, typed)


def messages(server: Server) -> Calls:
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)
    options = {"model": server.model, "max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}

    def ask(stream: bool, **more: Any) -> Any:
        if not stream:
            return client.messages.parse(**options, **more)
        with client.messages.stream(**options, **more) as events:
            return events.get_final_message()

    def loop(stream: bool) -> object:
        history, tool = user(QUESTION), anthropic.beta_tool(get_weather)
        for _ in range(MAX_TURNS):
            reply = ask(stream, messages=history, tools=[tool.to_dict()])
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": tool.call(block.input)}
                for block in reply.content
                if block.type == "tool_use"
            ]
            history.append({"role": "assistant", "content": reply.content})
            history.append({"role": "user", "content": results})
        return None

    def typed(stream: bool) -> object:
        return ask(stream, messages=user(EXTRACT), output_format=Person).parsed_output

    yield from whole_and_streamed(loop, typed)


def whole_and_streamed(loop: Callable[[bool], object], typed: Callable[[bool], object]) -> Calls:
    for name, call in (("tool loop", loop), ("typed object", typed)):
        yield name, partial(call, False)
        yield f"{name}, streamed", partial(call, True)


def langchain(server: Server) -> Calls:
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ToolStrategy
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    options = {"model": server.model, "api_key": server.key, "max_retries": 0}
    options |= {"temperature": 0, "max_tokens": MAX_TOKENS}
    openai = partial(ChatOpenAI, base_url=f"{server.url}/v1", **options)
    models = {
        "chat": openai(),
        "responses": openai(use_responses_api=True),
        "messages": ChatAnthropic(base_url=server.url, **options),
    }
    weather = tool(get_weather)

    def bound(model: Any) -> object:
        model, history = model.bind_tools([weather]), user(QUESTION)
        first, *rest = model.stream(history)
        reply = sum(rest, first)
        return str(model.invoke([*history, reply, *map(weather.invoke, reply.tool_calls)]).text)

    def structured(model: Any, method: str) -> object:
        keys = f" Answer in JSON, with the keys {json.dumps([*Person.model_fields])}."
        prompt = EXTRACT + (keys if method == "json_mode" else "")  # which sends no schema
        return model.with_structured_output(Person, method=method).invoke(prompt)

    def agent(model: Any, output: Any = None) -> object:
        graph = create_agent(model, [weather], response_format=output)
        state = graph.invoke({"messages": user(QUESTION)}, {"recursion_limit": 2 * MAX_TURNS})
        return state["structured_response"] if output else str(state["messages"][-1].text)

    for api, model in models.items():
        yield f"{api}: bind_tools, streamed", partial(bound, model)
        for method in ("json_schema", "function_calling", "json_mode"):
            if (api, method) != ("messages", "json_mode"):  # that API has no such mode
                yield f"{api}: with_structured_output, {method}", partial(structured, model, method)
        yield f"{api}: create_agent", partial(agent, model)
        yield f"{api}: create_agent, typed", partial(agent, model, ToolStrategy(Weather))


def pydantic_ai(server: Server) -> Calls:
    from pydantic_ai import Agent, NativeOutput, UsageLimits
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    openai = OpenAIProvider(base_url=f"{server.url}/v1", api_key=server.key)
    anthropic = AnthropicProvider(base_url=server.url, api_key=server.key)
    models = {
        "chat": OpenAIChatModel(server.model, provider=openai),
        "responses": OpenAIResponsesModel(server.model, provider=openai),
        "messages": AnthropicModel(
            server.model,
            provider=anthropic,
            profile={"supports_json_schema_output": True},  # else assumed only of Anthropic's names
            settings={"extra_headers": {"anthropic-version": "2023-06-01"}},  # has a temperature
        ),
    }
    options = {
        "model_settings": {"temperature": 0, "max_tokens": MAX_TOKENS},
        "usage_limits": UsageLimits(request_limit=MAX_TURNS),
    }

    def run(model: Any, prompt: str, output: Any, stream: bool = False) -> object:
        agent = Agent(model, output_type=output, tools=[get_weather] if prompt == QUESTION else [])
        if stream:
            return agent.run_stream_sync(prompt, **options).get_output()
        return agent.run_sync(prompt, **options).output

    for api, model in models.items():
        yield f"{api}: tool loop", partial(run, model, QUESTION, str)
        yield f"{api}: tool loop, streamed", partial(run, model, QUESTION, str, stream=True)
        yield f"{api}: tool output", partial(run, model, EXTRACT, Person)
        yield f"{api}: native output", partial(run, model, EXTRACT, NativeOutput(Person))
        yield f"{api}: tool loop, tool output", partial(run, model, QUESTION, Weather)
        yield (
            f"{api}: tool loop, native output",
            partial(run, model, QUESTION, NativeOutput(Weather)),
        )


CLIENTS = {
    each.__name__: each for each in (chat_completions, responses, messages, langchain, pydantic_ai)
}


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("url", help="the server's")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=[*CLIENTS])
    given = parser.parse_args()
    # Nothing may leave for any other host.
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        os.environ[name] = "false"
    import openai

    url = given.url.rstrip("/").removesuffix("/v1")
    [card] = openai.OpenAI(base_url=f"{url}/v1", api_key=given.api_key).models.list()
    verdicts = []
    for client in given.clients:
        for name, call in CLIENTS[client](Server(url, given.api_key, card.id)):
            try:
                verdicts.append("ok" if is_right(result := call()) else "WRONG")
            except Exception as error:
                verdicts.append("FAILED")
                result = error
            print(f"{verdicts[-1]:6} {client} {name}: {result!r:.200}", flush=True)
    print(f"{verdicts.count('ok')} of {len(verdicts)} calls gave the right answer.")
    raise SystemExit(set(verdicts) != {"ok"})


if __name__ == "__main__":
    main()
