"""Simulates how often the 95% intervals hold the true value, and how wide they are. Prints Markdown."""

import argparse
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from negotiation_trl.evaluation.intervals import Array, Tally, intervals_over_seeds
from negotiation_trl.evaluation.metrics import GAME_REWARDS
from negotiation_trl.terminal import markdown_table

Shape = tuple[int, ...]
Draw = Callable[[Generator, Shape], Array]  # each product's mean over its episodes
EPISODES = 4


def _or_else(rng: Generator, chance: float, value: float | Array, usual: Array) -> Array:
    return np.where(rng.random(usual.shape) < chance, value, usual)


def _bargainer(rng: Generator, shape: Shape) -> Array:
    """Products differ in what a deal earns, one in ten allows none, and one episode in twenty breaks a rule."""
    deals = _or_else(rng, 0.1, 0, rng.beta(4, 5, shape))
    return _or_else(rng, 0.05, -1, np.broadcast_to(deals, (EPISODES, *shape))).mean(0)


def _share(chance: float) -> Draw:
    """All episodes of a product end alike, which is the hardest case."""
    return lambda rng, shape: (rng.random(shape) < chance).astype(float)


REWARDS: dict[str, Draw] = {
    "a bargainer": _bargainer,
    "a beginner, 40% at −1": lambda rng, shape: _or_else(rng, 0.4, -1, rng.beta(1, 4, shape)),
    "steady, but 10% of products at −1": lambda rng, shape: _or_else(rng, 0.1, -1, rng.beta(20, 20, shape)),
    "steady, but 3% at −1": lambda rng, shape: _or_else(rng, 0.03, -1, rng.beta(20, 20, shape)),
    "rare deals, 90% at 0": lambda rng, shape: _or_else(rng, 0.9, 0, rng.beta(2, 2, shape)),
}
SHARES = {f"a share of {chance:.0%}": _share(chance) for chance in (0.02, 0.1, 0.5, 0.8)}
WITHOUT_A_RANGE: dict[str, Draw] = {
    "a bargainer's reward, range unknown": _bargainer,
    "right or wrong, 90% right, range unknown": _share(0.9),
    "log-normal, as tokens are": lambda rng, shape: rng.lognormal(0, 0.6, shape),
    "log-normal, as dollars are": lambda rng, shape: rng.lognormal(0, 1.2, shape),
}
KINDS = REWARDS | SHARES | WITHOUT_A_RANGE


def coverage(kind: str, arm: Array, baseline: Array | None, truth: float) -> tuple[float, float, float]:
    """From (seeds, products, trials): the share that were not wrong, the share given, and their median width."""
    names = [str(trial) for trial in range(arm.shape[2])]  # a metric for each trial
    shares, ranges = names if kind in SHARES else [], dict.fromkeys(names if kind in REWARDS else [], GAME_REWARDS)

    def tallies(seeds: Array) -> list[Tally]:
        return [Tally(names, seed, np.ones_like(seed), (), shares, ranges) for seed in seeds]

    found = intervals_over_seeds(tallies(arm), [] if baseline is None else tallies(baseline)).values()
    low, high = (np.array([each[end] for each in found], dtype=float) for end in ("low", "high"))
    wrong, widths = (truth < low) | (truth > high), (high - low)[~np.isnan(low)]
    return 1 - wrong.mean(), len(widths) / len(names), float(np.median(widths)) if len(widths) else np.nan


def over_products(kind: str, products: int, paired: bool, trials: int) -> tuple[float, float, float]:
    """A paired arm is the baseline on most products, and on the others has the better of two tries."""
    rng, draw = np.random.default_rng(0), KINDS[kind]

    def arms(shape: Shape) -> tuple[Array, Array]:
        baseline = draw(rng, shape)
        return _or_else(rng, 0.3, np.maximum(draw(rng, shape), draw(rng, shape)), baseline), baseline

    (all_better, all_usual), (better, usual) = arms((500_000,)), arms((1, products, trials))
    if paired:
        return coverage(kind, better, usual, (all_better - all_usual).mean())
    return coverage(kind, usual, None, all_usual.mean())


def over_seeds(seeds: int, products: int, spread: float, paired: bool, trials: int) -> tuple[float, float, float]:
    """Bargainers whose deals are better or worse by seed. `spread` is the deviation of their mean rewards."""
    rng, mean = np.random.default_rng(0), 0.95 * 0.9 * 4 / 9 - 0.05
    deals = _or_else(rng, 0.1, 0, rng.beta(4, 5, (products, trials)))

    def arm() -> Array:
        skill = 1 + rng.normal(0, spread / (mean + 0.05), (seeds, 1, trials))
        return _or_else(rng, 0.05, -1, np.broadcast_to(deals * skill, (EPISODES, seeds, products, trials))).mean(0)

    return coverage("a bargainer", arm(), arm() if paired else None, 0 if paired else mean)


def _cell(covered: float, given: float, width: float) -> str:
    if not given:
        return "too few"
    return f"{covered:.1%} ({width:.2f})" + (f", {1 - given:.0%} not given" if given < 0.995 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials, sizes = parser.parse_args().trials, [5, 20, 64, 128]
    for paired in (False, True):
        rows = [["Paired differences" if paired else "Means", *(f"{size} products" for size in sizes)]]
        for kind in KINDS:
            rows.append([kind, *(_cell(*over_products(kind, size, paired, trials)) for size in sizes)])
        for seeds, spread in [(seeds, spread) for seeds in (2, 3, 5) for spread in (0, 0.06)]:
            cells = [_cell(*over_seeds(seeds, size, spread, paired, trials)) for size in sizes]
            rows.append([f"{seeds} seeds, {spread} apart", *cells])
        print(markdown_table(rows), end="\n\n")


if __name__ == "__main__":
    main()
