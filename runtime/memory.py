"""Sizes of memory, as people write them."""

import re

from quantkit.errors import QuantkitError


def parse_size(size: int | str) -> int:
    """Bytes, from a count of them or a text such as 64MB (decimal) or 2GiB (binary)."""
    match = re.fullmatch(
        r"(\d{1,20}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", str(size).strip().lower()
    )
    if not match:
        raise QuantkitError(f"{size!r} is not a size. Write it as 64MB, 1.5GB or 2GiB.")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return round(float(match[1]) * (1 << 10 * power if match[3] else 1000**power))
