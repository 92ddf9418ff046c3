"""Whether to ask a proposer and for how many tokens, from its measured acceptance. No tensors."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from quantkit.runtime.speculation.costs import DraftCosts
from quantkit.runtime.speculation.pricing import Pricing

T = TypeVar("T")
MAX_DRAFT = 16  # tokens for one sequence in one step
_LOOKAHEAD = 8  # guesses not yet made that a forecast counts on
_HOPE = 0.7  # the acceptance expected of a proposer that has not been seen at work
_PRIOR, _MEMORY = 4, 48  # in guesses: the weight of an expectation, and the span of an average
_TRIAL_SHARE = 0.015  # of the time, what trying a proposer that does not pay may take
_TRIAL_STEPS = 4
FIRST_TRIAL_STEPS = 12  # these need no savings
_FIRST_TRIAL_LAG = 64
_REST_STEPS = 8  # between two looks at a proposer that does not pay


class _Rate:
    """The share of recent guesses that stood."""

    def __init__(self, mean: float) -> None:
        self.mean, self.weight = mean, _PRIOR

    def add(self, accepted: bool) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.mean += (accepted - self.mean) / self.weight

    @property
    def hope(self) -> float:
        """Above the mean while that rests on little, or a bad start would never be put right."""
        return self.mean + (1 - self.mean) * 2 / self.weight


class Prospect(NamedTuple):
    """A sequence that could draft in this step."""

    room: int  # for drafted tokens
    lag: int  # tokens that the proposer must catch up on first
    horizon: int  # tokens that the answer is expected to have left


class Policy:
    """In a step: `begin`; `choose`; `chance` and `keep` for each round of guesses; `judge`.

    `draft` is None for a proposer whose guesses cost nothing, which is therefore always asked.
    """

    def __init__(self, pricing: Pricing, draft: DraftCosts | None) -> None:
        self._pricing, self._draft = pricing, draft
        self._by_depth = [_Rate(_HOPE) for _ in range(MAX_DRAFT + _LOOKAHEAD)]
        self._by_grade: dict[tuple[Hashable, int], _Rate] = {}
        self._batch = self._rest = 0
        self._savings = 0.0  # seconds that trials may take
        # The steps that are left of a trial, and the catching up that it has paid for.
        self._trial, self._trial_lag = FIRST_TRIAL_STEPS if draft else 0, _FIRST_TRIAL_LAG

    def begin(self, batch: int) -> bool:
        """Start a step that decodes `batch` sequences. False if it should surely not draft."""
        self._savings += _TRIAL_SHARE * self._pricing.verify.at[batch]
        self._rest = self._rest - 1 if self._rest and batch == self._batch else 0
        self._batch = batch
        return not (self._rest or self._pricing.wants_plain_step)

    def choose(self, rows: int, prospects: Mapping[T, Prospect]) -> list[T]:
        """Which of them to ask the proposer about, in a step that has `rows` so far."""
        if self._draft is None or not prospects:
            return [*prospects]
        pricing, draft, count = self._pricing, self._draft, len(prospects)
        first = self._by_depth[0].mean
        chains = [self._forecast(first, 0, each.room, count) for each in prospects.values()]
        saved = pricing.best(chains, rows)[1] / pricing.price - draft.guessing.at[count]
        # For each token to come, since catching up has to pay for itself within the answer.
        saved /= count * pricing.speed_up
        if chosen := [
            key
            for key, each in prospects.items()
            if saved * each.horizon > draft.catch_up(each.lag)
        ]:
            return chosen
        cheapest = min(prospects, key=lambda key: prospects[key].lag)
        lag = prospects[cheapest].lag
        step = draft.guessing.at[1] + pricing.verify.at[rows + 1] - pricing.verify.at[rows]
        if self._savings >= draft.catch_up(lag) + _TRIAL_STEPS * step:
            self._savings, self._trial, self._trial_lag = 0.0, _TRIAL_STEPS, lag
            self._by_depth[0].weight = _PRIOR  # what was learnt back then may no longer hold
        if self._trial and lag <= self._trial_lag + MAX_DRAFT:
            return [cheapest]
        self._trial, self._rest = 0, _REST_STEPS
        return []

    def drafted(self, sequences: int, lag: int, seconds: float) -> None:
        """The proposer guessed for `sequences`, after catching up on `lag` tokens in all."""
        if self._draft:
            pricing = self._pricing
            pricing.spent += self._draft.guessing.at[sequences]
            if lag > MAX_DRAFT or pricing.steps % 8 == 0:  # a head's guess takes little longer
                self._draft.correct(sequences, lag, seconds / pricing.pace)

    def chance(self, kind: Hashable, confidence: float) -> float:
        """That a guess stands if those before it do."""
        return self._grade(kind, confidence).mean

    def keep(
        self, rows: int, depth: int, chances: Sequence[float], rooms: Sequence[int]
    ) -> list[int]:
        """For each new guess: 0 to give it no row, 1 to end its draft with it, more to go on.

        `chances` are that it stands with all before it, and `rows` are in the step so far.
        """
        chains = [
            self._forecast(chance, depth, room, len(chances))
            for chance, room in zip(chances, rooms, strict=True)
        ]
        lengths = self._pricing.best(chains, rows, explore=True)[0]
        if self._trial and chances and not depth:  # it takes a row to see what a row costs
            self._trial -= 1
            return [max(length, 1) for length in lengths]
        return lengths

    def judge(self, kind: Hashable, confidence: float, depth: int, accepted: bool) -> None:
        self._grade(kind, confidence).add(accepted)
        self._by_depth[depth].add(accepted)

    def _grade(self, kind: Hashable, confidence: float) -> _Rate:
        grade = min(int(confidence * 10), 9)
        if (kind, grade) not in self._by_grade:
            self._by_grade[kind, grade] = _Rate((grade + 0.5) / 10)
        return self._by_grade[kind, grade]

    def _forecast(self, chance: float, depth: int, room: int, sequences: int) -> list[float]:
        """The worth in tokens of a guess and of those that could follow it, less their drafting."""
        seconds = self._draft.guessing.at[sequences] / sequences if self._draft else 0.0
        charge = self._pricing.price * seconds
        chain = [chance]
        for rate in self._by_depth[depth + 1 : min(room, depth + _LOOKAHEAD)]:
            chance *= rate.hope
            if chance <= charge:
                break
            chain.append(chance - charge)
        return chain
