import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as genai
import pytest
import sentencepiece
import torch
from checkpoints import TOKENS, logits
from tiny import DENSE_FAMILIES, DENSE_VARIANTS, HYBRIDS, save_tiny, transformers_logits
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantkit import QuantkitError


class Session:
    """Runs an export as its users would, keeping the cache between steps."""

    def __init__(self, folder, batch=1):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        self.mask = np.zeros((batch, 0), np.int64)
        self.past = {
            each.name: np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32)
            for each in self.session.get_inputs()
            if each.name.startswith("past_key_values.")
        }

    def step(self, rows):
        width = max(map(len, rows))
        ids = np.array([row + [0] * (width - len(row)) for row in rows])
        self.mask = np.hstack([self.mask, np.arange(width) < [[len(row)] for row in rows]])
        names = ["logits", *(name.replace("past_key_values", "present") for name in self.past)]
        given = {"input_ids": ids, "attention_mask": self.mask, **self.past}
        found, *present = self.session.run(names, given)
        self.past = dict(zip(self.past, present, strict=True))
        return torch.from_numpy(found)


def run(folder):
    """A prompt, a second chunk, and then a token at a time."""
    session = Session(folder)
    steps = [TOKENS[:30], TOKENS[30:37], *([token] for token in TOKENS[37:])]
    return torch.cat([session.step([step])[0] for step in steps])


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def held(variants):
    return [name for name in variants if not name.startswith("gemma4") and name not in HYBRIDS]


def operators(folder):
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    return Counter(node.op_type for node in graph.node)


@pytest.mark.slow
@pytest.mark.parametrize("variant", held(DENSE_VARIANTS))
def test_prefill_and_cached_decoding_match_transformers(tiny, export, variant):
    out = export(tiny(variant), "onnx").out
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    torch.testing.assert_close(run(out), logits(tiny(variant)), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("variant", held(DENSE_FAMILIES))
def test_every_family_runs_on_its_codes(quantized, export, variant):
    out = export(quantized(variant), "onnx").out
    assert error(run(out), logits(export(quantized(variant), "dense").out)) < 0.03
    found = operators(out)
    depth = 4 if variant == "smollm3" else 2
    linears = (8, 1) if variant == "gpt2" else (4 * depth + 1, 0)  # its head stays in float
    assert (found["MatMulNBits"], found["MatMul"], found["GroupQueryAttention"]) == (
        *linears,
        depth,
    )
    fused = sum(count for kind, count in found.items() if kind.startswith("Skip"))
    assert fused >= (1 if variant == "olmo3" else 4)  # there only the last norm follows a sum


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "operator"),
    [
        *((name, "MatMulNBits") for name in ("int4-64", "int4-row", "int4-sym", "int8-zeros")),
        *((name, "MatMulInteger") for name in ("w8a8", "w8a8-static")),
        ("fp8", "MatMul"),
        ("mixed", "Concat"),
    ],
)
def test_every_scheme_runs(quantized, export, recipe, operator):
    folder = quantized("llama-mqa-bias", recipe)
    out = export(folder, "onnx").out
    assert operators(out)[operator]
    # With 8-bit activations on both sides, one value that rounds the other way spreads.
    assert error(run(out), logits(folder)) < (0.05 if "a8" in recipe else 0.03)


@pytest.mark.parametrize("case", ["awq", "gptq-mixed", "gptq-act-order-short-group"])
def test_no_code_changes(packed, export, case):
    """With float activations, the cache holds what the packer's own weights give."""
    out = export(packed / case, "onnx").out
    model = onnx.load(out / "model.onnx")
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    onnx.save(model, out / "model.onnx")
    session = Session(out)
    session.step([TOKENS])
    dense = AutoModelForCausalLM.from_pretrained(
        export(packed / case, "dense").out, dtype="float32"
    )
    expected = dense(torch.tensor([TOKENS])).past_key_values.layers[1].values
    assert error(torch.from_numpy(session.past["past_key_values.1.value"]), expected) < 1e-5


def test_rows_that_end_inside_a_block_are_padded(quantized, export, tmp_path):
    folder = quantized(save_tiny(tmp_path / "source", intermediate_size=104), "int4-row")
    assert error(run(export(folder, "onnx").out), logits(folder)) < 0.03


@pytest.mark.parametrize("variant", ["llama", "gpt2", "phi3"])
def test_a_batch_may_be_padded_on_the_right(tiny, export, variant):
    session = Session(export(tiny(variant), "onnx").out, batch=2)
    session.step([TOKENS[:20], TOKENS[:5]])
    found = session.step([[TOKENS[20]], [TOKENS[5]]])[:, 0]
    torch.testing.assert_close(found, logits(tiny(variant))[[20, 5]], atol=2e-4, rtol=0)


def test_a_tied_table_is_stored_once_in_its_own_dtype(export, tmp_path):
    source = save_tiny(tmp_path / "source", "llama-mha-tied", torch.bfloat16)
    out = export(source, "onnx", max_model_len=64).out
    sizes = (out / "model.onnx.data", source / "model.safetensors")
    assert sizes[0].stat().st_size < 1.05 * sizes[1].stat().st_size
    torch.testing.assert_close(run(out), logits(source), atol=2e-4, rtol=0)


def test_longrope_says_how_to_get_its_short_factors(tiny, export):
    [note] = export(tiny("phi3-longrope"), "onnx").approximations
    assert "--max-model-len 16" in note
    found = Session(export(tiny("phi3-longrope"), "onnx", max_model_len=16).out).step([TOKENS[:16]])
    expected = transformers_logits(tiny("phi3-longrope"), TOKENS[:16])
    torch.testing.assert_close(found[0], expected, atol=2e-4, rtol=0)


def test_a_head_size_that_attention_cannot_take_is_refused(export, tmp_path):
    with pytest.raises(QuantkitError, match="head size is 12"):
        export(save_tiny(tmp_path / "source", head_dim=12), "onnx")


@pytest.mark.parametrize(
    ("variant", "named"),
    [
        ("gpt_oss", "of experts"),
        ("gemma4", "Gemma 4"),
        ("lfm2", "recurrent layers"),
        ("deepseek_v3", "latent attention"),
    ],
)
def test_what_is_not_written_as_onnx_is_refused_by_name(tiny, export, tmp_path, variant, named):
    with pytest.raises(QuantkitError, match=named):
        export(tiny(variant), "onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("variant", held(DENSE_FAMILIES))
def test_genai_answers_a_chat_as_transformers_does(tiny, export, variant):
    model = genai.Model(str(export(tiny(variant), "onnx").out))
    tokenizer, messages = genai.Tokenizer(model), [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages))).tolist()
    assert prompt == AutoTokenizer.from_pretrained(tiny()).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + 12)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    tokens = generator.get_sequence(0).tolist()
    likeliest = transformers_logits(tiny(variant), tokens).argmax(-1).tolist()
    assert tokens[len(prompt) :] == likeliest[len(prompt) - 1 : -1] != []


def test_a_tokenizer_model_becomes_a_tokenizer_json(tiny, export, copy):
    folder, text = copy(tiny()), "the cat sat on the mat"
    for path in folder.glob("tokenizer*.json"):
        path.unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sizes = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=file, **sizes
        )
    expected = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    written = Tokenizer.from_file(str(export(folder, "onnx").out / "tokenizer.json"))
    assert written.encode(text).ids == expected.encode(text, add_bos=True)
