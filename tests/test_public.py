"""What programs may rely on. A name can be added here, but never removed, renamed or reordered."""

import dataclasses
import inspect
from importlib import resources
from unittest import mock

import pytest

import quantkit
from quantkit import LLM, Recipe
from quantkit.cli import main
from quantkit.passes import PASSES
from quantkit.passes.scheme import SchemeSettings
from quantkit.recipe import RecipeSettings
from quantkit.runtime.server.app import make_app

CHAT = "chat_template_kwargs tools tool_choice parallel_tool_calls=True reasoning_effort"
# Before the star, the arguments that can go by position. A bare name after it defaults to None.
SIGNATURES = {
    quantkit.quantize: """model recipe='int4' * out data column samples=128 seq_len=512 group_size
        kv bits size seed=0 revision device='auto' threads push progress distributed=False""",
    quantkit.evaluate: """model data * base column seq_len stride windows revision base_revision
        adapter device='auto' threads kv_cache='auto' progress""",
    LLM: """model * revision device='auto' threads kv_cache='auto' kv_memory max_model_len
        max_requests speculate adapter tp=1 pp=1 sp=False""",
    LLM.generate: "self prompts params *",
    LLM.chat: f"self messages params * {CHAT}",
    LLM.stream: f"self prompt params * {CHAT}",
    LLM.close: "self *",
    Recipe.load: "recipe *",
}
FIELDS = {
    "SamplingParams": """max_tokens temperature top_k top_p min_p repetition_penalty
        presence_penalty frequency_penalty logit_bias seed n stop stop_token_ids ignore_eos logprobs
        prompt_logprobs priority structured_outputs skip_special_tokens thinking_token_budget
        cache_salt adapter""",
    "Completion": """index text token_ids finish_reason prompt_token_ids logprobs prompt_logprobs
        reasoning reasoning_tokens tool_calls stop_string cached_tokens""",
    "ToolCall": "index id name arguments",
    "TokenLogprob": "token_id logprob top",
    "QuantizeResult": """out recipe source_bytes output_bytes mean_bits calibration_samples
        calibration_tokens kl top1 fewest_expert_tokens routing_changed left_in_float loads_in
        widths kl_reading calibration_warning pushed_to""",
    "Evaluation": """model weight_bytes kernels kv_cache seq_len stride windows tokens perplexity
        perplexity_stderr base base_weight_bytes base_perplexity base_perplexity_stderr kl kl_stderr
        kl_p99 kl_p99_stderr top1 top1_stderr""",
}
MEMBERS = FIELDS | {"LLM": "generate chat stream close", "Recipe": "load name"}

MACHINE = "--revision --device --threads"
RANKS = "--tp --pp --sp"
ENGINE = f"""{MACHINE} {RANKS} --kv-cache --kv-memory --max-model-len --max-requests --speculate
    --adapter"""
SCORING = f"{MACHINE} --kv-cache --adapter --data --column --seq-len --stride --windows --json"
TASKS = "--tasks --limit --num-fewshot --apply-chat-template"
WRITING = f"{MACHINE} -o --out --data --column --seed --json"
FLAGS = {
    "quantize": f"""{WRITING} -r --recipe --samples --seq-len --group-size --kv --bits --size
        --dry-run --push""",
    "generate": f"{ENGINE} --chat --max-tokens --temperature --seed --json --json-schema",
    "chat": f"{ENGINE} --system --max-tokens --temperature --seed",
    "serve": f"""{ENGINE} --host --port --api-key --served-model-name --max-queue
        --allowed-origins --log-level""",
    "eval": f"{SCORING} {TASKS} --base --base-revision",
    "check": f"""{SCORING} {TASKS} --baseline --update --tolerance --junit --markdown --base
        --base-revision --kl-tolerance --kl-floor --top1-tolerance --task-tolerance --noise""",
    "bench": f"{ENGINE} --concurrency --requests --input-len --output-len --seed --json",
    "inspect": f"{RANKS} --revision --device --graph --json",
    "export": "--format -o --out --dtype --max-model-len --revision --threads --json",
    "finetune": f"""{WRITING} --method --steps --batch-size --seq-len --learning-rate --rank --base
        --base-revision --pp""",
    "train-draft": f"{WRITING} --method --steps",
}
ROUTES = """POST:/v1/completions POST:/v1/chat/completions POST:/tokenize POST:/detokenize
    GET:/v1/models GET:/v1/models/{name:path} GET:/health HEAD:/health GET:/metrics GET:/
    POST:/v1/responses POST:/v1/messages POST:/v1/messages/count_tokens
    GET:/docs GET:/openapi.json"""

RECIPES = "int4 int4-sym gptq awq rtn mixed smoothquant smoothquant-static fp8 kv-fp8 prune"
RECIPES += " nvfp4 mxfp4 fp8-block q4_k int4-quick"
RECIPE_KEYS = {
    "recipe": """format_version name scheme overrides embedding head ignore mean_bits kv_cache
        passes size widths""",
    "scheme": "bits type symmetric group_size activations",
    "prune": "channels layers",
    "compensate": "strength",
    "smoothquant": "strength",
    "awq": "clip",
    "equalize": "refine",
    "clip": "narrowest signed",
    "rtn": "",
    "gptq": "damping act_order",
    "two_sided": "damping act_order output_damping beam gradient_share",
}


def words(table):
    return {name: set(text.split()) for name, text in table.items()}


def test_the_package_offers_these_names_and_members():
    assert set(quantkit.__all__) == {*MEMBERS, "QuantkitError", "evaluate", "quantize"}
    assert set(quantkit.__all__) < set(dir(quantkit))
    for name, expected in words(MEMBERS).items():
        kind = getattr(quantkit, name)
        fields = dataclasses.fields(kind) if name in FIELDS else ()
        members = {*dir(kind), *(field.name for field in fields)}
        assert {member for member in members if not member.startswith("_")} == expected
        assert all(field.kw_only for field in fields), name


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_arguments_keep_their_names_places_and_defaults(function):
    by_position, by_keyword = [], set()
    for name, each in inspect.signature(function).parameters.items():
        word = name if each.default in (None, each.empty) else f"{name}={each.default!r}"
        (by_keyword.add if each.kind is each.KEYWORD_ONLY else by_position.append)(word)
    first, rest = SIGNATURES[function].split("*")
    assert (by_position, by_keyword) == (first.split(), set(rest.split()))


def test_commands_keep_their_flags():
    options = {name: main.get_command(None, name).params for name in main.list_commands(None)}
    assert words(FLAGS) == {
        name: {flag for option in each for flag in option.opts if flag.startswith("-")}
        for name, each in options.items()
    }


def test_the_server_keeps_its_routes():
    routes = make_app(mock.MagicMock(), "name", None).routes
    found = {f"{method}:{route.path}" for route in routes for method in route.methods}
    assert found == set(ROUTES.split())


def test_recipes_keep_their_names_and_keys():
    files = (resources.files("quantkit") / "recipes").iterdir()
    assert {file.name for file in files} == {f"{name}.yaml" for name in RECIPES.split()}
    parts = {"recipe": RecipeSettings, "scheme": SchemeSettings, **PASSES}
    assert {name: set(part.model_fields) for name, part in parts.items()} == words(RECIPE_KEYS)
