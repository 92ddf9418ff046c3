"""A row of --data becomes the tokens that the same chat has when it is served."""

import json

from styles import USER, subject

from quantkit.data.examples import read_examples
from quantkit.runtime.chat.prompt import ChatOptions


def test_tools_and_thinking_parts_are_read_as_in_a_request(tmp_path):
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Four"}]
    messages = [USER, {"role": "assistant", "content": parts}]
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    path, model = tmp_path / "chat.jsonl", subject("qwen3")
    path.write_text(json.dumps({"messages": messages, "tools": tools}))
    [example] = read_examples(path, model.tokenizer, most=1, seq_len=999, seed=0)
    served = model.chat.encode(messages, ChatOptions(tools=tools, add_generation_prompt=False))
    text = model.tokenizer.decode(example.tokens)
    assert text == model.tokenizer.decode(served.ids).rstrip()
    assert "Hm" in text
