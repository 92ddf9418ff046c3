import json
import math
import shutil
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
import yaml
from matplotlib.image import imread
from tiny import byte_tokenizer, save_tiny, transformers_logits

import quantkit
from quantkit import QuantkitError, quantize
from quantkit.data.documents import read_documents
from quantkit.distributed.group import ProcessGroup
from quantkit.evaluation import scorer, stages, statistics
from quantkit.evaluation.card import CHART, write_card
from quantkit.evaluation.quality import evaluate_checkpoint, held_out_windows
from quantkit.evaluation.windows import cut_windows
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import silent


def evaluate(model, data, **options):
    return quantkit.evaluate(model, data, threads=1, **options)


def ids_of(path):
    return byte_tokenizer()(path.read_text()).input_ids


def log_probs(model, row):
    return transformers_logits(model, row)[:-1].log_softmax(-1)


def losses(model, row):
    return -log_probs(model, row).gather(1, torch.tensor(row[1:])[:, None])[:, 0]


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gemma3", "phi3-longrope"])
def test_perplexity_matches_transformers_on_the_whole_text(tiny, text, variant):
    ids = ids_of(text)
    expected = torch.cat([losses(tiny(variant), ids[i : i + 400]) for i in range(0, 1500, 400)])
    result = evaluate(tiny(variant), text, seq_len=400)
    assert (result.windows, result.tokens, result.kl) == (4, 1496, None)
    assert result.perplexity == pytest.approx(expected.mean().exp().item(), rel=1e-3)


def test_sliding_windows_longer_than_a_step_score_each_token_once(tmp_path, text):
    model, ids = save_tiny(tmp_path, max_position_embeddings=2048), ids_of(text)
    parts = [
        losses(model, ids[:1100]),
        losses(model, ids[300:1400])[-300:],
        losses(model, ids[600:])[-100:],
    ]
    result = evaluate(model, text, seq_len=1100, stride=300)
    assert result.tokens == 1499
    assert result.perplexity == pytest.approx(torch.cat(parts).mean().exp().item(), rel=1e-3)


def test_distance_from_the_base_matches_transformers_on_spaced_windows(tiny, noisy, text):
    rows = [ids_of(text)[i * 250 : i * 250 + 100] for i in range(6)]
    p, q = (torch.stack([log_probs(model, row) for row in rows]) for model in (tiny(), noisy))
    kl, same = (p.exp() * (p - q)).sum(-1), (p.argmax(-1) == q.argmax(-1)).float()
    base = torch.stack([losses(tiny(), row) for row in rows])
    result = evaluate(noisy, text, base=tiny(), seq_len=100, windows=6)

    def error(values):
        return values.mean(1).std().item() / math.sqrt(6)

    assert result.kl == pytest.approx(kl.mean().item(), rel=0.01)
    assert result.kl_stderr == pytest.approx(error(kl), rel=0.05)
    assert result.kl_p99 == pytest.approx(kl.quantile(0.99).item(), rel=0.02)
    assert result.top1 == pytest.approx(same.mean().item(), abs=0.005)
    assert result.top1_stderr == pytest.approx(error(same), rel=0.2)
    assert result.base_perplexity == pytest.approx(base.mean().exp().item(), rel=1e-3)
    assert result.base_perplexity_stderr == pytest.approx(
        result.base_perplexity * error(base), rel=0.02
    )


def test_standard_errors_are_the_spread_of_repeats_when_windows_differ():
    rng = np.random.default_rng(0)
    runs = [rng.lognormal(rng.normal(0, 0.4, (40, 1)), 1, (40, 200)) for _ in range(200)]
    for estimates in (
        [statistics.mean(run.sum(1), [200] * 40) for run in runs],
        [statistics.quantile(run, 0.99) for run in runs],
    ):
        values, errors = zip(*estimates, strict=True)
        assert np.mean(errors) == pytest.approx(np.std(values), rel=0.2)
    assert statistics.mean([3.0], [2]) == (1.5, None)


def test_the_kv_cache_type_is_what_sets_a_model_apart_from_itself(tiny, text):
    exact, rounded = (
        evaluate(tiny(), text, base=tiny(), windows=1, kv_cache=kind) for kind in ("float", "int8")
    )
    assert (exact.kl, exact.top1, exact.perplexity) == (0, 1, exact.base_perplexity)
    assert rounded.kl > 0
    assert rounded.base_perplexity == exact.perplexity


def test_texts_are_joined_and_each_chat_has_its_own_window(tiny, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"text": "one"}, {"text": "two"}, {"messages": chat}, {"messages": chat}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    tokenizer = Tokenizer(tiny())
    with cut_windows(read_documents(tmp_path), tokenizer, seq_len=64) as windows:
        texts = [tokenizer.decode(window.tokens) for window in windows]
    assert texts == ["one\n\ntwo", *["<|im_start|>user\nHi<|im_end|>\n"] * 2]


def test_memory_does_not_grow_with_the_text(tiny, text, tmp_path):
    def peak(copies):
        (tmp_path / "a.txt").write_text(text.read_text() * copies)
        tracemalloc.start()
        evaluate(tiny(), tmp_path / "a.txt", windows=2)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(400) < peak(30) + 1_000_000  # these ids take 2.4 MB as an array


def test_several_models_share_one_run_of_the_base_and_never_meet(
    tiny, noisy, text, run, monkeypatch
):
    whole, real = [], scorer.open_backend

    def watch(model, *options):
        backend = real(model, *options)
        if len(model.spec.sublayers) > 1:
            assert not any(earlier() for earlier in whole)
            whole.append(weakref.ref(backend))
        return backend

    monkeypatch.setattr(scorer, "open_backend", watch)
    command = ("eval", noisy, tiny(), "--base", tiny(), "--data", text, "--seq-len", 64)
    output = json.loads(run(*command, "--json").stdout)
    first, second = output.pop("results")
    assert output == first
    assert len(whole) == 3
    assert first["kl"] > second["kl"] == 0
    (line,) = (line for line in run(*command).stdout.splitlines() if str(noisy) in line)
    assert f"{first['kl']:.5f} ± {first['kl_stderr']:.5f}" in line


def test_a_ruined_model_still_gives_valid_json(tmp_path, tiny, text, run):
    save_tiny(tmp_path, edit=lambda model: model.model.norm.weight.fill_(math.nan))
    output = run("eval", tmp_path, "--base", tiny(), "--data", text, "--json").stdout
    result = json.loads(output, parse_constant=pytest.fail)
    assert result["perplexity"] is result["kl"] is None
    assert result["base_perplexity"] > 1


def test_mistakes_show_before_any_weights_are_read(tiny, text, tmp_path):
    bare = shutil.copytree(
        tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    other = shutil.copytree(bare, tmp_path / "other")
    grown = byte_tokenizer()
    grown.add_tokens(["the"])
    grown.save_pretrained(other)
    (tmp_path / "one.txt").write_text("a")
    for data, options, message in [
        (text, {"seq_len": 513}, "at most 512 tokens"),
        (text, {"seq_len": 1}, "predicts none"),
        (text, {"seq_len": 64, "stride": 65}, "--stride is 65"),
        (text, {"windows": 0}, "--windows is 0"),
        (text, {"base": other}, "different tokenizers"),
        (text, {"base": tiny()}, "has no model.safetensors"),
        (tmp_path / "one.txt", {}, "too few tokens"),
        (tmp_path / "none.txt", {}, "no file or folder"),
    ]:
        with pytest.raises(QuantkitError, match=message):
            evaluate(bare, data, **options, progress=pytest.fail)


@pytest.mark.parametrize("variant", ["llama-mha-tied", "qwen3_moe"])
def test_a_large_checkpoint_gets_the_same_report_in_stages(tiny, tmp_path, monkeypatch, variant):
    whole = quantize(tiny(variant), "rtn", out=tmp_path / "out")
    monkeypatch.setattr(stages, "STAGE_BYTES", 1)
    assert len(stages.in_stages(Model(whole.out))) == 2
    report = evaluate_checkpoint(Model(tiny(variant)), whole.out, silent, ProcessGroup(threads=1))
    assert report.kl == pytest.approx(whole.kl, rel=1e-4)


def test_the_quality_report_matches_transformers_and_goes_on_the_card(tiny, noisy, tmp_path):
    rows = [window.tokens for window in held_out_windows(Tokenizer(noisy), 512)]
    p, q = (torch.cat([log_probs(model, row) for row in rows]) for model in (tiny(), noisy))
    report = evaluate_checkpoint(Model(tiny()), noisy, silent, ProcessGroup(threads=1))
    assert report.tokens == len(p)
    assert report.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.01)
    same = (p.argmax(-1) == q.argmax(-1)).float()
    assert report.top1 == pytest.approx(same.mean().item(), abs=0.005)

    errors = {"layers.0.attention": 0.1, "layers.0.mlp": 0.2}
    write_card(
        tmp_path,
        source=Model(tiny()).source,
        report=report,
        sizes=(4_000_000, 1_000_000),
        errors=errors,
        provenance={"seed": 7, "recipe": {"passes": ("a", "b")}},
    )
    card = (tmp_path / "README.md").read_text()
    assert "base_model" not in yaml.safe_load(card.split("---")[1])  # the Hub rejects a path there
    assert all(part in card for part in (f"{report.kl:.4f}", "1.0 MB (25%)", f"({CHART})"))
    assert yaml.safe_load(card.split("```yaml")[1].strip("`\n"))["recipe"] == {"passes": ["a", "b"]}
    assert imread(tmp_path / CHART).std() > 0
