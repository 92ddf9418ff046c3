"""The gate notices what changes served answers but no score, and nothing else."""

import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

TEMPLATE = """{{ bos_token }}{{ strftime_now("%d %b %Y %H:%M:%S.%f") }}
{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message.role }}: {{ message.content }}
{% endfor %}{% if enable_thinking %}<think>{% endif %}"""
GENERATION = {"do_sample": True, "temperature": 0.6, "top_k": 50, "eos_token_id": [2]}


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content)
    (folder / name).write_bytes(text.encode())


@pytest.fixture
def model(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    write(folder, "chat_template.jinja", TEMPLATE)
    write(folder, "generation_config.json", GENERATION)
    return folder


@pytest.fixture
def check(model, text, tmp_path, run):
    def call(*options, status=0):
        given = "--baseline", tmp_path / "baseline.json", "--data", text, "--seq-len", 32
        return run("check", model, *given, "--windows", 1, *options, status=status).output

    call("--update")
    return call


def template(old, new):
    return "chat_template.jinja", TEMPLATE.replace(old, new)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("chat_template.jinja", "assistant:", "now lack the user's messages, the system message"),
        ("chat_template.jinja", "{% if", "now lack the user's messages"),
        (*template("in messages", "in messages if message.role != 'system'"), "lack the system m"),
        (*template("tools | tojson", "''"), "now lack the tools."),
        (*template("| tojson", "| tojson(indent=1)"), "differ for chats with tools, a tool's"),
        (*template("<think>", "<reason>"), "The chat template has changed"),
        ("additional_chat_templates/tool_use.jinja", "none", "'tool_use' is new. Prompts now lack"),
        ("generation_config.json", GENERATION | {"eos_token_id": [2, 1]}, "The end tokens were"),
        ("generation_config.json", GENERATION | {"eos_token_id": [1, "2"]}, "not followed in full"),
        ("generation_config.json", GENERATION | {"temperature": 0}, "temperature from 0.6 to 0"),
        ("generation_config.json", {"temperature": 0.6}, "do_sample from true to its default"),
        ("generation_config.json", GENERATION | {"top_k": 0}, "top_k from 50 to 0"),
        ("generation_config.json", GENERATION | {"top_k": None}, "top_k from 50 to its default"),
    ],
)
def test_a_change_fails_until_it_is_accepted(model, check, name, content, said):
    write(model, name, content)
    output = check(status=1)
    assert said in output
    assert "--update" in output
    check("--update")
    check()


def test_a_greedy_model_that_starts_to_sample_is_noticed(model, check):
    write(model, "generation_config.json", {"do_sample": False})
    check("--update")
    write(model, "generation_config.json", {})
    assert "do_sample from false to its default" in check(status=1)


def test_a_lost_template_and_another_bos_are_noticed(model, check):
    config = json.loads((model / "tokenizer_config.json").read_text())
    write(model, "tokenizer_config.json", config | {"bos_token": config["eos_token"]})
    assert "Prompts differ for chats with a question" in check(status=1)
    (model / "chat_template.jinja").unlink()
    assert "The chat template is gone" in check(status=1)


def test_saving_again_changes_nothing(model, check):
    AutoTokenizer.from_pretrained(model).save_pretrained(model, save_jinja_files=False)
    (model / "chat_template.jinja").unlink()
    GenerationConfig.from_pretrained(model).save_pretrained(model, use_diff=False)
    check()
    laid_out = TEMPLATE.replace("{{ tools", "{{tools").replace(": ", ":{# a note #} ")
    write(model, "chat_template.jinja", f"{laid_out}\n".replace("\n", "\r\n"))
    as_version_4 = GENERATION | {"top_p": 1.0, "eos_token_id": 2, "max_length": 20}
    write(model, "generation_config.json", as_version_4 | {"transformers_version": "4.40.0"})
    check()
