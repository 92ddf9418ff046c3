"""Where a training run stands, and the safetensors file from which each rank resumes."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from quantkit.distributed.group import ProcessGroup
from quantkit.formats.files import sync

_log = logging.getLogger(__name__)
_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    """Held-out losses, for each token."""

    first_loss: float
    best_loss: float
    best_step: int  # 0 if training gained nothing


def _pending(path: Path) -> Path:
    return path.with_name(path.name + ".draft")


@dataclass
class State:
    """All that the optimisers keep for a parameter must be tensors."""

    _parameters: Mapping[str, Tensor]
    _optimizers: Sequence[Optimizer]
    _settings: Mapping[str, Any]  # a saved state is used only if it has the same
    _group: ProcessGroup
    step: int = 0

    def __post_init__(self) -> None:
        digest = hashlib.sha256(json.dumps(self._settings).encode()).hexdigest()
        self._stamp = {"format_version": str(_VERSION), "settings": digest}
        self._best: dict[str, Tensor] = {}
        self._outcome = Outcome(math.nan, math.nan, 0)

    def observe(self, loss: float) -> None:
        """Keep the parameters if this held-out loss is the first, or the lowest so far."""
        best = self._outcome.best_loss
        if not self._best or loss < (math.inf if math.isnan(best) else best):
            first = self._outcome.first_loss if self._best else loss
            self._outcome = Outcome(first, loss, self.step)
            self._best = {k: x.detach().to("cpu", copy=True) for k, x in self._parameters.items()}

    def restore_best(self) -> Outcome:
        self._assign(self._best)
        return self._outcome

    def save(self, path: Path) -> None:
        """Atomic write, in two phases so that all ranks have a step in common."""
        tensors = {f"now/{name}": tensor for name, tensor in self._parameters.items()}
        tensors |= {f"best/{name}": tensor for name, tensor in self._best.items()}
        for i, optimizer in enumerate(self._optimizers):
            for index, kept in optimizer.state_dict()["state"].items():
                tensors |= {f"{i}/{index}/{key}": tensor for key, tensor in kept.items()}
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        position = {"step": str(self.step), "outcome": json.dumps(vars(self._outcome))}
        pending = _pending(path)
        try:
            save_file(tensors, pending, self._stamp | position)
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"{pending}: {error}") from None
        sync(pending)
        self._group.barrier()  # no rank gives up its old file before every rank has a new one
        pending.replace(path)

    def load(self, path: Path) -> bool:
        """False, with nothing changed, unless the file is whole and from a run like this one."""
        if (self._group.size > 1 and not self._agree(path)) or not path.exists():
            return False
        parts: dict[str, dict[str, Tensor]] = {}
        try:
            with safe_open(path, "pt") as file:
                facts = file.metadata() or {}
                if any(facts.get(key) != value for key, value in self._stamp.items()):
                    _log.warning(f"Training afresh: {path} is from other settings or software.")
                    return False
                for key in file.offset_keys():
                    part, _, name = key.partition("/")
                    parts.setdefault(part, {})[name] = file.get_tensor(key).clone()
        except SafetensorError:
            _log.warning(f"Training afresh: {path} is damaged.")
            return False
        self.step, self._outcome = int(facts["step"]), Outcome(**json.loads(facts["outcome"]))
        self._assign(parts["now"])
        self._best = parts["best"]
        for i, optimizer in enumerate(self._optimizers):
            kept: dict[int, dict[str, Tensor]] = {}
            for name, tensor in parts.get(str(i), {}).items():
                index, _, key = name.partition("/")
                kept.setdefault(int(index), {})[key] = tensor
            optimizer.load_state_dict(optimizer.state_dict() | {"state": kept})
        return True

    def _agree(self, path: Path) -> bool:
        """Whether all ranks have the same step, once a save that was cut short is finished."""
        steps, pending = self._group.all_gather(self._step_in(path)), self._step_in(_pending(path))
        if pending is not None and pending in steps:
            _pending(path).replace(path)
        if len(set(self._group.all_gather(self._step_in(path)))) == 1:
            return True
        _log.warning(f"Training afresh: a rank's {path.name} is missing or damaged.")
        return False

    def _step_in(self, path: Path) -> str | None:
        try:
            with safe_open(path, "pt") as file:
                facts: dict[str, str] = file.metadata() or {}
        except (FileNotFoundError, SafetensorError):
            return None
        return facts["step"] if self._stamp.items() <= facts.items() else None

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self._parameters.items():
            tensor.copy_(values[name])
