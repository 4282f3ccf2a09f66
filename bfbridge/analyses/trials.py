"""Draws data sets from hypotheses, and finds every hypothesis's evidence for each, cheaply where that is safe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bfbridge.analyses import contenders, jobs
from bfbridge.analyses.comparison import combine
from bfbridge.api import Options, describe, evidence_with
from bfbridge.errors import ModelError
from bfbridge.results import Evidence

if TYPE_CHECKING:
    from bfbridge.fitting import Fit

Data = dict[str, np.ndarray]


class Score(NamedTuple):
    log_evidence: float
    error: float
    problem: str = ""


@dataclass(frozen=True, eq=False)
class Trials:
    """Models of one design. Calling it on data sets, a seed and a tolerance is a job, which gives their Scores."""

    models: Mapping[str, Any]
    settings: Options
    seed: int

    def __getstate__(self) -> dict[str, Any]:
        return {"models": self.models, "settings": self.settings, "seed": self.seed}

    def evidences(self) -> dict[str, Evidence]:
        """Placeholders that describe the models."""
        raise NotImplementedError

    def draw(self, name: str, count: int, at: Mapping[str, Any], rng: np.random.Generator) -> list[Data]:
        raise NotImplementedError

    def _scorer(self, name: str, rng: np.random.Generator, tol: float) -> Callable[[Data], Score]:
        raise NotImplementedError

    def __call__(self, job: tuple[Sequence[Data], int, float]) -> list[list[Score]]:
        datasets, rng, tol = job[0], np.random.default_rng(job[1]), job[2]
        scorers = [self._scorer(name, rng, tol) for name in self.models]
        found = ([jobs.attempt(score, data) for score in scorers] for data in datasets)
        return [[Score(np.nan, np.nan, s.reason) if isinstance(s, jobs.Failure) else s for s in row] for row in found]


class ExactTrials(Trials):
    """Hypotheses of a spec, each with a closed form."""

    def evidences(self) -> dict[str, Evidence]:
        return {
            name: replace(evidence_with(self.settings, model, self.seed), name=name)
            for name, model in self.models.items()
        }

    def draw(self, name: str, count: int, at: Mapping[str, Any], rng: np.random.Generator) -> list[Data]:
        return [self.models[name].simulate(rng) for _ in range(count)]

    def _scorer(self, name: str, rng: np.random.Generator, tol: float) -> Callable[[Data], Score]:
        model = self.models[name]
        return lambda data: Score(model.spec.with_values(**data)[model.name].exact().log_evidence, 0.0)


class EstimatedTrials(Trials):
    """Any models. Data sets use the first model's observed names."""

    @cached_property
    def _fits(self) -> dict[str, "Fit"]:
        from bfbridge import fitting
        from bfbridge.estimators.estimate import Estimate

        rng, budget, fits = np.random.default_rng(self.seed), self.settings.budget(polish=False), {}
        with budget.running("", progressbar=False):
            for name, model in self.models.items():
                source = self.settings.read(model)
                target = fitting.prepare(source, rng, budget, None, self.settings.shared_improper)
                extra = set(target.layout.likelihood_terms) - contenders.observed(target).keys()
                if extra or not target.model.separable:
                    part = f"the potential {min(extra)!r}" if extra else "its prior"
                    raise ModelError(
                        f"Data cannot be drawn from '{name}', as {part} is part of its likelihood. Write the "
                        "likelihood as an observed variable with a sampler."
                    )
                fits[name] = fitting.Fit(source, target, Estimate(0.0, 0.0), self.seed)
        return fits

    @cached_property
    def _names(self) -> dict[str, dict[str, str]]:
        """For each model, its own name for each of the first model's observed variables."""
        names = contenders.aligned_names({name: contenders.observed(fit.target) for name, fit in self._fits.items()})
        return {name: dict(zip(next(iter(names.values())), own, strict=True)) for name, own in names.items()}

    def evidences(self) -> dict[str, Evidence]:
        method = self.settings.method_name
        described = {name: describe(fit, method) for name, fit in self._fits.items()}
        return dict(combine(described, None, self.settings.shared_improper).evidences)

    def draw(self, name: str, count: int, at: Mapping[str, Any], rng: np.random.Generator) -> list[Data]:
        from bfbridge import fitting, prior_mass

        fit, budget = self._fits[name], self.settings.budget(polish=False)
        latent = list(dict.fromkeys(key for each in self._fits.values() for key in each.target.sites))
        if unknown := [key for key in at if key not in latent]:
            raise ModelError(f"at names '{unknown[0]}', which is a latent variable of no model. Use one of {latent}.")
        pins = {key: value for key, value in at.items() if key in fit.target.sites}
        if improper := [key for key, site in fit.target.sites.items() if site.prior == "improper" and key not in pins]:
            raise ModelError(
                f"Nothing can be drawn from the improper prior of {improper}. Give proper priors, or say which values "
                f"generate the data, as in at={dict.fromkeys(improper, 1.0)}."
            )
        with budget.running("", progressbar=False):
            target = fitting.prepare(fit.source, rng, budget, pins) if pins else fit.target
            positions = prior_mass.with_exact_draws(target, rng, budget).sample_prior(rng, count)
            assert positions is not None
            if target.layout.summed:  # Without the data, these are drawn from their prior.
                target = target.with_weights(dict.fromkeys(target.layout.likelihood_terms, 0.0))
            drawn = target.simulate(target.constrain(positions, rng, derived=False) or {"": positions}, rng)
        if drawn is None:
            raise ModelError(f"The likelihood of '{name}' has no sampler. Give its distribution a random method.")
        return [{key: drawn[own][row] for key, own in self._names[name].items()} for row in range(count)]

    def _scorer(self, name: str, rng: np.random.Generator, tol: float) -> Callable[[Data], Score]:
        from bfbridge import fitting
        from bfbridge.analyses.quick import Quick
        from bfbridge.methods import resolve

        fit, method = self._fits[name], resolve(self.settings.method)
        # What a Target has learnt from earlier jobs can change its last digits, and workers differ in that.
        base = replace(fit.target, _numeric={})
        quick = Quick(base, rng, tol) if self.settings.method == "auto" else None

        def score(data: Data) -> Score:
            if not all(np.isfinite(value).all() for value in data.values()):
                raise ModelError("A simulated data set overflowed or was undefined. Narrow the priors.")
            target = base.with_inputs(**{own: data[key] for key, own in self._names[name].items()})
            with (budget := self.settings.budget(polish=False)).running("", progressbar=False):
                found = (quick and quick(target)) or fitting.estimate(fit.source, target, method, rng, budget)
            return Score(found.log_value, found.error, " ".join(found.problems))

        return score
