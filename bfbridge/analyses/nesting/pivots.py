"""Conditions a Target on derived quantities, by solving each for one coordinate, its pivot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bfbridge.analyses.nesting.joint import Joint, changed
from bfbridge.analyses.nesting.quantities import Point
from bfbridge.errors import ModelError
from bfbridge.target import Array, Target
from bfbridge.target.compiled import Program
from bfbridge.target.layout import Arguments

_PROBES = 128
_MOST_CANDIDATES = 16


class Pivot(NamedTuple):
    element: int  # of the null
    site: str
    offset: int  # among the site's coordinates
    direction: float  # whether the quantity rises or falls along it
    value: float
    side: float  # of the value, on which the draws lie

    def column(self, target: Target) -> int:
        return target.slices[self.site].start + self.offset


def _root(rising: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Where a rising function crosses zero, and whether it does. Neither has a gradient."""

    def halve(ends: Array, _: None) -> tuple[Array, None]:
        middle = ends.mean()
        height = rising(jnp.sinh(middle))
        beyond = jnp.where(jnp.isnan(height), middle > 0, height > 0)  # NaN is overflow, far from the origin.
        return jnp.where(beyond, ends.at[1].set(middle), ends.at[0].set(middle)), None

    root = jnp.sinh(jax.lax.scan(halve, jnp.array([-40.0, 40.0]), length=56)[0].mean())
    below, above = jax.vmap(rising)(root + 1e-4 * (1 + jnp.abs(root)) * jnp.array([-1.0, 1.0]))
    return root, (below < 0) & (above > 0)


def choose(joint: Joint, prior: Target, null: Point) -> list[Pivot]:
    """Pivots in an order in which none disturbs an earlier one. `prior` holds what the null depends on."""
    function, arguments = joint.function(prior, null.quantities), prior.device_arguments
    posterior = joint.rng.permutation(joint.positions(prior))[:_PROBES]
    rows = np.vstack([posterior, joint.prior_positions(prior, 8 * _PROBES)])
    program = Program(lambda *at: (function(*at), jax.jacrev(function, 1)(*at)), prior.arguments, rows[0])
    values, slopes = program(arguments, rows)
    values, slopes = values[: len(posterior)], np.nan_to_num(slopes)
    rises, falls = (slopes > 0).any(0), (slopes < 0).any(0)

    def crosses(arguments: Arguments, position: Array, element: Array, column: Array, line: Array) -> Array:
        return _root(lambda u: line[0] * (function(arguments, position.at[column].set(u))[element] - line[1]))[1]

    crossing = Program(crosses, prior.arguments, rows[0], np.int64(0), np.int64(0), np.zeros(2))
    places = [(name, offset) for name, part in prior.slices.items() for offset in range(part.stop - part.start)]
    probes = rows[: 2 * _PROBES]

    def best(element: int, columns: np.ndarray) -> Pivot:
        steepness = np.log(np.abs(slopes[: len(probes), element]) + 1e-300)
        # The straighter the quantity is along its pivot, the plainer the conditioned density.
        columns = columns[np.lexsort((-posterior[:, columns].std(0), steepness[:, columns].std(0).round(1)))]
        direction, value = np.where(rises[element], 1.0, -1.0), null.value[element]
        side = np.copysign(1.0, np.nanmedian(values[:, element]) - value)
        # A bound lies at infinity, so there the ratio is taken just inside it.
        for aim in (value, value + 1e-8 * side * np.nanstd(values[:, element])):
            shares = [
                crossing(
                    arguments, probes, *(np.array([each] * len(probes)) for each in (element, k, [direction[k], aim]))
                ).mean()
                for k in columns[:_MOST_CANDIDATES]
            ]
            if max(shares) > 0:
                column = columns[int(np.argmax(np.array(shares) > 0.9 * max(shares)))]
                site, offset = places[column]
                return Pivot(element, site, offset, direction[column], aim, side)
        raise ModelError(f"The prior never reaches {null}, so there is no ratio. Test a value that it allows.")

    pivots, waiting = [], list(range(len(null.value)))
    while waiting:
        own = (rises | falls)[waiting].sum(0) == 1
        usable = {element: np.flatnonzero(own & (rises ^ falls)[element]) for element in waiting}
        last = next((element for element in waiting if len(usable[element])), None)
        if last is None:
            raise ModelError(
                f"Cannot solve {null} for a parameter: each quantity needs one of its own in which it only rises or "
                "only falls. Drop a restriction that the others imply, rewrite it (a - b, not a / b; the factors of "
                "a product that is zero), or pass null_model=."
            )
        waiting.remove(last)
        pivots.append(best(last, usable[last]))
    return pivots[::-1]


def log_filler(coordinates: Array) -> Array:
    """A solved coordinate keeps its place in the position, as a standard normal that nothing reads."""
    return -0.5 * (coordinates**2 + np.log(2 * np.pi)).sum(-1)


def filled(positions: Any, columns: Sequence[int], rng: np.random.Generator) -> Any:
    if positions is not None:
        positions[:, columns] = rng.standard_normal((len(positions), len(columns)))
    return positions


def solved(joint: Joint, target: Target, null: Point, pivots: Sequence[Pivot]) -> Target:
    """A Target whose integral is that of `target` for each unit of the quantities, at the null."""
    function, columns = joint.function(target, null.quantities), [pivot.column(target) for pivot in pivots]

    def solve(arguments: Arguments, position: Array, pivot: Pivot) -> tuple[Array, Array]:
        def rising(u: Array, at: Array = position) -> Array:
            return pivot.direction * (
                function(arguments, at.at[pivot.column(target)].set(u))[pivot.element] - pivot.value
            )

        root, found = _root(lambda u: rising(u, jax.lax.stop_gradient(position)))
        # A Newton step gives the root its gradient.
        height, slope = jax.value_and_grad(rising)(root)
        root -= height / jax.lax.stop_gradient(slope)
        # If the null is the edge of a constraint, rounding must not put it outside.
        inside = root + 1e-9 * (1 + jnp.abs(root)) * pivot.side * pivot.direction
        return position.at[pivot.column(target)].set(inside), jnp.where(
            found, -jnp.log(jax.grad(rising)(root)), -jnp.inf
        )

    def change(arguments: Arguments, position: Array, densities: Callable) -> tuple[Array, Array]:
        extra = log_filler(position[np.array(columns)])
        for pivot in pivots:
            position, log_jacobian = solve(arguments, position, pivot)
            extra += log_jacobian
        prior, likelihood = densities(position)
        return prior + extra, likelihood

    return replace(
        changed(target, change), prior_sampler=lambda rng, count: filled(target.sample_prior(rng, count), columns, rng)
    )
