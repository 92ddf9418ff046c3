"""`--size` and `--bits`."""

import itertools
import json
import random

import pytest
from checkpoints import config, divergence, kl, logits, reference_logits
from click.testing import CliRunner
from tiny import save_tiny

from quantkit import QuantkitError, Recipe
from quantkit.cli import main
from quantkit.formats.weight import Scheme
from quantkit.models.model import Model
from quantkit.pipeline.budget import Budget, Option, Unit
from quantkit.recipe import resolve

WIDTHS = (2, 3, 4, 5, 6, 8)


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def site_bits(folder):
    model = Model(folder)
    return {site.name: model.scheme(site.projections[0]).bits for site in model.spec.sites}


def head_scheme(folder):
    model = Model(folder)
    return model.scheme(model.spec.head.projection)


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_near_the_best_of_all(seed):
    rng = random.Random(seed)
    sizes = {"head": 40} | {f"site {i}": rng.randint(1, 4) for i in range(5)}
    noise = {name: size * 10 ** rng.uniform(-1, 1) for name, size in sizes.items()}
    options = {name: [Option(Scheme(x), x * size) for x in WIDTHS] for name, size in sizes.items()}
    units = [Unit(x, (), "head" if x == "head" else "dense", tuple(options[x])) for x in sizes]
    limit = rng.uniform(3, 6) * sum(sizes.values())

    def cost(widths):
        return sum(bits * size for bits, size in zip(widths, sizes.values(), strict=True))

    def loss(widths):
        return sum(x / (2**bits - 1) ** 2 for bits, x in zip(widths, noise.values(), strict=True))

    picks = Budget(tuple(units), None, None).choose(noise, limit - 2 * sum(sizes.values()))
    chosen = [WIDTHS[picks.get(name, 0)] for name in sizes]
    every = itertools.product(WIDTHS, repeat=len(sizes))
    assert cost(chosen) <= limit
    assert loss(chosen) <= 1.1 * min(loss(x) for x in every if cost(x) <= limit)


@pytest.mark.parametrize("variant", ["llama", "mixtral", "gemma4-per-layer"])
def test_it_fills_the_size_and_more_bytes_lose_less(convert, tiny, variant):
    source, losses = tiny(variant), []
    for share in (0.2, 0.26):
        size = int(share * weight_bytes(source))
        out = convert(source, "rtn", size=size)
        assert 0.93 * size < weight_bytes(out) <= size
        assert head_scheme(out)
        losses.append(kl(logits(source), reference_logits(out)))
    assert losses[1] < 0.5 * losses[0]


def test_bits_go_where_the_model_is_sensitive(convert, tmp_path):
    def quieten(model):
        model.model.layers[0].mlp.down_proj.weight *= 0.01

    bits = site_bits(convert(save_tiny(tmp_path / "source", edit=quieten), "rtn", bits=4.2))
    assert bits["layers.0.gate_up"] == bits["layers.0.down"] == 2
    assert min(bits["layers.1.gate_up"], bits["layers.1.down"]) >= 4


@pytest.mark.parametrize("bits", [2, 3, 6])
def test_a_whole_number_of_bits_is_given_to_every_site(convert, tiny, bits):
    out = convert(tiny(), "rtn", bits=bits, data=None)
    assert set(site_bits(out).values()) == {bits}
    assert not head_scheme(out)


def test_mixed_keeps_to_the_widths_that_every_server_takes(convert, tiny):
    out = convert(tiny(), Recipe(scheme={"bits": 4}, mean_bits=6))
    assert set(site_bits(out).values()) == {4, 8}
    assert divergence(tiny(), out) < divergence(tiny(), convert(tiny(), Recipe(scheme={"bits": 4})))


@pytest.mark.usefixtures("convert")
def test_the_report_says_what_a_recipe_chose(tiny, text, tmp_path):
    words = [
        "quantize",
        tiny(),
        "-r",
        "mixed",
        "--data",
        text,
        "--samples",
        2,
        "-o",
        tmp_path / "out",
    ]
    report = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False).stdout
    assert "qkv: " in report
    assert "int8" in report


def test_what_the_recipe_fixes_stays(convert, tiny):
    recipe = Recipe(
        scheme={"bits": 4},
        overrides={"sites": "layers.0.o", "scheme": {"bits": 3}},
        ignore=["lm_head", "embed_tokens"],
        widths=[5, 6],
        size=f"{weight_bytes(tiny())}B",
    )
    out = convert(tiny(), recipe)
    bits = site_bits(out)
    assert bits.pop("layers.0.o") == 3
    assert set(bits.values()) == {6}
    assert not head_scheme(out)


def test_the_general_path_spends_a_size_on_its_layers(convert, tiny, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers")
    size = weight_bytes(convert(tiny(), "rtn", bits=5))
    out = convert(tiny(), "rtn", size=size)
    assert weight_bytes(out) <= size
    assert len(config(out)["quantization_config"]["config_groups"]) > 1


def test_a_dry_run_shows_a_choice_that_fits(tiny):
    size = weight_bytes(tiny()) // 5
    words = ["quantize", str(tiny()), "--size", str(size), "--dry-run", "--json"]
    plan = json.loads(CliRunner().invoke(main, words, catch_exceptions=False).stdout)
    assert 0.93 * size < plan["output_bytes"] <= size
    assert sum(plan["widths"]["qkv"].values()) == 2
    assert plan["widths_are_provisional"]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("int4", {"size": "1kB"}, r"cannot fit in 1.0 kB.* take .* bytes\). Raise --size"),
        ("int4", {"size": "large"}, "'large' is not a size. Write it as"),
        ("int4", {"size": 0}, "greater than 0"),
        ("int4", {"size": "9" * 400}, "is not a size"),
        ("int4", {"size": "1GB", "bits": 4}, "Keep one"),
        ("int4", {"bits": 1.5}, "greater than or equal to 2"),
        ("nvfp4", {"size": "1GB"}, "only for a scheme of weight-only integers"),
    ],
)
def test_mistakes_are_named(convert, tiny, recipe, options, message):
    with pytest.raises(QuantkitError, match=message):
        convert(tiny(), recipe, **options)


def test_a_recipe_that_was_saved_from_whole_bits_takes_other_bits():
    saved = Recipe(**resolve("int4", None, None, 4).as_json())
    assert resolve(saved, None, None, 6).choices == [6]
    assert resolve(saved, None, None, None, "1GB").choices == [*WIDTHS]
