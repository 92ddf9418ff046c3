"""Every pair of features together, through `quantize` and `LLM`, against transformers and peft."""

import re
from dataclasses import fields, is_dataclass, replace
from functools import cache
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
from adapters import adapted
from checkpoints import tensors, without_report
from drafting import counts_of, engine_of, load, save_proposer
from pairwise import covering_rows
from tiny import MIXTURES, VARIANTS, random_tokens, save_tiny
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from quantkit import QuantkitError, SamplingParams, quantize
from quantkit.models.families import read_family
from quantkit.models.model import Model
from quantkit.pipeline.tables import table_layers
from quantkit.runtime import startup
from quantkit.runtime.speculation import speculator
from quantkit.runtime.speculation.costs import Curve

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

RECIPES = sorted(each.stem for each in (Path(__file__).parents[1] / "recipes").glob("*.yaml"))
RECIPES.remove("int4-quick")  # int4 has its format, and gptq its rounding
CODED = re.compile(r"\.(weight_\w+|(input|k|v)_scale)$")
RANKS = {"one": {}, "tp": {"tp": 2}, "pp": {"pp": 2}}
# Between them these have every kind of sublayer, so a family that brings none adds no row.
BLOCKS = ["gpt2", "gemma2", "granitemoehybrid", "ministral3", "olmo3"]
BLOCKS += ["gemma4-experts", "gemma4-per-layer", "glm4_moe", "gpt_oss", "deepseek_v3"]
BLOCKS += ["qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid-mamba", "nemotron_h-latent"]
FACTORS = {  # those with the most values first, which gives the fewest rows
    "recipe": ["float", *RECIPES],
    "blocks": BLOCKS,
    "proposer": ["none", "ngram", "draft", "medusa", "eagle"],
    "kv": ["float", "int8", "fp8", "calibrated"],  # the last is FP8 with `quantize --kv fp8`
    "ranks": [*RANKS],
    "adapter": ["none", "original", "checkpoint"],  # the weights that it was trained beside
    "kernels": ["C++", "reference", "Triton"],
}
NO_PRUNING = "prune does not work on a mixture"
REFUSED = {
    **{
        frozenset({("recipe", "prune"), ("blocks", x)}): NO_PRUNING for x in BLOCKS if x in MIXTURES
    },
    frozenset({("recipe", "prune"), ("adapter", "original")}): "before it was pruned",
}
COSTLY = {("kernels", "Triton"), ("ranks", "tp"), ("ranks", "pp")}
ROWS = covering_rows(FACTORS, REFUSED, COSTLY, seed=0)

# Answers keep to three tokens, which end the prompts, so that any proposer is right now and then.
FEW = [6, 8, 10]
PROMPTS = [random_tokens(22, 1) + FEW * 2, random_tokens(3, 2) + FEW]
GREEDY = SamplingParams(
    max_tokens=8, temperature=0, logit_bias=dict.fromkeys(FEW, 50), logprobs=20, prompt_logprobs=20
)
REQUESTS = [GREEDY, replace(GREEDY, temperature=1, seed=0)]


def reasons(row):
    return [reason for pair, reason in REFUSED.items() if pair <= row.items()]


def test_every_pair_is_in_a_row_that_runs_or_is_itself_refused():
    for one, other in combinations(FACTORS, 2):
        for values in product(FACTORS[one], FACTORS[other]):
            pair = frozenset(zip((one, other), values, strict=True))
            rows = [row for row in ROWS if pair <= row.items()]
            assert any(len(reasons(row)) == (pair in REFUSED) for row in rows), pair


def kinds(part):
    """The classes in a part of a spec, and the optional things that each has or lacks."""
    if isinstance(part, tuple):
        return {kind for each in part for kind in kinds(each)}
    if not is_dataclass(part):
        return set()
    found = set()
    for field in fields(part):
        value = getattr(part, field.name)
        usual = value is None or value is False or value == field.default
        found |= {(type(part).__name__, field.name, usual), *kinds(value)}
    return found


def test_the_rows_have_every_kind_of_block():
    def of(variants):
        return kinds(tuple(read_family(VARIANTS[name]).spec().sublayers for name in variants))

    # These change only frequencies or a clamp, or leave out steps.
    simpler = {("LatentAttention", name, True) for name in ("q_norm", "q_up", "interleaved")}
    simpler |= {("Rope", "short_context", False), ("Recurrence", "step_limits", False)}
    assert of(VARIANTS) - of(BLOCKS) == simpler


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """In bfloat16 as published models are, and with an MLP of which `prune` can take a quarter."""

    @cache
    def make(family):
        wider = {setting: 256 for setting in VARIANTS[family] if "intermediate_size" in setting}
        wider |= {"block_ff_dim": 384} if family == "lfm2" else {}
        return save_tiny(tmp_path_factory.mktemp(family), family, torch.bfloat16, **wider)

    return make


def checkpoint_of(base, row, folder):
    recipe, kv = row["recipe"], "fp8" if row["kv"] == "calibrated" else None
    if recipe == "float" and not kv:
        return base
    (data := folder / "text.txt").write_text("".join(chr(32 + t % 95) for t in random_tokens(300)))
    sizes = {"samples": 4, "seq_len": 64, "threads": 1}
    with without_report():
        recipe = "kv-fp8" if recipe == "float" else recipe
        return quantize(base, recipe, out=folder / "checkpoint", data=data, kv=kv, **sizes).out


def in_transformers(folder):
    """On decoded weights: transformers then rounds nothing, and takes a quantized GPT-2 too."""
    config, ours, weights = AutoConfig.from_pretrained(folder), Model(folder), {}
    tables = (layer for layer in table_layers(ours.spec) if ours.scheme(layer))
    for layer in (*ours.spec.site_projections, *tables):
        linear = ours.linear(layer)
        weights[f"{layer.name}.weight"] = linear.dense.T if layer.transposed else linear.dense
        weights |= {f"{layer.name}.bias": linear.bias} if layer.bias else {}
    stored = {name: x for name, x in tensors(folder).items() if not CODED.search(name)}
    stored = {name: x for name, x in stored.items() if name not in weights}
    vars(config).pop("quantization_config", None)
    model, loading = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=stored | ours.checkpoint.as_stored(weights),
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not loading["missing_keys"]
    model.name_or_path = str(folder)  # which peft records as an adapter's base
    return model.eval()


@torch.no_grad()
def scores_in(model, answers):
    """The model's log-probabilities of every token that the answers scored."""
    scores = []
    for answer in answers:
        ids = torch.tensor([answer.prompt_token_ids + answer.token_ids[:-1]])
        rows = model(input_ids=ids).logits[0].log_softmax(-1)
        for row, scored in zip(rows, answer.prompt_logprobs + answer.logprobs, strict=True):
            scores.append(row[[scored.token_id, *scored.top]])
    return torch.cat(scores)


def scores_of(answers):
    listed = (each for answer in answers for each in answer.prompt_logprobs + answer.logprobs)
    return torch.tensor([score for each in listed for score in (each.logprob, *each.top.values())])


def distance(scores, others, row):
    """The RMS error. Rounding sends a few tokens to other experts, so a mixture's is estimated."""
    if row["blocks"] in MIXTURES:
        return 1.48 * (scores - others).abs().median().item()  # as for a normal distribution
    return (scores - others).square().mean().sqrt().item()


def allowance(row):
    """In nats, for what the row rounds as it runs. Leaving an adapter out moves 0.8 or more."""
    weights = {"float": 0.005, "kv-fp8": 0.005, "fp8": 0.12, "fp8-block": 0.12}
    weights |= {"smoothquant-static": 0.2}
    cache = {"float": 0, "int8": 0.02, "fp8": 0.08, "calibrated": 0.08}
    # Gated DeltaNet normalises each head's output, and some of a random model's are near zero.
    response = 2.5 if row["blocks"] in ("qwen3_5", "qwen3_next") else 1
    return response * weights.get(row["recipe"], 0.04) + cache[row["kv"]]


def prepare_kernels(row, monkeypatch):
    if row["kernels"] != "C++":
        monkeypatch.setenv("QUANTKIT_KERNELS", row["kernels"].lower())
    if row["kernels"] == "Triton":
        pytest.importorskip("triton", reason="Triton runs only on Linux")
        if torch.cuda.is_available():
            pytest.skip("Triton interprets only where there is no GPU")
        pytest.importorskip("interpreter").hasten(monkeypatch)
    if COSTLY & row.items():  # start-up's trials of a proposer take many times the steps of a row
        monkeypatch.setattr(startup, "_warm_up", lambda engine: None)
        monkeypatch.setattr(speculator, "time_rows", lambda *_: Curve({1: 1.0}))


def answers_of(llm, row):
    """Checked to be those that the engine gives with no proposer."""
    prompts, requests, slow = PROMPTS, REQUESTS, row["kernels"] == "Triton"
    if slow:  # the least that has a draft, as the interpreter takes half a second a step
        prompts, requests = PROMPTS[1:], replace(GREEDY, max_tokens=3)
    answers, engine = llm.generate(prompts, requests), engine_of(llm)
    assert row["kernels"] in engine.worker.backend.name
    assert engine.worker.backend.kv_type == row["kv"].replace("calibrated", "fp8")
    if row["proposer"] != "none":
        assert counts_of(llm).drafted_tokens
        if not (counts_of(llm).accepted_tokens or slow):  # by chance, so leave it no choice
            llm.generate(PROMPTS[1:], replace(GREEDY, logit_bias={FEW[0]: 100}))
            assert counts_of(llm).accepted_tokens
        engine.reset()
        engine.speculator = None
        plain = llm.generate(prompts, requests)
        assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
        assert answers == plain or row["kernels"] != "C++"  # only those promise equal bits
    return answers


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row.values()))
def test_features_work_together_or_are_refused_at_the_start(row, original, tmp_path, monkeypatch):
    base = original(row["blocks"])
    if NO_PRUNING in reasons(row):
        with pytest.raises(QuantkitError, match=NO_PRUNING):
            checkpoint_of(base, row, tmp_path)
        return
    folder = checkpoint_of(base, row, tmp_path)
    oracle, adapter = in_transformers(base if row["adapter"] == "original" else folder), None
    if row["adapter"] != "none":
        oracle, adapter = adapted(oracle, lora_alpha=16), tmp_path / "adapter"
        oracle.save_pretrained(adapter)
    proposer = {"none": None, "draft": base}.get(row["proposer"], row["proposer"])
    if proposer in ("medusa", "eagle"):
        proposer = save_proposer(tmp_path / "heads", proposer, base)
    prepare_kernels(row, monkeypatch)
    kv_cache = row["kv"].replace("calibrated", "auto")
    options = {"adapter": adapter, "kv_cache": kv_cache, "kv_memory": "1MB", **RANKS[row["ranks"]]}
    if refusals := reasons(row):
        with pytest.raises(QuantkitError, match=refusals[0]):
            load(folder, proposer, **options)
        return
    with load(folder, proposer, (2, 3), **options) as llm:
        answers = answers_of(llm, row)
    limit = allowance(row)
    if row["adapter"] == "original":  # peft ran it beside the weights before they were rounded
        before, after = (scores_in(in_transformers(x), answers) for x in (base, folder))
        limit += 1.5 * distance(before, after, row)
    assert distance(scores_of(answers), scores_in(oracle, answers), row) < limit
