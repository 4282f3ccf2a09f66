"""Calls NumPy code from inside a compiled program, in double precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from bfbridge.target.model import Array


def _wide(dtype: np.dtype) -> type:
    return np.float64 if np.dtype(dtype).kind == "f" else np.int64


@dataclass(frozen=True)
class _Callback:
    """JAX may call back from a thread where double precision is off, so numbers cross as pairs of 32-bit words.

    Equal callbacks let two programs share their compiled code.
    """

    function: Callable[..., Sequence[np.ndarray]]
    argument_types: tuple[np.dtype, ...]
    result_types: tuple[np.dtype, ...]

    @np.errstate(all="ignore")
    def __call__(self, *words: Array) -> list[np.ndarray]:
        pairs = zip(words, self.argument_types, strict=True)
        results = self.function(*(np.array(pair).view(_wide(kind))[..., 0].astype(kind) for pair, kind in pairs))
        return [
            np.array(result, _wide(kind), order="C")[..., None].view(np.uint32)
            for result, kind in zip(results, self.result_types, strict=True)
        ]


def call(
    function: Callable[..., Sequence[np.ndarray]], results: Sequence[jax.ShapeDtypeStruct], *arguments: Array
) -> list[Array]:
    """`function` gets a whole batch at once: every argument and result has the same extra leading axes."""
    arrays = [jnp.asarray(argument) for argument in arguments]
    callback = _Callback(function, tuple(array.dtype for array in arrays), tuple(result.dtype for result in results))
    words = [_to_words(array.astype(_wide(array.dtype))) for array in arrays]
    shapes = [jax.ShapeDtypeStruct((*result.shape, 2), np.uint32) for result in results]
    returned = jax.pure_callback(callback, shapes, *words, vmap_method="broadcast_all")
    return [
        jax.lax.bitcast_convert_type(pair, _wide(result.dtype)).astype(result.dtype)
        for pair, result in zip(returned, results, strict=True)
    ]


@jax.custom_jvp
def _to_words(array: Array) -> Array:
    return jax.lax.bitcast_convert_type(array, np.uint32)


@_to_words.defjvp
def _no_derivative(primals: Array, tangents: Array) -> Array:
    # A bit cast would silently have a derivative of zero.
    raise NotImplementedError("NumPy code has no derivative.")
