"""A rough evidence for each of many data sets of one small model, at a fraction of the full estimator's cost."""

import numpy as np
from scipy import stats

from bfbridge.estimators.estimate import Estimate, effective_size, log_mean, shares
from bfbridge.estimators.paths import WIDE
from bfbridge.stacks import pareto_k
from bfbridge.target import Target

_FEWEST_EFFECTIVE = 300
_MOST_DIMENSIONS = 12
_ROUNDS = 10


class Quick:
    """Importance sampling from prior draws that the data sets share, and then from Student's t fitted to the best."""

    def __init__(self, target: Target, rng: np.random.Generator, tol: float) -> None:
        self._rng, self._tol, self._count = rng, tol, int(np.clip(2 / tol**2, 2048, 2**15))
        self._usable = 0 < target.dim <= _MOST_DIMENSIONS
        self._from_prior = target.sample_prior(rng, self._count) if self._usable and target.exact_prior_draws else None

    def __call__(self, target: Target) -> Estimate | None:
        """None unless the weights are beyond doubt."""
        if not self._usable:
            return None
        if (x := self._from_prior) is not None:
            log_weights = target.densities(x)[1]
        else:
            x = WIDE.rvs((self._count, target.dim), random_state=self._rng)
            log_weights = np.add(*target.densities(x)) - WIDE.logpdf(x).sum(1)
        for _ in range(_ROUNDS):
            effective = effective_size(log_weights)
            if effective >= _FEWEST_EFFECTIVE:
                error = np.sqrt(max(1 / effective - 1 / self._count, 0))
                error = float(np.hypot(error, target.log_prior_mass_error))
                if error <= self._tol and pareto_k(log_weights) < 0.5:
                    return Estimate(float(log_mean(log_weights)), error, target.problems)
            # Levelling the largest weights keeps enough draws in play to hold every mode that they have found.
            if not np.isfinite(level := np.sort(log_weights)[-self._count // 16]):
                return None
            weights = shares(np.minimum(log_weights, level))
            try:
                proposal = stats.multivariate_t(weights @ x, np.cov(x.T, aweights=weights), df=4)
            except (ValueError, np.linalg.LinAlgError):
                return None
            x = proposal.rvs(self._count, random_state=self._rng).reshape(x.shape)
            log_weights = np.add(*target.densities(x)) - proposal.logpdf(x)
        return None
