"""Engines that speculate, for tests."""

import itertools

import torch
from heads import save_untrained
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


def load(folder, speculate=None, lengths=(4,), blocks=None, **options):
    """With `lengths` of None, the engine's own policy decides. `blocks` is for each layer group."""
    if blocks:
        engine = engine_of(load(folder, speculate, **options))
        beside = getattr(engine.speculator and engine.speculator.proposer, "block_bytes", 0)
        blocks *= len(engine.scheduler.cache.groups)
        options["kv_memory"] = blocks * (engine.worker.backend.block_bytes + beside)
    llm = LLM(folder, speculate=speculate, **{"threads": 1} | options)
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
        case "itself":
            return target
        case "similar":
            return save_tiny(folder, edit=blur, **settings)
        case "unrelated":
            return save_tiny(folder, "gpt2", **settings)
    return save_untrained(folder, target, kind, draft_vocabulary)
