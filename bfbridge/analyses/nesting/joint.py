"""A model with its draws, made ready for tests of some of its quantities."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bfbridge import fitting, prior_mass
from bfbridge.analyses.nesting.draws import labels_of
from bfbridge.analyses.nesting.quantities import Quantity
from bfbridge.api import Options
from bfbridge.backends import fits
from bfbridge.errors import ModelError
from bfbridge.estimators.auto import Auto
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import Estimate
from bfbridge.messages import quoted
from bfbridge.target import Array, Target, Values
from bfbridge.target.compiled import Program, dependencies, float64
from bfbridge.target.layout import Arguments, Layout

# (arguments, position, the model's two log densities as a function of a position) -> two new log densities
Change = Callable[[Arguments, Array, Callable[[Array], tuple[Array, Array]]], tuple[Array, Array]]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ChangedLayout(Layout):
    change: Change

    def _log_densities(self, arguments: Arguments, position: Array) -> tuple[Array, Array]:
        return self.change(arguments, position, lambda at: Layout._log_densities(self, arguments, at))


def changed(target: Target, change: Change) -> Target:
    """Other densities over the same coordinates. The model's forward draws are then only a place to start."""
    kept = {field.name: getattr(target.layout, field.name) for field in fields(Layout)}
    return replace(target, layout=_ChangedLayout(**kept, change=change), exact_prior_draws=False, _numeric={})


def including(target: Target, names: Collection[str]) -> Target:
    """The Target with variables that it left out because nothing in the model reads them."""
    layout = target.layout
    if set(names) <= {*layout.prior_terms, *target.arguments["pins"]}:
        return target
    wider = prior_mass.part(target, [*layout.prior_terms, *layout.likelihood_terms, *names])
    return replace(target, layout=wider.layout, _numeric={})


def _improper(target: Target, names: Iterable[str]) -> list[str]:
    found = prior_mass.with_ancestors(target, names)
    return [name for name, site in target.sites.items() if name in found and site.prior == "improper"]


def prior_of(target: Target, names: Collection[str]) -> Target:
    """As much of the normalised prior as bears on the named terms."""
    if not target.log_prior_mass:
        return prior_mass.part(target, names)
    # A restriction anywhere may reach them.
    proper = [term for term in target.layout.prior_terms if not _improper(target, [term])]
    return replace(prior_mass.part(target, [*names, *proper]), log_prior_mass=target.log_prior_mass)


class Joint:
    """`target` holds every variable that `quantities` depend on."""

    def __init__(
        self, fit: Any, model: Any, texts: Sequence[str], options: Options, rng: np.random.Generator, budget: Budget
    ) -> None:
        self.source, self.rng, self.budget = options.read(model), rng, budget
        self.sites = {site.name: site for site in self.source.model.sites}
        self._example = {
            name: np.zeros(site.shape, int if site.integers else float) for name, site in self.sites.items()
        }
        self.quantities = [self._parse(text, fit) for text in texts]
        # The null shares the other priors by construction, so an improper one cancels.
        self.improper = [name for name, site in self.sites.items() if site.prior == "improper"]
        target = fitting.prepare(self.source, rng, budget, None, self.improper)
        self.target = including(target, self.read_by(self.quantities))
        named = fits.named_draws(fit, self.source, self.target)
        self.leading = next(iter(named.values())).shape[:2] if named else (0, 0)
        self.draws = {name: value.reshape(-1, *value.shape[2:]) for name, value in named.items()}
        self._start = fits.positions(fit, self.source, self.target, rng)

    def _parse(self, text: str, fit: Any) -> Quantity:
        model = self.source.model
        try:
            return Quantity.parse(text, labels_of(fit, self._example, model))
        except ModelError:  # Deterministic variables take time to trace, so they come second.
            with float64():
                derived = jax.eval_shape(model.derive, self._example, dict(model.inputs))
            return Quantity.parse(text, labels_of(fit, self._example | derived, model))

    def _reported(self, values: Values, quantities: Sequence[Quantity]) -> Values:
        """Variables as the model's library reports them, which is what the user means by their names."""
        model = self.source.model
        derived = any(name not in self.sites for each in quantities for name in each.variables.values())
        return self.source.to_reported({**values, **(model.derive(values, model.inputs) if derived else {})})

    def read_by(self, quantities: Sequence[Quantity]) -> frozenset[str]:
        def outputs(values: Values) -> dict[str, Array]:
            return {"all": jnp.concatenate([each(self._reported(values, quantities)) for each in quantities])}

        return dependencies(outputs, self._example)["all"]

    def refuse_improper(self, quantities: Sequence[Quantity]) -> None:
        if improper := _improper(self.target, self.read_by(quantities)):
            raise ModelError(
                f"{quoted(each.text for each in quantities)} rests on the improper prior of {quoted(improper)}, so "
                "the Bayes factor is arbitrary. Use a proper prior there."
            )

    def function(self, target: Target, quantities: Sequence[Quantity]) -> Callable[[Arguments, Array], Array]:
        """The quantities as one vector, from a flat position of `target`."""
        layout = target.layout
        if discrete := [name for name in self.read_by(quantities) if name in {site.name for site in layout.summed}]:
            raise ModelError(
                f"{quoted(each.text for each in quantities)} depends on the discrete {quoted(discrete)}, which the "
                "model's density sums out. Leave out model= and pass prior draws, to count draws instead."
            )

        def evaluate(arguments: Arguments, position: Array) -> Array:
            values = layout.run(arguments, position, layout.enumeration and layout.enumeration.states[0]).values
            reported = self._reported(values, quantities)
            return jnp.concatenate([each(reported) for each in quantities])

        return evaluate

    def values(self, target: Target, quantities: Sequence[Quantity], positions: np.ndarray) -> np.ndarray:
        program = Program(self.function(target, quantities), target.arguments, np.zeros(target.dim))
        return program(target.device_arguments, positions)

    def positions(self, target: Target) -> np.ndarray:
        """The user's draws, in order, in the coordinates of `target`."""
        return target.unconstrain(self.draws, self.rng)

    def posterior_draws(self, quantities: Sequence[Quantity]) -> np.ndarray:
        """Of shape (chain, draw, size)."""
        names = {name for each in quantities for name in each.variables.values()}
        if not names <= self.draws.keys():
            return self.values(self.target, quantities, self.positions(self.target)).reshape(*self.leading, -1)
        reported = {name: value.reshape(*self.leading, *value.shape[1:]) for name, value in self.draws.items()}
        return np.concatenate([each.over(self.source.to_reported(reported)) for each in quantities], -1)

    def prior_positions(self, prior: Target, count: int) -> np.ndarray:
        """Draws from a result of `prior_of`."""
        drawn = None if prior.log_prior_mass else prior.sample_prior(self.rng, count)
        if drawn is None:
            drawn = prior_mass.with_exact_draws(prior, self.rng, self.budget).sample_prior(self.rng, count)
        assert drawn is not None
        return drawn

    def prior_draws(self, quantities: Sequence[Quantity], count: int) -> np.ndarray:
        """Of shape (1, draw, size)."""
        prior = prior_of(self.target, self.read_by(quantities))
        return self.values(prior, quantities, self.prior_positions(prior, count))[None]

    def integrate(self, target: Target, start: np.ndarray | None = None) -> Estimate:
        return fitting.estimate(self.source, target, Auto(), self.rng, self.budget, start)

    @cached_property
    def evidence(self) -> Estimate:
        found = self.integrate(self.target, self._start)
        if found.log_value == -np.inf:
            raise ModelError(f"The data are impossible under '{self.source.name}', so the draws are not its own.")
        return found

    def notes(self, quantities: Sequence[Quantity]) -> tuple[str, ...]:
        named = {name for each in quantities for name in each.variables.values()}
        automatic = [note for name, note in (self.source.automatic_priors or {}).items() if name in named]
        shared = f"Both hypotheses have the improper prior of {quoted(self.improper)}, which cancels."
        return (*self.target.notes, *automatic, *[shared] * bool(self.improper))

    @property
    def priors(self) -> dict[str, str]:
        written = self.source.descriptions
        return dict(written[0]) if written else {name: site.description for name, site in self.sites.items()}
