"""How long work reports to whoever is watching."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the units of it that are done, and their total."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who is not watching."""
