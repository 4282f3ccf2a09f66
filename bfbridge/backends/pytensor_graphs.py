"""Evaluates PyTensor graphs under JAX, in double precision and with their checks intact."""

import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import JAX, Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import Cast, Erfcx
from pytensor.tensor.elemwise import CAReduce, Elemwise

from bfbridge.target import Array, host

_callers_x64 = jax.config.jax_enable_x64
from pytensor.link.jax.dispatch import jax_funcify  # noqa: E402  (This import overwrites the setting.)

jax.config.update("jax_enable_x64", _callers_x64)

Variable = Any
_NARROW = ("float16", "float32")
PYTHON = Mode(linker="py", optimizer="None")  # Compiles nothing.


def uncompiled() -> Any:
    """A context in which inner graphs, which ignore the outer mode, run in Python too."""
    return pytensor.config.change_flags(mode="FAST_COMPILE")


def _is_narrow(variable: Variable) -> bool:
    return isinstance(variable.type, pt.TensorType) and variable.dtype in _NARROW


def _leaf(variable: Variable) -> Variable:
    if not isinstance(variable.type, pt.TensorType):
        return variable
    if isinstance(variable, SharedVariable):
        value = variable.get_value()
        return pt.constant(value, dtype="float64" if _is_narrow(variable) else value.dtype)
    if isinstance(variable, Constant) and _is_narrow(variable):
        return pt.constant(variable.data, dtype="float64")
    return variable


def _remake(node: Any, inputs: list[Variable]) -> list[Variable]:
    op = node.op
    if isinstance(op, CheckAndRaise):
        # The JAX backend would drop the check, and give a finite density for an invalid parameter.
        if isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf:
            return [pt.switch(pt.all(inputs[1:]), inputs[0], np.float64(-np.inf))]
        is_float = getattr(inputs[0], "dtype", "").startswith("float")
        return [pt.switch(pt.all(inputs[1:]), inputs[0], np.float64(np.nan)) if is_float else inputs[0]]
    if isinstance(op, CAReduce) and not inputs[0].ndim and inputs[0].dtype.startswith("float"):
        return inputs  # PyTensor 2 builds sums over an axis that a scalar does not have.
    if isinstance(op, Elemwise) and _is_narrow(node.outputs[0]):
        inputs = [pt.cast(each, "float64") for each in inputs]
        if isinstance(op.scalar_op, Cast):
            return inputs
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node.outputs
    if (
        isinstance(op, HasInnerGraph)
        or type(op).__name__ in ("FromFunctionOp", "MakeVector")
        or getattr(op, "itypes", None)
    ):
        # These fix their inputs' types.
        inputs = [
            old.type.filter_variable(pt.cast(new, old.dtype)) if isinstance(old.type, pt.TensorType) else new
            for new, old in zip(inputs, node.inputs, strict=True)
        ]
        outputs = node.clone_with_new_inputs(inputs).outputs
        return [pt.cast(each, "float64") if _is_narrow(each) else each for each in outputs]
    return node.clone_with_new_inputs(inputs, strict=False).outputs


def rebuild(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """A copy with the replacements made, shared values frozen, floats widened and checks turned into values."""
    new = dict(replacements)
    with pytensor.config.change_flags(floatX="float64"):
        for node in toposort(outputs, blockers=list(replacements)):
            remade = _remake(
                node, [new[each] if each in new else new.setdefault(each, _leaf(each)) for each in node.inputs]
            )
            for old, made in zip(node.outputs, remade, strict=True):
                new.setdefault(old, made)
        return [new[each] if each in new else _leaf(each) for each in outputs]


def is_random(outputs: Iterable[Variable]) -> bool:
    return any(type(each.type).__name__.startswith("Random") for each in ancestors(outputs))


def constant(variable: Variable) -> Array:
    """The variable's value, or None if it depends on a random one."""
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return variable.get_value()
    return None if is_random([variable]) else variable.eval(mode=PYTHON)


def perform(node: Any, inputs: Sequence[Any]) -> list[np.ndarray]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    typed = [
        np.asarray(value, each.dtype) if isinstance(each.type, pt.TensorType) else value
        for value, each in zip(inputs, node.inputs, strict=True)
    ]
    if isinstance(node.op, OpFromGraph):  # Its own `perform` would compile the inner graph.
        return interpret(node.op.inner_outputs, dict(zip(node.op.inner_inputs, typed, strict=True)))
    node.op.prepare_node(node, None, None, "py")  # Without this, NumPy's reciprocal of an integer is zero.
    node.op.perform(node, typed, storage)
    return [cell[0] for cell in storage]


def interpret(outputs: Sequence[Variable], inputs: Mapping[Variable, Any]) -> list[Any]:
    """Run a graph op by op in NumPy, which for a few calls is quicker than building a function."""
    known = dict(inputs)
    for node in toposort(outputs):
        arguments = [each.data if isinstance(each, Constant) else known[each] for each in node.inputs]
        known.update(zip(node.outputs, perform(node, arguments), strict=True))
    return [each.data if isinstance(each, Constant) else known[each] for each in outputs]


@dataclass(frozen=True)
class _Native:
    """Runs an op's own Python code on each particle of a batch."""

    op: Any
    ranks: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    node: Apply = field(compare=False)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        if isinstance(self.op, Elemwise):
            return perform(self.node, inputs) if not inputs[0].ndim else _vectorised(self.node, inputs)
        batch = inputs[0].shape[: inputs[0].ndim - self.ranks[0]]
        results = [np.full(batch + shape, np.nan) for shape in self.shapes]
        for index in np.ndindex(batch):
            row = [each[index] for each in inputs]
            try:
                for result, value in zip(results, perform(self.node, row), strict=True):
                    result[index] = value
            except (ValueError, ArithmeticError):
                continue  # Far-flung proposals may leave the function's domain; NaN rejects them.
        return results


def _vectorised(node: Apply, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    flat = [each.ravel() for each in np.broadcast_arrays(*inputs)]
    results = perform(node.op.make_node(*(pt.vector(dtype=each.dtype.name) for each in flat)), flat)
    return [result.reshape(np.broadcast_shapes(*map(np.shape, inputs))) for result in results]


def _erfcx(x: Array) -> Array:
    """JAX's own returns zero near 26.6 in some releases, so the far tail comes from the asymptotic series."""
    far = jnp.maximum(x, 25.0)
    series = jnp.polyval(jnp.array([-945 / 32, 105 / 16, -15 / 8, 3 / 4, -1 / 2, 1]), far**-2) / (far * np.sqrt(np.pi))
    near = jnp.minimum(x, 25.0)
    return jnp.where(x > 25, series, jnp.exp(near**2) * jax.scipy.special.erfc(near))


class Graph:
    """Named outputs of one optimised graph. Any of them can be evaluated once the inputs it reads are known."""

    def __init__(self, outputs: Mapping[Any, Variable]) -> None:
        variables = list(outputs.values())
        inputs = [each for each in ancestors(variables) if each.owner is None and not isinstance(each, Constant)]
        graph = FunctionGraph(inputs, variables, clone=True, copy_inputs=False)
        with pytensor.config.change_flags(floatX="float64"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Fusing would tie outputs to one another's inputs.
            JAX.excluding("fusion").optimizer.rewrite(graph)
            self._functions = {node: self._convert(node) for node in graph.apply_nodes}
        self._outputs = dict(zip(outputs, graph.outputs, strict=True))
        self.native_ops = sorted({str(node.op) for node, function in self._functions.items() if function is None})

    @staticmethod
    def _convert(node: Apply) -> Callable[..., Any] | None:
        if isinstance(getattr(node.op, "scalar_op", None), Erfcx):
            return _erfcx
        try:
            return jax_funcify(node.op, node=node, storage_map={})
        except (NotImplementedError, AttributeError, ImportError):
            return None

    def __contains__(self, name: Any) -> bool:
        return name in self._outputs

    def evaluate(self, name: Any, known: MutableMapping[Variable, Array]) -> Array:
        """`known` holds the inputs, and collects every value that is computed on the way."""

        def value(variable: Variable) -> Array:
            if not isinstance(variable, Constant):
                return known[variable]
            data = variable.data
            if not isinstance(data, np.ndarray):
                return data
            return data if data.ndim else data.item()

        output = self._outputs[name]
        for node in toposort([output], blockers=list(known)):
            inputs, function = [value(each) for each in node.inputs], self._functions[node]
            known.update(zip(node.outputs, self._call(node, function, inputs), strict=True))
        return jnp.asarray(value(output))

    @classmethod
    def _call(cls, node: Apply, function: Callable[..., Any] | None, inputs: list[Array]) -> list[Array]:
        if function is None:
            return cls._call_native(node, inputs)
        # Constant masks and shapes must stay concrete, but the array that an op works on must be JAX's.
        for arrays in (len(inputs), 1) if isinstance(node.op, HasInnerGraph) else (1,):
            converted = [jnp.asarray(each) if isinstance(each, np.ndarray) else each for each in inputs[:arrays]]
            with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError, NotImplementedError):
                results = function(*converted, *inputs[arrays:])
                return results if len(node.outputs) > 1 else [results]
        return cls._call_native(node, inputs)

    @staticmethod
    def _call_native(node: Any, inputs: list[Array]) -> list[Array]:
        shapes = [each.type.shape for each in node.outputs]
        if isinstance(node.op, Elemwise):
            shapes = [np.broadcast_shapes(*map(jnp.shape, inputs))] * len(shapes)
        elif any(None in shape for shape in shapes):
            trial = [
                each.data if isinstance(each, Constant) else np.full(jnp.shape(value), 0.5)
                for each, value in zip(node.inputs, inputs, strict=True)
            ]
            with np.errstate(all="ignore"):
                shapes = [np.shape(result) for result in perform(node, trial)]
        results = [jax.ShapeDtypeStruct(shape, each.dtype) for shape, each in zip(shapes, node.outputs, strict=True)]
        return host.call(_Native(node.op, tuple(map(jnp.ndim, inputs)), tuple(shapes), node), results, *inputs)
