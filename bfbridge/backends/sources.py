"""Recognises what the user passed as a model, and reads it with the right backend."""

import functools
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.spec import Hypothesis
from bfbridge.target import Model, Values

ROLES = ("prior", "likelihood")


@dataclass(frozen=True)
class Source:
    """A model, with what its own library adds to it."""

    model: Model
    name: str
    native: Any  # a pm.Model, or a NumPyro function that takes no arguments
    fit: Any = None  # draws that came with the model
    # Between the model's own variables and the ones that its library reports, for any leading axes.
    to_reported: Callable[[Values], Values] = lambda values: values
    from_reported: Callable[[Values], Values] = lambda values: values
    automatic_priors: Mapping[str, str] | None = None  # Bambi only: the note to give if that variable is tested
    descriptions: tuple[Mapping[str, str], Mapping[str, str]] | None = (
        None  # a spec's priors and likelihood, as written
    )


def is_instance(value: Any, module: str, name: str) -> bool:
    """A library that has not been imported has no instances, so this loads none."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def current_model() -> Any:
    model = sys.modules["pymc"].Model.get_context(error_if_none=False) if "pymc" in sys.modules else None
    if model is None:
        raise ModelError("No model was given. Pass one, or call this inside a `with pm.Model():` block.")
    return model


def read(
    model: Any,
    model_args: tuple = (),
    model_kwargs: Mapping[str, Any] | None = None,
    potentials: Mapping[str, str] | None = None,
    backend: str | None = None,
    variables: Collection[str] = (),
) -> Source:
    """`variables` names the `pm.Data`, NumPyro arguments or spec constants that are to be inputs of the Target."""
    model = current_model() if model is None else model
    roles = dict(getattr(model, "bfbridge_potentials", {})) | dict(potentials or {})
    for name, role in roles.items():
        if role not in ROLES:
            raise ModelError(f"potentials gives '{name}' the role {role!r}. Use 'prior' or 'likelihood'.")
    if isinstance(model, Hypothesis):
        source = read(
            model.to_pymc() if backend == "pymc" else model.to_numpyro(), potentials=roles, variables=variables
        )
        return replace(source, name=model.name, descriptions=(model.priors_with_constants(), model.likelihood()))
    if is_instance(model, "bambi", "Model"):
        from bfbridge.backends import bambi_model

        native, extras = bambi_model.read(model)
        return replace(read(native, potentials=roles, variables=variables), **extras)
    if is_instance(model, "pymc", "Model"):
        from bfbridge.backends import pymc_model

        return Source(pymc_model.read(model, roles, variables), model.name or "model", model)
    if is_instance(model, "numpyro.infer", "MCMC"):
        if model.last_state is None or getattr(model.sampler, "model", None) is None:
            raise ModelError("This MCMC has not been run on a model function. Run it, or pass the function itself.")
        return replace(read(model.sampler.model, model._args, model._kwargs, roles, variables=variables), fit=model)
    if not callable(model):
        raise ModelError(
            f"A {type(model).__name__} is not a model. Pass a pm.Model, a NumPyro function or MCMC, a Bambi model or "
            "one hypothesis of a spec. Draws go in posterior=, and a whole spec goes to compare()."
        )
    from bfbridge.backends import numpyro_model

    function: Any = model
    args, kwargs = tuple(model_args), dict(model_kwargs or {})
    while isinstance(function, functools.partial):
        args, kwargs, function = function.args + args, function.keywords | kwargs, function.func
    roles = dict(getattr(function, "bfbridge_potentials", {})) | roles
    name = getattr(function, "__name__", "model").replace("<lambda>", "model")
    return Source(
        numpyro_model.read(function, args, kwargs, roles, variables), name, functools.partial(function, *args, **kwargs)
    )


def pins(source: Source, null: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays, NaN where free, for a null such as {"delta": 0} or {"beta['age']": 0}."""
    model = source.model
    found: dict[str, np.ndarray] = {}
    sites = {site.name: site for site in model.sites}
    if not null:
        raise ModelError("null= names no variable. Give one, as in null={'delta': 0}.")
    for key, value in null.items():
        name, _, index = (key, "", "") if key in sites else key.removesuffix("]").partition("[")
        if (
            name not in sites
            and {f"{name}_sigma", f"{name}_offset"} <= sites.keys()
            and not index
            and np.all(np.equal(value, 0))
        ):
            found |= pins(source, {f"{name}_sigma": 0, f"{name}_offset": 0})  # a non-centred group effect
            continue
        if name not in sites:
            raise ModelError(
                f"null= names '{name}', which is not a latent variable of the model. Use one of {list(sites)}, or "
                "test a derived quantity with savage_dickey()."
            )
        site = sites[name]
        pin = found.setdefault(name, np.full(site.shape, np.nan))
        labels = [[str(label) for label in model.coords.get(dim, ())] for dim in model.dims.get(name, ())]
        try:
            parts = [part.strip().strip("'\"") for part in index.split(",")] if index else []
            where = tuple(
                labels[axis].index(part) if axis < len(labels) and part in labels[axis] else int(part)
                for axis, part in enumerate(parts)
            )
            pin[where] = value
            if not np.isfinite(pin[where]).any() or np.isinf(pin).any():
                raise ValueError("it is not a finite number")
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(
                f"null= cannot set '{key}' to {value!r}: {error}. "
                f"'{name}' has shape {site.shape}{f' and labels {labels}' if any(labels) else ''}."
            ) from error
        if site.integers and np.any(np.nan_to_num(pin) % 1):
            raise ModelError(f"'{name}' is discrete, so null= cannot set it to {value!r}. Use a whole number.")
    ones = {name: np.ones(site.shape) for name, site in sites.items()}
    for name, pin in found.items():
        if np.isnan(pin).any() and not sites[name].elementwise:
            raise ModelError(
                f"The elements of '{name}' are tied by its {sites[name].family} prior, so fixing some leaves no prior "
                "for the rest. Write the null as its own model, or condition on the value with savage_dickey()."
            )
        if np.any(source.to_reported(ones)[name] != ones[name]):
            raise ModelError(
                f"Bambi gives '{name}' its prior at the predictors' means, not at zero, so pinning it is ambiguous. "
                "Build the model with center_predictors=False, or use savage_dickey()."
            )
    return found
