"""Reads a Bambi model: its PyMC model, and how Bambi's draws and automatic priors relate to that."""

import copy
import math
from functools import partial
from typing import Any

import numpy as np

from bfbridge.target import Values

# For each intercept, the common terms with their columns' means.
Centring = dict[str, list[tuple[str, np.ndarray]]]


def _name(term: Any) -> str:
    return term.alias or term.name


def _shifted(centring: Centring, shapes: dict[str, tuple[int, ...]], sign: int, values: Values) -> dict[str, Any]:
    shifted = dict(values)
    for intercept, terms in centring.items():
        if not {intercept, *(name for name, _ in terms)} <= values.keys():
            continue
        shape = values[intercept].shape
        leading, responses = shape[: len(shape) - len(shapes[intercept])], math.prod(shapes[intercept])
        for name, means in terms:
            slopes = values[name].reshape(*leading, len(means), responses)
            shifted[intercept] = shifted[intercept] + sign * (slopes * means[:, None]).sum(-2).reshape(shape)
    return shifted


def _from_reported(centring: Centring, shapes: dict[str, tuple[int, ...]], values: Values) -> dict[str, Any]:
    found = _shifted(centring, shapes, 1, values)
    for offset in (name for name in shapes if name.endswith("_offset") and name not in values):
        effect, scale = values.get(offset.removesuffix("_offset")), values.get(offset.removesuffix("offset") + "sigma")
        if effect is not None and scale is not None:  # Bambi leaves the offsets out of its draws.
            found[offset] = effect / np.expand_dims(scale, tuple(range(1, 1 + effect.ndim - scale.ndim)))
    return found


def _automatic_prior_note(term: Any) -> str:
    grouped = "|" in term.name
    prior = term.prior.args.get("sigma") if grouped else term.prior
    width = np.max(getattr(prior, "args", {}).get("sigma", np.nan))
    line = 'bmb.Prior("Normal", mu=0, sigma=' + ('bmb.Prior("HalfNormal", sigma=...))' if grouped else "...)")
    return (
        f"'{_name(term)}' has Bambi's automatic prior, {prior}, of width {width:.3g}. "
        "The wider it is, the more the Bayes "
        f'factor favours the null. Set one that you believe, with priors={{"{term.name}": {line}}}.'
    )


def read(model: Any) -> tuple[Any, dict[str, Any]]:
    """The PyMC model, and the fields that it adds to a Source."""
    from bfbridge.backends.pymc_priors import static_shape

    if not model.built:
        model = copy.copy(model)
        model.build()
    native, centring, automatic = model.backend.model, {}, {}
    for component in model.backend.distributional_components.values():
        terms = component.component
        if model.center_predictors and terms.intercept_term and terms.common_terms:
            centring[_name(terms.intercept_term)] = [
                (_name(term), np.atleast_1d(np.mean(term.data, axis=0))) for term in terms.common_terms.values()
            ]
        for term in (*terms.common_terms.values(), *terms.group_specific_terms.values()):
            if model.auto_scale and term.prior.auto_scale:
                automatic[_name(term) + "_sigma" * ("|" in term.name)] = _automatic_prior_note(term)
    shapes = {rv.name: static_shape(rv) for rv in native.free_RVs}
    return native, {
        "name": model.formula.main,
        "to_reported": partial(_shifted, centring, shapes, -1),
        "from_reported": partial(_from_reported, centring, shapes),
        "automatic_priors": automatic,
    }
