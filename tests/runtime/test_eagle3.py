"""Published EAGLE-3 heads, against the same layer put together from transformers' modules."""

import json
from dataclasses import replace

import pytest
import torch
from drafting import engine_of, load
from heads import save_eagle3
from safetensors.torch import load_file, save_file
from tiny import random_tokens
from torch.nn.functional import rms_norm
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from quantkit import QuantkitError, SamplingParams

WEIGHTS = "model.safetensors"
GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@torch.no_grad()
def drafted_logits(model, folder, tokens, drafts):
    """After `tokens`, and after each of the `drafts`."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / WEIGHTS)
    layer = LlamaConfig(**config["transformer_layer_config"], attn_implementation="sdpa")
    attention, mlp = modeling_llama.LlamaAttention(layer, 0), modeling_llama.LlamaMLP(layer)
    for prefix, module in ("layers.0.self_attn.", attention), ("layers.0.mlp.", mlp):
        for name, parameter in module.named_parameters():
            parameter.data = weights[prefix + name]

    def norm(name, x):
        return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], layer.rms_norm_eps)

    target = AutoModelForCausalLM.from_pretrained(model).model
    target.norm = torch.nn.Identity()  # so that the last of the hidden states is a stream too
    streams = torch.cat(target(torch.tensor([tokens[:-1]]), output_hidden_states=True)[-1], -1)
    streams = norm("input_norm", streams) if config.get("norm_before_fc") else streams
    if config.get("fc_norm"):
        streams = torch.cat(
            [norm(f"fc_norm.{i}", x) for i, x in enumerate(streams.chunk(3, -1))], -1
        )
    features, logits = streams @ weights["fc.weight"].T, []
    for depth in range(len(drafts) + 1):
        embedded = weights["embed_tokens.weight"][[*tokens[1:], *drafts[:depth]], :][None]
        normed = norm("layers.0.hidden_norm", features)
        pair = torch.cat([norm("layers.0.input_layernorm", embedded), normed], -1)
        turns = modeling_llama.LlamaRotaryEmbedding(layer)(pair, torch.arange(pair.shape[1])[None])
        x = (normed if config["norm_before_residual"] else features) + attention(pair, turns, None)[
            0
        ]
        x = (x + mlp(norm("layers.0.post_attention_layernorm", x)))[:, -1:]
        logits.append((norm("norm", x) @ weights["lm_head.weight"].T).flatten())
        features = torch.cat([features, norm("norm", x) if config.get("norm_output") else x], 1)
    return torch.stack(logits)


@pytest.mark.parametrize("length", [1, 15, 40])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_before_residual": False, "norm_before_fc": True},
        {"fc_norm": True, "norm_output": True},
    ],
)
def test_drafts_come_from_the_published_layer(tiny, tmp_path, settings, length):
    scored = [*range(200, 20, -3)]  # out of order, which the format allows
    head = save_eagle3(tmp_path, tiny(), scored, **settings)
    llm, seen = load(tiny(), head, lengths=(3,)), []
    speculator = engine_of(llm).speculator
    speculator.policies = {speculator.proposer: speculator.policies[speculator.proposer]}
    backend = speculator.proposer._backend
    logits = backend.logits
    backend.logits = lambda hidden: seen.append(logits(hidden)[0].clone()) or seen[-1][None]
    (answer,) = llm.generate(prompt := random_tokens(length), GREEDY)
    drafts = [sorted(scored)[row.argmax()] for row in seen[:2]]
    expected = drafted_logits(tiny(), head, [*prompt, answer.token_ids[0]], drafts).flip(1)
    assert (torch.stack(seen[:3]) - expected).norm() < 0.04 * expected.norm()  # it is in int8


def test_a_llama_layer_keeps_its_sliding_window(tiny, tmp_path):
    config = json.loads((save_eagle3(tmp_path, tiny()) / "config.json").read_text())
    config["transformer_layer_config"] |= {
        "layer_types": ["sliding_attention"],
        "sliding_window": 20,
    }
    llm = load(tiny(), save_eagle3(tmp_path, tiny(), **config))
    assert [each.window for each in engine_of(llm).speculator.proposer.spec.attentions] == [20]
    assert llm.generate(random_tokens(70), GREEDY) == load(tiny()).generate(
        random_tokens(70), GREEDY
    )


def test_a_head_with_no_embedding_takes_the_models(tiny, tmp_path):
    tensors = load_file((head := save_eagle3(tmp_path, tiny())) / WEIGHTS)
    tensors["embed_tokens.weight"] = load_file(tiny() / WEIGHTS)["model.embed_tokens.weight"]
    params, drafted = replace(GREEDY, max_tokens=30, logit_bias={10: 9, 20: 9}), []
    for _ in range(2):
        save_file(tensors, head / WEIGHTS)
        llm = load(tiny(), head)
        llm.generate([5, 6, 7], params)
        drafted.append(engine_of(llm).scheduler.counts)
        tensors.pop("embed_tokens.weight", None)
    assert drafted[0] == drafted[1]
    assert drafted[0].accepted_tokens


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"speculators_model_type": "dflash"}, {}, "of the type dflash"),
        ({"target_hidden_size": 4096}, {}, "with 4096 channels"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, "at least 29 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, {}, "no fc.weight of floats"),
        ({"transformer_layer_config": 7}, {}, "config.json .* is not valid"),
        ({}, {"mask_hidden": torch.zeros(3)}, "it holds mask_hidden"),
        ({}, {"norm.weight": torch.full((64,), torch.nan)}, "norm.weight holds NaN"),
        ({}, {"d2t": torch.tensor([1, 0, 0])}, "distinct tokens"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny, tmp_path, settings, tensors, message):
    head = save_eagle3(tmp_path, tiny(), [3, 4, 5], **settings)
    save_file(load_file(head / WEIGHTS) | tensors, head / WEIGHTS)
    with pytest.raises(QuantkitError, match=message):
        load(tiny(), head)


def test_an_unknown_setting_is_named_and_several_ranks_are_refused(tiny, tmp_path, caplog):
    with pytest.raises(QuantkitError, match="on one rank"):
        load(tiny(), save_eagle3(tmp_path, tiny(), new_trick=True), tp=2)
    assert "sets new_trick" in caplog.text
