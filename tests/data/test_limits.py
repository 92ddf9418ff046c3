"""JSON and YAML that Python's parsers answer with a traceback, or with no end."""

import pytest

from quantkit import QuantkitError, Recipe
from quantkit.evaluation.baseline import read_baseline
from quantkit.formats.json_text import parse_json

BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)
)
RECIPES = {
    "deep": ("ignore: " + "[" * 2000 + "]" * 2000, "nests over"),
    "less deep": ("ignore: " + "[" * 200 + "]" * 200, "nests over"),
    "aliases": (BOMB + "ignore: *a12", "aliases"),
    "merges": (MERGES, "aliases"),
    "itself": ("ignore: &a [*a]", "aliases"),
    "number": ("name: a\nmean_bits: " + "9" * 4301, "line 2: A number has over"),
    "hex": ("mean_bits: 0x" + "f" * 4301, "A number has over"),
    "quoted": (f"format_version: '{'9' * 4301}'", "A number has over"),
}


@pytest.mark.parametrize(("content", "message"), RECIPES.values(), ids=RECIPES)
def test_a_recipe_past_a_limit_is_refused(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(QuantkitError, match=message):
        Recipe.load(tmp_path / "a.yaml")


def test_json_is_read_up_to_its_limits():
    assert str(parse_json("[" * 100 + "]" * 100)) == "[" * 100 + "]" * 100
    assert parse_json(b"9" * 4300) == 10**4300 - 1
    for levels in (101, 2000):
        with pytest.raises(ValueError, match="nest over 100 deep"):
            parse_json("[" * levels + "]" * levels)
    with pytest.raises(ValueError, match="a number has over 4,300 digits"):
        parse_json("9" * 4301)


@pytest.mark.parametrize("value", ["[" * 2000 + "]" * 2000, "9" * 4301], ids=["deep", "long"])
def test_a_baseline_past_a_limit_is_refused(tmp_path, value):
    (tmp_path / "a.json").write_text(f'{{"format_version": {value}}}')
    with pytest.raises(QuantkitError, match=r"over (100 deep|4,300 digits)"):
        read_baseline(tmp_path / "a.json")
