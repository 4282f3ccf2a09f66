"""Log densities and tail masses that keep their digits at counts of 1e9 and far out in the tails.

Differences of log-gamma functions lose six digits at such counts. Every density here is instead built from
the saddle-point form of the Poisson mass, in which the large terms cancel before they are computed.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

LOG_2PI = math.log(2 * math.pi)
_log_gamma = np.vectorize(math.lgamma, otypes=[float])


def log_poisson(k: Any, mu: Any) -> Any:
    """log(mu^k exp(-mu) / k!) for any real k >= 0."""
    k, mu = np.broadcast_arrays(np.asarray(k, float), np.asarray(mu, float))
    with np.errstate(all="ignore"):
        excess = (mu - k) / k
        log_ratio = np.where(excess > -0.5, np.log1p(excess), np.log(mu) - np.log(k))
        stirling_error = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * k**2)) / k**2) / k**2) / k
        result = np.array(k * (log_ratio - excess) - stirling_error - (LOG_2PI + np.log(k)) / 2)
        small = (k >= 0) & (k < 20)
        result[small] = np.where(k > 0, k * np.log(mu), 0)[small] - mu[small] - _log_gamma(k[small] + 1)
    return np.where(k < 0, -np.inf, result)


def log_binomial(k: Any, n: Any, p: Any) -> Any:
    return log_poisson(k, n * p) + log_poisson(n - k, n * (1 - p)) - log_poisson(n, n)


def log_multinomial(counts: Any, n: Any, p: Any) -> Any:
    mass = log_poisson(counts, np.asarray(n)[..., None] * p).sum(-1) - log_poisson(n, n)
    return np.where(np.isclose(np.sum(counts, -1), n, rtol=1e-13, atol=0), mass, -np.inf)


def log_gamma_density(x: Any, shape: Any, rate: Any) -> Any:
    inside = log_poisson(shape, rate * x) + np.log(shape) - np.log(x)
    return np.where(x == 0, _log_power_at_zero(shape) + np.log(rate), inside)


def log_beta_density(x: Any, a: Any, b: Any) -> Any:
    inside = _log_beta_on_logits(x, 1 - x, a, b) - np.log(x) - np.log1p(-x)
    at_edge = np.where(x == 0, _log_power_at_zero(a) + np.log(b), _log_power_at_zero(b) + np.log(a))
    return np.where((x == 0) | (x == 1), at_edge, inside)


def log_dirichlet_density(x: Any, a: Any) -> Any:
    total = np.sum(a, -1)
    return log_multinomial(a, total, x) + np.log(a / x).sum(-1) - np.log(total)


def log_normal_density(x: Any, mu: Any, sigma: Any) -> Any:
    return -(((x - mu) / sigma) ** 2 + LOG_2PI) / 2 - np.log(sigma)


def log_student_density(x: Any, nu: Any, mu: Any, sigma: Any) -> Any:
    constant = _log_gamma((nu + 1) / 2) - _log_gamma(nu / 2) - np.log(nu * np.pi) / 2
    return constant - np.log(sigma) - (nu + 1) / 2 * np.log1p(((x - mu) / sigma) ** 2 / nu)


def log_beta_binomial(k: Any, a: Any, b: Any, n: Any) -> Any:
    p = (a + k) / (a + b + n)  # likelihood times prior over posterior, which is the same at any point
    return log_binomial(k, n, p) + log_beta_density(p, a, b) - log_beta_density(p, a + k, b + n - k)


def log_negative_binomial(k: Any, mu: Any, alpha: Any) -> Any:
    return log_binomial(k, k + alpha, mu / (mu + alpha)) + np.log(alpha / (k + alpha))


def _log_power_at_zero(shape: Any) -> Any:
    return np.select([shape > 1, shape < 1], [-np.inf, np.inf], 0.0)


def _log_beta_on_logits(x: Any, rest: Any, a: Any, b: Any) -> Any:
    """The log density of logit(x). `rest` is 1 - x, given apart so that it keeps its digits."""
    n = a + b
    return log_poisson(a, n * x) + log_poisson(b, n * rest) - log_poisson(n, n) + np.log(a * b / n)


def _log_tail(tail: Any, shape: Any, log_density_at: Callable[..., Any], *columns: Any) -> Any:
    """log(tail), recomputed by Gauss-Laguerre quadrature where SciPy underflows or, at large shapes, loses digits.

    The last of `columns` is the log density's slope at the bound. `log_density_at(step, *others)` moves from there.
    """
    result = np.array(np.log(tail))
    far = ((tail < 1e-250) | ((tail < 1e-5) & (shape > 1000))) & (columns[0] > 0) & (columns[0] < np.inf)
    if np.any(far):
        nodes, weights = np.polynomial.laguerre.laggauss(40)
        *others, slope = (np.broadcast_to(column, far.shape)[far][:, None] for column in columns)
        terms = log_density_at(-nodes / slope, *others) + nodes + np.log(weights) - np.log(np.abs(slope))
        result[far] = np.logaddexp.reduce(terms, axis=-1)
    return result


def _log_beta_below(x: Any, rest: Any, a: Any, b: Any) -> Any:
    from scipy import special

    def log_density_at(step: Any, x: Any, rest: Any, a: Any, b: Any) -> Any:
        moved = x * np.exp(step)
        return _log_beta_on_logits(moved / (moved + rest), rest / (moved + rest), a, b)

    tail = np.where(x <= 0.5, special.betainc(a, b, x), special.betaincc(b, a, rest))
    return _log_tail(tail, np.minimum(a, b), log_density_at, x, rest, a, b, a * rest - b * x)


def log_beta_tails(x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The log mass below and above x."""
    x = np.clip(x, 0, 1)
    return _log_beta_below(x, 1 - x, a, b), _log_beta_below(1 - x, x, b, a)


def log_gamma_tails(x: Any, shape: Any, rate: Any) -> tuple[Any, Any]:
    from scipy import special

    def log_density_at(step: Any, z: Any, shape: Any) -> Any:
        return log_poisson(shape, z * np.exp(step)) + np.log(shape)

    z = np.maximum(x, 0) * rate
    below = _log_tail(special.gammainc(shape, z), shape, log_density_at, z, shape, shape - z)
    above = _log_tail(special.gammaincc(shape, z), shape, log_density_at, z, shape, shape - z)
    return np.where(above < -1, np.log1p(-np.exp(above)), below), np.where(below < -1, np.log1p(-np.exp(below)), above)


def log_normal_tails(x: Any, mu: Any, sigma: Any) -> tuple[Any, Any]:
    from scipy import special

    return special.log_ndtr((x - mu) / sigma), special.log_ndtr((mu - x) / sigma)


def log_mass_between(lower_tails: tuple[Any, Any], upper_tails: tuple[Any, Any]) -> Any:
    """The log mass between two bounds from their log tails, subtracting on the side where the tails are small."""
    (below_lower, above_lower), (below_upper, above_upper) = lower_tails, upper_tails
    left = below_upper < above_lower
    larger, smaller = np.where(left, below_upper, above_lower), np.where(left, below_lower, above_upper)
    return larger + np.log(-np.expm1(smaller - larger))


def log_gamma_order(smaller: tuple[float, float], larger: tuple[float, float]) -> float:
    """log P(X < Y) for independent gamma variables, each given as (shape, rate)."""
    total = smaller[1] + larger[1]
    return float(_log_beta_below(smaller[1] / total, larger[1] / total, smaller[0], larger[0]))


def log_normal_order(smaller: tuple[float, float], larger: tuple[float, float]) -> float:
    """log P(X < Y) for independent normal variables, each given as (mean, sd)."""
    return float(log_normal_tails(0, smaller[0] - larger[0], math.hypot(smaller[1], larger[1]))[0])


def log_beta_order(smaller: tuple[float, float], larger: tuple[float, float]) -> float:
    """log P(X < Y) for independent beta variables, each given as (a, b). NaN if the quadrature does not settle."""
    if sum(1 / shape for shape in smaller) < sum(1 / shape for shape in larger):
        # Integrate over the narrower variable, so that the other's distribution function is smooth on the grid.
        smaller, larger = larger[::-1], smaller[::-1]

    def log_integrand(logits: np.ndarray) -> np.ndarray:
        x, rest = 1 / (1 + np.exp(-logits)), 1 / (1 + np.exp(logits))
        return _log_beta_on_logits(x, rest, *larger) + _log_beta_below(x, rest, *smaller)

    # The integrand is log-concave on the logit scale: zoom in on where it is within 45 nats of its peak.
    grid = np.linspace(-600, 600, 201)
    for _ in range(6):
        heights = log_integrand(grid)
        kept = np.flatnonzero(heights > heights.max() - 45)
        if not kept.size:
            return math.nan
        grid = np.linspace(grid[max(kept[0] - 1, 0)], grid[min(kept[-1] + 1, 200)], 201)
    grid, step = np.linspace(grid[0], grid[-1], 4001, retstep=True)
    heights = log_integrand(grid) + np.log(step)
    fine, coarse = np.logaddexp.reduce(heights), np.logaddexp.reduce(heights[::2]) + math.log(2)
    settled = abs(fine - coarse) < 1e-8 + 1e-13 * abs(fine) and max(heights[0], heights[-1]) < fine - 25
    return float(fine) if settled else math.nan
