"""Whether to ask a proposer and for how many tokens, from its measured acceptance. No tensors."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from quantkit.runtime.speculation.costs import DraftCosts
from quantkit.runtime.speculation.pricing import Pricing

T = TypeVar("T")
MAX_DRAFT = 16  # tokens for one sequence in one step
_LOOKAHEAD = 8  # tokens not yet drafted that a forecast counts on
_INITIAL_ACCEPTANCE = 0.7  # assumed of a proposer until it has been measured
_PRIOR, _MEMORY = 4, 48  # in draft tokens: the prior's weight, and the moving average's span
_TRIAL_FRACTION = 0.015  # of the time, for trying again a proposer that does not pay
_TRIAL_STEPS = 4
FIRST_TRIAL_STEPS = 12  # these need no savings
_FIRST_TRIAL_LAG = 64
_REST_STEPS = 8  # between two looks at a proposer that does not pay


class _Rate:
    """An acceptance rate: a moving average that starts from a prior."""

    def __init__(self, mean: float) -> None:
        self.mean, self.weight = mean, _PRIOR

    def add(self, accepted: bool) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.mean += (accepted - self.mean) / self.weight

    @property
    def optimistic(self) -> float:
        """An upper confidence bound, without which a bad start would never be put right."""
        return self.mean + (1 - self.mean) * 2 / self.weight


class Prospect(NamedTuple):
    """A sequence that could draft in this step."""

    room: int  # for drafted tokens
    lag: int  # tokens that the proposer must catch up on first
    horizon: int  # tokens that the answer is expected to have left


class Policy:
    """In a step: `begin`; `choose`; `chance` and `keep` for each round of drafting; `record`.

    `costs` is None for a proposer whose drafts cost nothing, which is therefore always asked.
    """

    def __init__(self, pricing: Pricing, costs: DraftCosts | None) -> None:
        self._pricing, self._costs = pricing, costs
        self._by_depth = [_Rate(_INITIAL_ACCEPTANCE) for _ in range(MAX_DRAFT + _LOOKAHEAD)]
        self._by_confidence: dict[tuple[Hashable, int], _Rate] = {}
        self._batch = self._rest = 0
        self._savings = 0.0  # seconds that trials may take
        # The steps that are left of a trial, and the catching up that it has paid for.
        self._trial, self._trial_lag = FIRST_TRIAL_STEPS if costs else 0, _FIRST_TRIAL_LAG

    def begin(self, batch: int) -> bool:
        """Start a step that decodes `batch` sequences. False if it should surely not draft."""
        self._savings += _TRIAL_FRACTION * self._pricing.verify.at[batch]
        self._rest = self._rest - 1 if self._rest and batch == self._batch else 0
        self._batch = batch
        return not (self._rest or self._pricing.wants_plain_step)

    def choose(self, rows: int, prospects: Mapping[T, Prospect]) -> list[T]:
        """Which of them to ask the proposer about, in a step that has `rows` so far."""
        if self._costs is None or not prospects:
            return [*prospects]
        pricing, costs, count = self._pricing, self._costs, len(prospects)
        first = self._by_depth[0].mean
        chains = [self._forecast(first, 0, each.room, count) for each in prospects.values()]
        saved = pricing.best(chains, rows)[1] / pricing.price - costs.decode.at[count]
        # For each token to come, since catching up has to pay for itself within the answer.
        saved /= count * pricing.speed_up
        if chosen := [
            key
            for key, each in prospects.items()
            if saved * each.horizon > costs.catch_up(each.lag)
        ]:
            return chosen
        cheapest = min(prospects, key=lambda key: prospects[key].lag)
        lag = prospects[cheapest].lag
        step = costs.decode.at[1] + pricing.verify.at[rows + 1] - pricing.verify.at[rows]
        if self._savings >= costs.catch_up(lag) + _TRIAL_STEPS * step:
            self._savings, self._trial, self._trial_lag = 0.0, _TRIAL_STEPS, lag
            self._by_depth[0].weight = _PRIOR  # what was learnt back then may no longer hold
        if self._trial and lag <= self._trial_lag + MAX_DRAFT:
            return [cheapest]
        self._trial, self._rest = 0, _REST_STEPS
        return []

    def drafted(self, sequences: int, lag: int, seconds: float) -> None:
        """The proposer drafted for `sequences`, after catching up on `lag` tokens in all."""
        if self._costs:
            pricing = self._pricing
            pricing.spent += self._costs.decode.at[sequences]
            if lag > MAX_DRAFT or pricing.steps % 8 == 0:  # a head's pass takes little longer
                self._costs.correct(sequences, lag, seconds / pricing.pace)

    def chance(self, kind: Hashable, confidence: float) -> float:
        """The probability that a draft token is accepted, if those before it are."""
        return self._rate(kind, confidence).mean

    def keep(
        self, rows: int, depth: int, chances: Sequence[float], rooms: Sequence[int]
    ) -> list[int]:
        """For each new token: 0 to give it no row, 1 to end its draft with it, more to go on.

        `chances` are that it is accepted with all before it, and `rows` are in the step so far.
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

    def record(self, kind: Hashable, confidence: float, depth: int, accepted: bool) -> None:
        self._rate(kind, confidence).add(accepted)
        self._by_depth[depth].add(accepted)

    def _rate(self, kind: Hashable, confidence: float) -> _Rate:
        decile = min(int(confidence * 10), 9)
        if (kind, decile) not in self._by_confidence:
            self._by_confidence[kind, decile] = _Rate((decile + 0.5) / 10)
        return self._by_confidence[kind, decile]

    def _forecast(self, chance: float, depth: int, room: int, sequences: int) -> list[float]:
        """The expected gain from a draft token and each that could follow, net of drafting."""
        seconds = self._costs.decode.at[sequences] / sequences if self._costs else 0.0
        charge = self._pricing.price * seconds
        chain = [chance]
        for rate in self._by_depth[depth + 1 : min(room, depth + _LOOKAHEAD)]:
            chance *= rate.optimistic
            if chance <= charge:
                break
            chain.append(chance - charge)
        return chain
