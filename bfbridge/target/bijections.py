"""The common maps from the real line to a support, written to stay accurate far from zero."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from bfbridge.target.model import Array, Bijection

IDENTITY = Bijection(lambda u: u, lambda value: value, jnp.zeros_like)
POSITIVE = Bijection(jnp.exp, jnp.log, lambda u: u)


def interval(low: Array, high: Array) -> Bijection:
    return Bijection(
        lambda u: low + (high - low) * jax.nn.sigmoid(u),
        lambda value: jnp.log(value - low) - jnp.log(high - value),
        lambda u: jnp.log(high - low) + u - 2 * jax.nn.softplus(u),
    )


def _log_sticks(u: Array) -> Array:
    shifted = u - np.log(np.arange(u.shape[-1], 0, -1))
    log_left = jnp.cumsum(-jax.nn.softplus(shifted), axis=-1)
    return jnp.concatenate([log_left + shifted, log_left[..., -1:]], axis=-1)


def _stick_logits(value: Array) -> Array:
    left = jnp.cumsum(value[..., :0:-1], axis=-1)[..., ::-1]
    return jnp.log(value[..., :-1]) - jnp.log(left) + np.log(np.arange(left.shape[-1], 0, -1))


# Stick breaking gives a Dirichlet independent coordinates.
SIMPLEX = Bijection(lambda u: jnp.exp(_log_sticks(u)), _stick_logits, lambda u: _log_sticks(u).sum(-1))


def _triangle(packed: Array) -> Array:
    size = math.isqrt(2 * packed.shape[-1])
    return jnp.zeros((size, size)).at[np.tril_indices(size)].set(packed)


def _cholesky_parts(u: Array) -> tuple[Array, Array, Array]:
    """The partial correlations' logits, their log sech, and the log length that each row has left at each entry."""
    square = _triangle(u)
    logits = jnp.tril(square, -1)
    log_sech = np.log(2) + logits - jax.nn.softplus(2 * logits)
    return logits, log_sech, jnp.diag(square)[:, None] + jnp.cumsum(log_sech, axis=1) - log_sech


def _cholesky(u: Array) -> Array:
    logits, _, log_left = _cholesky_parts(u)
    return ((jnp.tanh(logits) + np.eye(len(logits))) * jnp.exp(log_left))[np.tril_indices(len(logits))]


def _cholesky_coordinates(packed: Array) -> Array:
    factor = _triangle(packed)
    left = jnp.sqrt(jnp.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1])
    return jnp.where(np.eye(len(factor)), jnp.log(left[:, :1]), jnp.arctanh(factor / left))[
        np.tril_indices(len(factor))
    ]


def _cholesky_log_jacobian(u: Array) -> Array:
    _, log_sech, log_left = _cholesky_parts(u)
    return (jnp.tril(log_left, -1) + log_sech).sum() + jnp.diag(_triangle(u)).sum()


# Log standard deviations and partial correlations, which an LKJ prior makes independent. Raw entries form funnels.
PACKED_CHOLESKY = Bijection(_cholesky, _cholesky_coordinates, _cholesky_log_jacobian)


def cells(low: float, high: float) -> Bijection:
    """Onto the union of the unit cells [k, k + 1), so that a sum over integers becomes an integral."""
    if np.isfinite(low) and np.isfinite(high):
        return interval(low, high + 1)
    if np.isfinite(low):
        return Bijection(lambda u: low + jnp.exp(u), lambda value: jnp.log(value - low), lambda u: u)
    return IDENTITY


def safe_range(family: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """For families whose density is a power law at the ends, the coordinates that floating point can follow."""
    if family in ("Beta", "BetaProportion"):
        return -300.0, 23.0  # 1 - p keeps five digits up to here
    if family in ("Gamma", "InverseGamma", "InvGamma", "Chi2"):
        return -300.0, 300.0
    if family == "Dirichlet":
        limit = max(30.0, 600 / shape[-1])
        return -limit, limit
    return -np.inf, np.inf
