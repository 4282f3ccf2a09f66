"""What a backend must say about a model. Everything else is derived from this, once for all backends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Array = Any  # NumPy on the host, JAX inside a trace.
Values = Mapping[str, Array]


class Bijection(NamedTuple):
    """The map from unconstrained coordinates to a variable's support, given its parents' values."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log_jacobian: Callable[[Array], Array]


@dataclass(frozen=True)
class Site:
    """One latent variable."""

    name: str
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]  # of its unconstrained coordinates
    family: str
    description: str = ""
    dims: tuple[str, ...] | None = None
    support: str = "real"
    transform: str = "identity"
    elementwise: bool = True  # independent elements given the parents, so that one can be pinned alone
    integers: tuple[float, float] | None = None  # the range of a discrete variable; either end may be infinite
    # "restricted" and "custom" priors have their mass measured; "improper" ones have none.
    prior: Literal["normalised", "restricted", "custom", "improper"] = "normalised"
    # Coordinates past these overflow in floating point, but the density is a known power law out there.
    safe_range: tuple[float, float] = (-np.inf, np.inf)
    mend: str = ""  # a note on what the backend corrected in this variable's density
    parents: frozenset[str] = frozenset()  # filled in by the Target


@dataclass(frozen=True)
class Observed:
    """One observed variable. Its values are the model's input of the same name."""

    name: str
    description: str
    discrete: bool
    mask: Array = True  # false where an entry is not scored
    dims: tuple[str, ...] | None = None
    single_precision: bool = False


class Terms(NamedTuple):
    """One evaluation of a model. Densities are on the constrained scale, and pointwise."""

    values: dict[str, Array]
    bijections: dict[str, Bijection]
    log_densities: dict[str, Array]  # of latent variables, observed variables and potentials


# Gives a latent variable's value from its name, its bijection and, inside a scan, the step.
Choose = Callable[[str, Bijection, Array | None], Array]


@dataclass(frozen=True)
class Model:
    """A model as pure functions that JAX can trace, with a description of its variables."""

    backend: str
    sites: tuple[Site, ...]  # parents first
    observed: tuple[Observed, ...]
    potentials: Mapping[str, str | None]  # "prior", "likelihood", or None where undeclared
    inputs: Values  # observed data and hyperparameters, which can change with no new compilation
    run: Callable[[Choose, Values], Terms]
    derive: Callable[[Values, Values], dict[str, Array]]  # (latent values, inputs) -> deterministic variables
    # (rng, count, inputs, given, names) -> `count` forward draws of each name, or None if one has no sampler.
    # `given` holds values with a leading axis of `count`, NaN where an element is to be drawn.
    draw: Callable[[np.random.Generator, int, Values, Values, tuple[str, ...]], dict[str, Array] | None]
    coords: Mapping[str, Array] = field(default_factory=dict)
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    constants: Values = field(default_factory=dict)  # named data, to recognise a fit to other data
    separable: bool = True  # false if part of the prior hides in a likelihood term
    notes: tuple[str, ...] = ()
