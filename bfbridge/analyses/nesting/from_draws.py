"""The density ratio from draws alone."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from scipy import stats

from bfbridge.analyses.nesting import smoothing
from bfbridge.analyses.nesting.draws import Draws
from bfbridge.analyses.nesting.quantities import Point
from bfbridge.analyses.nesting.smoothing import Measured
from bfbridge.errors import ModelError, NotApplicable

Estimator = Callable[[np.ndarray, np.ndarray], Measured]
_WINDOW = 0.1  # half of its width, in posterior standard deviations


def estimator(method: str, posterior: np.ndarray, null: Point, window: float | None) -> Estimator:
    if posterior.dtype.kind in "iub":
        return lambda draws, point: smoothing.mass((draws == point).all(-1), -np.abs(draws - point).sum(-1))
    flat = posterior.reshape(-1, len(null.value))
    spread = stats.iqr(flat, axis=0, scale="normal")
    if flat.shape[1] > smoothing.MOST_DIMENSIONS:
        raise NotApplicable(
            f"'{null.subject}' has {flat.shape[1]} elements, and draws give a density in at most "
            f"{smoothing.MOST_DIMENSIONS} dimensions. Pass model=, or test them one by one with savage_dickey_table()."
        )
    if not spread.all() or np.linalg.matrix_rank(np.atleast_2d(np.corrcoef(flat.T)), 1e-6) < flat.shape[1]:
        raise ModelError(
            f"The draws of '{null.subject}' have no density: one element is constant, or follows from the others. "
            "Leave that one out."
        )
    half_width = _WINDOW * spread if window is None else np.full(len(spread), window)
    named: dict[str, Estimator] = {
        "kde": smoothing.kernel_density,
        "window": partial(smoothing.window_density, half_width=half_width),
    }
    return named.get(method, smoothing.density)


def _no_ratio(null: Point, state: str) -> ModelError:
    return ModelError(
        f"The prior density of '{null.subject}' {state} at {null}, so draws alone give no ratio. Pass model=, which "
        "can take its limit where there is one, or test an interval with hypothesis()."
    )


def log_exact_prior(given: Draws, null: Point, points: np.ndarray) -> np.ndarray | None:
    """The prior density at rows of values of the tested quantities, if it was given as distributions."""
    if (distributions := given.exact_prior(null.quantities)) is None:
        return None
    ends = np.cumsum([each.size for each in null.quantities])[: len(distributions) - 1]
    return np.sum(
        [each.log_density(part) for each, part in zip(distributions, np.split(points, ends, 1), strict=True)], 0
    )


def exact_prior_ordinate(log_density: float, null: Point) -> Measured:
    if not np.isfinite(log_density):
        raise _no_ratio(null, "is infinite" if log_density > 0 else "is zero")
    return Measured(log_density)


def prior_ordinate(draws: np.ndarray, null: Point, estimate: Estimator) -> Measured:
    found = estimate(draws, null.value)
    if found.kind == "sparse":
        raise _no_ratio(null, "is zero, or too low for the prior draws to show (prior= also takes a distribution),")
    if found.kind == "pile up":
        raise _no_ratio(null, "seems to be infinite")
    return found


def entangled(given: Draws, null: Point, tested: np.ndarray) -> list[str]:
    """The variables that the prior draws show to depend on the tested quantities, in location or in scale."""
    own = {name for each in null.quantities if each.elements for name in each.variables.values()}
    if not isinstance(given.prior, Mapping):
        return []
    found = [name for each in null.quantities if len(each.variables) > 1 for name in each.variables.values()]

    def ranks(draws: np.ndarray) -> np.ndarray:
        flat = draws.reshape(tested[..., 0].size, -1)[:4000, :20].astype(float)
        return stats.zscore(stats.rankdata(np.hstack([flat, np.abs(flat - np.median(flat, 0))]), axis=0))

    ours = ranks(tested)
    for name, draws in given.prior.items():
        if (
            name not in own
            and isinstance(draws, np.ndarray)
            and draws.shape[:2] == tested.shape[:2]
            and np.ptp(draws, (0, 1)).all()
        ):
            found += [name] * bool(np.any(np.abs(ours.T @ ranks(draws)) > 5 * np.sqrt(len(ours))))
    return list(dict.fromkeys(found))
