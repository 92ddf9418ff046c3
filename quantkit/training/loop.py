"""The one training loop. A method brings its tensors, their optimisers, examples and a loss."""

import logging
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from quantkit.distributed.group import SINGLE_PROCESS, ProcessGroup
from quantkit.progress import Progress, silent
from quantkit.training.stages import Pipeline
from quantkit.training.state import Outcome, State

_log = logging.getLogger(__name__)
E = TypeVar("E")
# The summed loss of a micro-batch, and how many tokens it covers. For a resumed run to match an
# unbroken one, it must depend on nothing but the examples and the parameters.
Loss = Callable[[Sequence[E]], tuple[Tensor, float]]
_SAVE_SECONDS = 60  # the most work that a stop loses, unless one step takes longer
_WARM_UP = 0.05  # of the steps. The rate then falls in a straight line towards 0


@dataclass(frozen=True, kw_only=True)
class Training(Generic[E]):
    parameters: Mapping[str, Tensor]  # float32 leaves on one device, trained in place
    optimizers: Sequence[Optimizer]  # fresh, over those tensors, at their peak learning rates
    loss: Loss[E] | Pipeline[E]  # in a pipeline, the tensors are those of this rank's stage
    examples: Sequence[E]
    held_out: Sequence[E]
    steps: int
    batch: int = 1  # examples in a step
    micro_batch: int = 1  # examples in memory at once; their gradients accumulate
    checks: int = 8  # measurements of the held-out loss, besides the one before training
    clip: float = 1.0  # the largest norm of a step's gradient
    seed: int = 0

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @property
    def group(self) -> ProcessGroup:
        return self.loss.group if isinstance(self.loss, Pipeline) else SINGLE_PROCESS


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has it. Emulated, bf16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported()) and torch.backends.mkldnn.is_available()


@lru_cache(maxsize=2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"training {seed} {epoch}").sample(range(count), count)


def _step_examples(training: Training[E], step: int) -> list[E]:
    count = len(training.examples)
    size = min(training.batch, count)
    places = (divmod(drawn, count) for drawn in range(step * size, (step + 1) * size))
    return [training.examples[_epoch_order(count, training.seed, epoch)[i]] for epoch, i in places]


def _micro_batches(examples: Sequence[E], size: int) -> list[Sequence[E]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]


@torch.no_grad()
def mean_loss(loss: Loss[E] | Pipeline[E], examples: Sequence[E], micro_batch: int) -> float:
    """The loss for each token, without autocast, since it decides which state is kept."""
    batches = _micro_batches(examples, micro_batch)
    if isinstance(loss, Pipeline):
        parts = loss.measure(batches)
    else:
        parts = [(total.item(), count) for total, count in map(loss, batches)]
    return sum(total for total, _ in parts) / max(sum(count for _, count in parts), 1)


def _backward(training: Training[E], examples: Sequence[E]) -> float:
    """Accumulate the gradient of the summed loss, and give the tokens that it covers."""
    device, tokens = training.device, 0.0
    autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=has_bf16(device))
    # Stages overlap only if there is a micro-batch for each.
    size = min(training.micro_batch, max(1, len(examples) // training.group.size))
    batches = _micro_batches(examples, size)
    if isinstance(training.loss, Pipeline):
        return training.loss.backward(batches, autocast)
    for batch in batches:
        with autocast():
            loss, count = training.loss(batch)
        torch.autograd.backward(loss)
        tokens += count
    return tokens


def _take_step(training: Training[E], step: int) -> bool:
    """False if the gradient was not finite, which leaves everything as it was."""
    tokens, tensors = _backward(training, _step_examples(training, step)), training.parameters
    gradients = [x.grad.div_(max(tokens, 1)) for x in tensors.values() if x.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    if training.group.size > 1:
        norm = norm.new_tensor(math.hypot(*training.group.all_gather(norm.item())))
    torch.nn.utils.clip_grads_with_norm_(tensors.values(), training.clip, norm)
    finite = bool(norm.isfinite())
    for optimizer in training.optimizers:
        if finite:
            optimizer.step()
        optimizer.zero_grad()
    return finite


def _groups(training: Training[E]) -> list[dict[str, Any]]:
    return [each for optimizer in training.optimizers for each in optimizer.param_groups]


def _settings(training: Training[E], rates: Sequence[float]) -> dict[str, Any]:
    names = ("steps", "batch", "checks", "clip", "seed")
    sizes = {"examples": len(training.examples), "held_out": len(training.held_out)}
    shapes = {name: tensor.shape for name, tensor in training.parameters.items()}
    return {name: getattr(training, name) for name in names} | sizes | shapes | {"rates": rates}


def train(
    training: Training[E],
    *,
    state_file: Path | None = None,
    progress: Progress = silent,
    stage: str = "Training",
) -> Outcome:
    """Leave the parameters at their lowest held-out loss, which may be as they came.

    A stopped run resumes from `state_file`. Keep that in a `Workspace` whose identity covers the
    model and the data, of which the loop knows only the sizes.
    """
    steps, group = training.steps, training.group
    held_out_loss = partial(mean_loss, training.loss, training.held_out, training.micro_batch)
    peaks = [each["lr"] for each in _groups(training)]
    state = State(training.parameters, training.optimizers, _settings(training, peaks), group)
    if state_file and state.load(state_file):
        _log.info(f"{stage}: resuming after step {state.step} of {steps}.")
    else:
        progress(stage, 0, steps)
        state.observe(held_out_loss())
    saved, warm_up, skipped = time.monotonic(), math.ceil(_WARM_UP * steps), 0
    checks = {math.ceil(steps * (i + 1) / training.checks) for i in range(training.checks)}
    while state.step < steps:
        fraction = min((state.step + 1) / warm_up, (steps - state.step) / (steps - warm_up + 1))
        for each, peak in zip(_groups(training), peaks, strict=True):
            each["lr"] = peak * fraction
        with torch.enable_grad():
            skipped += not _take_step(training, state.step)
        state.step += 1
        if state.step in checks:
            state.observe(held_out_loss())
        due = state.step in checks or time.monotonic() - saved > _SAVE_SECONDS
        if state_file and group.broadcast(due):
            state.save(state_file)
            saved = time.monotonic()
        progress(stage, state.step, steps)
    if skipped:
        _log.warning(f"{stage}: {skipped} of the steps had no finite gradient, and were skipped.")
    return state.restore_best()
