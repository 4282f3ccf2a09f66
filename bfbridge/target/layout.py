"""Where each variable lies in the flat position, and the traced functions of that position."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from bfbridge.target import bijections, discrete, log_gamma
from bfbridge.target.compiled import Program, to_device
from bfbridge.target.model import Array, Bijection, Model, Site, Terms, Values

# {"inputs": ..., "weights": ..., "pins": ...}: everything that can change with no new compilation.
Arguments = Mapping[str, Values]


@dataclass(frozen=True, eq=False)
class Layout:
    """The structure of a Target. Targets that differ only in their arguments share one, with its programs."""

    model: Model
    example: Arguments
    free: Mapping[str, np.ndarray]  # for each site that is integrated over, which of its coordinates are
    prior_terms: tuple[str, ...]
    likelihood_terms: tuple[str, ...]
    summed: tuple[Site, ...] = ()
    enumeration: discrete.Enumeration | None = None
    summed_terms: frozenset[str] = frozenset()

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {site.name: site for site in self.model.sites}

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = np.cumsum([0, *(free.sum() for free in self.free.values())]).tolist()
        return {name: slice(*ends[i : i + 2]) for i, name in enumerate(self.free)}

    @property
    def dim(self) -> int:
        return int(sum(free.sum() for free in self.free.values()))

    def _unpack(self, position: Array, name: str) -> Array:
        part, free = position[self.slices[name]], self.free[name]
        if not free.all():
            part = jnp.zeros(free.size).at[np.flatnonzero(free)].set(part)
        return part.reshape(free.shape)

    def _named_states(self, state: Array) -> dict[str, Array]:
        ends = np.cumsum([0, *(math.prod(site.shape) for site in self.summed)])
        return {site.name: state[ends[i] : ends[i + 1]].reshape(site.shape) for i, site in enumerate(self.summed)}

    def run(self, arguments: Arguments, position: Array, state: Array = None) -> Terms:
        """Evaluate the model. The log densities of free sites include their Jacobians."""
        states, pins = self._named_states(state), arguments["pins"]

        def choose(name: str, bijection: Bijection, step: Array) -> Array:
            site = self.sites[name]

            def at_step(array: Array) -> Array:
                return array if step is None else jnp.asarray(array)[step]

            if name in states:
                value = at_step(states[name])
            elif name in self.free and site.integers:
                value = jnp.floor(bijections.cells(*site.integers).forward(at_step(self._unpack(position, name))))
                value = jnp.clip(jax.lax.stop_gradient(value), -(2.0**53), min(site.integers[1], 2.0**53))
            elif name in self.free:
                value = bijection.forward(at_step(self._unpack(position, name)))
            else:  # Pinned, or of no consequence.
                value = bijection.forward(at_step(jnp.zeros(site.free_shape)))
            if name in pins:
                value = jnp.where(jnp.isnan(at_step(pins[name])), value, at_step(pins[name]))
            return value.astype(int) if site.integers else value

        terms = self.model.run(choose, arguments["inputs"])
        densities = dict(terms.log_densities)
        for name, free in self.free.items():
            site = self.sites[name]
            bijection = bijections.cells(*site.integers) if site.integers else terms.bijections[name]
            jacobian = bijection.log_jacobian(self._unpack(position, name))
            if not free.all():
                densities[name] = jnp.where(free, densities[name] + jacobian, 0.0)
            elif jnp.shape(jacobian) == jnp.shape(densities[name]):
                densities[name] = densities[name] + jacobian
            else:
                densities[name] = jnp.append(densities[name], jnp.sum(jacobian))
        for name, weight in arguments["weights"].items():
            densities[name] = jnp.where(weight == 0, 0.0, weight * densities[name])
        return terms._replace(log_densities=densities)

    def discrete_terms(self, arguments: Arguments, position: Array, state: Array) -> tuple[Array, Array]:
        """The terms that read a summed variable, as one vector, and the same with only the prior's."""
        densities = self.run(arguments, position, state).log_densities
        parts = {name: jnp.ravel(densities[name]) for name in sorted(self.summed_terms)}
        prior = [part if name in self.prior_terms else jnp.zeros_like(part) for name, part in parts.items()]
        return jnp.concatenate(list(parts.values())), jnp.concatenate(prior)

    def _tables(self, arguments: Arguments, position: Array) -> list[Array]:
        assert self.enumeration
        both = jax.vmap(lambda state: self.discrete_terms(arguments, position, state))(self.enumeration.states)
        return [self.enumeration.table(terms) for terms in both]

    def _log_densities(self, arguments: Arguments, position: Array) -> tuple[Array, Array]:
        densities = self.run(arguments, position, self.enumeration and self.enumeration.states[0]).log_densities
        prior, likelihood = (
            sum((jnp.sum(densities[name]) for name in names if name not in self.summed_terms), jnp.zeros(()))
            for names in (self.prior_terms, self.likelihood_terms)
        )
        if self.enumeration:
            joint, marginal = map(self.enumeration.log_sum, self._tables(arguments, position))
            prior, likelihood = prior + marginal, likelihood + joint - marginal
        return prior, likelihood

    def _completed(self, arguments: Arguments, position: Array, uniforms: Array) -> Terms:
        """Evaluate the model, with summed variables drawn from their conditional distribution."""
        state = self.enumeration and self.enumeration.draw(self._tables(arguments, position)[0], uniforms)
        return self.run(arguments, position, state)

    def _flatten(self, arguments: Arguments, values: Values) -> Array:
        def choose(name: str, bijection: Bijection, step: Array) -> Array:
            value = values[name] if step is None else values[name][step]
            return jnp.floor(value).astype(int) if self.sites[name].integers else value

        maps, parts = self.model.run(choose, arguments["inputs"]).bijections, [jnp.zeros(0)]
        for name, free in self.free.items():
            integers = self.sites[name].integers
            part = (bijections.cells(*integers) if integers else maps[name]).inverse(values[name]).ravel()
            parts.append(part if free.all() else part[np.flatnonzero(free)])
        return jnp.concatenate(parts)

    @property
    def noise_size(self) -> int:
        return self.enumeration.allowed.shape[1] if self.enumeration else 0

    def _row(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.dim), np.zeros(self.noise_size)

    @cached_property
    def log_densities(self) -> Program:
        return Program(self._log_densities, self.example, np.zeros(self.dim), gamma_limit=log_gamma.LIMIT)

    @cached_property
    def log_densities_well_within_limit(self) -> Program:
        return Program(self._log_densities, self.example, np.zeros(self.dim), gamma_limit=log_gamma.LIMIT / 100)

    @cached_property
    def values(self) -> Program:
        return Program(lambda *all: self._completed(*all).values, self.example, *self._row())

    @cached_property
    def pointwise(self) -> Program:
        return Program(lambda *all: self._completed(*all).log_densities, self.example, *self._row())

    def _named_row(self) -> dict[str, np.ndarray]:
        return {name: np.zeros(site.shape) for name, site in self.sites.items()}

    @cached_property
    def flatten(self) -> Program:
        return Program(self._flatten, self.example, self._named_row())

    def _typed(self, values: Values) -> dict[str, Array]:
        return {name: value.astype(int) if self.sites[name].integers else value for name, value in values.items()}

    @cached_property
    def derived(self) -> Program:
        def derive(arguments: Arguments, values: Values) -> dict[str, Array]:
            return self.model.derive(self._typed(values), arguments["inputs"])

        return Program(derive, self.example, self._named_row())

    @cached_property
    def constrained_densities(self) -> Program:
        def densities(arguments: Arguments, values: Values) -> dict[str, Array]:
            return run_at(self.model, self._typed(values), arguments["inputs"]).log_densities

        return Program(densities, self.example, self._named_row())

    def plan_enumeration(self) -> discrete.Enumeration | None:
        sizes = [math.prod(site.shape) for site in self.summed]
        low, high = np.repeat([site.integers for site in self.summed], sizes, axis=0).astype(int).T  # type: ignore
        points = 0.7 * np.random.default_rng(0).standard_normal((32, self.dim))
        program = Program(lambda *all: self.discrete_terms(*all)[0], self.example, points[0], low)
        arguments = to_device(self.example)

        def terms(states: Array, probe: int) -> Array:
            return program(arguments, np.tile(points[probe], (len(states), 1)), states)

        return discrete.plan(terms, low, high - low + 1, np.repeat(np.arange(len(sizes)), sizes))


def run_at(model: Model, values: Values, inputs: Values) -> Terms:
    """Evaluate a model at values on the constrained scale."""
    return model.run(lambda name, _, step: values[name] if step is None else values[name][step], inputs)
