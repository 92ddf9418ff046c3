"""What the caller asked for, checked against the model's config before any long work."""

import logging
import math
import os
from pathlib import Path

from quantkit.calibration.statistics import StatsLevel
from quantkit.data.documents import check_column
from quantkit.data.samples import RAN_OUT, Samples, too_few_tokens, too_little_data, wanted_tokens
from quantkit.errors import QuantkitError
from quantkit.evaluation.repeat import (
    RECIPE_FILE,
    Words,
    command_words,
    data_word,
    machine_options,
    model_word,
)
from quantkit.kernels.select import choose_device, open_any
from quantkit.pipeline.allocation import allocate
from quantkit.pipeline.estimate import Estimate, estimate
from quantkit.pipeline.plan import make_plan
from quantkit.pipeline.push import Repository
from quantkit.recipe import Recipe, resolve

_log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
DEFAULT_SAMPLES, DEFAULT_SEQ_LEN = 128, 512


class Request:
    """The options of `quantize`. Making one reads no weights and no data."""

    def __init__(
        self,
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
        size: int | str | None,
        seed: int,
        revision: str | None,
        device: str,
        threads: int | None,
        push: str | None,
    ) -> None:
        if samples < 1 or seq_len < 2:
            raise QuantkitError(
                f"{samples} samples of {seq_len} tokens hold no text. Raise --samples or --seq-len."
            )
        check_column(data, column)
        # Only a string can name a data set on the Hub.
        self.data = data if data is None or isinstance(data, str) else Path(data)
        self.column, self.samples, self.seq_len, self.seed = column, samples, seq_len, seed
        self.recipe = resolve(recipe, group_size, kv, bits, size)
        self.model = open_any(os.fspath(model), revision)
        self.repository = None if push is None else Repository(push, self.model.source)
        # Until the weights are measured, its widths are those that suit a typical model.
        self.plan = plan = allocate(self.model, make_plan(self.model, self.recipe))
        if plan.loading_fault:
            _log.warning(plan.loading_fault.advice)
        name = self.recipe.name
        sizes = sorted({scheme.group_size for scheme in plan.schemes.values() if scheme.group_size})
        if group_size is not None and group_size not in sizes:
            has = "groups of a fixed size" if sizes else "no groups"
            _log.warning(f"The recipe {name} has {has}, so the group size is not used.")
        elif group_size is None and sizes:
            _log.info(f"Using group size {' and '.join(map(str, sizes))}.")
        if data is not None and not plan.needs_data:
            _log.warning(f"The recipe {name} takes no data, so {data} is not used.")
        if plan.needs_data and seq_len > self.model.spec.context:
            self.seq_len = self.model.spec.context
            _log.info(f"Samples are cut to {self.seq_len} tokens, the model's context.")
        if "auto_map" in self.model.source.config:
            _log.warning(
                "config.json points at the model's own Python files (auto_map), which are not "
                "copied. Load the checkpoint without trust_remote_code."
            )
        if out is None:
            out = f"{Path(os.path.abspath(os.fspath(model))).name}-{name}"  # noqa: PTH100
        self.out = Path(out).expanduser()
        self.device = choose_device(device)
        self._machine = machine_options(device, threads)

    def fetch_weights(self) -> None:
        """Download them if need be, and check them against the config."""
        counted = self.model.source.has_weights
        _ = self.model.files
        if self.recipe.size and not counted:  # they may hold more than the config tells
            allocate(self.model, self.plan)  # which refuses a size that they cannot fit

    def calibration_warning(self, used: Samples | None = None) -> str | None:
        """If the samples are too few. Until they are drawn, all are taken to be whole."""
        if not self.plan.needs_data:
            return None
        has_hessians = self.plan.pruning or self.plan.stats_level >= StatsLevel.HESSIAN
        wanted = wanted_tokens(max(x.inputs for x in self.model.spec.sites) if has_hessians else 0)
        length = used.tokens / len(used.rows) if used else self.seq_len
        fix = f"Raise --samples to {2 ** math.ceil(math.log2(max(1, wanted / length)))}."
        if not used:
            return too_few_tokens(self.samples * self.seq_len, wanted, fix)
        if len(used.rows) < self.samples:
            fix = RAN_OUT
        return too_little_data(used.rows, wanted, fix)

    def estimate(self, tokens: int = 0) -> Estimate:
        """`tokens` are those of the samples, if they have been drawn."""
        return estimate(self.model, self.plan, self.samples, self.seq_len, self.writes, tokens)

    @property
    def writes(self) -> bool:
        """Whether the model makes its own samples."""
        return self.data is None and self.plan.needs_data

    @property
    def sizes(self) -> dict[str, int]:
        """The arguments that `draw_samples` and `write_samples` have in common."""
        return {"samples": self.samples, "seq_len": self.seq_len, "seed": self.seed}

    @property
    def command(self) -> Words:
        """It repeats the run in the output's folder, whose recipe has the other options in it."""
        source = self.model.source
        options: dict[str, object] = {"--revision": source.revision, "-r": RECIPE_FILE}
        if self.plan.needs_data:
            options |= {"--data": data_word(self.data, self.out), "--column": self.column}
            options |= {"--samples": self.samples, "--seq-len": self.seq_len, "--seed": self.seed}
            options |= self._machine
        return command_words("quantize", model_word(source, self.out), options)
