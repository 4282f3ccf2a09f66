"""A problem is one model, written once for both backends, with a truth that comes from no sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, special

PROBLEMS: dict[str, Callable[[], "Problem"]] = {}


def problem(function):
    """Register a function that returns the model and a function for its true log evidence."""
    PROBLEMS[function.__name__] = lambda *args: Problem(*function(*args))
    return function


@dataclass
class Problem:
    model: Callable  # (variable, math), where variable(name, family, *parameters, shape=, obs=) declares one
    find_truth: Callable[[], float]

    @cached_property
    def truth(self):
        return float(self.find_truth())

    def build(self, backend):
        return self.to_pymc() if backend == "pymc" else self.to_numpyro()

    def to_pymc(self):
        import pymc as pm
        import pytensor.tensor as pt

        special_cases = {
            "Logit": lambda name, logit, **rest: pm.Bernoulli(name, logit_p=logit, **rest),
            "Mixture": lambda name, weights, mean, sd, **rest: pm.NormalMixture(name, weights, mean, sd, **rest),
            "Walk": lambda name, sd, shape: pm.GaussianRandomWalk(
                name, 0, sd, init_dist=pm.Normal.dist(0, sd), shape=shape
            ),
        }

        def variable(name, family, *parameters, shape=None, obs=None):
            rest = {key: value for key, value in (("shape", shape), ("observed", obs)) if value is not None}
            return (special_cases.get(family) or getattr(pm, family))(name, *parameters, **rest)

        with pm.Model() as model:
            self.model(variable, _Math(pt, pt.erfc))
        return model

    def to_numpyro(self, sample=None):
        import jax.numpy as jnp
        import numpyro
        import numpyro.distributions as dist
        from jax.scipy.special import erfc

        special_cases = {
            "Logit": lambda logit: dist.Bernoulli(logits=logit),
            "Mixture": lambda weights, mean, sd: dist.MixtureSameFamily(
                dist.Categorical(weights), dist.Normal(mean, sd)
            ),
        }

        def variable(name, family, *parameters, shape=None, obs=None):
            if family == "Walk":
                return numpyro.sample(name, dist.GaussianRandomWalk(*parameters, shape))
            fn = (special_cases.get(family) or getattr(dist, family))(*parameters)
            return (sample or numpyro.sample)(name, fn.expand([shape]) if shape else fn, obs=obs)

        return lambda: self.model(variable, _Math(jnp, erfc))


@dataclass
class _Math:
    module: object
    erfc: Callable

    def __getattr__(self, name):
        return getattr(self.module, name)


def on_grid(log_f, *ranges, points=201):
    """The log integral of a vectorised function that has died away at the ends of its ranges."""
    axes = [np.linspace(low, high, points) for low, high in ranges]
    cell = np.prod([axis[1] - axis[0] for axis in axes])
    return special.logsumexp(log_f(*np.meshgrid(*axes, indexing="ij"))) + np.log(cell)


def normal_nodes(order):
    """Nodes and log weights for an expectation under the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    return nodes, np.log(weights / weights.sum())


def around_mode(log_f, guess, order):
    """The log integral of a single smooth peak, by Gauss-Hermite rules. `log_f` takes rows of points."""
    mode = optimize.minimize(lambda point: -log_f(point[None])[0], guess).x
    dim = len(mode)
    steps = 1e-3 * np.eye(dim)

    def slope(point):
        return (log_f(point + steps) - log_f(point - steps)) / 2e-3

    root = np.linalg.cholesky(np.linalg.inv([(slope(mode - step) - slope(mode + step)) / 2e-3 for step in steps]))
    nodes, log_weights = normal_nodes(order)
    grid = np.indices((order,) * dim).reshape(dim, -1).T
    values = np.concatenate([log_f(mode + nodes[part] @ root.T) for part in np.array_split(grid, 1 + len(grid) // 500)])
    terms = values + (log_weights + nodes**2 / 2)[grid].sum(1)
    return special.logsumexp(terms) + np.log(np.diag(root)).sum() + dim / 2 * np.log(2 * np.pi)


def scaled_normal(y, covariance, scale, noise):
    """The log density of y ~ Normal(0, scale**2 * covariance + noise**2 * I), for arrays of scale and noise."""
    values, vectors = np.linalg.eigh(covariance)
    variance = np.asarray(scale)[..., None] ** 2 * values.clip(0) + np.asarray(noise)[..., None] ** 2
    return -0.5 * (np.log(2 * np.pi * variance) + (y @ vectors) ** 2 / variance).sum(-1)
