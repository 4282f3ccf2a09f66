"""What bfbridge knows of single NumPyro distributions: checked densities, supports and quick samplers."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlog1py, xlogy
from numpyro.distributions import constraints

from bfbridge.formatting import parameter_text
from bfbridge.target import Array, Bijection, bijections, host

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)

# JAX takes seconds to compile its gamma and count samplers, and NumPy needs none. Other families use their own.
_HOST_SAMPLERS: dict[Any, tuple[tuple[str, ...], Callable[..., np.ndarray]]] = {
    dist.Normal: (("loc", "scale"), lambda rng, loc, scale: loc + scale * rng.standard_normal(loc.shape)),
    dist.HalfNormal: (("scale",), lambda rng, scale: scale * abs(rng.standard_normal(scale.shape))),
    dist.LogNormal: (("loc", "scale"), lambda rng, loc, scale: np.exp(loc + scale * rng.standard_normal(loc.shape))),
    dist.Cauchy: (("loc", "scale"), lambda rng, loc, scale: loc + scale * rng.standard_cauchy(loc.shape)),
    dist.HalfCauchy: (("scale",), lambda rng, scale: scale * abs(rng.standard_cauchy(scale.shape))),
    dist.StudentT: (("df", "loc", "scale"), lambda rng, df, loc, scale: loc + scale * rng.standard_t(abs(df))),
    dist.Uniform: (("low", "high"), lambda rng, low, high: low + (high - low) * rng.random(low.shape)),
    dist.DiscreteUniform: (
        ("low", "high"),
        lambda rng, low, high: np.floor(low + (high + 1 - low) * rng.random(low.shape)),
    ),
    dist.Exponential: (("rate",), lambda rng, rate: rng.standard_exponential(rate.shape) / rate),
    dist.Gamma: (("concentration", "rate"), lambda rng, shape, rate: rng.standard_gamma(abs(shape)) / rate),
    dist.InverseGamma: (("concentration", "rate"), lambda rng, shape, rate: rate / rng.standard_gamma(abs(shape))),
    dist.Beta: (("concentration1", "concentration0"), lambda rng, a, b: _shares(rng, np.stack([a, b], -1))[..., 0]),
    dist.BinomialProbs: (
        ("total_count", "probs"),
        lambda rng, n, p: rng.binomial(_within(n, 2**62).astype(int), _within(p, 1)),
    ),
    dist.Poisson: (("rate",), lambda rng, rate: rng.poisson(_within(rate, 2**62))),
    dist.Dirichlet: (("concentration",), lambda rng, concentration: _shares(rng, concentration)),
}


def _within(parameter: np.ndarray, most: float) -> np.ndarray:
    """NumPy would refuse a whole batch for one invalid parameter. `draw` discards what comes of such a one."""
    return np.nan_to_num(parameter).clip(0, most)


def _shares(rng: np.random.Generator, concentration: np.ndarray) -> np.ndarray:
    """Dirichlet draws, made in log space so that tiny concentrations do not give 0 / 0."""
    logs = (
        np.log(rng.standard_gamma(abs(concentration) + 1))
        - rng.standard_exponential(concentration.shape) / concentration
    )
    shares = np.exp(logs - logs.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True)


@cache
def _host_sampler(family: type) -> Callable[..., list[np.ndarray]]:
    return lambda streams, *parameters: [
        _HOST_SAMPLERS[family][1](np.random.default_rng(streams.ravel()[:3]), *parameters)
    ]


def draw(fn: dist.Distribution, shape: tuple[int, ...], stream: Array) -> Array:
    """One draw of the given shape. `stream` is three integers that no other draw shares."""
    base = innermost(fn)
    family = next(
        (each for each in _HOST_SAMPLERS if isinstance(base, each) and base.sample.__func__ is each.sample), None
    )
    if family:
        parameters = [jnp.broadcast_to(getattr(base, name), shape).astype(float) for name in _HOST_SAMPLERS[family][0]]
        drawn = host.call(_host_sampler(family), [jax.ShapeDtypeStruct(shape, float)], stream, *parameters)[0]
    else:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(stream[0]), stream[1]), stream[2])
        drawn = base.expand(shape[: len(shape) - base.event_dim]).sample(key)
    if base.support.is_discrete and not base.event_dim:  # Counts have no NaN, and a zero would pass for real data.
        return jnp.where(_valid_parameters(base), drawn, -1)
    return drawn


def widen(value: Any) -> Any:
    """A 32-bit array, or a distribution of them, in 64 bits. Arithmetic among such arrays would stay in 32."""
    if isinstance(value, dist.Distribution):
        wide = copy.copy(value)
        vars(wide).update({name: widen(part) for name, part in vars(value).items()})
        return wide
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype in (
        np.float16,
        np.float32,
        np.int8,
        np.int16,
        np.int32,
    ):
        kind = float if value.dtype.kind == "f" else int
        return value.astype(kind) if isinstance(value, np.ndarray | np.generic) else jnp.asarray(value).astype(kind)
    return value


def innermost(fn: dist.Distribution) -> dist.Distribution:
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def mask(fn: dist.Distribution) -> Array:
    """Which of the distribution's batch entries are scored."""
    if not isinstance(fn, _WRAPPERS):
        return True
    inner = mask(fn.base_dist)
    if isinstance(fn, dist.MaskedDistribution):
        return fn._mask if inner is True else inner & fn._mask
    return inner


def support(fn: dist.Distribution) -> Any:
    constraint = fn.support
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def is_interval(constraint: Any) -> bool:
    return hasattr(constraint, "lower_bound") and hasattr(constraint, "upper_bound")


def bijection(fn: dist.Distribution) -> Bijection:
    constraint = support(fn)
    if constraint.is_discrete or constraint is constraints.real:
        return bijections.IDENTITY
    if constraint is constraints.simplex:
        return bijections.SIMPLEX
    if constraint is constraints.positive:
        return bijections.POSITIVE
    if is_interval(constraint):
        return bijections.interval(constraint.lower_bound, constraint.upper_bound)
    transform = dist.biject_to(constraint)
    return Bijection(transform, transform.inv, lambda u: transform.log_abs_det_jacobian(u, transform(u)))


def _parts(fn: dist.Distribution) -> Iterator[dist.Distribution]:
    """The distribution and all that it is built from."""
    yield fn
    for value in vars(fn).values():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, dist.Distribution):
                yield from _parts(part)


def normalisation(fn: dist.Distribution) -> Literal["normalised", "custom", "improper"]:
    parts = list(_parts(fn))
    if any(isinstance(part, dist.ImproperUniform) for part in parts):
        return "improper"
    steps = [step for part in parts for step in getattr(part, "transforms", ())]
    foreign = any(not type(each).__module__.startswith(("numpyro.", "bfbridge.")) for each in (*parts, *steps))
    base = innermost(fn)
    # AbsTransform folds two halves onto one, but TransformedDistribution counts only one of them.
    folded = any(isinstance(step, dist.transforms.AbsTransform) for step in steps) and not isinstance(
        base, dist.FoldedDistribution
    )
    hidden_mask = any(isinstance(part, dist.MaskedDistribution) for part in _parts(base))
    return "custom" if foreign or folded or hidden_mask else "normalised"


def facts(fn: dist.Distribution) -> dict[str, Array]:
    """The parameters of a prior, and the range of a discrete one."""
    constraint = support(fn)
    found = {
        f"arg:{name}": value
        for name, value in innermost(fn).get_args().items()
        if isinstance(value, int | float | np.ndarray | np.generic | jax.Array)
    }
    if constraint is constraints.boolean:
        return found | {"low": 0, "high": 1}
    if constraint.is_discrete:
        ends = {"low": getattr(constraint, "lower_bound", None), "high": getattr(constraint, "upper_bound", None)}
        found |= {key: value for key, value in ends.items() if value is not None}
    return found


def describe(fn: dist.Distribution, parameters: Mapping[str, Array]) -> str:
    base = innermost(fn)
    listed = [f"{name}={parameter_text(parameters[name])}" for name in base.arg_constraints if name in parameters]
    return type(base).__name__ + (f"({', '.join(listed)})" if listed else "")


def _valid_parameters(fn: dist.Distribution) -> Array:
    """Bounds count as valid: a rate of zero is a point mass. Invalid matrices give NaN of their own accord."""
    valid: Array = True
    for name, value in fn.get_args().items():
        constraint = fn.arg_constraints[name]
        if constraint is constraints.simplex:
            valid = valid & (value >= 0).all(-1) & (jnp.abs(value.sum(-1) - 1) < 1e-5)
        elif not constraints.is_dependent(constraint) and not constraint.event_dim:
            if hasattr(constraint, "lower_bound"):
                valid = valid & (value >= constraint.lower_bound)
            if hasattr(constraint, "upper_bound"):
                valid = valid & (value <= constraint.upper_bound)
    return valid


def _beta(fn: dist.Beta, value: Array) -> Array:
    """NumPyro's computes the density twice, for a gradient on the bounds, and that takes seconds to compile."""
    a, b = fn.concentration1, fn.concentration0
    return xlogy(a - 1.0, value) + xlog1py(b - 1.0, -1.0 * value) + gammaln(a + b) - gammaln(a) - gammaln(b)


def _log_rising(start: Array, count: Array) -> Array:
    """log gamma(start + count) - log gamma(start), by Stirling's series where that difference would lose digits."""
    small, large = jnp.minimum(start, 1e5), jnp.maximum(start, 1e5)
    series = (large - 0.5) * jnp.log1p(count / large) + count * (
        jnp.log(large + count) - 1 - 1 / (12 * large * (large + count))
    )
    return jnp.where(start < 1e5, gammaln(small + count) - gammaln(small), series)


def _gamma_poisson(fn: dist.GammaPoisson, value: Array) -> Array:
    """NumPyro's rounds 1 + 1 / rate, and near the Poisson limit that leaves a density far above one."""
    size, rate, count = 1.0 * fn.concentration, 1.0 * fn.rate, 1.0 * value
    return _log_rising(size, count) - gammaln(count + 1) - xlog1py(size, 1 / rate) - xlog1py(count, rate)


def _beta_binomial(fn: dist.BetaBinomial, value: Array) -> Array:
    """NumPyro's is all rounding near the binomial limit."""
    a, b, hits, misses = fn.concentration1, fn.concentration0, 1.0 * value, 1.0 * fn.total_count - value
    ways = gammaln(hits + misses + 1) - gammaln(hits + 1) - gammaln(misses + 1)
    return ways + _log_rising(a, hits) + _log_rising(b, misses) - _log_rising(a + b, hits + misses)


_OWN_DENSITIES: dict[Any, Callable[..., Array]] = {
    dist.Beta.log_prob: _beta,
    dist.BetaBinomial.log_prob: _beta_binomial,
    dist.GammaPoisson.log_prob: _gamma_poisson,
}


def _with_own_densities(part: Any) -> Any:
    """A copy of a distribution in which those serve, even inside a mixture or a zero inflation."""
    if type(part) in (list, tuple):
        return type(part)(map(_with_own_densities, part))
    if not isinstance(part, dist.Distribution):
        return part
    fn = copy.copy(part)
    vars(fn).update({name: _with_own_densities(value) for name, value in vars(part).items()})
    if own := _OWN_DENSITIES.get(type(fn).log_prob):
        fn.log_prob = partial(own, fn)
    return fn


def log_density(fn: dist.Distribution, value: Array, masked: bool = True) -> Array:
    """`log_prob`, and -inf for a value outside the support or a parameter outside its range."""
    if isinstance(fn, dist.Unit):
        return fn.log_prob(value)
    if isinstance(fn, dist.MaskedDistribution) and masked:
        keep = jnp.reshape(fn._mask, jnp.shape(fn._mask) + (1,) * fn.event_dim)
        harmless = jnp.where(keep, value, fn.support.feasible_like(value)).astype(value.dtype)
        return jnp.where(fn._mask, log_density(fn.base_dist, harmless), 0.0)
    if isinstance(fn, _WRAPPERS):
        inner = log_density(fn.base_dist, value, masked)
        if isinstance(fn, dist.Independent):
            # A prior stays elementwise, so that one element can be pinned.
            return inner.sum(tuple(range(-fn.reinterpreted_batch_ndims, 0))) if masked else inner
        return jnp.broadcast_to(inner, np.broadcast_shapes(inner.shape, fn.batch_shape)) if masked else inner
    density, constraint = _with_own_densities(fn).log_prob(value), support(fn)
    if isinstance(fn, dist.ImproperUniform) and is_interval(constraint):
        log_width = jnp.broadcast_to(jnp.log(constraint.upper_bound - constraint.lower_bound), jnp.shape(value))
        density = density - log_width.sum(tuple(range(-fn.event_dim, 0)))
    valid = _valid_parameters(fn)
    for part in list(_parts(fn))[1:]:
        inner = _valid_parameters(part)
        valid = valid & (inner if jnp.shape(inner) == jnp.shape(density) else jnp.all(inner))
    if masked or constraint.is_discrete or not constraint.event_dim:  # A bijection keeps latent matrices valid.
        if hasattr(constraint, "lower_bound") and not (constraint.is_discrete or fn.event_dim):
            valid = valid & (value >= constraint.lower_bound) & (value <= getattr(constraint, "upper_bound", np.inf))
        elif constraint is not constraints.real:
            valid = valid & fn.support(value)
    if isinstance(fn, dist.BernoulliProbs | dist.BinomialProbs):  # These clamp, which makes the impossible possible.
        valid = valid & ((fn.probs > 0) | (value == 0)) & ((fn.probs < 1) | (value == getattr(fn, "total_count", 1)))
    return density if valid is True else jnp.where(valid, density, -jnp.inf)
