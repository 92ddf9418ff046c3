"""Adds draft tokens to a step for as long as the policy says that they pay."""

from collections.abc import Hashable
from functools import partial
from itertools import islice
from time import perf_counter
from weakref import WeakKeyDictionary

from torch import Tensor

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.models.ops import BLOCK_TOKENS, BlockTable, Chunk, StateBlocks
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.reply import EncodedPrompt
from quantkit.runtime.request import Request, Sequence
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.scheduler import Scheduler, StepPlan
from quantkit.runtime.speculation.costs import DraftCosts, assumed_rows, time_rows, varied_tokens
from quantkit.runtime.speculation.lookup import Lookup
from quantkit.runtime.speculation.policy import MAX_DRAFT, Policy, Prospect
from quantkit.runtime.speculation.pricing import Pricing
from quantkit.runtime.speculation.proposer import LearnedProposer, Proposer
from quantkit.runtime.worker import StepResult, Worker

_USUAL_ANSWER = 256  # tokens, until some answers have been seen to end
_COPYING = 3  # tokens that must match before lookup stands in for a proposer that cannot copy


def _kind(sequence: Sequence, draft_token: DraftToken) -> Hashable:
    """Acceptance is tracked apart for greedy, seeded and unseeded requests."""
    return bool(sequence.sampler.temperature), draft_token.source is None


def _timed_states(worker: Worker, first: int) -> list[range]:
    """Each row saves a state, and saving one again would time the processor's cache.

    On a CPU they take memory from then on, so there are no more than one draft could use.
    """
    if not (size := worker.backend.state_blocks):
        return []
    starts = range(first, len(worker.pool) - size + 1, size)
    most = MAX_STEP_TOKENS if worker.pool.is_cuda else MAX_DRAFT
    return [range(start, start + size) for start in starts[:most]]


class Speculator:
    def __init__(
        self,
        worker: Worker,
        spec: ModelSpec,
        proposer: Proposer,
        tokenizer: Tokenizer,
        context: int,
        groups: int,
    ) -> None:
        """Profiles the target and the proposer on the KV pool, so that must hold nothing yet."""
        self.proposer = proposer
        self._usual_answer = float(_USUAL_ANSWER)
        self._last_step: list[Sequence] = []
        greedy = SamplingParams(temperature=0)
        dummy = Sequence(Request(stream=False), EncodedPrompt([0]), greedy, 0, tokenizer, context)
        tables = [BlockTable(0, [block]) for block in range(groups)]
        states = _timed_states(worker, groups)

        def profile(rows: int) -> None:
            size, tokens = min(context, BLOCK_TOKENS), varied_tokens(spec, rows)
            chunks = []
            for first in range(0, rows, size):
                part = tokens[first : first + size]
                saves = dict(enumerate(states[first : first + len(part)], 1))
                chunks.append(Chunk(part, 0, (), len(part), tables, StateBlocks((), saves)))
            plan = StepPlan([], chunks, [dummy] * len(chunks))
            worker.sample(worker.backend.forward(chunks), plan)

        costs = None
        if isinstance(proposer, LearnedProposer):
            decode = time_rows(partial(proposer.profile, decode=True), proposer.spec)
            prefill = time_rows(partial(proposer.profile, decode=False), proposer.spec)
            costs = DraftCosts(decode, prefill)
        if proposer.timed:
            self._pricing = Pricing(time_rows(profile, spec, len(states) or MAX_STEP_TOKENS))
        else:
            self._pricing = Pricing(assumed_rows(spec))
        # In the order that they are asked. A sequence's draft comes from the first that has one.
        self.policies: dict[Proposer, Policy] = {}
        if not proposer.copies:
            self.policies[Lookup(_COPYING)] = Policy(self._pricing, None)
        self.policies[proposer] = Policy(self._pricing, costs)
        # Whose draft a sequence has. The keys are weak, since a step that fails is never updated.
        self._drafted_by: WeakKeyDictionary[Sequence, Policy] = WeakKeyDictionary()

    def propose(self, plan: StepPlan[Sequence], scheduler: Scheduler[Sequence]) -> None:
        """Add draft tokens to a plan whose swaps have been made."""
        self.proposer.before_step(plan)
        # A step that computes a prompt is bound by arithmetic, so more rows are never free.
        plan.may_draft = all(each.computed + 1 == len(each.tokens) for each in plan.sequences)
        if plan.may_draft:
            # A grammar may have added rows already.
            rows, batch = sum(len(chunk.tokens) for chunk in plan.chunks), len(plan.chunks)
            self._pricing.begin(batch)
            for proposer, policy in self.policies.items():
                if policy.begin(batch):
                    rows = self._draft(proposer, plan, scheduler, rows)

    def update(
        self, plan: StepPlan[Sequence], hidden: Tensor, result: StepResult, seconds: float
    ) -> None:
        """Learn from a step that has run. In a pipeline, its `seconds` are only rough."""
        self.proposer.after_step(plan, hidden, result)
        for sequence in self._last_step:
            if sequence.finish_reason:
                self._usual_answer += (sequence.generated - self._usual_answer) / 4
                for proposer in self.policies:
                    proposer.finished(sequence)
        self._last_step = plan.sequences
        if not plan.may_draft:
            return
        rows = tokens = 0
        for sequence, chunk, sampled in zip(plan.sequences, plan.chunks, result, strict=True):
            rows, tokens = rows + chunk.outputs, tokens + len(sampled or ())
            policy = self._drafted_by.pop(sequence, None)
            if policy and (draft := plan.drafts.get(sequence)):
                for depth, (drafted, actual) in enumerate(zip(draft, sampled or (), strict=False)):
                    accepted = drafted.token == actual.token
                    policy.record(_kind(sequence, drafted), drafted.confidence, depth, accepted)
        self._pricing.learn(len(plan.chunks), rows, tokens, seconds)

    def forget(self) -> None:
        """Drop what is remembered of earlier answers."""
        self._last_step = []
        for proposer in self.policies:
            proposer.forget()

    def _prospects(
        self, proposer: Proposer, plan: StepPlan[Sequence], most: int
    ) -> dict[int, Prospect]:
        """The sequences that could have a draft and have none yet, by their index in the plan."""
        able = {}
        for i, sequence in enumerate(plan.sequences):
            left = sequence.limit - len(sequence.tokens)
            room = min(MAX_DRAFT, most, left - 1, proposer.room(sequence))
            if room > 0 and sequence not in plan.drafts:
                # An answer that has run unusually long is expected to run as long again.
                horizon = min(left, max(int(self._usual_answer), sequence.generated))
                able[i] = Prospect(room, proposer.lag(sequence), horizon)
        return able

    def _draft(
        self,
        proposer: Proposer,
        plan: StepPlan[Sequence],
        scheduler: Scheduler[Sequence],
        rows: int,
    ) -> int:
        """Draft in rounds, a token for each sequence, and return the step's new count of rows.

        A sequence's last draft token may get no row. The row before it still verifies it, which
        the policy learns from. And since every draft token is verified, giving rows to some and
        not to others cannot bias the output.
        """
        policy, sequences, drafts = self.policies[proposer], plan.sequences, plan.drafts
        # There may be fewer rows left, or states to be had, than there are sequences.
        most = min(MAX_STEP_TOKENS - rows, scheduler.cache.draft_room)
        able = dict(islice(self._prospects(proposer, plan, most).items(), most))
        chances = dict.fromkeys(policy.choose(rows, able), 1.0)  # that a whole draft is accepted
        lag = min(sum(able[i].lag for i in chances), MAX_STEP_TOKENS - len(chances))
        depth = 0
        while chances:
            started = perf_counter()
            proposed = proposer.propose([sequences[i] for i in chances], drafts, depth)
            policy.drafted(len(chances), 0 if depth else lag, perf_counter() - started)
            made: dict[int, float] = {}
            for (i, chance), new in zip(chances.items(), proposed, strict=True):
                if new:
                    drafts.setdefault(sequences[i], []).append(new)
                    self._drafted_by[sequences[i]] = policy
                    made[i] = chance * policy.chance(_kind(sequences[i], new), new.confidence)
            lengths = policy.keep(rows, depth, [*made.values()], [able[i].room for i in made])
            chances, depth = {}, depth + 1
            for (i, chance), length in zip(made.items(), lengths, strict=True):
                draft, guide = drafts[sequences[i]], sequences[i].guide
                possible = length and (not guide or guide.permits([each.token for each in draft]))
                if possible and scheduler.extend(plan, i, draft[-1].token):
                    rows += 1
                    if length > 1:
                        chances[i] = chance
        return rows
