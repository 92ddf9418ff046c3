import re
from pathlib import Path

import pytest

from quantkit import QuantkitError, Recipe

ROOT = Path(__file__).parents[2]
BUILT_IN = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))
GOOD = """\
format_version: 1
scheme:
  bits: 4
  symmetric: false
overrides:
  - sites: down
    scheme:
      bits: 8
passes:
  - clip
  - gptq:
      damping: 0.05
"""


def load(tmp_path, content):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Recipe.load(path)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_recipe_prints_as_a_file_that_reads_back(tmp_path, name):
    recipe = Recipe.load(name)
    assert recipe.name == name
    assert load(tmp_path, str(recipe)) == recipe


def test_keywords_are_the_keys_of_a_file(tmp_path):
    assert load(tmp_path, GOOD) == Recipe(
        name="mine",
        scheme={"bits": 4, "symmetric": False},
        overrides=[{"sites": ["down"], "scheme": {"bits": 8}}],
        passes=["clip", {"gptq": {"damping": 0.05}}],
    )
    with pytest.raises(QuantkitError, match="Did you mean 'passes'"):
        Recipe(pases=["rtn"])


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("passes", "pases", "line 9: There is no key 'pases'. Did you mean 'passes'?"),
        ("symmetric", "symetric", "line 4: There is no key 'symetric'. Did you mean 'symmetric'?"),
        ("bits: 8", "Bits: 8", "line 8: There is no key 'Bits'. Did you mean 'bits'?"),
        ("damping", "dampening", "line 12: There is no key 'dampening'. Did you mean 'damping'?"),
        ("- clip", "- clipp", "line 10: There is no pass 'clipp'. Did you mean 'clip'?"),
        ("0.05", "-1", "line 12: The value of damping is -1, but should be greater than or equal"),
        ("damping: 0.05", "act_order: group", "line 12: The value of act_order is 'group', but"),
        ("0.05", ".nan", "line 12: The value of damping is nan"),
        ("bits: 4", "bits: 7", "line 3: The value of bits is 7, but should be 2, 3, 4, 5, 6 or 8"),
        ("bits: 4", "type: int", "line 2: The key 'bits' is missing"),
        ("symmetric: false", "group_size: 48", "line 4: The group size 48 is not one"),
        ("symmetric: false", "activations: dynamic", "line 3: FP8 and quantized activations need"),
        ("symmetric: false", "bits: 8", "line 4: This is not YAML: the key 'bits' appears twice"),
        ("  bits: 4", "\tbits: 4", "line 3: This is not YAML"),
        ("- clip", "- rtn", "line 11: gptq cannot follow rtn"),
        ("      damping", "    damping", "line 11: A pass is a name, or a name with its settings"),
        ("version: 1", "version: 2\nnovelty: 1", "line 1: This quantkit reads format_version 1"),
    ],
)
def test_a_mistake_gets_its_line_and_the_nearest_key(tmp_path, right, wrong, message):
    with pytest.raises(QuantkitError, match=re.escape(f"mine.yaml, {message}")):
        load(tmp_path, GOOD.replace(right, wrong))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "changes nothing"),
        ("- gptq", "should be a mapping"),
        ("passes: [gptq]", "gptq needs a scheme"),
        ("scheme: {bits: 4}\npasses: [awq, clip]", "awq has clipped already"),
        ("scheme: {bits: 8, type: float}\nmean_bits: 5", "weight-only integers"),
        (b"\x00\x01\x80", "not plain text|not YAML"),
    ],
)
def test_a_file_that_is_no_recipe_is_refused(tmp_path, content, message):
    with pytest.raises(QuantkitError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    saved = ("# café\n" + GOOD).replace("\n", "\r\n").encode(encoding)
    assert load(tmp_path, saved) == load(tmp_path, GOOD)


def test_quoted_numbers_and_pasted_spaces_read_the_same(tmp_path):
    pasted = re.sub(r": ([\d.]+)", ':\N{NO-BREAK SPACE}"\\1"', GOOD)
    assert load(tmp_path, pasted) == load(tmp_path, GOOD)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(QuantkitError, match="Did you mean 'gptq'"):
        Recipe.load("gtpq")


def test_the_recipes_in_the_docs_load(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        load(tmp_path, example)
