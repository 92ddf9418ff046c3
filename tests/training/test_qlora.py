import json

import pytest
import torch
from checkpoints import TOKENS, config, logits, served_logits, tensors
from click.testing import CliRunner
from peft import PeftModel
from tiny import load_in_transformers
from transformers import CompressedTensorsConfig

from quantkit import LLM, QuantkitError, Recipe, SamplingParams
from quantkit.cli import main
from quantkit.data.examples import Example
from quantkit.models.adapter import open_model
from quantkit.models.model import Model
from quantkit.training import loop, ops
from quantkit.training.finetune import finetune
from quantkit.training.qlora import Adapters

SMOOTHED_INT8 = Recipe(scheme={"bits": 8}, passes=[{"smoothquant": {"strength": 0.8}}])


@pytest.fixture
def chats(tmp_path):
    rows = (json.dumps({"prompt": f"Is {i * 37} odd?", "completion": "[ok]"}) for i in range(24))
    (path := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    return str(path)


def load_with_peft(checkpoint, adapter, **options):
    dense = {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    loading = dense if "quantization_config" in config(checkpoint) else {}
    base = load_in_transformers(checkpoint, **loading)
    return PeftModel.from_pretrained(base, adapter, **options).eval()


@pytest.mark.parametrize("again", [False, True])
def test_the_loss_and_gradients_are_peft_s(tiny, convert, tmp_path, monkeypatch, again):
    monkeypatch.setattr(ops, "_BLOCK_WEIGHTS", 3000)
    monkeypatch.setattr(ops, "_LOGITS", 1)
    if again:
        monkeypatch.setattr(ops, "_KEPT_BYTES", 0)
    checkpoint = convert(tiny("qwen2"), "rtn")
    ours = Adapters(Model(checkpoint), 4, 0)
    for tensor in ours.trained.values():
        tensor.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(1))
    ours.save(tmp_path, ours.trained, {})
    rows = [(TOKENS * 2, 10), (TOKENS[:30], 25)]
    loss, count = ours.loss([Example(tuple(row), tuple(range(at, len(row)))) for row, at in rows])
    loss.backward()

    model, total = load_with_peft(checkpoint, tmp_path, is_trainable=True), 0
    for row, at in rows:
        labels = torch.tensor([[-100] * at + row[at:]])
        total += model(input_ids=torch.tensor([row]), labels=labels).loss * (len(row) - at)
    total.backward()
    assert (loss.item(), count) == (pytest.approx(total.item(), rel=1e-4), 91)
    theirs = model.base_model.model.model.layers[0].self_attn
    expected = sum(getattr(theirs, f"{x}_proj").lora_A.default.weight.grad for x in "qkv")
    gradient = ours.trained["layers.0.qkv.adapter_down"].grad
    torch.testing.assert_close(gradient, expected, atol=1e-3, rtol=1e-3)


def test_it_learns_a_reply_that_the_engine_then_gives(tiny, convert, chats, tmp_path):
    checkpoint, out = convert(tiny()), tmp_path / "adapter"
    arguments = ["finetune", checkpoint, "--method", "qlora", "--data", chats, "-o", out, "--json"]
    result = CliRunner().invoke(main, [*map(str, arguments), "--learning-rate", "0.01"])
    figures = json.loads(result.stdout)
    assert figures["loss_after"] < figures["loss_before"] / 3
    asked = [{"role": "user", "content": "Is 5 odd?"}]
    with LLM(checkpoint, adapter=out, threads=1) as llm:
        [reply] = llm.chat(asked, SamplingParams(temperature=0, max_tokens=9))
    assert (reply.text, reply.finish_reason) == ("[ok]", "stop")


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3-multimodal", "gpt2"])
def test_peft_loads_it_and_agrees(tiny, convert, chats, tmp_path, monkeypatch, family):
    # transformers cannot load a packed GPT-2.
    checkpoint = tiny(family) if family == "gpt2" else convert(tiny(family), SMOOTHED_INT8)
    out = tmp_path / "adapter"
    finetune(checkpoint, method="qlora", data=chats, out=out, steps=4, learning_rate=0.01)
    with torch.no_grad():
        expected = load_with_peft(checkpoint, out)(input_ids=torch.tensor([TOKENS])).logits[0]
    change = (expected - logits(checkpoint)).norm()
    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    assert (served_logits(checkpoint, out) - expected).norm() < 0.01 * change
    assert (served_logits(tiny(family), out) - expected).norm() < 0.15 * change  # unscaled again


@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_a_mixture_learns_beside_its_routed_experts(tiny, convert, chats, tmp_path, family):
    options = {"method": "qlora", "data": chats, "steps": 4, "learning_rate": 0.01}
    result = finetune(convert(tiny(family), "rtn"), out=tmp_path / "adapter", **options)
    assert result.loss_after < 0.9 * result.loss_before
    adapted = "".join(tensors(result.out))
    assert ".experts." not in adapted
    assert ("shared_experts" in adapted) == (family == "glm4_moe")
    with torch.no_grad():
        expected = load_with_peft(tiny(family), result.out)(torch.tensor([TOKENS])).logits[0]
    change = (expected - logits(tiny(family))).norm()
    assert (served_logits(tiny(family), result.out) - expected).norm() < 0.01 * change


def test_it_is_refused_on_another_model_of_the_same_shape(tiny, chats, tmp_path):
    finetune(tiny(), method="qlora", data=chats, out=tmp_path / "adapter", steps=1)
    side = json.loads((path := tmp_path / "adapter" / "quantkit.json").read_text())
    path.write_text(json.dumps(side | {"embedding_sample": side["embedding_sample"][::-1]}))
    with pytest.raises(QuantkitError, match="another model"):
        open_model(tiny(), adapter=tmp_path / "adapter")


@pytest.mark.parametrize("recipe", ["smoothquant", Recipe(scheme={"bits": 4}, kv_cache="fp8")])
def test_it_learns_in_bf16_through_rounded_activations(
    tiny, convert, chats, tmp_path, monkeypatch, recipe
):
    monkeypatch.setattr(loop, "has_bf16", lambda device: True)
    checkpoint = convert(tiny("gemma3"), recipe)
    result = finetune(checkpoint, method="qlora", data=chats, out=tmp_path / "adapter", steps=6)
    assert result.loss_after < 0.9 * result.loss_before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "Give --data"),
        ({"base": "other"}, "--base is used only with --method qat"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"seq_len": 4}, "Raise --seq-len"),
    ],
)
def test_mistakes_leave_nothing_behind(tiny, chats, tmp_path, options, message):
    with pytest.raises(QuantkitError, match=message):
        finetune(tiny(), **{"method": "qlora", "data": chats, "out": tmp_path / "out"} | options)
    assert not list(tmp_path.glob("out*"))
