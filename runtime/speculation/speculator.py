"""A step with drafts: guess in rounds while the policy says that it pays, then verify at once."""

from collections.abc import Hashable
from time import perf_counter

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.models.ops import BLOCK_TOKENS, Chunk
from quantkit.runtime.jobs import Choice
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.sampling import Sampler
from quantkit.runtime.scheduler import Scheduler, StepPlan
from quantkit.runtime.speculation.costs import DraftCosts, time_rows
from quantkit.runtime.speculation.policy import MAX_DRAFT, Policy, Prospect
from quantkit.runtime.speculation.proposer import Learned, Proposer
from quantkit.runtime.speculation.verifier import Guess
from quantkit.runtime.worker import StepResult, Worker

_USUAL_ANSWER = 256  # tokens, until some answers have been seen to end


def _kind(choice: Choice, guess: Guess) -> Hashable:
    """The same confidence means another chance for greedy, seeded and unseeded answers."""
    return bool(choice.sampler.temperature), guess.source is None


class Speculator:
    def __init__(self, worker: Worker, proposer: Proposer, context: int) -> None:
        """Times both on the pool, so that must hold nothing yet."""
        self.proposer, self._worker = proposer, worker
        self._learned = proposer if isinstance(proposer, Learned) else None
        self._usual_answer = float(_USUAL_ANSWER)
        self._last_step: list[Choice] = []
        sampler = Sampler(SamplingParams(temperature=0), [0])

        def rehearse(rows: int) -> None:
            size = min(context, BLOCK_TOKENS)
            counts = (min(size, rows - first) for first in range(0, rows, size))
            chunks = [Chunk([0] * count, 0, [0], count) for count in counts]
            worker.run([], chunks, [sampler] * len(chunks))

        draft = None
        if learned := self._learned:
            guessing = time_rows(lambda rows: learned.rehearse(rows, guessing=True))
            reading = time_rows(lambda rows: learned.rehearse(rows, guessing=False))
            draft = DraftCosts(guessing, reading)
        self.policy = Policy(time_rows(rehearse), draft)

    def run(self, plan: StepPlan[Choice], scheduler: Scheduler[Choice]) -> StepResult:
        """As `Worker.run`, after lengthening the plan's chunks with drafts."""
        return self.end(plan, self.begin(plan, scheduler))

    def begin(self, plan: StepPlan[Choice], scheduler: Scheduler[Choice]) -> int:
        """Swap and draft. Returns the rows of a step that only decodes, or else 0."""
        self._worker.move(plan.swaps)
        if self._learned:
            self._learned.prepare(plan)
        # Beside a prompt, the kernels have no time to spare.
        if any(choice.computed + 1 != len(choice.tokens) for choice in plan.tracks):
            return 0
        batch = len(plan.chunks)
        return self._draft(plan, scheduler) if self.policy.begin(batch) else batch

    def end(self, plan: StepPlan[Choice], rows: int) -> StepResult:
        """In a pipeline, later steps may have begun since. Its timings are then rougher."""
        worker, started = self._worker, perf_counter()
        hidden = self.proposer.forward(worker, plan)
        result = worker.pick(hidden, plan.chunks, [choice.sampler for choice in plan.tracks])
        seconds = perf_counter() - started
        if self._learned:
            self._learned.settle(plan, hidden, result)
        for choice in self._last_step:
            if choice.finish_reason:
                self._usual_answer += (choice.generated - self._usual_answer) / 4
        self._last_step = plan.tracks
        if rows:
            self.policy.learn(len(plan.chunks), rows, self._judge(plan, result), seconds)
        return result

    def _draft(self, plan: StepPlan[Choice], scheduler: Scheduler[Choice]) -> int:
        """Returns the rows of the step.

        A sequence's last guess may get no row. The row before it still tells whether it would
        have stood, which the policy learns from. And since every guess that is made is put to the
        verifier, what is decided from a guess cannot bias its token.
        """
        proposer, policy, rows = self.proposer, self.policy, len(plan.chunks)
        able: dict[Choice, Prospect] = {}
        for choice in plan.tracks:
            left = choice.limit - len(choice.tokens)
            if (room := min(MAX_DRAFT, left - 1, proposer.room(choice))) > 0:
                # An answer that has run unusually long is expected to run as long again.
                horizon = min(left, max(int(self._usual_answer), choice.generated))
                able[choice] = Prospect(room, proposer.lag(choice), horizon)
        chances = dict.fromkeys(policy.choose(rows, able), 1.0)  # that all its guesses stand
        lag = min(sum(able[choice].lag for choice in chances), MAX_STEP_TOKENS - len(chances))
        drafts: dict[Choice, list[int]] = {}
        depth = 0
        while chances:
            started = perf_counter()
            guesses = proposer.guess([*chances], depth)
            policy.drafted(len(chances), 0 if depth else lag, perf_counter() - started)
            made: dict[Choice, float] = {}
            for (choice, chance), guess in zip(chances.items(), guesses, strict=True):
                if guess:
                    choice.sampler.guesses.append(guess)
                    made[choice] = chance * policy.chance(_kind(choice, guess), guess.confidence)
            lengths = policy.keep(rows, depth, [*made.values()], [able[c].room for c in made])
            chances, depth = {}, depth + 1
            for (choice, chance), length in zip(made.items(), lengths, strict=True):
                if length and scheduler.reserve(choice, len(choice.tokens) + depth):
                    drafts.setdefault(choice, []).append(choice.sampler.guesses[-1].token)
                    rows += 1
                    if length > 1:
                        chances[choice] = chance
        for i, choice in enumerate(plan.tracks):
            if draft := drafts.get(choice):
                tokens = [choice.tokens[-1], *draft]
                plan.chunks[i] = Chunk(tokens, choice.computed, choice.blocks, len(tokens))
        return rows

    def _judge(self, plan: StepPlan[Choice], result: StepResult) -> int:
        """Tell the policy how each guess fared, and forget them. Returns the count of tokens."""
        tokens = 0
        for choice, picks in zip(plan.tracks, result, strict=True):
            tokens += len(picks or ())
            if guesses := choice.sampler.guesses:
                for depth, (guess, pick) in enumerate(zip(guesses, picks or (), strict=False)):
                    stood = guess.token == pick.token
                    self.policy.judge(_kind(choice, guess), guess.confidence, depth, stood)
                guesses.clear()
        return tokens
