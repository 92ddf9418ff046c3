"""A model's licence: its files, and what the metadata of its card says."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import yaml

from quantkit.formats.paths import hub_origin
from quantkit.phrases import first_line

_log = logging.getLogger(__name__)
CARD = "README.md"
# In lower case only whole names count, since a `license_key.txt` is no licence.
LICENCE_FILES = (
    *("*LICEN[CS]E*", "LICENSES/*", "COPYING*", "*NOTICE*"),
    *("*USE_POLICY*", "ACCEPTABLE_USE*", "*TERMS_OF_USE*"),
    *(
        name + ending
        for name in ("[Ll]icen[cs]e", "*[Nn]otice", "[Uu]se_[Pp]olicy")
        for ending in ("", ".md", ".txt", ".pdf")
    ),
)
_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(\n|$)", re.DOTALL)
_MOST_CHARACTERS = 1 << 20

Licence = dict[str, str | list[str]]


def _card_metadata(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            match = _FRONT_MATTER.match(file.read(_MOST_CHARACTERS))
        metadata = match and yaml.load(match[1], yaml.BaseLoader)  # every value stays text
    except (OSError, RecursionError, yaml.YAMLError) as error:
        _log.warning(
            f"Cannot read the metadata of {path} ({first_line(error)}), so any licence that it "
            "states is not carried over. Mend that file."
        )
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _is_stated(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(isinstance(x, str) and x not in ("", "null", "~") for x in names)


def read_licence(folder: Path) -> Licence:
    """By the keys of the Hub's cards. A link into a repository there is made a whole URL."""
    metadata = _card_metadata(folder / CARD)
    licence = {key: metadata[key] for key in _KEYS if _is_stated(metadata.get(key))}
    link, origin = licence.get("license_link"), hub_origin(folder)
    if origin and isinstance(link, str) and "//" not in link:
        licence["license_link"] = urljoin(
            "https://huggingface.co/{}/blob/{}/".format(*origin), link
        )
    return licence


def licence_files(folder: Path) -> list[str]:
    found = {path for pattern in LICENCE_FILES for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in found)


def front_matter(metadata: Mapping[str, Any]) -> str:
    """The start of a card."""
    return f"---\n{yaml.safe_dump(dict(metadata), sort_keys=False, allow_unicode=True)}---\n"
