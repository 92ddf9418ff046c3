"""Whether a run fits this machine, and if not, what would."""

import shutil
from dataclasses import replace

from quantkit.calibration.statistics import StatsLevel
from quantkit.formats.workspace import Workspace
from quantkit.kernels.free_memory import free_memory
from quantkit.passes.rounding import Gptq, Rtn, TwoSided
from quantkit.phrases import format_bytes
from quantkit.pipeline.estimate import Estimate, estimate
from quantkit.pipeline.request import Request

_OVERESTIMATE = 1.3  # the most that the estimate of memory has been seen to exceed a run's peak by


def _what_would(request: Request, free: int) -> str:
    """The first change that is enough, from those that lose least."""
    plan = request.plan
    one_sided = tuple(Gptq() if isinstance(x, TwoSided) else x for x in plan.passes)
    changes = {
        "Give --data": plan,
        "Use -r int4-quick with --data": replace(plan, passes=one_sided, budget=None),
        "Use -r rtn": replace(plan, passes=(Rtn(),), budget=None, kv_scales=False),
    }
    for change, other in changes.items() if plan.stats_level > StatsLevel.NONE else ():
        needs = estimate(request.model, other, request.samples, request.seq_len, writes=False)
        if needs.working_memory <= free:
            return f"{change}, which needs {format_bytes(needs.working_memory)}, or free some."
    return "Free some, or use a larger machine."


def memory_shortage(request: Request, needs: Estimate, *, certain: bool) -> str | None:
    """With `certain`, only one that no error in the estimate would explain."""
    free = free_memory()
    if request.device.type != "cpu" or needs.working_memory <= free * _OVERESTIMATE**certain:
        return None
    return (
        f"This run needs about {format_bytes(needs.working_memory)} more memory, and "
        f"{format_bytes(free)} is free. {_what_would(request, free)}"
    )


def download_shortage(request: Request, needs: Estimate) -> str | None:
    folder = request.model.source.folder
    if not needs.download or needs.download <= (free := shutil.disk_usage(folder).free):
        return None
    return (
        f"Downloading the weights needs {format_bytes(needs.download)} in {folder}, and only "
        f"{format_bytes(free)} is free. Free some space, or set HF_HOME to a larger disk."
    )


def disk_beside_output(request: Request, needs: Estimate) -> int:
    """With the download, if that goes to the same disk."""
    nearest = Workspace(request.out).nearest_folder()
    shared = nearest.stat().st_dev == request.model.source.folder.stat().st_dev
    return needs.disk + shared * needs.download
