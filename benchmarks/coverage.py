"""How often the 95% interval holds the true drop.

python -m benchmarks.coverage
"""

from functools import cache

import numpy as np
from scipy import stats

from replay_trainer.evaluate.statistics import PairedDrop

# Each gives the items' differences in mean loss, whose true mean is 0.
SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "normal, uneven lengths": lambda rng, n: rng.normal(size=n),
    "normal, 5 items a document": lambda rng, n: rng.normal(size=n // 5).repeat(5) + rng.normal(size=n),
    "exponential": lambda rng, n: rng.exponential(size=n) - 1,
    "log-normal": lambda rng, n: rng.lognormal(size=n) - np.exp(0.5),
    "1 item in 20 loses 30 sd": lambda rng, n: rng.normal(size=n) + 30 * ((rng.random(n) < 0.05) - 0.05),
}


def loss_coverage(n, shape, trials=20_000):
    rng, covered = np.random.default_rng(0), 0
    documents = [index // 5 for index in range(n)] if "document" in shape else None
    for _ in range(trials):
        tokens = np.ceil(rng.lognormal(4, 0.8, n)) if "uneven" in shape else np.full(n, 50)
        low, high = PairedDrop.of(np.zeros(n), SHAPES[shape](rng, n) * tokens, tokens, "loss", documents).interval()
        covered += low <= 0 <= high
    return covered / trials


@cache
def binary_intervals(n):
    """The interval of every outcome that is not vanishingly unlikely, as rows of lost, gained, low and high."""
    rows = []
    for changed in range(min(n, n // 2 + 15) + 1):
        for lost in range(changed + 1):
            base, tuned = np.arange(n) < lost, (np.arange(n) >= lost) & (np.arange(n) < changed)
            rows.append((lost, changed - lost, *PairedDrop.of(base, tuned, np.ones(n), "accuracy").interval()))
    return np.array(rows).T


def binary_coverage(n, changing, share_lost):
    """Exact: the limit of a simulation in which each item changes with probability `changing`."""
    lost, gained, low, high = binary_intervals(n)
    chance = stats.binom.pmf(lost + gained, n, changing) * stats.binom.pmf(lost, lost + gained, share_lost)
    drop = 100 * changing * (2 * share_lost - 1)
    return chance[(low <= drop) & (drop <= high)].sum()


def main():
    print("| Differences | n = 30 | n = 200 |\n| --- | --: | --: |")
    for least in (0.02, 0.10):
        grid = [(changing, lost) for changing in np.arange(least, 0.3001, 0.005) for lost in np.linspace(0, 1, 21)]
        found = [[binary_coverage(n, *point) for point in grid] for n in (30, 200)]
        print(f"| right or wrong, {least:.0%} to 30% change |", *(f"{min(c):.1%} to {max(c):.1%} |" for c in found))
    for shape in SHAPES:
        print(f"| loss, {shape} |", *(f"{loss_coverage(n, shape):.1%} |" for n in (30, 200)))


if __name__ == "__main__":
    main()
