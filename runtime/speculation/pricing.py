"""What a row of a step is worth, from measured step times. No tensors.

Time has a price in tokens: the rate that the engine achieves. A draft token gets a row in the step
if its chance of being accepted is worth more than the time of that row.
"""

from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.runtime.speculation.costs import Curve

# Exploration: some steps discount rows, or a count once timed too high would never be tried again.
_EXPLORE_EVERY, _EXPLORE_DISCOUNT = 16, 0.7
# Without plain steps to compare with, a loss would go unseen. One comes every so many steps, and
# sooner after one that took less than this fraction of the time expected.
_PLAIN_EVERY, _PLAIN_SOON, _SURPRISE = 64, 4, 0.85


class Pricing:
    """The cost of verifying on the target, which is the same for all of its proposers."""

    def __init__(self, verify: Curve) -> None:
        self.verify = verify
        # The machine's speed and the length of the contexts change all timings together. That
        # factor is followed apart, so that it does not bend the curves.
        self.pace, self._last_shape = 1.0, (0, 0)
        self._yield = self._effort = 1.0  # recent tokens and time, as multiples of plain decoding's
        self.steps, self._next_plain = 0, _PLAIN_EVERY
        self.speed_up = 1.0
        self.price = 0.0  # tokens a second
        self.spent = 0.0  # seconds of this step's drafting

    def begin(self, batch: int) -> None:
        """Start a step that decodes `batch` sequences."""
        self.steps += 1
        self.speed_up = max(self._yield / self._effort, 1)
        self.price, self.spent = batch / self.verify.at[batch] * self.speed_up, 0.0

    @property
    def wants_plain_step(self) -> bool:
        return self.steps >= self._next_plain

    def best(
        self, chains: list[list[float]], rows: int, *, explore: bool = False
    ) -> tuple[list[int], float]:
        """How much of each chain to verify beside `rows` others, and the tokens that it gains."""
        at = self.verify.at
        price = self.price * (
            _EXPLORE_DISCOUNT if explore and self.steps % _EXPLORE_EVERY == 0 else 1
        )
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

    def learn(self, batch: int, rows: int, tokens: int, seconds: float) -> None:
        """The model took `seconds` over `rows`, and gave `tokens`."""
        at = self.verify.at
        self._yield += (tokens / batch - self._yield) / 16
        self._effort += ((at[rows] + self.spent) / at[batch] - self._effort) / 16
        if batch != self._last_shape[0]:
            self.pace, self._last_shape = seconds / at[rows], (batch, rows)
        error = seconds / self.pace / at[rows]
        if rows != self._last_shape[1]:
            self.verify.correct(rows, seconds / self.pace, beside=self._last_shape[1])
        if rows == batch:
            self._next_plain = self.steps + (_PLAIN_SOON if error < _SURPRISE else _PLAIN_EVERY)
        self.pace *= min(max(error, 0.5), 2) ** 0.3
        self._last_shape = batch, rows
