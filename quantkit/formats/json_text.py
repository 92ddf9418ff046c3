"""Parsing JSON that users wrote, within limits that the code after the parser can rely on."""

import json
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

MOST_DEEP = 100  # copying, printing and templates all walk a value by recursion


def depth(value: Any, most: int) -> int:
    """How deeply lists and dicts nest, counted no further than one past `most`."""
    level = [value]
    for count in range(most + 1):
        # Asking once for each type, and not for each value, makes a large vocabulary quick.
        kinds = {kind for kind in set(map(type, level)) if issubclass(kind, Mapping | list | tuple)}
        if not kinds:
            return count
        mappings = {kind for kind in kinds if issubclass(kind, Mapping)}
        nested = (v.values() if type(v) in mappings else v for v in level if type(v) in kinds)
        level = list(chain.from_iterable(nested))
    return most + 1


class Decoder(json.JSONDecoder):
    """Every fault is a ValueError whose text is fit for people."""

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        too_deep = ValueError(f"lists and objects nest over {MOST_DEEP} deep")
        try:
            value, end = super().raw_decode(s, idx)
        except RecursionError:
            raise too_deep from None
        except json.JSONDecodeError:
            raise
        except ValueError:  # from int(), whose advice is for programmers
            raise ValueError(f"a number has over {sys.get_int_max_str_digits():,} digits") from None
        brackets = s.count("[", idx, end) + s.count("{", idx, end)
        if brackets > MOST_DEEP and depth(value, MOST_DEEP) > MOST_DEEP:
            raise too_deep
        return value, end


def parse_json(content: str | bytes) -> Any:
    """`json.loads`, but a value that is too deep or a number that is too long is a ValueError."""
    return json.loads(content, cls=Decoder)
