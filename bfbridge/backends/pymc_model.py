"""Reads a PyMC model, leaving it as it was."""

import warnings
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors

from bfbridge.backends import pymc_priors as priors
from bfbridge.backends import refusals
from bfbridge.backends.pymc_draws import Sampler
from bfbridge.backends.pytensor_graphs import Graph, Variable, constant, is_random, rebuild
from bfbridge.errors import ModelError
from bfbridge.target import Array, Bijection, Choose, Model, Observed, Site, Terms, Values, bijections

_DIRECTIONS = ("backward", "forward", "log_jac_det")


def _is_discrete(rv: Variable) -> bool:
    return not rv.dtype.startswith("float")


def _slot(name: str, shape: tuple[int, ...], discrete: bool) -> Variable:
    # pt.tensor would try the name as a dtype, which fails on Bambi's "1|group".
    return pt.TensorType("int64" if discrete else "float64", shape)(name)


def _data(model: pm.Model, rv: Variable) -> np.ndarray:
    value = constant(model.rvs_to_values[rv])
    if value is None:
        raise ModelError(
            f"The observed values of '{rv.name}' are random (a Minibatch, or another variable). "
            "Observe all of the data itself."
        )
    if np.isnan(value).any():
        raise ModelError(
            f"The data of '{rv.name}' contain NaN. "
            "Drop those entries, or pass an array to observed= so that PyMC imputes them."
        )
    shape = priors.static_shape(rv)
    if 0 < value.size < np.prod(shape):
        raise refusals.repeated_data(rv.name, value.shape, shape)
    return value


def _log_densities(
    rvs: list[Variable], kept: Collection[Variable]
) -> tuple[dict[Variable, Variable], dict[Variable, Variable], bool]:
    """Each variable's value and log density on the constrained scale, and whether the densities are its own."""
    scored = rvs
    if any(getattr(each, "dtype", "") == "float32" for each in ancestors(rvs)) and all(
        rv.dtype != "float32" for rv in rvs
    ):
        # PyMC 5 holds plain numbers in single precision, and folds them while it derives the density.
        scored = rebuild(rvs, {each: each for each in kept})
    values = {rv: rv.type(name=rv.name) for rv in rvs}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            terms = conditional_logp(dict(zip(scored, values.values(), strict=True)), warn_rvs=False)
        except (NotImplementedError, RuntimeError) as error:
            raise ModelError(f"PyMC cannot derive this model's density: {error}. Give that variable a logp.") from error
    separable = not any(each.category.__name__ == "NonSeparableLogpWarning" for each in caught)
    separable &= not any(priors.family(rv) == "PartialObserved" and rv.owner.op.ndim_supp for rv in rvs)
    return values, {rv: terms[value] for rv, value in values.items()}, separable


def _wide_start_note(rv: Variable) -> list[str]:
    starts = [each for each in rv.owner.inputs if each.owner and each.name is None and priors.family(each) == "Normal"]
    if priors.family(rv) in ("RandomWalk", "AutoRegressive") and "Normal(0, 100)" in map(priors.describe, starts):
        return [
            f"'{rv.name}' starts from Normal(0, 100), PyMC's arbitrary default, and the evidence depends on "
            "that width. Set init_dist."
        ]
    return []


def read(model: pm.Model, potentials: Mapping[str, str], variables: Collection[str] = ()) -> Model:
    """`variables` names the `pm.Data` that become inputs, beside the observed data. The rest are frozen."""
    if any(type(rv.type).__name__ == "XTensorType" for rv in model.basic_RVs):
        raise ModelError(
            "The model uses pymc.dims, whose variables bfbridge cannot read. "
            "Write them with the ordinary distributions."
        )
    order = _parents_first(model.basic_RVs)
    free = [rv for rv in order if rv in model.free_RVs]
    for rv in order:
        priors.refuse_random_density(rv)
    containers = {name: each for name, each in model.named_vars.items() if isinstance(each, SharedVariable)}
    shared = {
        each.name: each
        for each in ancestors([*order, *model.potentials])
        if isinstance(each, SharedVariable) and each.name
    } | containers
    for name in variables:
        if name not in shared:
            raise ModelError(f"'{name}' is not a pm.Data of the model. Use one of {list(containers)}.")
    raw = {rv.name: _data(model, rv) for rv in model.observed_RVs} | {
        name: shared[name].get_value() for name in variables
    }
    inputs = {name: np.asarray(value, float if value.dtype.kind == "f" else int) for name, value in raw.items()}
    shapes = {rv.name: priors.static_shape(rv) for rv in free} | {name: value.shape for name, value in inputs.items()}
    found = {rv.name: priors.classify(rv, model.rvs_to_transforms[rv], shapes[rv.name], order) for rv in free}

    values, densities, separable = _log_densities(order, [shared[name] for name in variables])
    slots = {rv.name: _slot(rv.name, shapes[rv.name], _is_discrete(rv)) for rv in order}
    slots |= {name: _slot(name, shapes[name], inputs[name].dtype.kind != "f") for name in variables}
    replacements = {each: slots[rv.name] for rv in order for each in (rv, values[rv])} | {
        shared[name]: slots[name] for name in variables
    }
    outputs: dict[Any, Variable] = {rv.name: density for rv, density in densities.items()} | {
        each.name: each for each in model.potentials
    }
    names = list(outputs)
    coordinates, sites = {}, []
    for rv in free:
        name, transform, prior = rv.name, model.rvs_to_transforms[rv], found[rv.name]
        free_shape = shapes[name]
        if transform is not None and transform.ndim_supp != 0:
            free_shape = priors.static_shape(
                rebuild([transform.forward(slots[name], *rv.owner.inputs)], replacements)[0]
            )
        if priors.known_bijection(transform) is None:
            coordinates[name] = _slot(name, free_shape, False)
            for direction, argument in zip(
                _DIRECTIONS, (coordinates[name], slots[name], coordinates[name]), strict=True
            ):
                outputs[name, direction] = getattr(transform, direction)(argument, *rv.owner.inputs)
        is_default = prior.kind == "normalised" and not prior.sort
        sites.append(
            Site(
                name=name,
                shape=shapes[name],
                free_shape=free_shape,
                family=priors.family(rv),
                description=priors.describe(rv),
                dims=model.named_vars_to_dims.get(name),
                support={"log": "positive", "logodds": "unit interval"}.get(
                    kind := getattr(transform, "name", "real"), kind
                ),
                transform=getattr(transform, "name", "identity"),
                # PyMC 5 leaves ndim_supp unset on its scalar transforms.
                elementwise=priors.is_elementwise(rv)
                and (getattr(transform, "ndim_supp", 0) == 0 or kind in ("log", "logodds", "interval")),
                integers=priors.integers(rv) if _is_discrete(rv) else None,
                prior=prior.kind,
                safe_range=bijections.safe_range(priors.family(rv) if is_default and transform else "", shapes[name]),
                mend=prior.mend
                and f"The prior of '{name}' was mended by {prior.log_correction:+.4g} nats: {prior.mend}.",
            )
        )
    rebuilt = dict(zip(outputs, rebuild(list(outputs.values()), replacements), strict=True))
    for name in names:
        if is_random([rebuilt[name]]):
            raise ModelError(
                f"The density of '{name}' is random: it reads a Minibatch, or a variable that is not in the "
                "model. Use all of the data, and name every random variable."
            )
    graph = Graph(rebuilt)

    def bijection(rv: Variable, known: dict[Variable, Array]) -> Bijection:
        def direction(key: str, slot: Variable) -> Any:
            given = {each: known[each] for each in slots.values() if each in known}
            return lambda value: graph.evaluate((rv.name, key), given | {slot: value})

        if ours := priors.known_bijection(model.rvs_to_transforms[rv]):
            return ours
        unconstrained = coordinates[rv.name]
        return Bijection(*map(direction, _DIRECTIONS, (unconstrained, slots[rv.name], unconstrained)))

    def run(choose: Choose, inputs: Values) -> Terms:
        known, maps = {slots[name]: jnp.asarray(value) for name, value in inputs.items()}, {}
        for rv in free:
            maps[rv.name] = bijection(rv, known)
            known[slots[rv.name]] = choose(rv.name, maps[rv.name], None)
        terms = {name: graph.evaluate(name, known) for name in names}
        for name, prior in found.items():
            if prior.log_correction:
                terms[name] = terms[name] + prior.log_correction / terms[name].size
        return Terms({rv.name: known[slots[rv.name]] for rv in free}, maps, terms)

    @cache
    def derived_graph() -> tuple[Graph, list[str]]:
        each = dict(
            zip([each.name for each in model.deterministics], rebuild(model.deterministics, replacements), strict=True)
        )
        each = {name: variable for name, variable in each.items() if not is_random([variable])}
        return Graph(each), list(each)

    def derive(values: Values, inputs: Values) -> dict[str, Array]:
        known = {slots[name]: jnp.asarray(value) for name, value in {**inputs, **values}.items()}
        graph, names = derived_graph()
        return {name: graph.evaluate(name, known) for name in names}

    notes = [note for rv in free for note in _wide_start_note(rv)]
    notes += [
        refusals.custom_likelihood_note(rv.name) for rv in model.observed_RVs if priors.has_custom_density(rv, order)
    ]
    if graph.native_ops:
        notes.append(f"JAX cannot run {', '.join(graph.native_ops)}, so that part ran in Python, which is slow.")
    dims = {name: tuple(each) for name, each in model.named_vars_to_dims.items() if None not in each}
    return Model(
        backend="pymc",
        sites=tuple(sites),
        observed=tuple(
            Observed(
                rv.name, priors.family(rv), _is_discrete(rv), True, dims.get(rv.name), raw[rv.name].dtype == np.float32
            )
            for rv in model.observed_RVs
        ),
        potentials={each.name: potentials.get(each.name) for each in model.potentials},
        inputs=inputs,
        run=run,
        derive=derive,
        draw=Sampler(
            {rv.name: rv for rv in order},
            shapes,
            {name: shared[name] for name in variables},
            {name: prior.sort for name, prior in found.items()},
        ),
        coords={name: list(labels) for name, labels in model.coords.items() if labels is not None},
        dims=dims,
        constants={name: each.get_value() for name, each in containers.items()},
        separable=separable,
        notes=tuple(notes),
    )


def _parents_first(rvs: list[Variable]) -> list[Variable]:
    # A variable has more of the model's variables among its ancestors than any of its parents has.
    members = set(rvs)
    return sorted(rvs, key=lambda rv: sum(each in members for each in ancestors([rv])))
