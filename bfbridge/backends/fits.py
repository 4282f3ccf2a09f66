"""Reads the draws that a user already has, and checks that they belong to the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bfbridge import stacks
from bfbridge.backends.sources import Source, is_instance, read
from bfbridge.errors import ModelError
from bfbridge.fingerprint import Fingerprint
from bfbridge.target import Target

_MOST_DRAWS = 8000


def _is_arviz(fit: Any) -> bool:
    return type(fit).__name__ in ("DataTree", "InferenceData")


def chains(fit: Any, source: Source | None = None, group: str = "posterior") -> dict[str, np.ndarray]:
    """Every variable of a DataTree, InferenceData, Dataset, MCMC or dict, with leading axes (chain, draw).

    A dict holds one chain, unless the model's shapes show that it has a chain axis.
    """
    if is_instance(fit, "numpyro.infer", "MCMC"):
        return {name: np.asarray(value) for name, value in fit.get_samples(group_by_chain=True).items()}
    if _is_arviz(fit) or hasattr(fit, "data_vars"):
        found = stacks.group(fit, group) if _is_arviz(fit) else fit
        found = fit.dataset if found is None and getattr(fit, "name", None) == group else found
        if found is None or not {"chain", "draw"} <= set(found.dims):
            raise ModelError(
                f"The draws have no '{group}' group with chain and draw dimensions. "
                "Pass the result of sampling the model."
            )
        dims = source.model.dims if source else {}
        return {
            str(name): value.transpose(
                "chain", "draw", *(dims[name] if set(dims.get(name, "?")) <= set(value.dims) else ()), ...
            ).values
            for name, value in found.data_vars.items()
            if "draw" in value.dims
        }
    if not isinstance(fit, Mapping):
        raise ModelError(
            f"A {type(fit).__name__} holds no draws. Pass a DataTree, InferenceData, MCMC or dict of arrays."
        )
    values = {name: np.asarray(value) for name, value in fit.items()}
    sites = [site for site in (source.model.sites if source else ()) if site.name in values]
    has_chains = bool(sites) and all(values[site.name].ndim == len(site.shape) + 2 for site in sites)
    return values if has_chains else {name: value[None] for name, value in values.items()}


def _differs(theirs: np.ndarray, ours: np.ndarray) -> bool:
    if theirs.dtype.kind not in "fiub" or ours.dtype.kind not in "fiub":
        return False
    return theirs.size != ours.size or not np.allclose(
        np.sort(theirs, None), np.sort(ours, None), rtol=2e-6, atol=1e-30, equal_nan=True
    )


def check_data(fit: Any, source: Source, target: Target) -> None:
    """Refuse draws whose record of the data differs from the model's data."""
    ours = {**source.model.constants, **target.arguments["inputs"]}
    theirs: dict[str, np.ndarray] = {}
    if _is_arviz(fit):
        for group in filter(None, (stacks.group(fit, name) for name in ("observed_data", "constant_data"))):
            theirs |= {name: value.values for name, value in group.data_vars.items()}
    elif is_instance(fit, "numpyro.infer", "MCMC") and fit is not source.fit:
        theirs = dict(read(fit).model.inputs)
    changed = [name for name in theirs if name in ours and _differs(np.asarray(theirs[name]), np.asarray(ours[name]))]
    observed = stacks.group(fit, "observed_data") if _is_arviz(fit) else None
    if (
        observed and target.fingerprint.count and not set(observed.data_vars) & set(ours)
    ):  # The same data may have another name.
        stored = Fingerprint.of(
            {name: value.values for name, value in observed.data_vars.items()}, single_precision=True
        )
        changed += [] if stored.matches(target.fingerprint) else list(observed.data_vars)
    if changed:
        raise ModelError(
            f"The draws were fitted to other values of '{changed[0]}' than the model now holds. Restore the data, "
            "fit the model again, or leave out the draws."
        )


def named_draws(fit: Any, source: Source, target: Target) -> dict[str, np.ndarray]:
    """Draws of the model's own latent variables, with leading axes (chain, draw)."""
    check_data(fit, source, target)
    found = chains(fit, source)
    if (
        not found
        or min(value.ndim for value in found.values()) < 2
        or not (leading := next(iter(found.values())).shape[:2])[1]
    ):
        raise ModelError("The draws are empty. Pass arrays with one row for each draw.")
    values = {name: value.reshape(-1, *value.shape[2:]) for name, value in found.items() if value.shape[:2] == leading}
    values = dict(source.from_reported(values))
    for name, site in target.sites.items():
        if name in values and np.squeeze(values[name][0]).shape == tuple(size for size in site.shape if size != 1):
            values[name] = values[name].reshape(-1, *site.shape)
        elif name in values or (name in target.slices and not site.integers):
            state = (
                f"has shape {values[name].shape[1:]} in the draws but {site.shape} in the model"
                if name in values
                else "is missing from the draws"
            )
            raise ModelError(
                f"'{name}' {state}, so they come from another model"
                + ("" if name in values else ", or its data were forgotten")
                + ". Pass this model's own fit, or leave out the draws."
            )
    return {name: values[name].reshape(*leading, *site.shape) for name, site in target.sites.items() if name in values}


def positions(fit: Any, source: Source, target: Target, rng: np.random.Generator) -> np.ndarray | None:
    """Flat positions for up to a few thousand of the draws, or None if they lack a variable that is sampled."""
    values = {name: value.reshape(-1, *value.shape[2:]) for name, value in named_draws(fit, source, target).items()}
    if not target.dim or not target.slices.keys() <= values.keys():
        return None
    rows = rng.permutation(len(next(iter(values.values()))))[:_MOST_DRAWS]
    found = target.unconstrain({name: value[rows] for name, value in values.items()}, rng)
    outside = np.isnan(found)
    if outside.any(1).mean() > 0.5:
        name = max(target.slices, key=lambda name: outside[:, target.slices[name]].mean())
        raise ModelError(
            f"Most draws of '{name}' lie outside its support, so they come from another model. "
            "Pass this model's own fit, or leave out the draws."
        )
    return found[~outside.any(1)]
