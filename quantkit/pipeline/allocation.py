"""Spending a plan's budget: `--size` and `--bits`."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.models.model import Model
from quantkit.phrases import format_bytes
from quantkit.pipeline.budget import Budget
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.stored_size import checkpoint_bytes


def with_widths(plan: Plan, picks: Mapping[str, int]) -> Plan:
    """With the schemes that `choose_widths` chose."""
    if not plan.budget:
        return plan
    schemes = {**plan.schemes, **plan.budget.schemes(picks)}
    return replace(plan, schemes={name: scheme for name, scheme in schemes.items() if scheme})


def choose_widths(model: Model, plan: Plan, noise: Mapping[str, float]) -> dict[str, int]:
    """`noise` is that of the units which have been measured."""
    if not (budget := plan.budget):
        return {}
    noise = budget.with_assumed(noise)
    if budget.size:
        return _within_size(model, plan, budget, budget.size, noise)
    assert budget.mean_bits
    least = with_widths(plan, {})
    spare = budget.mean_bits * sum(map(plan.size, plan.spec.sites)) - least.bits
    if spare < 0:
        raise QuantkitError(
            f"The recipe's widths and overrides already make a mean of {least.mean_bits:.2f} bits. "
            "Raise --bits, or remove an override."
        )
    return budget.choose(noise, spare)


def _within_size(
    model: Model, plan: Plan, budget: Budget, size: int, noise: Mapping[str, float]
) -> dict[str, int]:
    least = checkpoint_bytes(model, with_widths(plan, {}))
    if least > size:
        raise QuantkitError(
            f"{model.source.name} cannot fit in {format_bytes(size)}: with the fewest bits, its "
            f"weights take {format_bytes(least)} ({least:,} bytes). Raise --size, or take a "
            "smaller model."
        )
    spare = size - least
    while True:  # the files' headers grow a little with the choice
        picks = budget.choose(noise, spare)
        if (over := checkpoint_bytes(model, with_widths(plan, picks)) - size) <= 0:
            return picks
        spent = (x.options[picks.get(x.name, 0)].cost - x.options[0].cost for x in budget.units)
        spare = max(0, sum(spent) - over)


def allocate(model: Model, plan: Plan) -> Plan:
    """With the choice that suits a typical model."""
    return with_widths(plan, choose_widths(model, plan, {}))
