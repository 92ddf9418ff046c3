"""Parsing JSON that users wrote, within limits that the code after the parser can rely on."""

import json
from collections.abc import Mapping
from typing import Any

MOST_DEEP = 100  # copying, printing and templates all walk a value by recursion
_MOST_DIGITS = 4300  # Python converts no more


def depth(value: Any, most: int) -> int:
    """How deeply lists and dicts nest, counted no further than one past `most`."""
    level, count = [value], 0
    while count <= most and (level := [v for v in level if isinstance(v, Mapping | list | tuple)]):
        level = [item for v in level for item in (v.values() if isinstance(v, Mapping) else v)]
        count += 1
    return count


def _integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"a number has over {_MOST_DIGITS:,} digits")
    return int(digits)


class Decoder(json.JSONDecoder):
    """Every fault is a ValueError whose text is fit for people."""

    def __init__(self, **options: Any) -> None:
        super().__init__(parse_int=_integer, **options)

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        too_deep = ValueError(f"lists and objects nest over {MOST_DEEP} deep")
        try:
            value, end = super().raw_decode(s, idx)
        except RecursionError:
            raise too_deep from None
        brackets = s.count("[", idx, end) + s.count("{", idx, end)
        if brackets > MOST_DEEP and depth(value, MOST_DEEP) > MOST_DEEP:
            raise too_deep
        return value, end


def parse_json(content: str | bytes) -> Any:
    """`json.loads`, but a value that is too deep or a number that is too long is a ValueError."""
    return json.loads(content, cls=Decoder)
