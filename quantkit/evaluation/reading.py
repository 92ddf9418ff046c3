"""How to read a KL divergence, in the one line that every report gives.

The bands are those into which the checkpoints of docs/quality.md fall.
"""

import math

_BANDS = {
    0.02: "A KL under 0.02 is a very small loss, like that of 8-bit weights.",
    0.1: "A KL of 0.02 to 0.1 is a small loss, like that of well-calibrated 4-bit weights.",
    0.3: "A KL of 0.1 to 0.3 is a clear loss, like that of simpler 4-bit methods.",
    math.inf: "A KL of 0.3 or more is a large loss: check the answers before you rely on them.",
}
_NOT_FINITE = "A KL that is not finite means that one of the models predicts NaN or infinity."


def read_kl(kl: float) -> str:
    """`kl` is in nats a token."""
    return next((reading for limit, reading in _BANDS.items() if kl < limit), _NOT_FINITE)
