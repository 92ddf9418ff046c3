"""The mappings that a recipe is made of, and how they report a mistake."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError


def suggest(word: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = get_close_matches(str(word).lower(), known, 1, 0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The choices are: {', '.join(known) or 'none'}."


def mistake(text: str, at: str | int | None = None) -> PydanticCustomError:
    """For validators to raise. `at` is the key or index at fault, within what they check."""
    return PydanticCustomError("recipe", "{text}", {"text": text, "at": at})


def unquoted(given: Any) -> Any:
    return int(given) if isinstance(given, str) and given.isdecimal() else given


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise mistake(
                    f"There is no key {key!r}. {suggest(key, cls.model_fields)}", str(key)
                )
        return given
