"""Forward draws from a PyMC model, by its own NumPy samplers and with nothing to compile."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.pytensorf import collect_default_updates, reseed_rngs
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from bfbridge.backends.pytensor_graphs import PYTHON, Variable, interpret, is_random, perform, rebuild, uncompiled
from bfbridge.target import Values

Draw = Callable[[np.random.Generator, int, Values], np.ndarray]


class Sampler:
    """Draws each variable given its parents, with no initial values. Observed parents keep their data."""

    def __init__(
        self,
        rvs: Mapping[str, Variable],
        shapes: Mapping[str, tuple[int, ...]],
        data: Mapping[str, Variable],
        sort: Mapping[str, int],
    ) -> None:
        self._rvs, self._shapes, self._data, self._sort = rvs, shapes, data, sort
        self._draws: dict[str, Draw] = {}

    def __call__(
        self, rng: np.random.Generator, count: int, inputs: Values, given: Values, names: tuple[str, ...]
    ) -> Any:
        values = {name: np.broadcast_to(value, (count, *value.shape)) for name, value in inputs.items()} | dict(given)
        for name in (name for name in self._rvs if name in names):
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(), uncompiled():
                    warnings.simplefilter("ignore")
                    if name not in self._draws:
                        self._draws[name] = self._build(name)
                    drawn = self._draws[name](rng, count, values)
            except NotImplementedError:
                return None
            if direction := self._sort.get(name):
                drawn = np.sort(drawn, axis=-1)[..., ::direction]
            values[name] = np.where(np.isnan(given[name]), drawn, given[name]) if name in given else drawn
        return {name: values[name] for name in names}

    def _build(self, name: str) -> Draw:
        rv = self._rvs[name]
        others = {other: key for key, other in (*self._rvs.items(), *self._data.items()) if other is not rv}
        parents = {others[each]: each for each in ancestors([rv], blockers=list(others)) if each in others}
        shape = self._shapes[name]
        one_by_one = _one_by_one(rv, parents, shape)
        op, scalar = rv.owner.op, _is_scalar_graph(rv.owner.op)
        if not (scalar or isinstance(op, RandomVariable)):
            return one_by_one
        slots = {key: pt.tensor(dtype=_wide(parent), shape=self._shapes[key]) for key, parent in parents.items()}
        parameters = rebuild(rv.owner.op.dist_params(rv.owner), {parents[key]: slot for key, slot in slots.items()})
        if is_random(parameters):
            return one_by_one
        sample = _as_rng_fn(op, parameters) if scalar else op.rng_fn
        batches = {key: pt.tensor(dtype=slot.dtype, shape=(None, *slot.type.shape)) for key, slot in slots.items()}
        batched = vectorize_graph(parameters, {slots[key]: batches[key] for key in slots})
        size = shape[: len(shape) - rv.owner.op.ndim_supp]

        def all_at_once(rng: np.random.Generator, count: int, values: Values) -> np.ndarray:
            try:
                found = interpret(batched, {batch: values[key] for key, batch in batches.items()})
                found = [
                    each[None] if each.ndim == plain.ndim else each
                    for each, plain in zip(found, parameters, strict=True)
                ]
                found = [
                    np.expand_dims(each, tuple(range(1, 2 + len(size) - each.ndim))) if scalar else each
                    for each in found
                ]
                return np.asarray(sample(rng, *found, (count, *size)), float).reshape(count, *shape)
            except (ValueError, TypeError, IndexError):  # One invalid parameter, or a sampler that takes no batches.
                return one_by_one(rng, count, values)

        return all_at_once


def _is_scalar_graph(op: Any) -> bool:
    """Whether this is one of PyMC's own distributions of scalars that it writes as a graph, such as Cauchy."""
    signature = getattr(op, "extended_signature", None) or ""
    own = hasattr(op, "rv_op") and not isinstance(op, CustomSymbolicDistRV)
    return own and bool(re.fullmatch(r"\[rng],\[size](,\(\))+->\[rng],\(\)", signature))


def _as_rng_fn(op: Any, parameters: list[Variable]) -> Callable[..., np.ndarray]:
    """Like `rng_fn`, for such a distribution."""
    node = op.rv_op(*(pt.vector(dtype=each.dtype) for each in parameters), size=(pt.lscalar(),)).owner

    def sample(rng: np.random.Generator, *arguments: Any) -> np.ndarray:
        flat = [np.broadcast_to(each, arguments[-1]).ravel() for each in arguments[:-1]]
        return perform(node, [np.random.default_rng(rng.integers(2**62)), flat[0].shape, *flat])[-1]

    return sample


def _wide(variable: Variable) -> str:
    return "float64" if variable.dtype.startswith("float") else "int64"


def _one_by_one(rv: Variable, parents: Mapping[str, Variable], shape: tuple[int, ...]) -> Draw:
    built: list[Any] = []

    def draw(rng: np.random.Generator, count: int, values: Values) -> np.ndarray:
        if not built:
            slots = {parent: parent.type() for parent in parents.values()}
            # Generators of our own, so that the model's do not advance.
            theirs = [
                each for each in ancestors([rv], blockers=list(slots)) if each.owner is None and is_random([each])
            ]
            generators = {each: pytensor.shared(np.random.default_rng()) for each in theirs}
            copy = clone_replace(rv, slots | generators)
            updates = collect_default_updates([copy], inputs=list(slots.values()))
            function = pytensor.function(
                list(slots.values()), copy, updates=updates, mode=PYTHON, on_unused_input="ignore"
            )
            built.extend([function, list(generators.values())])
        function, generators = built
        reseed_rngs(generators, int(rng.integers(2**62)))
        drawn = np.full((count, *shape), np.nan)
        for row in range(count):
            try:
                drawn[row] = function(*(np.asarray(values[key][row], parent.dtype) for key, parent in parents.items()))
            except (ValueError, ArithmeticError):
                continue  # Its parents give it invalid parameters.
        return drawn

    return draw
