"""What an estimator returns, and the statistics of weights and replicates that they all use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

REPLICATES = 16
# Two standard errors from 16 replicates cover 94%; the ratio of t to normal quantiles restores 95%.
_STUDENT_WIDENING = 1.09


@dataclass(frozen=True)
class Estimate:
    log_value: float
    error: float
    problems: tuple[str, ...] = ()  # failed diagnostics, each with what to try
    diagnostics: dict[str, Any] = field(default_factory=dict)
    draw: Callable[[np.random.Generator, int], np.ndarray] | None = None  # equally weighted posterior positions
    # (rng, draws in each replicate) -> log weights, whose mean is unbiased for the value, and their positions.
    weighted_draws: Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]] | None = None


NO_SUPPORT = Estimate(
    -np.inf,
    np.inf,
    (
        "The data were impossible at every point tried, so the evidence is zero or too concentrated to find. "
        "Check the data against the likelihood's support, or pass posterior= draws.",
    ),
)


def log_sum(logs: np.ndarray, axis: int | None = None) -> Any:
    """SciPy's logsumexp costs more than the small batches that it would be called on."""
    top = np.max(logs, axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0.0)
    return np.log(np.exp(logs - top).sum(axis)) + np.squeeze(top, axis)


def log_mean(logs: np.ndarray, axis: int | None = None) -> Any:
    return log_sum(logs, axis) - np.log(logs.size if axis is None else logs.shape[axis])


def shares(log_weights: np.ndarray) -> np.ndarray:
    return np.exp(log_weights - log_sum(log_weights))


def effective_size(log_weights: np.ndarray) -> float:
    return float(np.nan_to_num(1 / np.square(shares(log_weights)).sum()))


def resample(log_weights: np.ndarray, rng: np.random.Generator, count: int | None = None) -> np.ndarray:
    """Indices, by systematic resampling."""
    count = count or len(log_weights)
    ends = np.cumsum(shares(log_weights))
    return np.searchsorted(ends, (rng.random() + np.arange(count)) / count * ends[-1], side="right").clip(
        max=len(ends) - 1
    )


def equal_draws(x: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
    """Equally weighted rows of `x`, in random order."""
    return x[rng.permutation(resample(log_weights, rng, count))]


def combine(replicates: np.ndarray) -> tuple[float, float]:
    """The log of the mean of independent unbiased estimates, given as logs, and its standard error."""
    value = float(log_mean(replicates))
    if not np.isfinite(value):
        return value, np.inf
    return value, float(_STUDENT_WIDENING * np.exp(replicates - value).std(ddof=1) / np.sqrt(len(replicates)))


def summarise(log_weights: np.ndarray, replicates: np.ndarray, pareto_k: float) -> dict[str, Any]:
    finite = np.sort(log_weights[np.isfinite(log_weights)])
    return {
        "draws": log_weights.size,
        "effective_draws": effective_size(log_weights.ravel()),
        "pareto_k": pareto_k,
        "replicates": replicates.tolist(),
        "log_weight_quantiles": finite[np.linspace(0, len(finite) - 1, min(len(finite), 201)).astype(int)].tolist(),
    }
