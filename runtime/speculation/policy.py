"""How many tokens to draft, from measured acceptance and measured step times. No tensors.

Time has a price in tokens: the rate that the engine achieves. A guess gets a row in the step if the
chance that it stands is worth more than the time of that row.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.runtime.speculation.costs import Curve, DraftCosts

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
# A row count that was once timed too high would never be tried again, so some steps pay less.
_BARGAIN_EVERY, _BARGAIN = 16, 0.7
# Without plain steps to compare with, a loss would go unseen. One comes every so many steps, and
# sooner after one that took less than this share of the time expected.
_PLAIN_EVERY, _PLAIN_SOON, _SURPRISE = 64, 4, 0.85


class _Rate:
    """The share of recent guesses that stood."""

    def __init__(self, mean: float) -> None:
        self.mean, self.weight = mean, _PRIOR

    def add(self, stood: bool) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.mean += (stood - self.mean) / self.weight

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
    """In a step: `choose`; then `chance` and `keep` for each round of guesses; then `learn`.

    `draft` is None for a proposer whose guesses cost nothing, which is therefore always asked.
    """

    def __init__(self, verify: Curve, draft: DraftCosts | None) -> None:
        self._verify, self._draft = verify, draft
        self._by_depth = [_Rate(_HOPE) for _ in range(MAX_DRAFT + _LOOKAHEAD)]
        self._by_grade: dict[tuple[Hashable, int], _Rate] = {}
        # The machine's speed and the length of the contexts change all timings together. That
        # factor is followed apart, so that it does not bend the curves.
        self._pace, self._last_shape = 1.0, (0, 0)
        self._yield = self._effort = 1.0  # recent tokens and time, as multiples of plain decoding's
        self._price = self._spent = 0.0
        self._steps = self._rest = 0
        self._next_plain = _PLAIN_EVERY
        self._savings = 0.0  # seconds that trials may take
        # The steps that are left of a trial, and the catching up that it has paid for.
        self._trial, self._trial_lag = FIRST_TRIAL_STEPS if draft else 0, _FIRST_TRIAL_LAG

    def begin(self, batch: int) -> bool:
        """Start a step that decodes `batch` sequences. False if it should surely not draft."""
        self._steps += 1
        self._price = batch / self._verify.at[batch] * max(self._yield / self._effort, 1)
        self._spent = 0.0
        self._savings += _TRIAL_SHARE * self._verify.at[batch]
        self._rest = self._rest - 1 if self._rest and batch == self._last_shape[0] else 0
        return not self._rest and self._steps < self._next_plain

    def choose(self, batch: int, prospects: Mapping[T, Prospect]) -> list[T]:
        """Which of them to ask the proposer about."""
        if self._draft is None or not prospects:
            return [*prospects]
        draft, count = self._draft, len(prospects)
        first = self._by_depth[0].mean
        chains = [self._forecast(first, 0, each.room, count) for each in prospects.values()]
        saved = self._best(chains, batch, self._price)[1] / self._price - draft.guessing.at[count]
        # For each token to come, since catching up has to pay for itself within the answer.
        saved /= count * max(self._yield / self._effort, 1)
        if chosen := [
            key
            for key, each in prospects.items()
            if saved * each.horizon > draft.catch_up(each.lag)
        ]:
            return chosen
        cheapest = min(prospects, key=lambda key: prospects[key].lag)
        lag = prospects[cheapest].lag
        step = draft.guessing.at[1] + self._verify.at[batch + 1] - self._verify.at[batch]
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
            self._spent += self._draft.guessing.at[sequences]
            if lag > MAX_DRAFT or self._steps % 8 == 0:  # a head's guess takes little longer
                self._draft.correct(sequences, lag, seconds / self._pace)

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
        price = self._price * (1 if self._steps % _BARGAIN_EVERY else _BARGAIN)
        lengths = self._best(chains, rows, price)[0]
        if self._trial and chances and not depth:  # it takes a row to see what a row costs
            self._trial -= 1
            return [max(length, 1) for length in lengths]
        return lengths

    def judge(self, kind: Hashable, confidence: float, depth: int, stood: bool) -> None:
        self._grade(kind, confidence).add(stood)
        self._by_depth[depth].add(stood)

    def learn(self, batch: int, rows: int, tokens: int, seconds: float) -> None:
        """The model took `seconds` over `rows`, and gave `tokens`."""
        at = self._verify.at
        self._yield += (tokens / batch - self._yield) / 16
        self._effort += ((at[rows] + self._spent) / at[batch] - self._effort) / 16
        if batch != self._last_shape[0]:
            self._pace, self._last_shape = seconds / at[rows], (batch, rows)
        error = seconds / self._pace / at[rows]
        if rows != self._last_shape[1]:
            self._verify.correct(rows, seconds / self._pace, beside=self._last_shape[1])
        if rows == batch:
            self._next_plain = self._steps + (_PLAIN_SOON if error < _SURPRISE else _PLAIN_EVERY)
        self._pace *= min(max(error, 0.5), 2) ** 0.3
        self._last_shape = batch, rows

    def _grade(self, kind: Hashable, confidence: float) -> _Rate:
        grade = min(int(confidence * 10), 9)
        if (kind, grade) not in self._by_grade:
            self._by_grade[kind, grade] = _Rate((grade + 0.5) / 10)
        return self._by_grade[kind, grade]

    def _forecast(self, chance: float, depth: int, room: int, sequences: int) -> list[float]:
        """The worth in tokens of a guess and of those that could follow it, less their drafting."""
        seconds = self._draft.guessing.at[sequences] / sequences if self._draft else 0.0
        charge = self._price * seconds
        chain = [chance]
        for rate in self._by_depth[depth + 1 : min(room, depth + _LOOKAHEAD)]:
            chance *= rate.hope
            if chance <= charge:
                break
            chain.append(chance - charge)
        return chain

    def _best(self, chains: list[list[float]], rows: int, price: float) -> tuple[list[int], float]:
        """How much of each chain to verify beside `rows` others, and the tokens that it gains."""
        at = self._verify.at
        ranked = sorted(((w, i) for i, chain in enumerate(chains) for w in chain), reverse=True)
        total, best, taken = 0.0, 0.0, 0
        for count, (worth, _) in enumerate(ranked[: MAX_STEP_TOKENS - rows], 1):
            total += worth
            if (gain := total - price * (at[rows + count] - at[rows])) > best:
                best, taken = gain, count
        lengths = [0] * len(chains)
        for _, i in ranked[:taken]:
            lengths[i] += 1
        return lengths, best
