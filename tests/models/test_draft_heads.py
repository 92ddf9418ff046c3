import json

import pytest
import torch
from heads import SHAPES, save_untrained
from safetensors.torch import load_file, save_file
from tiny import FAMILIES, load_in_transformers, random_tokens, save_tiny, transformers_logits
from torch.nn import functional

from quantkit import QuantkitError, quantize
from quantkit.kernels.cpu import library
from quantkit.kernels.select import open_backend
from quantkit.models.draft import holds_heads, open_heads, with_draft_vocabulary
from quantkit.models.model import Model
from quantkit.models.ops import Chunk

TOKENS = random_tokens(40)
FEATURES = torch.randn(40, 64, generator=torch.Generator().manual_seed(1))


def served(model, features=None, pieces=(40,)):
    backend, results, start = open_backend(model), [], 0
    backend.allocate(3)
    for size in pieces:
        part = slice(start, start + size)
        chunks = [Chunk(TOKENS[part], start, [2, 0, 1], size)]
        hidden = backend.forward(chunks, None if features is None else features[part])
        results.append(backend.logits(hidden).clone())
        start += size
    return torch.cat(results)


def assert_near(actual, expected):
    """As near as 8-bit weights and activations allow."""
    assert (actual - expected).norm() < 0.04 * expected.norm()


@torch.no_grad()
def as_documented(target, folder, head):
    """The formulas of docs/draft-heads.md, on transformers' embedding and head."""
    model = load_in_transformers(target)
    stored = load_file(folder / "draft.safetensors")
    own = {name.removeprefix(f"heads.{head}."): each.float() for name, each in stored.items()}

    def linear(name, x):
        return functional.linear(x, own[f"{name}.weight"], own.get(f"{name}.bias"))

    def norm(name, x):
        if f"{name}.bias" in own:
            return functional.layer_norm(x, [64], own[f"{name}.weight"], own[f"{name}.bias"])
        return functional.rms_norm(x, x.shape[-1:], own[f"{name}.weight"], 1e-6)

    def turn(x):
        angles = torch.arange(40)[:, None] * 10_000 ** (-torch.arange(8) / 8)
        turned = torch.complex(x[..., :8], x[..., 8:16]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, x[..., 16:]], -1)

    embedded = model.get_input_embeddings()(torch.tensor(TOKENS))
    pair = torch.cat([norm("intake.norm", embedded), norm("intake.norm", FEATURES)], 1)
    x = linear("intake", pair)
    if "attention.in.weight" in own:
        q, k, v = linear("attention.in", pair).view(40, 3, 2, 32).permute(1, 2, 0, 3)
        q, k = norm("attention.q_norm", q), norm("attention.k_norm", k)
        seen = torch.ones(40, 40).tril().triu(-23).bool()
        mixed = functional.scaled_dot_product_attention(turn(q), turn(k), v, seen)
        x += linear("attention.out", mixed.transpose(0, 1).flatten(1))
    gate, up = linear("mlp.in", norm("mlp.norm", x)).chunk(2, -1)
    x += linear("mlp.out", functional.silu(gate) * up)
    return model.lm_head(norm("norm", x))[:, stored["shortlist"]]


@pytest.mark.slow
@pytest.mark.parametrize("method", SHAPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_back_end_runs_the_heads_of_every_family(tiny, tmp_path, family, method, monkeypatch):
    heads = open_heads(save_untrained(tmp_path, tiny(family), method), Model(tiny(family)))
    assert (heads.method, len(heads.models)) == (method, SHAPES[method].heads)
    expected = as_documented(tiny(family), tmp_path, len(heads.models) - 1)
    for build in [*library.available(), "reference"]:
        monkeypatch.setenv("QUANTKIT_KERNELS", build)
        assert_near(served(heads.models[-1], FEATURES, [17, 1, 22]), expected)


@pytest.mark.parametrize("variant", ["llama", "llama-mha-tied", "gpt2"])
def test_a_shortlisted_model_gives_the_logits_of_its_tokens(tiny, variant):
    tokens = torch.tensor([2, 5, 6, 100, 271])
    expected = transformers_logits(tiny(variant), TOKENS)[:, tokens]
    assert_near(served(with_draft_vocabulary(Model(tiny(variant)), tokens)), expected)


def test_heads_fit_every_checkpoint_of_their_model(tiny, tmp_path):
    folder = save_untrained(tmp_path / "heads", tiny(), "eagle")
    expected = served(open_heads(folder, Model(tiny())).models[0], FEATURES)
    small = quantize(tiny(), "rtn", out=tmp_path / "rtn").out
    for target in (small, save_tiny(tmp_path / "half", dtype=torch.float16)):
        assert_near(served(open_heads(folder, Model(target)).models[0], FEATURES), expected)
    assert holds_heads(folder)
    assert not holds_heads(small)


def test_heads_for_another_model_are_refused(tiny, tmp_path):
    folder = save_untrained(tmp_path / "heads", tiny(), "medusa")
    retrained = save_tiny(tmp_path / "new", edit=lambda m: m.model.embed_tokens.weight.add_(0.001))
    for target in (retrained, tiny("mistral"), save_tiny(tmp_path / "wide", hidden_size=128)):
        with pytest.raises(QuantkitError, match=f"are for {tiny().name}, and .* is another model"):
            open_heads(folder, Model(target))


def _configure(**changes):
    def damage(folder):
        path = folder / "draft.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return damage


def _store(name, tensor):
    def damage(folder):
        path = folder / "draft.safetensors"
        save_file({k: v.clone() for k, v in load_file(path).items()} | {name: tensor}, path)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_configure(format_version=2), "format_version 2.*Upgrade"),
        (_configure(method="hydra"), "does not describe"),
        (_configure(window="long"), "does not describe"),
        (_configure(rotary_dim=64), "does not describe"),
        (_configure(model=None), "does not describe"),
        (_configure(inner=96), r"no heads.0.mlp.in.weight of the shape \[192, 64\]"),
        (_store("shortlist", torch.tensor([3, 272])), "draft vocabulary"),
        (_store("shortlist", torch.tensor([4, 3])), "draft vocabulary"),
        (_store("heads.0.norm.weight", torch.full([64], torch.nan)), "NaN"),
        (lambda folder: (folder / "draft.safetensors").unlink(), "no draft.safetensors"),
        (lambda folder: (folder / "draft.safetensors").write_bytes(b"12"), "truncated"),
        (lambda folder: (folder / "draft.json").unlink(), "Cannot read"),
    ],
)
def test_damaged_heads_are_refused_with_the_cause(tiny, tmp_path, damage, message):
    damage(save_untrained(tmp_path, tiny(), "eagle"))
    with pytest.raises(QuantkitError, match=message):
        open_heads(tmp_path, Model(tiny()))
