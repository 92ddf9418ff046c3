"""Short chat templates, one for each way of writing calls, and tokenizers to go with them."""

import runpy
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from quantkit import SamplingParams
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.detokenizer import Detokenizer
from quantkit.runtime.params import Completion

script = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "benchmarks/templates.py"))

TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def calls(call, between="", before="", after=""):
    joint = f"{{{{ '' if loop.last else {between!r} }}}}"
    loop = f"{{% for c in m.tool_calls %}}{call}{joint}{{% endfor %}}"
    return f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}"


def pairs(pair, between=""):
    joint = f"{{{{ '' if loop.last else {between!r} }}}}"
    return f"{{% for k, v in c.function.arguments.items() %}}{pair}{joint}{{% endfor %}}"


def chatml(calling="", thinking="", prompt="", tools=TOOLS):
    """Jinja drops a line's end after a block tag, so these are written as expressions."""
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + thinking + "{{ m.content }}" + calling + "{% else %}"
        "{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    ).replace("%}\n", "%}{{ '\\n' }}")


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Not so') }}}}{{% endif %}}"


HERMES = calls(f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>', "\n")
GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, w in v | dictsort %}{{ k }}:{{ show(w) }}{{ "" if loop.last else "," }}{% endfor %}}'
    '{% elif v is iterable %}[{% for w in v %}{{ show(w) }}{{ "" if loop.last else "," }}'
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
CHANNELS = (
    "Effort: {{ reasoning_effort | default('medium') }}\n" + TOOLS + "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}<|start|>assistant to=functions."
    f"{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)
NINE = refuse("c.id | length != 9")
STYLES = {
    "no tools": chatml(tools=""),
    "granite": chatml(HERMES),
    "qwen3": chatml(HERMES, THINK, SWITCH),
    "qwen3.5": chatml(
        calls(
            f"<tool_call>\n<function={NAME}>\n"
            + pairs(f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n",
        "<think>\n",
    ),
    "glm": chatml(
        calls(
            f"<tool_call>{NAME}"
            + pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{VALUE}</arg_value>")
            + "</tool_call>"
        ),
        "<think>{{ m.reasoning_content }}</think>",
    ),
    "typed tags": chatml(
        calls(
            f'<invoke name="{NAME}">\n'
            + pairs(
                f'<p name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{VALUE}</p>\n'
            )
            + "</invoke>\n",
            before="<section>\n",
            after="</section>",
        )
    ),
    "llama": chatml(
        refuse("m.tool_calls and m.tool_calls | length > 1")
        + calls(f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}')
        + "{# <|python_tag|> #}"
    ),
    "mistral list": chatml(
        calls(
            f'{NINE}{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}',
            ", ",
            "[TOOL_CALLS][",
            "]",
        )
    ),
    "mistral": chatml(calls(f"{NINE}[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}")),
    "gemma": GEMMA_VALUE
    + chatml(
        calls(f"<|tool_call>call:{NAME}{{{{ show(c.function.arguments) }}}}<tool_call|>"),
        "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>"
        "{% endif %}",
    ),
    "python": chatml(
        calls(
            NAME + "(" + pairs("{{ k }}={{ '%r' | format(v) }}", ", ") + ")",
            ", ",
            "<|calls_start|>[",
            "]<|calls_end|>",
        )
    ),
    "kimi": chatml(
        calls(
            f"<|call_begin|>{{{{ c.id }}}}<|arguments|>{ARGUMENTS}<|call_end|>",
            before="<|section_begin|>",
            after="<|section_end|>",
        )
    ),
    "deepseek": chatml(
        calls(
            f"<‖begin‖>function<‖sep‖>{NAME}\n```json\n{ARGUMENTS}\n```<‖end‖>",
            "\n",
            "<‖calls▁begin‖>",
            "<‖calls▁end‖>",
        ),
        tools="",
    ),
    "gpt-oss": CHANNELS,
}
USER = {"role": "user", "content": "Hello"}


@cache
def subject(template, special=True):
    """A tokenizer, a `Chat` and a compiler, for a style's name or a template."""
    with tempfile.TemporaryDirectory() as folder:
        saved = script.save_tokenizer(Path(folder), STYLES.get(template, template), special)
        return script.Subject(saved)


def tool(name, properties=None, strict=None, **schema):
    parameters = {"type": "object", "properties": properties or {}, **schema}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def prompt_text(model, messages, **options):
    return model.tokenizer.decode(model.chat.encode(messages, ChatOptions(**options)).ids)


def read(model, reply, written, **params):
    """What a reply, given as text or tokens, is parsed into."""
    ids = model.tokenizer.encode(written, special=False) if isinstance(written, str) else written
    output = Completion(index=0, text="", token_ids=[], finish_reason=None, prompt_token_ids=[])
    parser = reply.parser(SamplingParams(**params))
    detokenizer = Detokenizer(model.tokenizer, new_turn=reply.new_turn)
    for span in [
        *(span for token in ids for span in detokenizer.push(token)),
        *detokenizer.flush(),
    ]:
        parser.push(*span, output)
    parser.flush(output)
    output.finish_reason = "tool_calls" if parser.called else "stop"
    return output


def allows(model, reply, written, answer=None):
    ids = model.tokenizer.encode(written, special=False)
    matcher = model.compiler.compile(reply.grammar(answer)).matcher
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
