"""The models that an analysis sets against each other: their names, their options, and their data."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bfbridge.api import Options
from bfbridge.errors import ModelError, NotApplicable
from bfbridge.spec import Hypothesis, Spec

if TYPE_CHECKING:
    from bfbridge.target import Target

Contender = tuple[Any, Mapping[str, Any] | None]  # a model, and the variables that are pinned in it


class NothingToVary(ModelError):
    """Neither model has the hyperparameter that was named."""


def pair(alternative: Any, null: Any) -> dict[str, Contender]:
    """The null and then the alternative, by name, from what `bayes_factor` takes or a spec of two hypotheses."""
    if isinstance(alternative, Spec):
        if len(alternative) != 2 or null is not None:
            raise ModelError(f"Pass two of the spec's hypotheses {list(alternative)}: the alternative, then the null.")
        null, alternative = alternative.values()
    if null is None:
        raise ModelError("There is no null. Pass a second model, or pinned values such as null={'delta': 0}.")
    if isinstance(null, dict):
        label = ", ".join(f"{name} = {value}" for name, value in null.items())
        return {label: (alternative, null), "alternative": (alternative, None)}
    if isinstance(null, Hypothesis) and isinstance(alternative, Hypothesis) and null.name != alternative.name:
        return {null.name: (null, None), alternative.name: (alternative, None)}
    return {"null": (null, None), "alternative": (alternative, None)}


def named(models: Any, null: Any) -> dict[str, Contender]:
    """From a Spec or a dict of models, or from one model and its `null`."""
    if null is not None:
        return pair(models, null)
    if not isinstance(models, Mapping):
        raise ModelError("Pass a Spec, a dict of named models, or one model with null={'delta': 0}.")
    return {name: (model, None) for name, model in models.items()}


def settings_for(models: Collection[Any], options: Mapping[str, Any]) -> Options:
    """The options for one model's estimate, given that `tol` is a ceiling on the error of a ratio."""
    settings = Options(**options).with_improper_of(models)
    if settings.method_name in ("pymc-smc", "supermodel"):
        raise NotApplicable(f"'{settings.method_name}' cannot follow changing data or priors. Use method='auto'.")
    return replace(settings, tol=settings.tol / math.sqrt(2))


def have_closed_forms(contenders: Collection[Contender], settings: Options) -> bool:
    """Whether every model has a closed form that the options allow. Asking for one that is absent is an error."""
    closed = settings.allows_closed_form and all(
        isinstance(model, Hypothesis) and pins is None and model.exact() is not None for model, pins in contenders
    )
    if settings.method == "exact" and not closed:
        raise NotApplicable("Not every model has a closed form. Use method='auto'.")
    return closed


def check_threshold(threshold: float) -> None:
    if not 1 < threshold < math.inf:
        raise ModelError(f"threshold is {threshold}. Use a Bayes factor above 1; it applies in both directions.")


def observed(target: "Target") -> dict[str, np.ndarray]:
    return {seen.name: target.arguments["inputs"][seen.name] for seen in target.model.observed}


def aligned_names(data: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, list[str]]:
    """Each model's observed names, in matching order. Unlike one Bayes factor, these analyses pair single values."""
    (first, reference), *_ = data.items()
    names = {}
    for model, own in data.items():
        names[model] = list(reference if own.keys() == reference.keys() else own)
        if len(own) != len(reference) or not all(
            own[name].shape == theirs.shape and np.allclose(own[name], theirs, rtol=2e-6, atol=0, equal_nan=True)
            for name, theirs in zip(names[model], reference.values(), strict=True)
        ):
            raise ModelError(
                f"'{first}' observes {list(reference)} and '{model}' observes {list(own)}, and they differ in values, "
                "order or shape. Give every model the same observed arrays."
            )
    return names
