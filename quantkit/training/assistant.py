"""The other ranks of `finetune --pp`. Each makes its own stage of what rank 0 trains."""

import json
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from quantkit.calibration.self_written import follow_writing
from quantkit.data.examples import Example
from quantkit.distributed.group import ProcessGroup, Task, open_group
from quantkit.formats.workspace import Workspace
from quantkit.training.distillation import Student, Teacher
from quantkit.training.job import find_workspace, fit, measure
from quantkit.training.qlora import Adapters
from quantkit.training.stages import Learner


def _with_learner(task: Callable[..., object]) -> Task:
    """The task, given this rank's stage of the learner, and examples that are tuples again."""

    @wraps(task)
    def run(
        group: ProcessGroup, workspace: Workspace, making: dict[str, Any], **given: Any
    ) -> None:
        distilling = "base" in making
        for key in given.keys() & {"examples", "held_out"}:
            given[key] = [tuple(e) if distilling else Example(*map(tuple, e)) for e in given[key]]
        learner: Learner[Any]
        if distilling:
            teacher = Teacher(making["base"], given["held_out"], group.device, group)
            learner = Student(making["model"], teacher, group.device, group)
        else:
            learner = Adapters(**making, device=group.device, group=group)
        task(group, workspace, learner, **given)

    return run


def assist(size: int, device: str, threads: int | None) -> Any:
    """It returns rank 0's result, as JSON data."""
    with open_group(size, device, threads) as group:
        return group.obey(
            [follow_writing, find_workspace, _with_learner(fit), _with_learner(measure)]
        )


if __name__ == "__main__":
    assist(*json.loads(sys.argv[1]))
