"""Float64 programs that are traced once, compiled once for each structure, and run in fixed-size batches."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from bfbridge.target import log_gamma
from bfbridge.target.model import Array

_KEPT_PROGRAMS = 128
_BATCH_SECONDS = 1e-3
_BATCH_ELEMENTS = 2**25
# These stay inline, because the compiler simplifies around them.
_INLINE_NUMBERS = (0.0, 0.5, 1.0, 2.0, np.inf)
# Rough nanoseconds an element. Work is planned from these and never from a clock, so that a seed fixes the result.
_NANOSECONDS = {"lgamma": 40, "digamma": 40, "igamma": 400, "igammac": 400, "regularized_incomplete_beta": 2000}
_NANOSECONDS |= dict.fromkeys(("log", "log1p", "pow", "erfc", "erf", "sin", "cos", "atan", "atan2", "expm1"), 6)
_NANOSECONDS |= dict.fromkeys(("exp", "logistic", "tanh", "gather", "scatter-add", "cumsum", "sort"), 2)
_CALLBACK_NANOSECONDS = 30_000

# In JAX 0.10, this fusion gives wrong sums for large batches, and says nothing.
_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}

_executables: OrderedDict[Hashable, Future] = OrderedDict()
_lock = threading.RLock()


def float64() -> Any:
    """A context that turns on double precision for this thread alone."""
    return jax.enable_x64(True)


def _open(closed: Any) -> tuple[core.Jaxpr, list[Array]]:
    """A jaxpr whose constants and scalar literals are leading arguments, and the values of those."""
    jaxpr, variables, values = closed.jaxpr, list(closed.jaxpr.constvars), list(closed.consts)

    def lift(atom: Any) -> Any:
        if not hasattr(atom, "val") or not jnp.issubdtype(atom.aval.dtype, np.floating):
            return atom
        if not atom.aval.shape and (abs(float(atom.val)) in _INLINE_NUMBERS or np.isnan(atom.val)):
            return atom
        variables.append(core.Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))
        return variables[-1]

    equations = [eqn.replace(invars=[lift(atom) for atom in eqn.invars]) for eqn in jaxpr.eqns]
    return jaxpr.replace(constvars=[], invars=[*variables, *jaxpr.invars], eqns=equations), values


def _structure(thing: Any) -> Hashable:
    """A key that is equal for two jaxprs only if they compute the same function."""
    if isinstance(thing, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, numbers = getattr(thing, "jaxpr", thing), {}  # type: ignore[var-annotated]

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return _structure(np.asarray(atom.val))
            return numbers.setdefault(atom, (len(numbers), atom.aval.shape, atom.aval.dtype))

        parts: list[Hashable] = [tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))]
        for eqn in jaxpr.eqns:
            params = eqn.params
            if eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):  # Their rules are new closures each time.
                params = {"body": tuple(core.jaxprs_in_params(params))}
            parts.append((eqn.primitive, _structure(sorted(params.items())), *map(name, eqn.invars + eqn.outvars)))
        return (*parts, tuple(map(name, jaxpr.outvars)), _structure(list(getattr(thing, "consts", ()))))
    if isinstance(thing, list | tuple):
        return tuple(map(_structure, thing))
    if hasattr(thing, "__array__") and not isinstance(thing, type):
        array = np.asarray(thing)
        return array.shape, array.dtype, hashlib.sha1(array.tobytes()).digest()
    return thing if isinstance(thing, Hashable) else object()


def _load(jaxpr: Any, varying: set[Any]) -> tuple[float, float]:
    """The nanoseconds and array elements that one particle costs. Work on the data alone is shared."""
    nanoseconds = elements = 0.0
    for eqn in jaxpr.eqns:
        used = [isinstance(atom, core.Var) and atom in varying for atom in eqn.invars]
        if not any(used):
            continue
        varying.update(eqn.outvars)
        name, size = eqn.primitive.name, sum(math.prod(getattr(v.aval, "shape", ())) for v in eqn.outvars)
        if bodies := list(core.jaxprs_in_params(eqn.params)):
            repeats = eqn.params.get("length", 20 if name == "while" else 1)
            for body in bodies:
                inner = _load(body, set(body.invars))
                nanoseconds, elements = nanoseconds + repeats * inner[0], elements + repeats * inner[1]
            continue
        each = _NANOSECONDS.get(name, 0.25)
        if name == "dot_general":
            each = 0.1 * math.prod(eqn.invars[0].aval.shape[i] for i in eqn.params["dimension_numbers"][0][0])
        elif name in ("cholesky", "triangular_solve", "lu", "eigh"):
            each = 2 + 0.2 * eqn.invars[0].aval.shape[-1]
        nanoseconds += each * size + (_CALLBACK_NANOSECONDS if "callback" in name else 0)
        elements += size
    return nanoseconds, elements


def dependencies(function: Callable[..., dict[str, Array]], arguments: dict[str, Array]) -> dict[str, frozenset[str]]:
    """For each named output of `function(arguments)`, the names of the arguments that it reads."""
    with float64():
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(arguments)
    jaxpr, constants = _open(closed)
    outputs = sorted(shapes)
    used = (dce_jaxpr(jaxpr, [name == other for other in outputs])[1][len(constants) :] for name in outputs)
    return {
        name: frozenset(argument for argument, flag in zip(sorted(arguments), flags, strict=True) if flag)
        for name, flags in zip(outputs, used, strict=True)
    }


def to_device(tree: Any) -> Any:
    with float64():
        return jax.device_put(tree)


def _compiling(lowered: Any, options: dict[str, Any]) -> Future:
    """XLA lets go of the interpreter, so one program compiles while the next is traced or an earlier one runs."""
    worker = ThreadPoolExecutor(1, "bfbridge-compile")
    future = worker.submit(lowered.compile, options)
    worker.shutdown(wait=False)
    return future


class Program:
    """`function(inputs, *row)`, mapped over the rows of NumPy arrays.

    Every number that the function closes over becomes an argument of the compiled code, so another model of the
    same structure reuses that code. Results that need log gamma of more than `gamma_limit` are NaN.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Any,
        *row: Any,
        batch: int | None = None,
        gamma_limit: float | None = None,
    ) -> None:
        with float64():
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(inputs, *row)
        jaxpr, constants = _open(closed)
        self._jaxpr = dce_jaxpr(jaxpr, True, instantiate=True)[0]
        self._outputs = jax.tree.structure(shapes)
        self.constants = to_device(constants)
        varying = self._jaxpr.invars[len(self._jaxpr.invars) - len(jax.tree.leaves(row)) :]
        nanoseconds, elements = _load(self._jaxpr, set(varying))
        with float64():
            guarded = log_gamma.guarded(self._jaxpr, set(varying), gamma_limit) if gamma_limit else self._jaxpr
        self.has_limit, self._jaxpr = guarded is not self._jaxpr, guarded
        self.seconds = 1e-9 * nanoseconds + 3e-7
        wanted = max(_BATCH_SECONDS / self.seconds, 16) if jax.default_backend() == "cpu" else 256
        self.batch = 2 ** int(np.log2(max(min(batch or min(wanted, 256), _BATCH_ELEMENTS / (elements + 1)), 1)))
        self._draws = batch is not None
        self._compiled: dict[Hashable, Future] = {}

    @cached_property
    def _key(self) -> Hashable:
        return _structure(self._jaxpr), self._outputs

    def executable(self, wrap: Callable[..., Any], inputs: Any, *arguments: Any, static: tuple = ()) -> Callable:
        """`wrap(function, *static, *arguments)` compiled, where `function` takes one row. It takes the arguments.

        Compilation goes on in the background, and the first call waits for it.
        """
        key = (wrap, static, *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arguments)))
        if key not in self._compiled:
            jaxpr, outputs = self._jaxpr, self._outputs

            def whole(constants: Any, inputs: Any, *arguments: Any) -> Any:
                def function(*row: Any) -> Any:
                    return jax.tree.unflatten(
                        outputs, jax.core.eval_jaxpr(jaxpr, [], *jax.tree.leaves((constants, inputs, row)))
                    )

                return wrap(function, *static, *arguments)

            # Programs that draw random numbers take twice as long to compile at the usual level, for no gain.
            options = _OPTIONS | ({"xla_backend_optimization_level": 1} if static or self._draws else {})
            shared = (self._key, key, jax.tree.structure((inputs, arguments)))
            with _lock, float64():
                if shared not in _executables:
                    _executables[shared] = _compiling(jax.jit(whole).lower(self.constants, inputs, *arguments), options)
                    if len(_executables) > _KEPT_PROGRAMS:
                        _executables.popitem(last=False)
                _executables.move_to_end(shared)
                self._compiled[key] = _executables[shared]
        compiling = self._compiled[key]
        return lambda *arguments: compiling.result()(self.constants, inputs, *arguments)

    def prepare(self, inputs: Any, *row: np.ndarray, wrap: Callable[..., Any] | None = None) -> None:
        """Start compiling what a call on rows like this one will need."""
        self.executable(wrap or _each_row, inputs, *(np.tile(each, (self.batch, 1)) for each in row))

    def __call__(self, inputs: Any, *rows: Any, wrap: Callable[..., Any] | None = None) -> Any:
        leaves, structure = jax.tree.flatten(rows)
        count = len(leaves[0])
        parts: list[Sequence[np.ndarray]] = []
        run = None
        with float64():
            for start in range(0, count, self.batch):
                chunk = [leaf[start : start + self.batch] for leaf in leaves]
                if start + self.batch > count:
                    chunk = [leaf[np.arange(self.batch) % len(leaf)] for leaf in chunk]
                arguments = jax.tree.unflatten(structure, chunk)
                run = run or self.executable(wrap or _each_row, inputs, *arguments)
                results, outputs = jax.tree.flatten(run(*arguments))
                parts.append([np.asarray(result) for result in results])
        return jax.tree.unflatten(outputs, [np.concatenate(column)[:count] for column in zip(*parts, strict=True)])


def _each_row(function: Callable[..., Any], *rows: Any) -> Any:
    return jax.vmap(function)(*rows)
