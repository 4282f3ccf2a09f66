"""Joins a backend to an estimator: prepares the Target, runs the method, and keeps what analyses can reuse."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bfbridge import prior_mass, stacks
from bfbridge.backends import fits, sources
from bfbridge.backends.sources import Source
from bfbridge.errors import ModelError, NotApplicable
from bfbridge.estimators.auto import Auto
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import Estimate, equal_draws
from bfbridge.methods import PyMCSMC, resolve
from bfbridge.target import Target, log_gamma

_CHAINS, _DRAWS = 4, 1000
MAX_PARAMETERS = 20_000


def prepare(
    source: Source,
    rng: np.random.Generator,
    budget: Budget,
    null: Mapping[str, Any] | None = None,
    shared_improper: Collection[str] = (),
) -> Target:
    """The source's Target, with a normalised prior. `null` pins variables."""
    return prior_mass.normalised(unnormalised(source, null), rng, budget, shared_improper)


def unnormalised(source: Source, null: Mapping[str, Any] | None = None) -> Target:
    sizes = {site.name: int(np.prod(site.free_shape)) for site in source.model.sites if not site.integers}
    if sum(sizes.values()) > MAX_PARAMETERS:
        raise ModelError(
            f"The model has {sum(sizes.values()):,} parameters, most of them in "
            f"'{max(sizes, key=sizes.__getitem__)}', and the limit is {MAX_PARAMETERS:,}. Integrate some out by hand, "
            "or drop variables that only serve prediction."
        )
    return Target.of(source.model, None if null is None else sources.pins(source, null))


def _with_mass_past_limit(target: Target, found: Estimate, rng: np.random.Generator) -> Estimate:
    """The mass just short of log gamma's limit stands for what is cut off beyond it."""
    if not (target.layout.log_densities.has_limit and found.draw and np.isfinite(found.log_value)):
        return found
    if found.weighted_draws:
        log_weights, x = found.weighted_draws(rng, 32)
        draws = equal_draws(x, log_weights, rng, len(x))
    else:
        draws = found.draw(rng, 512)
    if (share := (near := target.near_limit(draws)).mean()) < 0.01:
        return replace(found, error=float(np.hypot(found.error, share)))
    distance = np.abs(draws[near]).mean(0)
    problem = (
        f"Part of the posterior of '{max(target.slices, key=lambda name: distance[target.slices[name]].max())}' makes "
        f"a shape, a count or the degrees of freedom larger than {log_gamma.LIMIT:.0e}, where the density is lost to "
        "rounding. Give it a prior with a lighter tail."
    )
    return replace(found, error=np.inf, problems=(problem,))


def estimate(
    source: Source,
    target: Target,
    method: Any,
    rng: np.random.Generator,
    budget: Budget,
    start: np.ndarray | None = None,
) -> Estimate:
    """The method's estimate, with the error of the prior's mass in it. `start` is rough posterior positions."""
    if not target.dim and not getattr(method, "match", False):
        value = float(np.add(*target.densities(np.zeros((1, 0))))[0])
        return Estimate(
            value, target.log_prior_mass_error, target.problems, draw=lambda rng, count: np.zeros((count, 0))
        )
    if not isinstance(method, Auto):
        improper = [name for name, site in target.sites.items() if site.prior == "improper" and name in target.slices]
        if improper or not target.model.separable:
            cause = (
                f"'{improper[0]}' has an improper one"
                if improper
                else "this model's cannot be told from its likelihood"
            )
            raise NotApplicable(f"'{method.name}' starts from the prior, and {cause}. Use method='auto'.")
    if isinstance(method, PyMCSMC):
        return method.run(source, target, rng, budget)
    if not isinstance(method, Auto):
        target = prior_mass.with_exact_draws(target, rng, budget)
    found = _with_mass_past_limit(target, method(target, rng, budget, start), rng)
    # Methods that start from true prior draws never see the prior's constant.
    error = float(np.hypot(found.error, target.log_prior_mass_error if isinstance(method, Auto) else 0))
    return replace(found, error=error, problems=target.problems + found.problems)


@dataclass(frozen=True)
class Fit:
    """A finished estimate, with all that led to it."""

    source: Source
    target: Target
    estimate: Estimate
    seed: int

    @classmethod
    def of(
        cls,
        source: Source,
        method: Any,
        rng: np.random.Generator,
        budget: Budget,
        posterior: Any = None,
        null: Mapping[str, Any] | None = None,
        shared_improper: Collection[str] = (),
    ) -> "Fit":
        method = resolve(method)
        target = prepare(source, rng, budget, null, shared_improper)
        draws = source.fit if posterior is None and null is None else posterior
        start = None if draws is None else fits.positions(draws, source, target, rng)
        return cls(source, target, estimate(source, target, method, rng, budget, start), int(rng.integers(2**63)))

    def positions(self, count: int, rng: np.random.Generator | None = None) -> np.ndarray:
        """Equally weighted posterior draws, as flat positions."""
        if self.estimate.draw is None or self.estimate.log_value == -np.inf:
            raise ModelError(f"The data are impossible under '{self.source.name}', so it has no posterior.")
        return self.estimate.draw(rng or np.random.default_rng(self.seed), count)

    def posterior(self) -> Any:
        rng, model = np.random.default_rng(self.seed), self.source.model
        values = self.source.to_reported(self.target.constrain(self.positions(_CHAINS * _DRAWS, rng), rng))
        chains = {name: value.reshape(_CHAINS, _DRAWS, *value.shape[1:]) for name, value in values.items()}
        observed = {seen.name: self.target.arguments["inputs"][seen.name] for seen in model.observed}
        ranks = {name: value.ndim - 2 for name, value in chains.items()} | {
            name: value.ndim for name, value in observed.items()
        }
        dims = {name: each for name, each in model.dims.items() if len(each) == ranks.get(name)}
        return stacks.to_arviz(
            {"posterior": chains} | ({"observed_data": observed} if observed else {}), model.coords, dims
        )
