"""What the caller asked for, checked against the model's config before any long work."""

import logging
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from quantkit.data.documents import check_column, data_name
from quantkit.errors import QuantkitError
from quantkit.kernels.select import choose_device
from quantkit.models.model import Model
from quantkit.pipeline.plan import Plan, make_plan
from quantkit.recipe import Recipe, RecipeSettings, resolve

_log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Request:
    model: Model
    recipe: RecipeSettings  # with the options written into it
    plan: Plan
    out: Path
    data: str | Path | None  # only a string can name a data set on the Hub
    column: str | None
    samples: int
    seq_len: int
    seed: int
    device: torch.device

    @property
    def sizes(self) -> dict[str, int]:
        """Of the samples, whether they are drawn or written."""
        return {"samples": self.samples, "seq_len": self.seq_len, "seed": self.seed}

    @property
    def command(self) -> str:
        """One that repeats the run, once the recipe is saved as recipe.yaml. No local paths."""
        source = self.model.source
        options: dict[str, object] = {"--revision": source.revision, "-r": "recipe.yaml"}
        if self.plan.needs_data:
            options |= {"--data": self.data and data_name(self.data), "--column": self.column}
            options |= {"--samples": self.samples, "--seq-len": self.seq_len, "--seed": self.seed}
        words = (str(word) for pair in options.items() if pair[1] is not None for word in pair)
        return shlex.join(["quantkit", "quantize", data_name(source.name), *words])


def make_request(
    model: PathLike,
    recipe: Recipe | PathLike,
    *,
    out: PathLike | None,
    data: PathLike | None,
    column: str | None,
    samples: int,
    seq_len: int,
    group_size: int | None,
    kv: str | None,
    bits: float | None,
    seed: int,
    revision: str | None,
    device: str,
) -> Request:
    """Reads no weights and no data."""
    if samples < 1 or seq_len < 2:
        raise QuantkitError(
            f"{samples} samples of {seq_len} tokens hold no text. Raise --samples or --seq-len."
        )
    check_column(data, column)
    settings = resolve(recipe, group_size, kv, bits)
    opened = Model(os.fspath(model), revision)
    plan = make_plan(opened, settings)
    sizes = sorted({scheme.group_size for scheme in plan.schemes.values() if scheme.group_size})
    if group_size is not None and not sizes:
        _log.warning(f"The recipe {settings.name} has no groups, so the group size is not used.")
    elif group_size is None and sizes:
        _log.info(f"Using group size {' and '.join(map(str, sizes))}.")
    if data is not None and not plan.needs_data:
        _log.warning(f"The recipe {settings.name} takes no data, so {data} is not used.")
    if plan.needs_data and seq_len > opened.spec.context:
        seq_len = opened.spec.context
        _log.info(f"Samples are cut to {seq_len} tokens, the model's context.")
    if "auto_map" in opened.source.config:
        _log.warning(
            "config.json points at the model's own Python files (auto_map), which are not copied. "
            "Load the checkpoint without trust_remote_code."
        )
    if out is None:
        out = f"{Path(os.path.abspath(os.fspath(model))).name}-{settings.name}"  # noqa: PTH100
    return Request(
        model=opened,
        recipe=settings,
        plan=plan,
        out=Path(out).expanduser(),
        data=data if data is None or isinstance(data, str) else Path(data),
        column=column,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
        device=choose_device(device),
    )
