"""Packaging's lists agree with each other. `make test-wheel` tries the wheel itself."""

import re
import runpy
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from quantkit.kernels.cpu import library

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
SOURCES = "benchmarks", "calibration", "docs", "kernels", "quantkit", "runtime"


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def mentions(pattern):
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*")]
    return {
        (str(path.relative_to(ROOT)), found)
        for path in [ROOT / "README.md", *files]
        if path.suffix in (".py", ".md", ".html")
        for found in re.findall(pattern, path.read_text(encoding="utf-8"))
    }


def test_the_test_extra_has_all_the_others_and_they_have_no_test_tools():
    tools = {"pytest", "mypy", "ruff", "playwright", "hypothesis", "schemathesis", "import-linter"}
    for name, requirements in EXTRAS.items():
        assert set(requirements) <= set(EXTRAS["test"]), name
        assert bool(names(requirements) & tools) == (name == "test")


def test_every_requirement_has_a_version_in_the_constraints():
    lines = [line.partition("#")[0] for line in (ROOT / "constraints.txt").read_text().splitlines()]
    assert names(PROJECT["dependencies"] + EXTRAS["test"]) <= names(filter(None, lines))


def test_docs_and_messages_name_only_extras_that_exist():
    found = mentions(r"""(?:WITH=|["']\.\[|\.whl\[|not_installed\("[^"]+", ")([a-z][a-z,-]*)""")
    assert found
    assert not [(file, x) for file, x in found if not set(x.split(",")) <= set(EXTRAS)]


def test_nothing_sends_users_to_the_quantkit_on_pypi():
    assert not mentions(r"""(?:pipx? install|uv add)(?: +-\S+)* +["']?quantkit(?![\w/-])""")
    assert not mentions(r"quantkit\[")


def test_cmake_the_loader_and_the_wheel_check_know_the_same_builds():
    compiled = re.findall(r"add_build\((\w+)", (ROOT / "kernels/cpu/CMakeLists.txt").read_text())
    checked = runpy.run_path(str(ROOT / ".ci/check_wheel.py"))["BUILDS"]
    assert set(compiled) == set(library.BUILDS) == {"portable"}.union(*checked.values())
    assert all((ROOT / f"kernels/cpu/isa/{build}.h").exists() for build in compiled)


def test_the_image_gets_what_the_symlinks_of_the_package_point_to():
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    linked = {path.name for path in (ROOT / "quantkit").iterdir() if (ROOT / path.name).is_dir()}
    assert linked - {"__pycache__"} < set(sent)
