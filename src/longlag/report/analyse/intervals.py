"""95% intervals that stay within what a metric can be."""

import math
import re
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

_TAIL = 0.025
_DRAWS = 20_000
_UNBOUNDED = re.compile(r"loss|mae|mse|nll|bits|perplexity")


class Estimate(NamedTuple):
    """A mean over `seeds`, and the ends of its interval, which are nan for one seed."""

    mean: float
    low: float
    high: float
    seeds: int


def share_interval(successes: int, trials: int) -> tuple[float, float]:
    """Clopper and Pearson's exact interval for a chance of success."""
    if not trials:
        return math.nan, math.nan
    low = betaincinv(successes, trials - successes + 1, _TAIL) if successes else 0
    high = betaincinv(successes + 1, trials - successes, 1 - _TAIL) if successes < trials else 1
    return float(low), float(high)


def estimate(name: str, values: np.ndarray, all_or_nothing: bool) -> Estimate:
    """The mean of metric `name` over seeds. `all_or_nothing` says that a seed solves the task or does not.

    A run does not record a metric's range, so it is read from the values: none below 0, and unless the name
    is that of a loss, none above 1.
    """
    mean, seeds = float(values.mean()), len(values)
    if seeds < 2:
        return Estimate(mean, math.nan, math.nan, seeds)
    floor = 0 if values.min() >= 0 else -math.inf
    ceiling = 1 if values.max() <= 1 and not _UNBOUNDED.search(name) else math.inf
    if (floor, ceiling) == (0, 1) and (all_or_nothing or np.isin(values, (0, 1)).all()):
        return Estimate(mean, *_bounded_interval(values), seeds)
    margin = float(stdtrit(seeds - 1, 1 - _TAIL) * values.std(ddof=1) / math.sqrt(seeds))
    return Estimate(mean, max(mean - margin, floor), min(mean + margin, ceiling), seeds)


def _bounded_interval(values: np.ndarray) -> tuple[float, float]:
    """Gaffke's interval for a mean in [0, 1]. For zeros and ones it is Clopper and Pearson's.

    Five seeds that all succeed have no spread, so Student's interval would rule out that a sixth fails. This
    one weighs the seeds at random together with one more, which is 0 for the lower end and 1 for the upper.
    """
    weights = _random_weights(len(values) + 1)
    means = weights[:, 1:] @ np.sort(values)
    tail = _TAIL - 2 * math.sqrt(_TAIL / _DRAWS)  # so that the error of drawing widens the interval
    low, high = np.quantile(means, tail), np.quantile(means + weights[:, 0], 1 - tail)
    return float(low), min(round(float(high), 12), 1.0)


@cache
def _random_weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet(np.ones(count), _DRAWS)
