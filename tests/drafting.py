"""Engines that speculate, for tests."""

import itertools

import torch
from heads import save_eagle3, save_untrained
from tiny import save_tiny

from quantkit import LLM
from quantkit.runtime.speculation.costs import Curve
from quantkit.runtime.speculation.policy import Policy
from quantkit.runtime.speculation.pricing import Pricing


class Scripted(Policy):
    """Drafts the given lengths in turn, whatever they cost."""

    def __init__(self, *lengths):
        super().__init__(Pricing(Curve({1: 1.0})), None)
        self._lengths = itertools.cycle(lengths)

    def begin(self, batch):
        self._length = next(self._lengths)
        return self._length > 0

    def keep(self, rows, depth, chances, rooms):
        return [min(self._length, room) - depth for room in rooms]


def script(engine, *lengths):
    """The lookup that stands in for heads gets only some steps, or it would hide them."""
    speculator = engine.speculator
    speculator.policies = {each: Scripted(0, 0, 0, max(lengths)) for each in speculator.policies}
    speculator.policies[speculator.proposer] = Scripted(*lengths)


def engine_of(llm):
    return llm._sync.engine


def counts_of(llm):
    return engine_of(llm).scheduler.counts


def load(folder, speculate=None, lengths=(4,), blocks=None, states=0, **options):
    """With `lengths` of None, the engine's own policy decides.

    The pool has `blocks` for each layer group, and room for so many recurrent `states`.
    """
    if blocks:
        engine = engine_of(load(folder, speculate, **options))
        backend, proposer = engine.worker.backend, engine.speculator and engine.speculator.proposer
        beside, own = (proposer.block_bytes, proposer.reserve(0, 1)) if proposer else (0, 0)
        blocks = blocks * len(engine.scheduler.cache.groups) + states * backend.state_blocks
        options["kv_memory"] = blocks * (backend.block_bytes + beside) + own
    llm = LLM(
        folder, speculate="off" if speculate is None else speculate, **{"threads": 1} | options
    )
    if speculate and lengths:
        script(engine_of(llm), *lengths)
    return llm


def save_proposer(folder, kind, target, draft_vocabulary=None, **settings):
    """The value of `speculate`, for a `target` that save_tiny wrote with these `settings`."""

    def blur(model):
        for weight in model.parameters():
            weight.add_(0.02 * torch.randn_like(weight))

    match kind:
        case "ngram":
            return kind
        case "eagle3":
            return save_eagle3(folder, target)
        case "itself":
            return target
        case "similar":
            return save_tiny(folder, edit=blur, **settings)
        case "unrelated":
            return save_tiny(folder, "gpt2", **settings)
    return save_untrained(folder, target, kind, draft_vocabulary)
