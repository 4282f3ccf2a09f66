"""Makes a named hyperparameter an input of compiled models, and finds their evidence at each of its values."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from bfbridge import fitting, prior_mass
from bfbridge.analyses.contenders import NothingToVary
from bfbridge.analyses.curves import estimated, estimates
from bfbridge.api import Options
from bfbridge.backends.sources import Source, is_instance
from bfbridge.errors import ModelError
from bfbridge.estimators.estimate import Estimate
from bfbridge.messages import located
from bfbridge.results import Evidence
from bfbridge.target import Target
from bfbridge.target.compiled import dependencies
from bfbridge.target.layout import run_at

_USE_BUILD = "Pass build=, a function that makes the model from the value."
# A backend reads other discrete variables' ranges once, from their parameters' present values.
_FIXED_RANGE = ("Bernoulli", "Categorical", "Poisson", "NegativeBinomial", "Geometric")
_OF_TERM = " (prior scale)"  # The term's own name is taken by its variable.
_SCALES = {"Cauchy": "beta", "HalfCauchy": "beta", "Laplace": "b", "Logistic": "s"}


def _overriding(distribution: Any, overrides: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    return distribution(*args, **{**kwargs, **overrides})


def _with_shared_scale(model: Any, name: str) -> Any:
    """A copy of a Bambi model in which the named term's prior scale is a named shared variable."""
    import pytensor
    from bambi.backend.utils import get_distribution_from_prior

    field = "_components" if "_components" in vars(model) else "components"
    for label, component in getattr(model, field).items():
        for key, term in getattr(component, "terms", {}).items():
            if name not in (term.name, term.alias) or not hasattr(term.prior, "args"):
                continue
            model, component, term = map(copy.copy, (model, component, term))
            term.prior, component.terms = copy.deepcopy(term.prior), component.terms | {key: term}
            setattr(model, field, getattr(model, field) | {label: component})
            prior = term.prior.args.get("sigma") if "|" in term.name else term.prior
            argument = _SCALES.get(getattr(prior, "name", ""), "sigma")
            if not isinstance(scale := getattr(prior, "args", {}).get(argument), np.ndarray | float | int):
                raise ModelError(f"The prior of '{name}', {term.prior}, has no {argument} to vary. {_USE_BUILD}")
            # Of several scales, such as a factor's, the largest is varied and the rest keep in proportion.
            shared = {
                argument: pytensor.shared(np.array(np.max(scale), float), name + _OF_TERM) * (scale / np.max(scale))
            }
            # Bambi would take a tensor among the arguments for a hyperprior, and reparameterise.
            prior.dist = partial(_overriding, get_distribution_from_prior(prior), shared)
            term.prior.auto_scale = False
            model.build()
            return model
    return model


def _input_name(source: Source, name: str) -> str:
    return name + _OF_TERM if name + _OF_TERM in source.model.inputs else name


def read(models: Sequence[Any], name: str, settings: Options) -> tuple[list[Source], float | None]:
    """Each model with `name` as an input if it has that name, and the value that they state for it."""
    sources, absences = {}, []
    for key, model in {id(model): model for model in models}.items():
        changed = _with_shared_scale(model, name) if is_instance(model, "bambi", "Model") else model
        try:
            sources[key] = settings.read(changed, [name if changed is model else name + _OF_TERM])
        except ModelError as error:
            sources[key] = settings.read(model)
            absences.append(
                f"'{name}' is not a term of '{sources[key].name}'." if is_instance(model, "bambi", "Model") else error
            )
    if len(absences) == len(sources):
        raise NothingToVary(f"No model has a hyperparameter to vary. {absences[-1]}")
    inputs = [source.model.inputs.get(_input_name(source, name)) for source in sources.values()]
    stated = [value for value in inputs if value is not None]
    if any(np.ndim(value) for value in stated):
        raise ModelError(f"'{name}' is an array, and only a single number can be varied. {_USE_BUILD}")
    same = all(value == stated[0] for value in stated)
    return [sources[id(model)] for model in models], float(stated[0]) if same else None


def _check_allowed(target: Target, moved: Target, rng: np.random.Generator) -> None:
    """Refuse a value, such as a negative scale, that leaves a prior undefined."""
    probes = rng.standard_normal((64, target.dim))
    if np.isfinite(moved.densities(probes)[0]).any():
        return
    before, after = (each.pointwise(probes, rng) for each in (target, moved))
    for name in moved.slices:
        if np.isfinite(before[name]).all() and not np.isfinite(after[name].reshape(len(probes), -1)).all(1).any():
            raise ModelError(
                f"the prior of '{name}' is undefined at this value. Use values that its distribution allows."
            )


def _has_effect(target: Target, name: str) -> bool:
    """Whether the Target reads the input. Refuses uses that a compiled model cannot follow."""
    model, layout = target.model, target.layout
    if name not in model.inputs:
        return False
    example = {site.name: np.zeros(site.shape, int if site.integers else float) for site in model.sites}
    reads = dependencies(lambda inputs: run_at(model, example, inputs).log_densities, dict(model.inputs))
    terms = [term for term in (*layout.prior_terms, *layout.likelihood_terms) if name in reads[term]]
    for site in (site for site in model.sites if site.name in terms):
        if site.mend or (site.integers and not site.family.startswith(_FIXED_RANGE)):
            raise ModelError(
                f"'{name}' may change the range or the constant of the prior of '{site.name}'. {_USE_BUILD}"
            )
    return bool(terms)


def evidences(
    source: Source, pins: Mapping[str, Any] | None, name: str, values: np.ndarray, settings: Options, seed: int
) -> list[Evidence]:
    """The evidence at each value. A model on which the value has no effect is estimated once."""
    rng, budget = np.random.default_rng(seed), settings.budget(polish=False)
    with budget.running("bfbridge, checking the priors", settings.progressbar):
        key = _input_name(source, name)
        try:
            target = fitting.unnormalised(source, pins)
            varies = _has_effect(target, key)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ModelError(
                f"The model uses '{name}' as a plain number, in a branch, a shape or NumPy. {_USE_BUILD}"
            ) from error
        if varies and source.model.inputs[key].dtype.kind != "f" and np.any(values % 1):
            raise ModelError(f"'{name}' holds an integer, so it cannot take fractions. Write it with a decimal point.")
        settings_of_mass = replace(settings, method="auto", tol=settings.tol / 2)
        inputs = [{key: value} for value in values] if varies else [{}]
        for value, each in zip(values, inputs, strict=False):
            with located(f"{name} = {value:g}"):
                _check_allowed(target, target.with_inputs(**each), rng)

        @cache
        def masses(terms: tuple[str, ...]) -> list[Estimate]:
            prior = prior_mass.part(target, terms)
            return estimates([(source, prior.with_inputs(**each)) for each in inputs], settings_of_mass, rng)

        def stop(index: int) -> tuple[Source, Target]:
            with located(f"{name} = {values[index]:g}"):
                moved, improper = target.with_inputs(**inputs[index]), settings.shared_improper
                return source, prior_mass.normalised(moved, rng, budget, improper, lambda terms: masses(terms)[index])

        stops = [stop(index) for index in range(len(inputs))]
    return estimated(stops, settings, int(rng.integers(2**62))) * (1 if varies else len(values))
