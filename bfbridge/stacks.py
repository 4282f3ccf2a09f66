"""Every difference between ArviZ 1 with PyMC 6 and ArviZ 0.23 with PyMC 5 that bfbridge has to know."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np


def _arviz() -> tuple[Any, bool]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces its successor at import.
        import arviz

    return arviz, not arviz.__version__.startswith("0.")


def to_arviz(groups: Mapping[str, Mapping[str, np.ndarray]], coords: Mapping[str, Any], dims: Mapping[str, Any]) -> Any:
    """A DataTree, or InferenceData on ArviZ 0.23."""
    arviz, current = _arviz()
    labels = {"coords": dict(coords), "dims": {name: list(value) for name, value in dims.items()}}
    return arviz.from_dict(dict(groups), **labels) if current else arviz.from_dict(**groups, **labels)


def group(fit: Any, name: str) -> Any:
    """One group of a DataTree or InferenceData as a Dataset, or None if it is absent."""
    if name not in fit:
        return None
    return getattr(fit[name], "dataset", fit[name])


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail. Their variance is infinite from 0.5, and their mean from 1."""
    log_weights = log_weights[np.isfinite(log_weights)]
    if len(log_weights) < 32 or log_weights.max() - np.quantile(log_weights, 0.8) < 1e-6:
        return 0.0
    arviz, current = _arviz()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if current:
                from arviz_stats.base import array_stats

                shape = array_stats.psislw(-log_weights)[1]  # It expects log likelihoods, and negates them.
            else:
                shape = arviz.psislw(log_weights.copy())[1]
        except ValueError:  # The largest weights are all equal.
            return 0.0
    return (
        float(shape) if np.isfinite(shape) else 0.0 if np.sort(log_weights)[-5] > log_weights.max() - 1e-6 else np.inf
    )


def smc_log_evidences(fit: Any, chains: int) -> np.ndarray:
    """Each chain's estimate from `pm.sample_smc`, whose layout varies with the version and the stage counts."""
    rows = fit["sample_stats"]["log_marginal_likelihood"].values.reshape(chains, -1)
    stages = [np.hstack(list(row)).astype(float) for row in rows]
    return np.array([row[~np.isnan(row)][-1] for row in stages])


def mean_error(chains: np.ndarray) -> float:
    """The standard error of the mean of an array of shape (chain, draw), allowing for autocorrelation."""
    chains, scale = chains.astype(float), float(np.std(chains))
    return scale and scale / float(np.sqrt(_arviz()[0].ess(chains / scale, method="mean")))


def r_hat(chains: np.ndarray) -> float:
    """For an array of shape (chain, draw). A single chain is compared with its own second half."""
    chains = chains[:, : chains.shape[1] // 2 * 2].reshape(2, -1) if len(chains) == 1 else chains
    return float(_arviz()[0].rhat(chains.astype(float))) if np.std(chains) > 0 else 1.0
