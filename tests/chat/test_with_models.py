"""Tools and reasoning through `LLM.chat`."""

import json

import jsonschema
import pytest
from styles import STYLES, USER, script, tool
from tiny import SMOL, save_tiny

from quantkit import LLM, SamplingParams

CITY = {"city": {"type": "string", "description": "The city's name"}}
SMALL = {"unit": {"enum": ["c", "f"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}


def tiny_llm(folder, style):
    save_tiny(folder)
    for name in ("chat_template.jinja", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    script.save_tokenizer(folder, STYLES[style], special=True)
    return LLM(folder, threads=1)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["qwen3.5", "gpt-oss"])
def test_a_random_model_keeps_to_its_budget_and_its_schema(tmp_path, style):
    tools = [tool("f", SMALL, required=[*SMALL])]
    with tiny_llm(tmp_path, style) as llm:
        params = {
            "temperature": 1,
            "seed": 0,
            "n": 4,
            "max_tokens": 200,
            "thinking_token_budget": 5,
        }
        outputs = llm.chat([USER], SamplingParams(**params), tools=tools, tool_choice=tools[0])
        for output in outputs:
            [call] = output.tool_calls
            jsonschema.validate(json.loads(call.arguments), tools[0]["function"]["parameters"])
            assert (output.finish_reason, output.text) == ("tool_calls", "")
            assert output.reasoning_tokens <= 12
        choice = SamplingParams(**params, structured_outputs={"choice": [" a", "b\n"]})
        assert {output.text for output in llm.chat([USER], choice)} <= {" a", "b\n"}
        # With no grammar, the budget still ends reasoning that has begun.
        begun = {"qwen3.5": "", "gpt-oss": "<|channel|>analysis<|message|>"}[style]
        template = STYLES[style].replace(
            "assistant{% endif %}{#", f"assistant{begun}{{% endif %}}{{#"
        )
    (tmp_path / "chat_template.jinja").write_text(template)
    with LLM(tmp_path, threads=1) as llm:
        free = SamplingParams(**params | {"max_tokens": 60, "ignore_eos": True})
        for output in llm.chat([USER], free):
            assert 0 < output.reasoning_tokens <= 12
            assert len(output.text) > 10


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "choice"), [("ibm-granite/granite-4.0-350m", "auto"), (SMOL, "required")]
)
def test_a_real_model_finishes_a_tool_loop(name, choice):
    tools = [tool("get_weather", CITY, required=["city"])]
    tools[0]["function"]["description"] = "Get the current weather in a city"
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    params = SamplingParams(temperature=0, max_tokens=60)
    with LLM(name, threads=1) as llm:
        [first] = llm.chat(messages, params, tools=tools, tool_choice=choice)
        [call] = first.tool_calls
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
        wired = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        messages.append({"role": "assistant", "content": first.text, "tool_calls": [wired]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "Snow, 17 degrees"})
        [second] = llm.chat(messages, params, tools=tools)
        assert "17" in second.text
        assert not second.tool_calls
