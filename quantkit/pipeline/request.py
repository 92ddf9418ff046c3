"""What the caller asked for, checked against the model's config before any long work."""

import logging
import os
import shlex
from pathlib import Path

from quantkit.data.documents import check_column, data_name
from quantkit.errors import QuantkitError
from quantkit.kernels.select import choose_device, open_any
from quantkit.pipeline.allocation import allocate
from quantkit.pipeline.estimate import Estimate, estimate
from quantkit.pipeline.plan import make_plan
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
    def command(self) -> str:
        """A command, free of local paths, that repeats the run from a saved recipe.yaml."""
        source = self.model.source
        options: dict[str, object] = {"--revision": source.revision, "-r": "recipe.yaml"}
        if self.plan.needs_data:
            options |= {"--data": self.data and data_name(self.data), "--column": self.column}
            options |= {"--samples": self.samples, "--seq-len": self.seq_len, "--seed": self.seed}
        words = (str(word) for pair in options.items() if pair[1] is not None for word in pair)
        return shlex.join(["quantkit", "quantize", data_name(source.name), *words])
