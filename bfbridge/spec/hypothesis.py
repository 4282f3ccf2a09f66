"""One hypothesis of a spec, and everything that can be asked of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import located
from bfbridge.spec import closed_forms, nesting, numeric, p_values
from bfbridge.spec.definition import Definition
from bfbridge.spec.statements import ancestors

if TYPE_CHECKING:
    from bfbridge.spec.spec import Spec


@dataclass(frozen=True)
class Split:
    """The evidence at one point: log evidence = log likelihood - (log posterior - log prior)."""

    log_evidence: float
    log_likelihood: float
    log_prior: float

    @property
    def penalty(self) -> float:
        """The Occam penalty: the log posterior density minus the log prior density."""
        return self.log_likelihood - self.log_evidence

    @property
    def log_posterior(self) -> float:
        return self.log_prior + self.penalty

    @property
    def deviance(self) -> float:
        """-2 log evidence = deviance + 2 penalty."""
        return -2 * self.log_likelihood


@dataclass(frozen=True)
class Hypothesis:
    """Priors for the names in a spec's likelihood. Get one by name: `spec["null"]`."""

    name: str
    spec: Spec

    def __repr__(self) -> str:
        return f"Hypothesis({self.name!r}, {self.describe()})"

    @property
    def definition(self) -> Definition:
        return self.spec.definitions[self.name]

    @property
    def improper(self) -> tuple[str, ...]:
        """The parameters with improper priors, which every hypothesis shares, as the compiled models name them."""
        return tuple(line.variable(name) for name, line in self.definition.draws.items() if line.family.improper)

    @property
    def discrete_observed(self) -> frozenset[str]:
        """The observed names that have a probability mass."""
        return frozenset(name for name, line in self.definition.observe.items() if line.family.discrete)

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The constants that the compiled models take as inputs.

        Those that derived data depends on are left out: changing one in a compiled model would miss that use.
        """
        names = self.definition.prior_inputs - ancestors(self.spec.derived, self.spec.derived)
        return {name: float(value) for name, value in self.spec.constants.items() if name in names}

    def describe(self) -> dict[str, str]:
        """The priors and the constraint, as written."""
        lines = {**self.definition.priors, "constraint": self.definition.constraint}
        return {name: line.text for name, line in lines.items() if line}

    def priors_with_constants(self) -> dict[str, str]:
        """`describe`, and the value of each constant that those lines name."""
        named = self.definition.prior_inputs & self.spec.constants.keys()
        return self.describe() | {name: f"{self.spec.constants[name]:.6g}" for name in sorted(named)}

    def likelihood(self) -> dict[str, str]:
        """The observed names' distributions, as written."""
        return {name: line.text for name, line in self.definition.observe.items()}

    def observed(self) -> dict[str, np.ndarray]:
        """The data as the compiled models observe it: int64 for counts, float64 otherwise."""
        return self.definition.observed(self.spec.data)

    def to_pymc(self) -> Any:
        """A new `pm.Model`."""
        from bfbridge.spec.to_pymc import to_pymc

        with located(f"hypothesis {self.name!r}"):
            return to_pymc(self.definition, self.spec.data, self.hyperparameters)

    def to_numpyro(self) -> Callable[..., None]:
        """A NumPyro model that needs no arguments. Its keywords are the `hyperparameters`."""
        from bfbridge.spec.to_numpyro import to_numpyro

        return to_numpyro(self.name, self.definition, self.spec.data, self.hyperparameters)

    def exact(self) -> closed_forms.ClosedForm | None:
        """The exact log evidence, if the hypothesis is conjugate or has no free parameter."""
        with located(f"hypothesis {self.name!r}"):
            return closed_forms.closed_form(self.definition, self.spec.data)

    def p_value(self) -> float | None:
        """The exact two-sided p-value of the total count, if this is a binomial or Poisson point hypothesis."""
        if self.definition.draws:
            return None
        walk = numeric.AtPoint(self.spec.data, {})
        walk.define(self.definition.priors)
        return p_values.p_value(list(walk.observations(self.definition.observe)))

    def split_at(self, point: Mapping[str, Any], log_evidence: float | None = None) -> Split:
        """Fit and Occam penalty at `point`, which gives each free parameter a value.

        Pass an estimate of `log_evidence` where there is no closed form.
        """
        exact = self.exact()
        with located(f"hypothesis {self.name!r}"):
            if exact is None and self.definition.constraint:
                raise ModelError("the constraint's prior mass has no closed form, so the prior density is unknown.")
            if log_evidence is None:
                if exact is None:
                    raise ModelError("there is no closed form. Pass an estimate as log_evidence=.")
                log_evidence = exact.log_evidence
            walk = numeric.AtPoint(self.spec.data, point)
            walk.define(self.definition.priors)
            log_prior = walk.log_prior() - (exact.log_constraint_mass if exact else 0.0)
            if not (log_prior > -np.inf and walk.satisfies(self.definition)):
                raise ModelError("the point lies outside the prior. Choose one inside.")
            return Split(log_evidence, walk.log_likelihood(self.definition), log_prior)

    def simulate(self, rng: np.random.Generator | int | None = None) -> dict[str, np.ndarray]:
        """One data set from the prior predictive distribution, for `spec.with_values(**simulated)`.

        Inputs that are derived from observed names, such as n = "successes + failures", come along unchanged,
        because the simulation held them fixed.
        """
        with located(f"hypothesis {self.name!r}"):
            simulated = numeric.simulate(self.definition, self.spec.data, np.random.default_rng(rng))
        held = [name for name in self.spec.derived if ancestors([name], self.spec.derived) & simulated.keys()]
        return {name: np.array(self.spec.data.numbers(name)) for name in held} | simulated

    def nested_in(self, alternative: Hypothesis) -> dict[str, float] | None:
        """The restrictions, as {expression: value}, that turn `alternative` and its prior into this hypothesis."""
        if alternative.spec is not self.spec:
            return None
        return nesting.restrictions(self.definition, alternative.definition, self.spec.data)
