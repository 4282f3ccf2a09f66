"""The density at one point, or the mass of a region, from draws alone. Draws have shape (chain, draw, size)."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import optimize, special, stats

from bfbridge import stacks

MOST_DIMENSIONS = 3
_FEWEST_BEYOND = 5
_NEAREST = 60
_WIDEST = 6.0  # of the kernel's radius, in standard deviations
_CONFIDENCE = 0.999  # of a bound
_AGREEMENT = 2.7  # standard errors
_LARGEST_ERROR = 0.5


@dataclass(frozen=True)
class Measured:
    """A log density or mass. It is only a ceiling if the draws are "sparse" there, and a floor if they "pile up"."""

    log_value: float
    error: float = 0.0
    kind: Literal["estimate", "sparse", "pile up"] = "estimate"


def _inflation(series: np.ndarray) -> float:
    """How many draws are worth one independent draw."""
    return max(stacks.mean_error(series) ** 2 * series.size / series.var(), 1.0) if series.var() else 1.0


def _log_ceiling(count: np.ndarray, total: int, inflation: float) -> np.ndarray:
    """An upper confidence limit on the mass of a region that holds `count` of the draws."""
    return np.log(stats.gamma.ppf(_CONFIDENCE, count / inflation + 1) * inflation / total)


def mass(inside: np.ndarray, closeness: np.ndarray) -> Measured:
    """The share of draws in a region. `closeness` is any series that rises toward it, to judge mixing by."""
    count = int(inside.sum())
    inflation = _inflation(closeness >= np.quantile(closeness, 0.95))
    if count < _FEWEST_BEYOND * inflation:
        return Measured(float(_log_ceiling(np.array(count), inside.size, inflation)), 0.0, "sparse")
    # A few visits say little about how long a visit lasts.
    inflation = max(_inflation(inside), inflation * (count < 0.05 * inside.size))
    share = count / inside.size
    return Measured(float(np.log(share)), float(np.sqrt(inflation * (1 - share) / count)))


def _whitening(x: np.ndarray) -> np.ndarray:
    """A matrix that gives the draws unit spread, by measures that heavy tails do not disturb."""
    correlation = np.atleast_2d(np.corrcoef(stats.rankdata(x, axis=0).T)) if x.shape[1] > 1 else np.ones((1, 1))
    spread = stats.iqr(x, axis=0, scale="normal")
    return np.linalg.inv(np.linalg.cholesky(correlation) * spread[:, None]).T


def _power(volumes: np.ndarray, count: int) -> float:
    """The power of the volume at which mass grows around the point: one, where the density is finite and positive."""
    return float(1 / np.mean(np.log(volumes[count] / np.maximum(volumes[:count], 1e-300))))


def _local_fit(z: np.ndarray, grid: np.ndarray, cell: float, cusp: bool = False) -> tuple[float, np.ndarray]:
    """Fit a log-quadratic density within the unit ball by local likelihood (Loader, 1996).

    `grid` covers the part of the ball that is in the support. Returns the log density at the centre, and each
    draw's influence on it. `cusp` allows a corner at the centre, as a Laplace prior has.
    """

    def terms(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = np.column_stack([np.ones(len(points)), points])
        pairs = itertools.combinations_with_replacement(columns.T, 2)
        corner = [np.abs(points).sum(1)] * cusp
        return (1 - (points**2).sum(1)) ** 3, np.column_stack([a * b for a, b in pairs] + corner)

    near = (z**2).sum(1) < 1
    (kernel, basis), (grid_kernel, grid_basis) = terms(z[near]), terms(grid)
    moments = kernel @ basis / kernel.sum()
    weights = cell * grid_kernel

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = weights * np.exp(grid_basis @ coefficients)
        return fitted.sum() - moments @ coefficients, fitted @ grid_basis - moments

    def curvature(coefficients: np.ndarray) -> np.ndarray:
        return grid_basis.T * (weights * np.exp(grid_basis @ coefficients)) @ grid_basis

    start = -np.log(weights.sum()) * np.eye(len(moments))[0]
    best = optimize.minimize(loss, start, jac=True, hess=curvature, method="trust-exact", options={"gtol": 1e-8}).x
    influence = np.zeros(len(z))
    influence[near] = kernel * (basis @ np.linalg.pinv(curvature(best))[0]) / kernel.sum() * len(z)
    return float(best[0] + np.log(kernel.sum() / len(z))), influence


def _smoothed(x: np.ndarray, whitening: np.ndarray, leading: tuple[int, ...]) -> Measured:
    """Take the widest kernel whose fit agrees with those of the narrower ones (Lepski's rule)."""
    count, size = x.shape
    z, cube = x @ whitening, stats.qmc.Sobol(size, scramble=False).random_base2(8 + 2 * size)
    grid = 2 * cube + 1 / len(cube) - 1
    grid = grid[(grid**2).sum(1) < 1]
    narrowest = np.sort(np.linalg.norm(z, axis=1))[min(_NEAREST * size**2, count // 3)]
    radii = max(_WIDEST, 2 * narrowest) * 0.5 ** np.arange(0, 40, 0.5)
    low, high = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)  # The draws' range stands for the support.
    radii = radii[radii >= narrowest][::-1]

    def fit(radius: float, cusp: bool = False) -> tuple[float, np.ndarray]:
        places = radius * grid @ np.linalg.inv(whitening)
        value, influence = _local_fit(
            z / radius, grid[((places >= low) & (places <= high)).all(1)], 2**size / len(cube), cusp
        )
        return value - size * np.log(radius), influence

    fits = [fit(radius) for radius in radii]
    noise = np.sqrt(_inflation(fits[len(fits) // 2][1].reshape(leading)) / count)

    def agrees(index: int) -> bool:
        value, influence = fits[index]
        return all(
            abs(value - other) < (_AGREEMENT + 0.3 * steps) * noise * np.std(influence - theirs)
            for steps, (other, theirs) in enumerate(fits[:index][::-1])
        )

    chosen = next(index for index in reversed(range(len(fits))) if agrees(index))
    chosen -= 0 < chosen < len(fits) - 1  # The last to agree is already biased by about its own error.
    (value, _), (narrower, theirs) = fits[chosen], fits[max(chosen - 1, 0)]
    # What smoothing may still hide is judged from the next narrower fit.
    error = np.hypot(stacks.mean_error(theirs.reshape(leading)), value - narrower)
    if ((low < 0) & (high > 0)).all() and np.mean(z[:, 0] < 0) * np.mean(z[:, 0] > 0) > 0.02:
        # Smoothing rounds off a corner. If a wide fit finds a peak this sharp, what a corner would add is error too.
        wide = min(chosen + 3, len(fits) - 1)
        pointed, its = fit(radii[wide], cusp=True)
        if pointed - fits[wide][0] > 3 * noise * np.std(its - fits[wide][1]):
            error = np.hypot(error, 0.6 * max(min(pointed, fit(radii[chosen], cusp=True)[0] + error) - value, 0))
    return Measured(value + float(np.linalg.slogdet(whitening)[1]), float(error))


def _ceiling(z: np.ndarray, inflation: float) -> float:
    """If the density keeps falling to the point, it is below the average over a ball from there toward the draws."""
    size, centre = z.shape[1], np.median(z, axis=0)
    toward = z @ centre / np.linalg.norm(centre)
    diameters = np.sort((z**2).sum(1)[toward > 0] / toward[toward > 0])[:_NEAREST]
    log_volumes = size * np.log(np.sqrt(np.pi) * diameters / 2) - special.gammaln(size / 2 + 1)
    counts = np.arange(len(diameters)) + (toward <= 0).sum()
    # Bounds on the other coordinates may cut the ball.
    return float(np.min(_log_ceiling(counts, len(z), inflation) - log_volumes) + (size - 1) * np.log(2))


@np.errstate(all="ignore")
def density(draws: np.ndarray, point: np.ndarray) -> Measured:
    """The default: a local fit that respects bounds, or else a bound."""
    leading, x = draws.shape[:2], draws.reshape(-1, len(point)) - point
    whitening = _whitening(x)
    z = x @ whitening
    distance = np.linalg.norm(z, axis=1)
    inflation = _inflation((distance <= np.quantile(distance, 0.05)).reshape(leading))
    volumes, many = np.sort(distance) ** len(point), int(np.clip(len(x) // 10, _NEAREST, 2000))
    near, far = _power(volumes, _NEAREST), _power(volumes, many)
    beyond = len(np.unique(z[z @ np.median(z, axis=0) <= 0], axis=0))
    # With no draws beyond it, the point is on a bound of the support if the draws come right up to it.
    thin = (near > 1.6 or far > 1.7) if beyond < _FEWEST_BEYOND else (near > 2.5 or far > 2.5) and beyond > many
    found = None if thin else _smoothed(x, whitening, leading)
    if found is None or not found.error < _LARGEST_ERROR:
        return Measured(_ceiling(z, inflation) + float(np.linalg.slogdet(whitening)[1]), 0.0, "sparse")
    piled = np.log(far) < -0.1 - 3 * np.sqrt(inflation / many)
    return Measured(found.log_value, found.error, "pile up" if piled else "estimate")


def _average(terms: np.ndarray, draws: np.ndarray, point: np.ndarray) -> Measured:
    """A textbook estimate. Its gap from the default one counts as its bias."""
    if (careful := density(draws, point)).kind == "sparse" or not terms.any():
        return careful
    value = float(np.log(terms.mean()))
    return Measured(
        value, float(np.hypot(stacks.mean_error(terms / terms.mean()), value - careful.log_value)), careful.kind
    )


def kernel_density(draws: np.ndarray, point: np.ndarray) -> Measured:
    """The plain Gaussian kernel estimate, with Scott's bandwidth."""
    kernel = stats.multivariate_normal(point, stats.gaussian_kde(draws.reshape(-1, len(point)).T).covariance)
    return _average(kernel.pdf(draws).reshape(draws.shape[:2]), draws, point)


def window_density(draws: np.ndarray, point: np.ndarray, half_width: np.ndarray) -> Measured:
    """The share of draws in a window, over its width."""
    return _average((np.abs(draws - point) < half_width).all(-1) / np.prod(2 * half_width), draws, point)
