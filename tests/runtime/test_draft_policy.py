"""Draft lengths follow acceptance and cost. Time is simulated: each pass moves a clock."""

import math
import random
from dataclasses import replace

import pytest
from drafting import counts_of, engine_of, load
from heads import save_untrained
from tiny import random_tokens, save_tiny

from quantkit import SamplingParams
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.model import Model
from quantkit.runtime import engine, startup
from quantkit.runtime.sampling.sampler import Sampler
from quantkit.runtime.speculation import costs, speculator

GREEDY = SamplingParams(max_tokens=128, temperature=0, ignore_eos=True)


class Machine:
    """A pass takes one unit of time for up to `free_rows`, and more in proportion beyond."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.now, self.rng = folder, 0.0, random.Random(0)
        self.free_rows, self.draft_cost, self.accuracy, self.jitter = 3, 0.1, 1.0, 0.0
        open_backend, sample_draft = startup.open_backend, Sampler.sample_draft

        def clocked(model, *where, **options):
            backend = open_backend(model, *where, **options)
            forward, is_draft = backend.forward, hasattr(model, "tokens")

            def run(chunks, hidden_states=None):
                cost = max(1, sum(len(chunk.tokens) for chunk in chunks) / self.free_rows)
                cost *= 1 + self.jitter * self.rng.expovariate(1)
                self.now += cost * (self.draft_cost if is_draft else 1)
                return forward(chunks, hidden_states)

            backend.forward = run
            return backend

        def fallible(*arguments):
            right = sample_draft(*arguments)._replace(confidence=0.9)  # it boasts, whatever it does
            return right if self.rng.random() < self.accuracy else right._replace(token=0)

        monkeypatch.setattr(startup, "open_backend", clocked)
        monkeypatch.setattr(Sampler, "sample_draft", fallible)
        for module in (costs, engine, speculator):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)

    def start(self, speculate=None, **settings):
        vars(self).update(settings)
        self.plain, self.llm = load(self.folder), load(self.folder, speculate or self.folder, None)

    def speed_up(self, requests=1, clients=1, length=30, params=GREEDY):
        """Also leaves the mean length of a draft in `drafted`."""
        before, took = replace(counts_of(self.llm)), {self.plain: 0.0, self.llm: 0.0}
        for _ in range(requests):
            prompts = [random_tokens(length, self.rng.getrandbits(30)) for _ in range(clients)]
            for llm in took:
                started = self.now
                llm.generate(prompts, params)
                took[llm] += self.now - started
        after = counts_of(self.llm)
        self.drafted = (after.drafted_tokens - before.drafted_tokens) / (after.steps - before.steps)
        return took[self.plain] / took[self.llm]


@pytest.fixture
def machine(tiny, monkeypatch):
    return Machine(tiny(), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("free_rows", "accuracy"), [(3, 0.7), (8, 0.7), (8, 0.95), (2, 0.5)])
@pytest.mark.parametrize("jitter", [0, 0.15])
def test_it_comes_near_the_best_fixed_length(machine, free_rows, accuracy, jitter):
    def speed_up(length):
        tokens = sum(accuracy**i for i in range(length + 1))
        return tokens / (max(1, (length + 1) / free_rows) + 0.1 * length)

    machine.start(free_rows=free_rows, accuracy=accuracy, jitter=jitter)
    long = replace(GREEDY, max_tokens=400)
    assert machine.speed_up(2, length=2, params=long) > 0.85 * max(map(speed_up, range(17)))


@pytest.mark.parametrize("draft_cost", [0.02, 0.35, 1.0])
def test_a_useless_draft_costs_little_from_the_first_request_on(machine, caplog, draft_cost):
    machine.start(accuracy=0, draft_cost=draft_cost)
    assert "No draft token was accepted" in caplog.text
    assert machine.speed_up() > 0.96
    assert machine.speed_up(6) > 0.96


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_a_full_batch_is_not_slowed_by_a_good_draft(machine, speculate):
    machine.start(speculate, accuracy=0.8, draft_cost=0.35, jitter=0.1)
    assert machine.speed_up(clients=16) > 0.96


def test_the_slow_first_run_of_a_shape_is_not_taken_for_its_cost(machine):
    seen = set()

    def run(rows):
        machine.now += max(1, rows / 64) + 100 * (rows not in seen)
        seen.add(rows)

    curve = costs.time_rows(run, Model(machine.folder).spec)
    assert [curve.at[rows] for rows in (1, 20, 64, 512)] == pytest.approx([1, 1, 1, 8])


def test_a_row_of_a_mixture_is_priced_by_the_experts_that_it_adds(tmp_path, monkeypatch):
    """Here a pass takes a unit of time for each expert that it reads."""
    folder = save_tiny(tmp_path, "mixtral", num_local_experts=32, num_hidden_layers=1)
    read, experts = [], ReferenceOps.experts

    def counted(ops, x, routes, routed):
        read.append(len(routes[:, :2].unique()))
        return experts(ops, x, routes, routed)

    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    monkeypatch.setattr(ReferenceOps, "experts", counted)
    monkeypatch.setattr(costs, "perf_counter", lambda: sum(read))
    monkeypatch.setattr(startup, "_warm_up", lambda engine: None)
    at = engine_of(load(folder, "ngram", None)).speculator._pricing.verify.at
    assert 2 == at[1] < at[4] < at[32] <= 32


def test_a_batch_drafts_where_rows_are_free(machine):
    machine.start(accuracy=0.8, free_rows=64)
    assert machine.speed_up(clients=16) > 1.6


def test_heads_are_not_asked_once_lookup_has_filled_the_step(machine, tmp_path):
    machine.start(save_untrained(tmp_path, machine.folder, "medusa"), free_rows=10_000)
    repeating = replace(GREEDY, max_tokens=60, logit_bias={7: 100})
    prompts = [[7] * 6] * 44 + [[seed] for seed in range(20)]
    requests = [repeating] * 44 + [replace(GREEDY, max_tokens=12, frequency_penalty=2)] * 20
    assert machine.llm.generate(prompts, requests) == machine.plain.generate(prompts, requests)
    assert counts_of(machine.llm).accepted_tokens > 2000


def test_drafting_stops_and_starts_again_as_acceptance_changes(machine):
    machine.start(accuracy=0.8)
    assert machine.speed_up() > 1.5
    machine.accuracy = 0
    machine.speed_up()
    assert machine.speed_up(3) > 0.96
    assert machine.drafted < 0.05
    machine.accuracy = 0.8
    machine.speed_up(2)
    assert machine.speed_up() > 1.5


def test_lengths_follow_costs_that_differ_from_those_at_start_up(machine):
    machine.start(accuracy=0.8, free_rows=8)
    machine.speed_up()
    assert machine.drafted > 4
    machine.free_rows = 1
    machine.speed_up(4)
    assert machine.speed_up(2) > 0.93
    machine.free_rows = 8
    machine.speed_up(8)
    assert machine.speed_up() > 1.6


def test_it_learns_that_answers_stop_long_before_their_limit(machine):
    machine.start(accuracy=0.8, draft_cost=0.2)
    ten_tokens = {"logit_bias": {7: 100, 8: 80}, "frequency_penalty": 2, "stop_token_ids": [8]}
    params = replace(GREEDY, max_tokens=None, **ten_tokens)
    machine.speed_up(12, length=300, params=params)
    assert machine.speed_up(6, length=300, params=params) > 0.96


def test_a_draft_that_gives_nan_is_turned_off(machine, tmp_path):
    broken = save_tiny(tmp_path, edit=lambda model: model.model.norm.weight.fill_(math.nan))
    machine.start(broken, draft_cost=0.2)
    assert machine.speed_up(2) > 0.96


def test_a_long_prompt_is_not_read_for_a_short_answer(machine):
    machine.start(accuracy=0.8, draft_cost=0.2)
    machine.speed_up(length=300, params=replace(GREEDY, max_tokens=10))
    assert machine.drafted == 0
    assert machine.speed_up(length=300, params=replace(GREEDY, max_tokens=200)) > 1.1
