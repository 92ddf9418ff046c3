"""A step with drafts: guess in rounds while the policy says that it pays, then verify at once."""

from collections.abc import Hashable
from itertools import islice
from time import perf_counter
from weakref import WeakKeyDictionary

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.models.ops import BLOCK_TOKENS, Chunk
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.request import Sequence
from quantkit.runtime.sampling.rejection import DraftToken
from quantkit.runtime.sampling.sampler import Sampler
from quantkit.runtime.scheduler import Scheduler, StepPlan
from quantkit.runtime.speculation.costs import DraftCosts, time_rows
from quantkit.runtime.speculation.lookup import Lookup
from quantkit.runtime.speculation.policy import MAX_DRAFT, Policy, Prospect
from quantkit.runtime.speculation.pricing import Pricing
from quantkit.runtime.speculation.proposer import LearnedProposer, Proposer
from quantkit.runtime.worker import StepResult, Worker

_USUAL_ANSWER = 256  # tokens, until some answers have been seen to end
_COPYING = 3  # tokens that must match before lookup stands in for a proposer that cannot copy


def _kind(sequence: Sequence, guess: DraftToken) -> Hashable:
    """The same confidence means another chance for greedy, seeded and unseeded answers."""
    return bool(sequence.sampler.temperature), guess.source is None


class Speculator:
    def __init__(self, worker: Worker, proposer: Proposer, context: int) -> None:
        """Times both on the pool, so that must hold nothing yet."""
        self.proposer, self._worker = proposer, worker
        self._learned = proposer if isinstance(proposer, LearnedProposer) else None
        self._usual_answer = float(_USUAL_ANSWER)
        self._last_step: list[Sequence] = []
        sampler = Sampler(SamplingParams(temperature=0), [0])

        def profile(rows: int) -> None:
            size = min(context, BLOCK_TOKENS)
            counts = (min(size, rows - first) for first in range(0, rows, size))
            chunks = [Chunk([0] * count, 0, [0], count) for count in counts]
            worker.run([], chunks, [sampler] * len(chunks))

        draft = None
        if learned := self._learned:
            guessing = time_rows(lambda rows: learned.profile(rows, guessing=True))
            reading = time_rows(lambda rows: learned.profile(rows, guessing=False))
            draft = DraftCosts(guessing, reading)
        self._pricing = Pricing(time_rows(profile))
        # In the order that they are asked. A sequence's draft comes from the first with a guess.
        self.policies: dict[Proposer, Policy] = {}
        if not proposer.copies:
            self.policies[Lookup(_COPYING)] = Policy(self._pricing, None)
        self.policies[proposer] = Policy(self._pricing, draft)
        # Whose guesses a sequence holds. A step that is abandoned never judges them.
        self._guessers: WeakKeyDictionary[Sequence, Policy] = WeakKeyDictionary()

    def run(self, plan: StepPlan[Sequence], scheduler: Scheduler[Sequence]) -> StepResult:
        """As `Worker.run`, after lengthening the plan's chunks with drafts."""
        return self.end(plan, self.begin(plan, scheduler))

    def begin(self, plan: StepPlan[Sequence], scheduler: Scheduler[Sequence]) -> int:
        """Swap and draft. Returns the rows of a step that only decodes, or else 0."""
        self._worker.move(plan.swaps)
        if self._learned:
            self._learned.prepare(plan)
        # Beside a prompt, the kernels have no time to spare.
        if any(sequence.computed + 1 != len(sequence.tokens) for sequence in plan.sequences):
            return 0
        rows = batch = len(plan.chunks)
        self._pricing.begin(batch)
        for proposer, policy in self.policies.items():
            if policy.begin(batch):
                rows = self._draft(proposer, plan, scheduler, rows)
        return rows

    def end(self, plan: StepPlan[Sequence], rows: int) -> StepResult:
        """In a pipeline, later steps may have begun since. Its timings are then rougher."""
        worker, started = self._worker, perf_counter()
        hidden = self.proposer.forward(worker, plan)
        result = worker.sample(
            hidden, plan.chunks, [sequence.sampler for sequence in plan.sequences]
        )
        seconds = perf_counter() - started
        if self._learned:
            self._learned.settle(plan, hidden, result)
        for sequence in self._last_step:
            if sequence.finish_reason:
                self._usual_answer += (sequence.generated - self._usual_answer) / 4
        self._last_step = plan.sequences
        if rows:
            self._pricing.learn(len(plan.chunks), rows, self._judge(plan, result), seconds)
        return result

    def _prospects(self, proposer: Proposer, plan: StepPlan[Sequence]) -> dict[Sequence, Prospect]:
        able = {}
        for sequence in plan.sequences:
            left = sequence.limit - len(sequence.tokens)
            room = min(MAX_DRAFT, left - 1, proposer.room(sequence))
            if room > 0 and not sequence.sampler.guesses:
                # An answer that has run unusually long is expected to run as long again.
                horizon = min(left, max(int(self._usual_answer), sequence.generated))
                able[sequence] = Prospect(room, proposer.lag(sequence), horizon)
        return able

    def _draft(
        self,
        proposer: Proposer,
        plan: StepPlan[Sequence],
        scheduler: Scheduler[Sequence],
        rows: int,
    ) -> int:
        """Add to a step of `rows`, and return its new count.

        A sequence's last guess may get no row. The row before it still tells whether it would
        have stood, which the policy learns from. And since every guess that is made is put to the
        verifier, what is decided from a guess cannot bias its token.
        """
        policy = self.policies[proposer]
        # An earlier proposer may have left fewer rows than there are sequences.
        able = dict(islice(self._prospects(proposer, plan).items(), MAX_STEP_TOKENS - rows))
        chances = dict.fromkeys(policy.choose(rows, able), 1.0)  # that all its guesses stand
        lag = min(sum(able[sequence].lag for sequence in chances), MAX_STEP_TOKENS - len(chances))
        drafts: dict[Sequence, list[int]] = {}
        depth = 0
        while chances:
            started = perf_counter()
            guesses = proposer.propose([*chances], depth)
            policy.drafted(len(chances), 0 if depth else lag, perf_counter() - started)
            made: dict[Sequence, float] = {}
            for (sequence, chance), guess in zip(chances.items(), guesses, strict=True):
                if guess:
                    sequence.sampler.guesses.append(guess)
                    self._guessers[sequence] = policy
                    made[sequence] = chance * policy.chance(
                        _kind(sequence, guess), guess.confidence
                    )
            lengths = policy.keep(rows, depth, [*made.values()], [able[c].room for c in made])
            chances, depth = {}, depth + 1
            for (sequence, chance), length in zip(made.items(), lengths, strict=True):
                if length and scheduler.reserve(sequence, len(sequence.tokens) + depth):
                    drafts.setdefault(sequence, []).append(sequence.sampler.guesses[-1].token)
                    rows += 1
                    if length > 1:
                        chances[sequence] = chance
        for i, sequence in enumerate(plan.sequences):
            if draft := drafts.get(sequence):
                tokens = [sequence.tokens[-1], *draft]
                plan.chunks[i] = Chunk(tokens, sequence.computed, sequence.blocks, len(tokens))
        return rows

    def _judge(self, plan: StepPlan[Sequence], result: StepResult) -> int:
        """Tell the policies how each guess fared, and forget them. Returns the count of tokens."""
        tokens = 0
        for sequence, sampled in zip(plan.sequences, result, strict=True):
            tokens += len(sampled or ())
            if guesses := sequence.sampler.guesses:
                policy = self._guessers.pop(sequence)
                for depth, (guess, sample) in enumerate(zip(guesses, sampled or (), strict=False)):
                    accepted = guess.token == sample.token
                    policy.judge(_kind(sequence, guess), guess.confidence, depth, accepted)
                guesses.clear()
        return tokens
