"""Compile a hypothesis to a NumPyro model."""

import contextlib
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from bfbridge.spec.checks import Probe
from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.distributions import FAMILIES
from bfbridge.spec.numeric import tail_masses
from bfbridge.spec.walk import Quantity, Site, Walk


def to_numpyro(title: str, definition: Definition, data: Dataset, constants: dict[str, float]) -> Callable[..., None]:
    observed = definition.observed(data)
    signature = inspect.Signature(
        [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=v) for k, v in constants.items()]
    )

    def model(**hyperparameters: Any) -> None:
        arguments = signature.bind(**hyperparameters)
        arguments.apply_defaults()
        builder = _Builder(data)
        for name, value in arguments.arguments.items():
            builder.values[name] = Quantity(jnp.asarray(value, float), known=False)
        builder.define(definition.priors)
        if definition.constraint:
            holds = jnp.all(builder.evaluate(definition.constraint.root).array)
            numpyro.factor("constraint", jnp.where(holds, 0.0, -jnp.inf))
        for site, _ in builder.observations(definition.observe):
            _variable(site, jnp.asarray(observed[site.name]))

    model.__name__ = model.__qualname__ = title
    probe = Probe(data)
    probe.define(definition.priors)
    vars(model).update(
        __signature__=signature, coords=probe.coords, dims=probe.dims, bfbridge_potentials=definition.potentials
    )
    return model


class _Builder(Walk):
    xp = jnp

    def draw(self, site: Site) -> Any:
        variable = jnp.asarray(_variable(site))
        if site.family.name == "Jeffreys":
            numpyro.factor(f"{site.name}_jeffreys", -jnp.log(variable).sum())
        return variable

    def derive(self, name: str, quantity: Quantity) -> Any:
        return numpyro.deterministic(name, jnp.asarray(quantity.array))


def _variable(site: Site, observed: Any = None) -> Any:
    # Counts stay NumPy integers where they can: NumPyro's multinomial sampler needs to see them.
    args = [
        np.asarray(quantity.array, np.int64) if domain.whole and quantity.known else jnp.asarray(quantity.array)
        for domain, quantity in ((domain, site.quantities[name]) for name, domain in site.family.parameters.items())
    ]
    name = site.family.name
    distribution = Truncated(name, args, *site.truncation) if site.truncated else _distribution(name, args)
    with numpyro.plate(site.axis, site.batch[0]) if site.axis else contextlib.nullcontext():
        return numpyro.sample(site.name, distribution, obs=observed)


def _distribution(family: str, args: list[Any]) -> dist.Distribution:
    return FAMILIES[family].numpyro(_MENDED, *args)


# NumPyro nudges probabilities away from 0 and 1, which would give impossible data a finite log likelihood.
class Bernoulli(dist.BernoulliProbs):
    def log_prob(self, value: Any) -> Any:
        return jnp.where(self.probs == 1 - value, -jnp.inf, super().log_prob(value))


class Binomial(dist.BinomialProbs):
    def __init__(self, total_count: Any, probs: Any) -> None:
        super().__init__(probs, total_count)

    def log_prob(self, value: Any) -> Any:
        impossible = ((self.probs == 0) & (value > 0)) | ((self.probs == 1) & (value < self.total_count))
        return jnp.where(impossible, -jnp.inf, super().log_prob(value))


class Categorical(dist.CategoricalProbs):
    def log_prob(self, value: Any) -> Any:
        log_mass = super().log_prob(value)
        return jnp.where(log_mass <= jnp.finfo(log_mass.dtype).min, -jnp.inf, log_mass)


# Unlike PyMC and SciPy, NumPyro rules out an observed zero for these.
class Exponential(dist.Exponential):
    support = constraints.nonnegative


class HalfNormal(dist.HalfNormal):
    support = constraints.nonnegative


class HalfCauchy(dist.HalfCauchy):
    support = constraints.nonnegative


_MENDED = SimpleNamespace(
    **vars(dist)
    | {cls.__name__: cls for cls in (Bernoulli, Binomial, Categorical, Exponential, HalfNormal, HalfCauchy)}
)


class Truncated(dist.Distribution):
    """Any continuous family between bounds. NumPyro's own cover few families, and some need TensorFlow Probability."""

    pytree_data_fields = ("args", "lower", "upper")
    pytree_aux_fields = ("family",)

    def __init__(self, family: str, args: list[Any], lower: Any, upper: Any) -> None:
        self.family, self.args, self.lower, self.upper = family, args, lower, upper
        given = [value for value in (*args, lower, upper) if value is not None]
        super().__init__(jnp.broadcast_shapes(*map(jnp.shape, given)))

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        whole = FAMILIES[self.family].support
        # The method, unlike jnp.clip, leaves fixed bounds as plain numbers under jit.
        lower = whole.lower if self.lower is None else self.lower.clip(whole.lower, None)
        upper = whole.upper if self.upper is None else self.upper.clip(None, whole.upper)
        if self.upper is None and whole.upper == np.inf:
            return constraints.greater_than_eq(lower)
        if self.lower is None and whole.lower == -np.inf:
            return constraints.less_than_eq(upper)
        return constraints.interval(lower, upper)

    def _mass(self, upper: Any) -> Any:
        return tail_masses(jnp, FAMILIES[self.family], self.args, self.lower, upper)[1]

    def log_prob(self, value: Any) -> Any:
        base, mass = _distribution(self.family, self.args), self._mass(self.upper)
        return jnp.where(self.support(jnp.asarray(value)) & (mass > 0), base.log_prob(value) - jnp.log(mass), -jnp.inf)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """Invert the distribution function by bisection on the unconstrained scale."""
        wanted = jax.random.uniform(key, sample_shape + self.batch_shape) * self._mass(self.upper)
        constrain = dist.biject_to(self.support)
        reach = jnp.where(constrain(1.0) > constrain(0.0), 40.0, -40.0)  # below an upper bound the map runs backwards

        def halve(step: Any, guess: Any) -> Any:
            return guess + jnp.where(self._mass(constrain(guess)) < wanted, reach, -reach) * 0.5**step

        return constrain(jax.lax.fori_loop(0, 50, halve, jnp.zeros_like(wanted)))
