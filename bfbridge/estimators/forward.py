"""The evidence as an average over draws from the prior."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bfbridge.errors import NotApplicable
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import Estimate, effective_size, equal_draws, log_mean, resample, summarise
from bfbridge.estimators.layers import Matrix
from bfbridge.stacks import pareto_k
from bfbridge.target import Target

_FEWEST_USEFUL = 200
_CHUNK_ELEMENTS = 2**20


def prior_predictive_matches(target: Target, x: Matrix, rng: np.random.Generator) -> Matrix:
    """Whether a data set simulated at each position equals the observed one."""
    model = target.model
    if not all(seen.discrete for seen in model.observed) or target.layout.likelihood_terms != tuple(
        seen.name for seen in model.observed
    ):
        raise NotApplicable(
            "Only discrete data with no likelihood potential can be matched by simulation. "
            "Average the likelihood instead."
        )
    if target.layout.summed:
        names = tuple(site.name for site in target.layout.summed)
        if any(target.reads[name] & set(names) for name in target.slices):
            raise NotApplicable(
                f"Continuous variables depend on the discrete {list(names)}, so simulation cannot match the "
                "data. Average the likelihood instead."
            )
    values = target.constrain(x, rng, derived=False) or {"": x}
    if target.layout.summed:  # These were drawn given the data, and are wanted from their prior.
        known = {name: value for name, value in values.items() if name not in names}
        values |= model.draw(rng, len(x), target.arguments["inputs"], known, names) or {}
    if (simulated := target.simulate(values, rng)) is None:
        raise NotApplicable("The likelihood has no sampler. Average the likelihood instead.")
    same = [
        (simulated[seen.name] == target.arguments["inputs"][seen.name]) | ~np.asarray(seen.mask)
        for seen in model.observed
    ]
    return np.all([each.reshape(len(x), -1).all(1) for each in same], axis=0)


@dataclass(frozen=True)
class Forward:
    """Averages the likelihood over prior draws or, with `match`, counts the simulated data sets that equal the data."""

    max_draws: int = 2_000_000
    match: bool = False
    name = "forward"

    def __call__(
        self, target: Target, rng: np.random.Generator, budget: Budget, start: Matrix | None = None
    ) -> Estimate:
        width = target.dim + (target.fingerprint.count if self.match else 0) + 1
        count = int(np.clip(min(_CHUNK_ELEMENTS / width, 0.2 / target.seconds), 16, min(2**15, self.max_draws)))
        log_weights, kept, kept_keys = np.zeros(0), np.empty((0, target.dim)), np.zeros(0)
        while True:
            x = target.sample_prior(rng, count)
            assert x is not None
            budget.spend(count * (target.seconds + 1e-7 * width), count)
            new = np.log(prior_predictive_matches(target, x, rng)) if self.match else target.densities(x)[1]
            log_weights = np.concatenate([log_weights, new])
            # Each chunk leaves a sample of its draws, with its total weight, so that memory stays small.
            if np.isfinite(new).any():
                kept = np.vstack([kept, x[resample(new, rng, min(count, 2000))]])
                kept_keys = np.append(kept_keys, np.full(min(count, 2000), log_mean(new)))
            useful = effective_size(log_weights)
            error = np.sqrt(max(1 / useful - 1 / len(log_weights), 0)) if useful else np.inf
            hopeless = len(log_weights) >= 4 * count and useful * self.max_draws / len(log_weights) < _FEWEST_USEFUL
            if (
                (error <= budget.tol and useful >= _FEWEST_USEFUL)
                or hopeless
                or len(log_weights) + count > self.max_draws
                or not budget.allows(0, target.seconds)
            ):
                break
        problems = budget.shortfall(error)
        if useful < _FEWEST_USEFUL:
            problems = [
                f"Only {useful:.0f} of {len(log_weights):,} prior draws were useful, so the value may be far "
                "too low. Use method='auto'."
            ]
            error = error if useful >= 10 else np.inf
        streams = np.array([log_mean(part) for part in np.array_split(log_weights, 16)])
        diagnostics = summarise(log_weights, streams, pareto_k(log_weights[:100_000]))
        draw = partial(equal_draws, kept, kept_keys) if len(kept) else None
        return Estimate(float(log_mean(log_weights)), float(error), tuple(problems), diagnostics, draw)
