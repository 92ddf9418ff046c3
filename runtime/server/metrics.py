"""Prometheus metrics. Counts are read from the scheduler when scraped, so a step pays nothing."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from quantkit.runtime.engine import Engine

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class _SchedulerCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        pool, counts = scheduler.cache.pool, scheduler.counts
        for name, meaning, value in (
            ("requests_running", "Sequences that hold KV blocks.", len(scheduler.running)),
            ("requests_waiting", "Sequences in the queue.", len(scheduler.waiting)),
            ("kv_blocks", "Blocks in the KV pool.", pool.size),
            ("kv_blocks_used", "Blocks that running sequences hold.", pool.held),
            ("kv_blocks_cached", "Free blocks that still hold a prefix.", pool.idle),
            ("kv_cache_usage_ratio", "Used blocks over all blocks.", pool.held / pool.size),
            ("swap_blocks_used", "Blocks in the swap pool.", scheduler.cache.swap.held),
            ("state_blocks", "Blocks that one recurrent state takes.", pool.state_blocks),
            ("state_snapshots", "Recurrent states in the prefix cache.", pool.cached_states),
            ("draft_acceptance_ratio", "Accepted over drafted tokens.", counts.acceptance_rate),
        ):
            yield GaugeMetricFamily(f"quantkit_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Forward passes.", counts.steps),
            ("prompt_tokens", "Prompt tokens, cached or not.", counts.prompt_tokens),
            ("prefix_cache_hit_tokens", "Prompt tokens found cached.", counts.cached_tokens),
            ("generated_tokens", "Tokens generated.", counts.generated_tokens),
            ("drafted_tokens", "Draft tokens that a step verified.", counts.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that saved a step.", counts.accepted_tokens),
            ("kv_slot_steps", "Token slots of used blocks, summed over steps.", counts.held_slots),
            ("kv_empty_slot_steps", "Of those, the slots with no token.", counts.empty_slots),
        ):
            yield CounterMetricFamily(f"quantkit_{name}", meaning, value)
        preemptions = CounterMetricFamily(
            "quantkit_preemptions", "Sequences that gave up their blocks.", labels=["mode"]
        )
        preemptions.add_metric(["swap"], counts.swapped)
        preemptions.add_metric(["recompute"], counts.dropped)
        yield preemptions


def latency(
    registry: CollectorRegistry, name: str, meaning: str, labels: Sequence[str] = ()
) -> Histogram:
    full_name = f"quantkit_{name}_seconds"
    return Histogram(full_name, meaning, labels, buckets=_SECONDS, registry=registry)


def make_registry(engine: Engine) -> CollectorRegistry:
    registry = CollectorRegistry()
    first = latency(registry, "time_to_first_token", "From arrival, queue included.")
    later = latency(registry, "time_between_tokens", "Within one sequence.")
    engine.on_first_token, engine.on_next_token = first.observe, later.observe
    registry.register(_SchedulerCollector(engine))
    ProcessCollector(registry=registry)
    return registry
