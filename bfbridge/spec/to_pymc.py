"""Compile a hypothesis to a PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.numeric import starting_point
from bfbridge.spec.walk import Quantity, Site, Walk


def to_pymc(definition: Definition, data: Dataset, constants: dict[str, float]) -> pm.Model:
    with pm.Model(model=None) as model:
        builder = _Builder(data)
        for name, value in constants.items():
            builder.values[name] = Quantity(pm.Data(name, np.float64(value)), known=False)
        builder.define(definition.priors)
        if definition.constraint:
            holds = pt.all(builder.evaluate(definition.constraint.root).array)
            pm.Potential("constraint", pt.where(holds, np.float64(0), np.float64(-np.inf)))
            for name, start in starting_point(definition, data).items():
                model.set_initval(model[name], start)
        observed = definition.observed(data)
        for site, _ in builder.observations(definition.observe):
            _variable(site, observed=observed[site.name])
    model.bfbridge_potentials = definition.potentials
    return model


class _Builder(Walk):
    xp = pt

    def draw(self, site: Site) -> Any:
        variable = _variable(site, shape=site.shape, dims=self._register_dims(site.name))
        if site.family.name == "Jeffreys":
            pm.Potential(f"{site.name}_jeffreys", -pt.log(variable).sum())
        return variable

    def derive(self, name: str, quantity: Quantity) -> Any:
        return pm.Deterministic(name, pt.as_tensor_variable(quantity.array), dims=self._register_dims(name))

    def _register_dims(self, name: str) -> list[str] | None:
        pm.modelcontext(None).add_coords({dim: self.coords[dim] for dim in self.dims.get(name, [])})
        return self.dims.get(name)


def _variable(site: Site, **options: Any) -> Any:
    family = site.family
    distribution = pm.HalfFlat if family.name == "Jeffreys" else getattr(pm, family.name)
    args = dict(zip(family.parameters, site.args, strict=True))
    if not site.truncated:
        return distribution(site.name, **args, **options)
    # PyMC's transform follows the bounds alone, so they must repeat the ends of the support.
    bounds = {}
    for end, bound, tighter in zip(("lower", "upper"), site.truncation, (pt.maximum, pt.minimum), strict=True):
        edge = np.float64(getattr(family.support, end))
        if np.isfinite(edge):
            bound = edge if bound is None else tighter(bound, edge)
        bounds[end] = bound
    return pm.Truncated(site.name, distribution.dist(**args), **bounds, **options)
