"""Exact two-sided p-values: the probability of a total no likelier than the observed one, as in R's binom.test."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bfbridge.spec import logmath as lm
from bfbridge.spec.walk import Site


def p_value(observations: Sequence[tuple[Site, np.ndarray]]) -> float | None:
    """For counts whose total is binomial or Poisson with known parameters; otherwise None."""
    families = {site.family.name for site, _ in observations}
    if not families <= {"Poisson", "Binomial", "Bernoulli"}:
        return None
    total = round(sum(float(np.sum(seen)) for _, seen in observations))
    rates = np.concatenate([np.broadcast_to(site.args[-1], site.shape).ravel() for site, _ in observations])
    with np.errstate(all="ignore"):
        if families == {"Poisson"}:
            mu = float(rates.sum())
            top = 3 * math.ceil(mu) + 1000  # less likely than a count of zero, and so than any count below the mean
            return _two_sided(total, mu, top, lambda k: lm.log_poisson(k, mu), lambda k: lm.log_gamma_tails(mu, k, 1))
        if "Poisson" not in families and np.all(rates == rates[0]):
            p, n = (
                float(rates[0]),
                round(sum(np.broadcast_to(site.ends[1], site.shape).sum() for site, _ in observations)),
            )
            return _two_sided(
                total, n * p, n, lambda k: lm.log_binomial(k, n, p), lambda k: lm.log_beta_tails(p, k, n - k + 1)
            )
    return None


def _two_sided(k: int, mean: float, top: int, log_mass: Callable[[int], Any], log_split: Callable[[int], Any]) -> float:
    """`log_split(j)` gives the log probabilities of j or more, and of fewer."""
    threshold = log_mass(k) + 1e-7  # so that rounding cannot separate equally likely counts
    if threshold == -np.inf:
        return 0.0
    if k == mean:
        return 1.0
    if k < mean:
        last_low, start = k, math.ceil(mean)
        first_high = start + bisect.bisect_left(range(start, top + 1), True, key=lambda j: log_mass(j) <= threshold)
    else:
        last_low = bisect.bisect_left(range(math.floor(mean) + 1), True, key=lambda j: log_mass(j) > threshold) - 1
        first_high = k
    low = np.exp(log_split(last_low + 1)[1]) if last_low >= 0 else 0.0
    high = np.exp(log_split(first_high)[0]) if k > mean or first_high <= top else 0.0
    return min(1.0, float(low + high))
