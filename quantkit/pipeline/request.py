"""What the caller asked for, checked against the model's config before any long work."""

import logging
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from quantkit.calibration.documents import data_name
from quantkit.errors import QuantkitError
from quantkit.kernels.select import choose_device
from quantkit.models.model import Model
from quantkit.pipeline.plan import Plan, make_plan
from quantkit.recipe import Recipe, resolve

_log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    model: Model
    recipe: Recipe  # with the options written into it
    plan: Plan
    out: Path
    samples: int
    seq_len: int
    device: torch.device

    def command(self, data: PathLike | None, column: str | None, seed: int) -> str:
        """One that repeats the run, once the recipe is saved as recipe.yaml. No local paths."""
        source = self.model.source
        options: dict[str, object] = {"--revision": source.revision, "-r": "recipe.yaml"}
        if self.plan.needs_data:
            options |= {"--data": data and data_name(os.fspath(data)), "--column": column}
            options |= {"--samples": self.samples, "--seq-len": self.seq_len, "--seed": seed}
        words = (str(word) for pair in options.items() if pair[1] is not None for word in pair)
        return shlex.join(["quantkit", "quantize", data_name(source.name), *words])


def make_request(
    model: PathLike,
    recipe: Recipe | PathLike,
    *,
    out: PathLike | None,
    samples: int,
    seq_len: int,
    group_size: int | None,
    kv: str | None,
    bits: float | None,
    revision: str | None,
    device: str,
) -> Request:
    """Reads no weights and no data."""
    if samples < 1 or seq_len < 2:
        raise QuantkitError(
            f"{samples} samples of {seq_len} tokens hold no text. Raise --samples or --seq-len."
        )
    recipe, settings = resolve(recipe, group_size, kv, bits)
    opened = Model(os.fspath(model), revision)
    plan = make_plan(opened, settings)
    sizes = sorted({scheme.group_size for scheme in plan.schemes.values() if scheme.group_size})
    if group_size is not None and not sizes:
        _log.warning(f"The recipe {recipe.name} has no groups, so the group size is not used.")
    elif group_size is None and sizes:
        _log.info(f"Using group size {' and '.join(map(str, sizes))}.")
    if plan.needs_data and seq_len > opened.spec.context:
        seq_len = opened.spec.context
        _log.info(f"Samples are cut to {seq_len} tokens, the model's context.")
    if "auto_map" in opened.source.config:
        _log.warning(
            "config.json points at the model's own Python files (auto_map), which are not copied. "
            "Load the checkpoint without trust_remote_code."
        )
    if out is None:
        out = f"{Path(os.path.abspath(os.fspath(model))).name}-{recipe.name}"  # noqa: PTH100
    path = Path(out).expanduser()
    return Request(opened, recipe, plan, path, samples, seq_len, choose_device(device))
