"""Walks with plain numbers: densities at a point, and draws from the prior."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.distributions import Family
from bfbridge.spec.statements import ancestors
from bfbridge.spec.walk import Site, Walk

MAX_REJECTIONS = 20_000


def tail_masses(xp: Any, family: Family, args: list[Any], lower: Any, upper: Any) -> tuple[Any, Any, Any]:
    """The mass below `lower`, between the bounds, and above `upper`. A bound may be None."""
    support, tails = family.support, family.tails
    assert tails is not None, "the parser refuses bounds on other families"
    below, not_below = (0.0, 1.0) if lower is None else tails(xp, xp.clip(lower, support.lower, support.upper), *args)
    not_above, above = (1.0, 0.0) if upper is None else tails(xp, xp.clip(upper, support.lower, support.upper), *args)
    return below, xp.where(below > 0.5, not_below - above, not_above - below), above


def log_density(site: Site, x: Any) -> float:
    """The site's total log density at `x`; -inf outside its support."""
    lowest, highest = site.ends
    if not (np.all(site.family.support.holds(x)) and np.all((x >= lowest) & (x <= highest))):
        return -np.inf
    with np.errstate(all="ignore"):
        terms = site.family.log_density(x, *site.args)
        if site.truncated:
            terms = terms - np.log(tail_masses(np, site.family, site.args, *site.truncation)[1])
    return float(np.sum(np.broadcast_to(terms, site.batch)))


def sample(site: Site, rng: np.random.Generator) -> np.ndarray:
    """One draw of the site."""
    from scipy import stats

    family = site.family
    for (name, domain), arg in zip(family.parameters.items(), site.args, strict=True):
        if not np.all(domain.holds(arg)):
            raise ModelError(f"the priors gave {site.name} a value of {name} that is not {domain.text}. Narrow them.")
    domains = family.parameters.values()
    args = [np.asarray(arg).astype(np.int64 if d.whole else float) for d, arg in zip(domains, site.args, strict=True)]
    if family.sample:
        return np.asarray(family.sample(rng, site.batch, *args))
    if family.scipy is None:
        raise ModelError(f"{site.name} has an improper prior, from which nothing can be drawn. Give it a proper one.")
    name, *scipy_args = family.scipy(*args)
    distribution = getattr(stats, name)
    if not site.truncated:
        return np.asarray(distribution.rvs(*scipy_args, size=site.batch, random_state=rng))
    below, between, above = tail_masses(np, family, args, *site.truncation)
    share = rng.random(site.batch) * between
    from_above, from_below = distribution.isf(above + share, *scipy_args), distribution.ppf(below + share, *scipy_args)
    return np.where(below > 0.5, from_above, from_below)


class AtPoint(Walk):
    """Takes each parameter from `point`, for the densities there."""

    draws_are_known = True

    def __init__(self, data: Dataset, point: Mapping[str, Any]) -> None:
        super().__init__(data)
        self.point = point
        self.sites: list[Site] = []

    def draw(self, site: Site) -> Any:
        value = np.asarray(self.point.get(site.name, np.nan), float)
        if value.shape != site.shape or np.isnan(value).any():
            raise ModelError(f"the point needs a value for {site.name}, of shape {site.shape}.")
        self.sites.append(site)
        return value

    def log_prior(self) -> float:
        return sum(log_density(site, np.asarray(self.point[site.name], float)) for site in self.sites)

    def log_likelihood(self, definition: Definition) -> float:
        return sum(log_density(site, seen) for site, seen in self.observations(definition.observe))

    def satisfies(self, definition: Definition) -> bool:
        """Whether the constraint, if any, holds."""
        return definition.constraint is None or bool(np.all(self.evaluate(definition.constraint.root).array))


class _Sampler(AtPoint):
    def __init__(self, data: Dataset, rng: np.random.Generator) -> None:
        self.drawn: dict[str, np.ndarray] = {}
        super().__init__(data, self.drawn)
        self.rng = rng

    def draw(self, site: Site) -> Any:
        self.drawn[site.name] = sample(site, self.rng)
        return self.drawn[site.name].astype(float)


def constrained_draws(definition: Definition, data: Dataset, rng: np.random.Generator) -> Iterator[_Sampler]:
    """Draws of the parameters that the constraint involves, by rejection, within one budget of attempts."""
    involved = ancestors(definition.constraint.names, definition.priors) if definition.constraint else set()
    accepted = False
    for _ in range(MAX_REJECTIONS):
        sampler = _Sampler(data, rng)
        sampler.define(definition.priors, only=involved)
        if sampler.satisfies(definition):
            accepted = True
            yield sampler
    if not accepted:
        raise ModelError(
            f"none of {MAX_REJECTIONS} draws from the prior met the constraint. Check that it can hold; "
            "if it is merely rare, build it into the priors with lower= and upper=."
        )


def simulate(definition: Definition, data: Dataset, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One data set from the prior predictive distribution."""
    sampler = next(constrained_draws(definition, data, rng))
    sampler.define(definition.priors, only=definition.needed - sampler.values.keys())
    simulated = {}
    for site, _ in sampler.observations(definition.observe):
        simulated[site.name] = sample(site, rng)
        sampler.data = sampler.data.with_values({site.name: simulated[site.name]})  # later lines may use it
    return simulated


def starting_point(definition: Definition, data: Dataset) -> dict[str, np.ndarray]:
    """Values that meet the constraint, well inside it where possible, so that a sampler's jitter stays inside."""
    accepted = constrained_draws(definition, data, np.random.default_rng(0))
    draws = [sampler for _, sampler in zip(range(25), accepted, strict=False)]
    first = draws[0]
    centre = AtPoint(data, {name: np.mean([draw.point[name] for draw in draws], axis=0) for name in first.point})
    centre.define(definition.priors, only=first.values.keys())
    return dict(centre.point if centre.satisfies(definition) and np.isfinite(centre.log_prior()) else first.point)
