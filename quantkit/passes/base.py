"""What every pass is: its settings in a recipe, and what it does to one site."""

from abc import abstractmethod
from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from quantkit.calibration.statistics import Detail
from quantkit.passes.problem import Problem


def suggest(word: object, known: Iterable[str]) -> str:
    known = list(known)
    nearest = get_close_matches(str(word).lower(), known, 1, 0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are: {', '.join(known) or 'none'}."


def mistake(text: str, at: str | int | None = None) -> PydanticCustomError:
    """For validators to raise. `at` is the key or index at fault, within what they check."""
    return PydanticCustomError("recipe", "{text}", {"text": text, "at": at})


class Settings(BaseModel):
    """A mapping in a recipe."""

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


class Stage(IntEnum):
    """Each builds on those before it, and a recipe has at most one pass of each."""

    PRUNE = 0
    AIM = 1
    SCALE = 2
    CLIP = 3
    ROUND = 4


class Pass(Settings):
    name: ClassVar[str]
    stage: ClassVar[Stage]
    detail: ClassVar[Detail]

    @abstractmethod
    def apply(self, problem: Problem) -> None:
        """Only passes of the stages PRUNE and SCALE are given sites that stay in float."""
