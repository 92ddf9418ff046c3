"""Sizes, lists and other libraries' errors, as messages give them to people."""

import re
from collections.abc import Iterable, Mapping, Sequence


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def name_some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def name_counts(counts: Mapping[str, int], unit: str) -> str:
    """The commonest first: a (3 rows), b (1 row)."""
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
    return name_some([f"{name} ({n:,} {unit}{'s' * (n != 1)})" for name, n in ranked], 12)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def by_kind(names: Iterable[str]) -> list[str]:
    """One entry for those that differ only in their numbers: model.layers.*.mlp.gate (24)."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(re.sub(r"\.\d+(?=\.|$)", ".*", name), []).append(name)
    return [f"{kind} ({len(each)})" if each[1:] else each[0] for kind, each in kinds.items()]


def describe_floats(floats: Mapping[str, str]) -> list[str]:
    """A line for each reason why modules stay in float."""
    return [
        f"{', '.join(by_kind(name for name in floats if floats[name] == reason))}: {reason}"
        for reason in dict.fromkeys(floats.values())
    ]


def not_installed(package: str, extra: str) -> str:
    """It names the clone, because the `quantkit` on PyPI is another project."""
    return f"{package} is not installed (in quantkit's clone, run: pip install '.[{extra}]')"
