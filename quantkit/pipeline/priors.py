"""Shrinking an expert's statistics towards its layer's, since it may have seen few tokens."""

from quantkit.calibration.general.runner import ExpertOps
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.models.layers import FeedForward, Site
from quantkit.models.ops import expand
from quantkit.models.weights import Weights

# The prior counts as this many tokens for each input of the site. A Hessian from fewer tokens than
# inputs is singular, and one from a few times as many is mostly noise in its small directions.
_TOKENS_AN_INPUT = 1.0


def shrink(
    statistics: Statistics, site: Site, expert: FeedForward, layer: Statistics, changed: Weights
) -> None:
    """`layer` is what all the experts read. `changed` must not have the site's new weights yet."""
    prior = _inner_prior(expert, layer, changed) if site.name == expert.down.name else layer
    statistics.shrink_towards(prior, _TOKENS_AN_INPUT * site.inputs)


def _inner_prior(expert: FeedForward, layer: Statistics, changed: Weights) -> Statistics:
    """What `down` would read if a sample of all tokens were routed to it."""
    down, sample = expert.down, layer.sample
    x = sample / changed.channel_scales.get(expert.gate_up.projections[0].name, 1)
    prior = Statistics(down.inputs, down.outputs, len(x), layer.level, x.device)
    prior.add(expand(ExpertOps(changed, device=x.device), expert, x))
    if layer.level >= StatsLevel.FLOAT_OUTPUTS:  # its targets are what it gives already
        prior.cross = changed.linears[down.projections[0].name].dense @ prior.hessian()
    return prior
