"""Keeps a density away from the arguments at which differences of log gamma functions are only rounding.

Heavy-tailed priors on a concentration or on degrees of freedom reach there. The rounding grows without bound, so
some of it would outweigh the whole posterior.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

LIMIT = 1e10  # Up to here, each term keeps four decimal places.


def guarded(jaxpr: Any, varying: set[Any], limit: float) -> Any:
    """The jaxpr with NaN for log gamma of anything above `limit` that depends on `varying`; itself if there is none.

    NaN, unlike a flag, is dropped where the model does not select that branch.
    """
    equations, changed = [], False
    for eqn in jaxpr.eqns:
        used = [isinstance(atom, core.Var) and atom in varying for atom in eqn.invars]
        if any(used):
            varying.update(eqn.outvars)
            if eqn.primitive.name == "lgamma":
                equations.append(_blank_above(eqn.invars[0], limit))
                eqn, changed = eqn.replace(invars=equations[-1].outvars), True
            flags = used if eqn.primitive.name in ("jit", "pjit") else None
            params = {key: _within(value, flags, limit) for key, value in eqn.params.items()}
            if any(params[key] is not value for key, value in eqn.params.items()):
                eqn, changed = eqn.replace(params=params), True
        equations.append(eqn)
    return jaxpr.replace(eqns=equations) if changed else jaxpr


def _within(parameter: Any, flags: list[bool] | None, limit: float) -> Any:
    """An equation's parameter with its bodies guarded. Without `flags`, all their inputs count as varying."""
    if type(parameter) is tuple:
        parts = tuple(_within(part, flags, limit) for part in parameter)
        return parameter if all(new is old for new, old in zip(parts, parameter, strict=True)) else parts
    if not isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
        return parameter
    body = getattr(parameter, "jaxpr", parameter)
    new = guarded(body, {each for i, each in enumerate(body.invars) if flags is None or flags[i]}, limit)
    return parameter if new is body else new if body is parameter else parameter.replace(jaxpr=new)


def _blank_above(variable: Any, limit: float) -> Any:
    traced = jax.make_jaxpr(jax.jit(lambda x: jnp.where(x > limit, jnp.nan, x)))(variable.aval)
    return traced.jaxpr.eqns[0].replace(invars=[variable], outvars=[core.Var(variable.aval)])
