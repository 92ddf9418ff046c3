import pytest
from serving import running
from tiny import byte_tokenizer, save_tiny

# In the manner of Qwen3: it thinks unless told not to, and writes calls as JSON between tags.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content or "" -}}
{% for call in m.tool_calls or [] %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": \
{{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("agent"), max_position_embeddings=2048)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def agent(agent_folder):
    """A server whose model has tools and reasoning."""
    with running(agent_folder) as served:
        yield served
