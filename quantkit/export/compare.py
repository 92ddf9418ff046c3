"""The closing check: an export's logits in its own runtime, against the checkpoint's in ours."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.evaluation.quality import held_out_windows, last_states
from quantkit.export.target import NotRun, Target, Trial
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress

_log = logging.getLogger(__name__)
_TOKENS = 128
_SUSPECT_KL = 0.05  # runtimes that round activations to 8 bits stay well below this


@dataclass(frozen=True)
class Comparison:
    runtime: str
    tokens: int
    kl: float  # from ours, in nats a token
    top1: float  # the share of tokens where the likeliest is the same


def sample_tokens(model: Model) -> list[int]:
    """The start of a held-out passage, or any ids for a model that has no tokenizer of its own."""
    length = min(_TOKENS, model.spec.context)
    try:
        tokens = list(held_out_windows(Tokenizer(model.source.folder), length)[0].tokens)
        model.check_ids(max(tokens))
    except QuantkitError:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(model.spec.vocabulary, (length,), generator=generator).tolist()
    return tokens


@torch.no_grad()
def _our_logits(model: Model, trial: Trial, progress: Progress) -> Tensor:
    """In float32, so that no kernel's rounding blurs the comparison."""
    model = Model(model.source.name, model.source.revision, trial.context)
    (hidden,) = last_states(model, [trial.tokens], progress, "Comparing")
    head = model.spec.head
    return head.forward(ReferenceOps(model.load(head)), hidden[-len(trial.logits) :])


def compare(target: Target, path: Path, threads: int, progress: Progress) -> Comparison | None:
    """A failure only warns: the runtime at hand may be older than the one that will serve."""
    try:
        trial = target.run(path, threads)
    except NotRun as cause:
        _log.info(f"The logits were not compared: {cause}.")
        return None
    except Exception as error:  # other people's runtimes fail in every way
        reason = " ".join(str(error).split())
        _log.warning(f"The export did not run here ({reason:.400}). Try a newer runtime.")
        return None
    ours = _our_logits(target.model, trial, progress).log_softmax(-1)
    theirs = trial.logits.log_softmax(-1)
    kl = (ours.exp() * (ours - theirs)).sum(-1).mean().clamp(min=0).item()
    top1 = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    if not kl < _SUSPECT_KL:
        _log.warning(
            f"{trial.runtime} differs from quantkit by a KL of {kl:.3f}, which is more than "
            "rounding explains. Check the export's answers before you rely on it."
        )
    return Comparison(trial.runtime, len(ours), kl, top1)
