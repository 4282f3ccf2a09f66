"""Exact evidence for conjugate hypotheses.

Each family finds the posterior and a point near its centre. The evidence is then likelihood times prior over
posterior at that point. Truncation and constraints multiply it by their posterior mass over their prior mass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.spec import logmath as lm
from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.linear import Linear, NoClosedForm, Positive, Product, Tracer
from bfbridge.spec.numeric import AtPoint
from bfbridge.spec.walk import Site

MAX_COUPLED_NORMALS = 3000
Observations = Sequence[tuple[Site, np.ndarray]]


@dataclass(frozen=True)
class ClosedForm:
    """An exact log evidence, and the conjugate family that gave it."""

    log_evidence: float
    family: str
    flat: dict[str, int]  # the size of each parameter with a flat prior, which leaves the value arbitrary
    log_constraint_mass: float = 0.0


@dataclass(frozen=True)
class _Independent:
    """Independent elements of one two-parameter family."""

    parameters: np.ndarray  # (2, elements)
    log_tails: Callable[..., tuple[Any, Any]]
    log_order: Callable[..., float]

    def log_mass(self, lower: np.ndarray, upper: np.ndarray, order: tuple[int, int] | None = None) -> float:
        cut = np.isfinite(lower) | np.isfinite(upper)
        total = 0.0
        if cut.any():
            parameters = self.parameters[:, cut]
            tails = self.log_tails(lower[cut], *parameters), self.log_tails(upper[cut], *parameters)
            total += float(np.sum(lm.log_mass_between(*tails)))
        if order:
            _require(not cut[list(order)].any())
            total += self.log_order(*(tuple(self.parameters[:, element]) for element in order))
        return total


@dataclass(frozen=True)
class _Update:
    family: str
    point: np.ndarray
    log_prior_over_posterior: float  # at `point`, before any truncation
    marginals: tuple[_Independent, _Independent] | None  # prior and posterior, if their elements are independent


def closed_form(definition: Definition, data: Dataset) -> ClosedForm | None:
    try:
        with np.errstate(all="ignore"):
            result = _solve(definition, data)
    except NoClosedForm:
        return None
    return result if result.log_evidence < np.inf else None


def _solve(definition: Definition, data: Dataset) -> ClosedForm:
    tracer = Tracer(data)
    tracer.define(definition.priors, only=definition.needed)
    observations = list(tracer.observations(definition.observe))
    learning = [(site, seen) for site, seen in observations if not site.known]
    _require(not any(site.truncated for site, _ in learning))
    updates = {_UPDATES.get(site.family.name) for site, _ in learning}
    if not tracer.sites:
        update = _Update("point", np.zeros(0), 0.0, None)
    elif len(updates) == 1 and (solve := updates.pop()):
        update = solve(tracer, learning)
    else:
        raise NoClosedForm
    at_point = AtPoint(data, {site.name: update.point[index] for site, index in tracer.sites})
    at_point.define(definition.priors, only=definition.needed)
    log_evidence = at_point.log_likelihood(definition) + update.log_prior_over_posterior

    flat = {site.name: int(index.size) for site, index in tracer.sites if site.family.improper}
    lower, upper = _truncation(tracer)
    if definition.constraint is None and not (np.isfinite(lower) | np.isfinite(upper)).any():
        return ClosedForm(log_evidence, update.family, flat)
    if update.marginals is None:
        raise NoClosedForm
    prior, posterior = update.marginals
    unconstrained = prior.log_mass(lower, upper)
    order = (
        _constrain(tracer.evaluate(definition.constraint.root).array, lower, upper) if definition.constraint else None
    )
    prior_mass, posterior_mass = prior.log_mass(lower, upper, order), posterior.log_mass(lower, upper, order)
    if any(np.any(np.maximum(lower[i], s.ends[0]) >= np.minimum(upper[i], s.ends[1])) for s, i in tracer.sites):
        raise ModelError("the constraint can never hold under these priors. Check its direction and its numbers.")
    _require(np.isfinite(prior_mass - posterior_mass))
    name = f"{'ordered' if order else 'truncated'} {update.family}"
    return ClosedForm(log_evidence + posterior_mass - prior_mass, name, flat, prior_mass - unconstrained)


def _require(condition: Any) -> None:
    if not np.all(condition):
        raise NoClosedForm


def _truncation(tracer: Tracer) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = np.full(tracer.size, -np.inf), np.full(tracer.size, np.inf)
    for site, index in tracer.sites:
        _require([quantity.known for end, quantity in site.quantities.items() if end in ("lower", "upper")])
        lowest, highest = site.ends
        if site.family.name == "Uniform":  # a flat beta, cut
            lower[index], upper[index] = np.where(lowest > 0, lowest, -np.inf), np.where(highest < 1, highest, np.inf)
        elif site.truncated or site.family.name == "HalfNormal":
            lower[index], upper[index] = lowest, highest
    return lower, upper


def _constrain(condition: Any, lower: np.ndarray, upper: np.ndarray) -> tuple[int, int] | None:
    """Tighten the bounds by comparisons with numbers. Returns the (smaller, larger) elements of the one other."""
    _require(isinstance(condition, Positive))
    orders = []
    for difference in condition.differences:
        shape = difference.offset.shape
        if len(difference.terms) == 1:
            offset, index, weight = difference.single(shape)
            _require(weight != 0)
            np.maximum.at(lower, index[weight > 0], (-offset / weight)[weight > 0])
            np.minimum.at(upper, index[weight < 0], (-offset / weight)[weight < 0])
        else:
            _require(len(difference.terms) == 2 and shape == () and difference.offset == 0)
            (down, smaller), (up, larger) = sorted((float(weight), int(index)) for index, weight in difference.terms)
            _require(up == -down != 0 and smaller != larger)
            orders.append((smaller, larger))
    _require(len(orders) <= 1)
    return orders[0] if orders else None


def _priors(tracer: Tracer, forms: dict[str, Callable[..., tuple[Any, Any]]]) -> np.ndarray:
    """Two parameters for each element, from `forms`, which rewrites each allowed prior as one family."""
    parameters = np.zeros((2, tracer.size))
    for site, index in tracer.sites:
        _require(site.known and site.family.name in forms)
        parameters[0, index], parameters[1, index] = forms[site.family.name](*site.args)
    return parameters


def _beta_binomial(tracer: Tracer, observations: Observations) -> _Update:
    prior = _priors(tracer, {"Beta": lambda a, b: (a, b), "Uniform": lambda lower, upper: (1, 1)})
    _require([np.all(site.ends[0] >= 0) and np.all(site.ends[1] <= 1) for site, _ in tracer.sites])
    posterior = prior.copy()
    for site, seen in observations:
        *trials, rate = site.args
        _require(not trials or site.quantities["n"].known)
        outcomes = np.maximum([np.ravel(seen), np.ravel((trials[0] if trials else 1) - seen)], 0)
        offset, index, weight = Linear.of(rate).single(site.shape)
        direct, flipped = (weight == 1) & (offset == 0), (weight == -1) & (offset == 1)
        _require(direct | flipped | (weight == 0))
        for side, counts in enumerate(outcomes * direct + outcomes[::-1] * flipped):
            posterior[side] += np.bincount(index, counts, tracer.size)
    point = np.minimum(posterior[0] / posterior.sum(0), 1 - 2**-53)
    ratio = lm.log_beta_density(point, *prior) - lm.log_beta_density(point, *posterior)
    before, after = (_Independent(p, lm.log_beta_tails, lm.log_beta_order) for p in (prior, posterior))
    return _Update("beta-binomial", point, float(ratio.sum()), (before, after))


def _poisson_gamma(tracer: Tracer, observations: Observations) -> _Update:
    prior = _priors(tracer, {"Gamma": lambda shape, rate: (shape, rate), "Exponential": lambda rate: (1, rate)})
    posterior = prior.copy()
    for site, seen in observations:
        offset, index, exposure = Linear.of(site.args[0]).single(site.shape)
        _require((exposure == 0) | ((exposure > 0) & (offset == 0)))
        posterior[0] += np.bincount(index, np.maximum(np.ravel(seen), 0) * (exposure > 0), tracer.size)
        posterior[1] += np.bincount(index, exposure, tracer.size)
    point = posterior[0] / posterior[1]
    ratio = lm.log_gamma_density(point, *prior) - lm.log_gamma_density(point, *posterior)
    before, after = (_Independent(p, lm.log_gamma_tails, lm.log_gamma_order) for p in (prior, posterior))
    return _Update("Poisson-gamma", point, float(ratio.sum()), (before, after))


def _dirichlet_multinomial(tracer: Tracer, observations: Observations) -> _Update:
    prior = _priors(tracer, {"Dirichlet": lambda a: (a, 0)})[0]
    posterior = prior.copy()
    for site, seen in observations:
        _require(site.quantities["n"].known if site.length else True)
        probabilities, categories = site.args[-1], site.quantities["p"].length
        counts = seen if site.length else np.asarray(seen)[..., None] == np.arange(categories)
        for factor in probabilities.factors if isinstance(probabilities, Product) else [Linear.of(probabilities)]:
            offset, index, weight = factor.single(counts.shape)
            _require((weight == 0) | ((weight == 1) & (offset == 0)))
            posterior += np.bincount(index, np.maximum(counts.ravel(), 0) * weight, tracer.size)
    point, ratio = np.empty(tracer.size), 0.0
    for _, index in tracer.sites:
        point[index] = centre = posterior[index] / posterior[index].sum(-1, keepdims=True)
        ratio += np.sum(
            lm.log_dirichlet_density(centre, prior[index]) - lm.log_dirichlet_density(centre, posterior[index])
        )
    return _Update("Dirichlet-multinomial", point, float(ratio), None)


def _normal_normal(tracer: Tracer, observations: Observations) -> _Update:
    """Priors and observations alike are residuals that should be standard normal: a least-squares problem."""
    residuals, prior_sds = [], []
    marginal_prior = np.full((2, tracer.size), np.nan)
    for site, index in tracer.sites:
        _require(site.family.name in ("Normal", "HalfNormal", "Flat"))
        if site.family.name != "Flat":
            _require(site.quantities["sigma"].known)
            mean, sd = site.args if site.family.name == "Normal" else (0.0, *site.args)
            itself = Linear(np.zeros(site.shape), ((index, np.ones(site.shape)),))
            residuals.append(itself.plus(Linear.of(mean).times(-1)).times(1 / sd))
            prior_sds.append(np.broadcast_to(sd, site.shape))
            if site.known:
                marginal_prior[0, index], marginal_prior[1, index] = mean, sd
    for site, seen in observations:
        _require(site.quantities["sigma"].known)
        residuals.append(Linear.of(site.args[0]).plus(Linear.of(-seen)).times(1 / site.args[1]))
    residuals = [residual.broadcast(residual.offset.shape) for residual in residuals]

    def values(residual: Linear, point: np.ndarray) -> np.ndarray:
        return residual.offset + sum(weight * point[index] for index, weight in residual.terms)

    solve, log_determinant, sds = _factor_precision(residuals, tracer.size)
    point = np.zeros(tracer.size)
    for _ in range(3):  # the later steps remove the first one's rounding error
        gradient = np.zeros(tracer.size)
        for residual in residuals:
            current = values(residual, point)
            for index, weight in residual.terms:
                gradient += np.bincount(np.ravel(index), np.ravel(weight * current), tracer.size)
        point = point - solve(gradient)
    log_prior = sum(
        np.sum(lm.log_normal_density(values(residual, point), 0, 1) - np.log(sd))
        for residual, sd in zip(residuals, prior_sds, strict=False)
    )
    ratio = float(log_prior + (tracer.size * lm.LOG_2PI - log_determinant) / 2)
    if sds is None:
        return _Update("normal-normal", point, ratio, None)
    before, after = (
        _Independent(p, lm.log_normal_tails, lm.log_normal_order) for p in (marginal_prior, np.array([point, sds]))
    )
    return _Update("normal-normal", point, ratio, (before, after))


def _factor_precision(residuals: list[Linear], size: int) -> tuple[Callable[..., Any], float, np.ndarray | None]:
    """A solver for the posterior precision, its log determinant, and the posterior sds if it is diagonal."""
    pairs = [(a, b) for residual in residuals for a in residual.terms for b in residual.terms]
    if not any(np.any((i != j) & (v * w != 0)) for (i, v), (j, w) in pairs):
        diagonal = sum(np.bincount(np.ravel(i), np.ravel(v * w), size) for (i, v), (_, w) in pairs) + np.zeros(size)
        _require(diagonal > 0)
        return lambda gradient: gradient / diagonal, float(np.log(diagonal).sum()), diagonal**-0.5
    _require(size <= MAX_COUPLED_NORMALS)
    precision = np.zeros(size * size)
    for (i, v), (j, w) in pairs:
        np.add.at(precision, np.ravel(i * size + j), np.ravel(v * w))
    scale = np.sqrt(precision[:: size + 1])
    _require(np.isfinite(scale) & (scale > 0))
    eigenvalues, vectors = np.linalg.eigh(precision.reshape(size, size) / np.outer(scale, scale))
    _require(eigenvalues[0] > 1e-10 * eigenvalues[-1])  # beyond this, rounding would show in the determinant
    log_determinant = float(np.log(eigenvalues).sum() + 2 * np.log(scale).sum())
    return lambda gradient: vectors @ ((gradient / scale) @ vectors / eigenvalues) / scale, log_determinant, None


_UPDATES: dict[str, Callable[[Tracer, Observations], _Update]] = {
    "Bernoulli": _beta_binomial,
    "Binomial": _beta_binomial,
    "Poisson": _poisson_gamma,
    "Categorical": _dirichlet_multinomial,
    "Multinomial": _dirichlet_multinomial,
    "Normal": _normal_normal,
}
