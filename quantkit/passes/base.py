"""What every pass is: its settings in a recipe, and what it does to one site."""

from abc import abstractmethod
from enum import IntEnum
from typing import ClassVar

from quantkit.calibration.statistics import StatsLevel
from quantkit.passes.problem import Problem
from quantkit.passes.settings import Settings


class Stage(IntEnum):
    """Each builds on those before it, and a recipe has at most one pass of each."""

    PRUNE = 0
    COMPENSATE = 1
    SCALE = 2
    CLIP = 3
    ROUND = 4


class Pass(Settings):
    name: ClassVar[str]
    stage: ClassVar[Stage]
    stats_level: ClassVar[StatsLevel]

    @abstractmethod
    def apply(self, problem: Problem) -> None:
        """Only passes of the stages PRUNE and SCALE are given sites that stay in float."""
