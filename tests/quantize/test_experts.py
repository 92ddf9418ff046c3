"""Quantizing mixtures of experts: their statistics, their schemes and their report."""

import weakref

import pytest
import torch
from checkpoints import INT4, config, rewrite, tensors
from tiny import MIXTURES, load_in_transformers, random_tokens, save_tiny

from quantkit import quantize
from quantkit.calibration.activations import batch_rows
from quantkit.calibration.runner import Runner
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.evaluation.quality import held_out_windows
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.model import Model
from quantkit.models.ops import Chunk, feed_forward, pack
from quantkit.models.tokenizer import Tokenizer
from quantkit.pipeline.plan import make_plan
from quantkit.recipe import RecipeSettings

CPU = torch.device("cpu")


@torch.no_grad()
def routed_in_transformers(model, rows):
    """For each layer, the experts' inputs, the chosen experts and their weights."""
    layers = [layer for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    seen = [[] for _ in layers]
    for layer, calls in zip(layers, seen, strict=True):
        layer.mlp.experts.register_forward_pre_hook(lambda _, args, to=calls: to.append(args))
    for row in rows:
        model(torch.tensor([row]))
    return [[torch.cat(parts) for parts in zip(*calls, strict=True)] for calls in seen]


def reference_logits(folder, tokens):
    model = Model(folder)
    ops = ReferenceOps(model.load(*model.spec.parts))
    return model.spec.head.forward(ops, model.spec.forward(ops, pack([Chunk(tokens)])))


def kl(original, checkpoint, words):
    """On a sentence of the calibration text's words."""
    tokens = Tokenizer(original).encode(" ".join(reversed(words.split())))
    p, q = (reference_logits(each, tokens).log_softmax(-1) for each in (original, checkpoint))
    return (p.exp() * (p - q)).sum(-1).mean()


def schemes(folder, **recipe):
    """Those of each layer's experts."""
    model = Model(folder)
    plan = make_plan(model, RecipeSettings(name="test", **recipe))
    return [
        {plan.scheme(site) for expert in block.routed for site in expert.sites}
        for block in model.spec.experts
    ]


@pytest.mark.parametrize("level", [StatsLevel.HESSIAN, StatsLevel.FLOAT_OUTPUTS])
def test_an_expert_sees_the_tokens_that_transformers_routes_to_it(tiny, tmp_path, level):
    rows, model = (
        [random_tokens(n, n) for n in (500, 7, 450, 480, 400, 490)],
        Model(tiny("mixtral")),
    )
    theirs = load_in_transformers(tiny("mixtral"))
    layers = zip(theirs.model.layers, routed_in_transformers(theirs, rows), strict=True)
    runner = Runner(model.spec, batch_rows(rows, 600, CPU), level, tmp_path, CPU)
    runner.start(model.load(model.spec.embedding))
    for sublayer in model.spec.sublayers:
        weights = model.load(sublayer)
        found = {s.name: runner.observe(s, weights, weights) for s in sublayer.block.calibrated}
        assert runner.advance(weights, weights) < 1e-5
        if not sublayer.experts:
            continue
        layer, (x, chosen, shares) = next(layers)
        for index, expert in enumerate(sublayer.experts.routed):
            tokens, places = torch.where(chosen == index)
            first, last = found[expert.gate_up.name], found[expert.down.name]
            weighted = x[tokens] * shares[tokens, places, None]
            assert first.total == last.total == len(tokens)
            torch.testing.assert_close(first.hessian(), weighted.T @ weighted, atol=0.01, rtol=1e-3)
            if level == StatsLevel.FLOAT_OUTPUTS:  # with nothing quantized, it aims where it is
                aim = layer.mlp.experts.down_proj[index] @ last.hessian()
                assert (last.cross - aim).norm() < 1e-4 * aim.norm()
    assert not list(tmp_path.glob("expert*"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", MIXTURES)
def test_int4_loses_less_than_plain_rounding(tiny, convert, text, variant):
    source, words = tiny(variant), text.read_text()[:400]
    ours, plain = convert(source, seq_len=256), convert(source, "rtn")
    assert kl(source, ours, words) < 0.6 * kl(source, plain, words)


@pytest.mark.parametrize("recipe", ["int4", "gptq", "smoothquant-static"])
def test_an_expert_that_saw_no_token_is_quantized_on_its_layer(convert, text, tmp_path, recipe):
    def shun(model):
        model.model.layers[1].mlp.gate.e_score_correction_bias[4] = -100

    source = save_tiny(tmp_path / "source", "glm4_moe", edit=shun)
    rows = [Tokenizer(source).encode(text.read_text()[:200])]
    theirs = load_in_transformers(source)
    x = routed_in_transformers(theirs, rows)[-1][0]
    x = x / theirs.model.layers[1].post_attention_layernorm.weight.detach()

    def output(folder):
        sublayer = (model := Model(folder)).spec.sublayers[-1]
        weights = model.load(sublayer)
        normed = x * weights.tensors[f"{sublayer.norm.name}.weight"]
        return feed_forward(ReferenceOps(weights), sublayer.experts.routed[4], normed)

    ours, plain = (output(convert(source, each)).dist(output(source)) for each in (recipe, "rtn"))
    assert 0 < ours < 0.7 * plain


def test_few_statistics_are_alive_however_many_experts_there_are(convert, tmp_path, monkeypatch):
    alive, counts, make = weakref.WeakSet(), [], Statistics.__init__

    def counted(self, *args):
        make(self, *args)
        alive.add(self)
        counts.append(len(alive))

    monkeypatch.setattr(Statistics, "__init__", counted)
    convert(save_tiny(tmp_path / "wide", "mixtral", num_local_experts=24, num_hidden_layers=1))
    assert len(counts) > 48
    assert max(counts) <= 4


@pytest.mark.parametrize("recipe", ["gptq", "int4", "mixed"])
def test_few_experts_are_in_float32_at_a_time(convert, tmp_path, monkeypatch, recipe):
    alive, counts, widen = weakref.WeakSet(), [], torch.Tensor.float

    def counted(tensor):
        wide = widen(tensor)
        if tensor.dtype == torch.bfloat16 and sorted(tensor.shape) == [64, 96]:
            alive.add(wide.untyped_storage())
            counts.append(len(alive))
        return wide

    sizes = {"num_local_experts": 24, "num_hidden_layers": 1, "intermediate_size": 96}
    source = save_tiny(tmp_path / "wide", "mixtral", torch.bfloat16, **sizes)
    monkeypatch.setattr(torch.Tensor, "float", counted)
    convert(source, recipe)
    assert len(counts) >= 72
    assert max(counts) <= 9


def test_a_float32_router_keeps_its_precision_when_scales_are_folded(convert, tmp_path):
    source = save_tiny(tmp_path / "source", "minimax_m2", torch.bfloat16)
    name = "model.layers.0.block_sparse_moe.gate.weight"
    rewrite(source, lambda stored: stored.update({name: stored[name].float() * 1.001}))
    factors = tensors(convert(source, "awq"))[name] / tensors(source)[name]
    assert (factors != 1).any()
    torch.testing.assert_close(factors, factors[:1].expand_as(factors))


def test_routers_stay_in_float_and_experts_have_no_zero_points(tiny, convert):
    out = convert(tiny("granitemoe"), "rtn")
    stored, router = tensors(out), "model.layers.0.block_sparse_moe.router.layer"
    assert torch.equal(stored[f"{router}.weight"], tensors(tiny("granitemoe"))[f"{router}.weight"])
    assert router in config(out)["quantization_config"]["ignore"]
    assert "model.layers.0.block_sparse_moe.experts.5.up_proj.weight_packed" in stored
    assert not [name for name in stored if "put_linear" in name]
    assert {"self_attn" in name for name in stored if "zero_point" in name} == {True}


def test_a_recipe_takes_a_layers_experts_as_one(tiny, caplog):
    source = tiny("qwen3_moe")
    assert schemes(source, scheme=INT4, ignore=["re:.*mlp.gate$", "0.mlp.experts.2"])[0] == {None}
    assert "only part of layers.0.experts" in caplog.text
    override = {"sites": ["layers.1.experts"], "scheme": INT4}
    first, second = schemes(source, scheme=INT4, overrides=[override])
    assert [[each.symmetric for each in layer] for layer in (first, second)] == [[True], [False]]


def test_mixed_precision_raises_a_layers_experts_together(tiny, convert):
    model = Model(convert(tiny("mixtral"), "mixed", bits=6.4))
    bits = [
        {model.scheme(p).bits for mlp in block.routed for s in mlp.sites for p in s.projections}
        for block in model.spec.experts
    ]
    assert bits in ([{4}, {8}], [{8}, {4}])


@pytest.mark.slow
def test_the_report_counts_what_transformers_does(tiny, text, tmp_path):
    source, options = tiny("qwen3_moe"), {"data": text, "samples": 8, "seq_len": 64}
    result = quantize(source, "int4-sym", out=tmp_path / "out", **options)
    rows = [window.tokens[:-1] for window in held_out_windows(Tokenizer(source), 512)]
    before, after = (
        torch.cat([each[1] for each in routed_in_transformers(load_in_transformers(name), rows)])
        for name in (source, result.out)
    )
    moved = [len(set(a) - set(b)) for a, b in zip(before.tolist(), after.tolist(), strict=True)]
    assert result.routing_changed == pytest.approx(sum(moved) / before.numel(), rel=0.02)
    assert 0 < result.fewest_expert_tokens < result.calibration_tokens * 3 / 6
    card = (result.out / "README.md").read_text()
    assert f"{result.routing_changed:.1%}" in card
    assert f"an expert saw | | {result.fewest_expert_tokens} |" in card
