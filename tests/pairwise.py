"""Few rows that between them hold every pair of values, from a seed."""

import random
from itertools import combinations, product


def all_pairs(factors):
    """Each is a frozenset of two (factor, value)."""
    settings = ([(name, value) for value in values] for name, values in factors.items())
    return [frozenset(pair) for two in combinations(settings, 2) for pair in product(*two)]


def pairs_of(row):
    return {frozenset(pair) for pair in combinations(row.items(), 2)}


def covering_rows(factors, forbidden, costly, seed):
    """Rows that hold every pair but the `forbidden` ones, and then a row for each of those.

    A row starts from a pair that is still missing, and takes the values that add the most others.
    The `costly` settings are used, and above all together, only where that adds a pair.
    """
    rng = random.Random(seed)
    missing = dict.fromkeys(pair for pair in all_pairs(factors) if pair not in forbidden)

    def merit(row, setting):
        pairs = {frozenset((setting, other)) for other in row.items()}
        wasteful = any(pair <= costly and pair not in missing for pair in pairs)
        gain = sum(pair in missing for pair in pairs)
        return pairs.isdisjoint(forbidden), not wasteful, gain, setting not in costly, rng.random()

    def completed(pair):
        row = dict(pair)
        for name in rng.sample([*factors], len(factors)):
            if name not in row:
                row[name] = max(factors[name], key=lambda value: merit(row, (name, value)))
        return {name: row[name] for name in factors}

    rows = []
    while missing:
        first = sorted(dict(next(iter(missing))))  # the two earliest factors that miss a pair
        rows.append(completed(rng.choice([p for p in missing if sorted(dict(p)) == first])))
        missing = dict.fromkeys(pair for pair in missing if pair not in pairs_of(rows[-1]))
    return rows + [completed(pair) for pair in forbidden]
