"""The prior and posterior mass of a region and of its complement."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from bfbridge.analyses.nesting import smoothing
from bfbridge.analyses.nesting.joint import Joint, changed, prior_of
from bfbridge.analyses.nesting.quantities import Quantity
from bfbridge.errors import ModelError
from bfbridge.estimators.estimate import Estimate
from bfbridge.estimators.explore import Explorer
from bfbridge.messages import apart_from_tol
from bfbridge.target import Array, Target
from bfbridge.target.compiled import Program
from bfbridge.target.layout import Arguments

_ENOUGH_TO_START = 64
_PARTICLES = 256
_STEEPNESS = 1e9


@dataclass(frozen=True)
class Split:
    """The smaller of the two sides is measured, and the other is the rest."""

    inside_is_smaller: bool
    smaller: smoothing.Measured
    problems: tuple[str, ...] = ()

    def log_mass(self, against_complement: bool) -> tuple[float, float]:
        """The region's log mass or log odds, and the error of that."""
        log_small, error = self.smaller.log_value, self.smaller.error
        log_large = float(np.log1p(-np.exp(log_small)))
        odds = float(np.exp(log_small - log_large))
        if against_complement:
            return (log_small - log_large) * (1 if self.inside_is_smaller else -1), error * (1 + odds)
        if self.inside_is_smaller:
            return log_small, error
        return (-odds / 2, odds / 2) if self.smaller.kind == "sparse" else (log_large, error * odds)


def counted(inside: np.ndarray, margins: np.ndarray) -> Split:
    """From draws, as arrays of shape (chain, draw)."""
    inside_is_smaller = bool(inside.mean() < 0.5)
    return Split(
        inside_is_smaller, smoothing.mass(inside == inside_is_smaller, margins * (1 if inside_is_smaller else -1))
    )


def _reach(joint: Joint, target: Target, depth: Callable, start: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Carry draws into the region by annealing a penalty on their distance from it."""

    def penalised(arguments: Arguments, position: Array, densities: Callable) -> tuple[Array, Array]:
        return sum(densities(position)), _STEEPNESS * jnp.minimum(depth(arguments, position) / scale, 0.0).sum()

    explorer = Explorer(changed(target, penalised), joint.rng, joint.budget)
    particles = explorer.mix(start[joint.rng.integers(len(start), size=_PARTICLES)], 0.0, 1)[-1]
    return explorer.temper(particles, moves=3).x


def _integrated(joint: Joint, target: Target, region: Quantity, start: np.ndarray, whole: Estimate) -> Split:
    margin = joint.function(target, [region.as_margin()])
    program = Program(margin, target.arguments, start[0])
    margins = program(target.device_arguments, start)[:, 0]
    inside_is_smaller = bool(np.mean(margins > 0) < 0.5)
    side = np.array([1.0 if inside_is_smaller else -1.0])

    def depth(arguments: Arguments, position: Array) -> Array:
        return side * margin(arguments, position)

    def walled(arguments: Arguments, position: Array, densities: Callable) -> tuple[Array, Array]:
        prior, likelihood = densities(position)
        return prior, likelihood + jnp.where(depth(arguments, position)[0] > 0, 0.0, -jnp.inf)

    within = start[side * margins > 0]
    if len(within) < _ENOUGH_TO_START:
        joint.budget.stage("annealing toward the region")
        reached = _reach(joint, target, depth, start, np.nanmedian(np.abs(margins), keepdims=True))
        within = reached[side * program(target.device_arguments, reached)[:, 0] > 0]
    if not len(within):
        return Split(
            inside_is_smaller,
            smoothing.Measured(-np.inf, np.inf),
            ("No point was found on one side of the region's edge.",),
        )
    part = joint.integrate(changed(target, walled), within)
    share = smoothing.Measured(min(part.log_value - whole.log_value, -1e-9), float(np.hypot(part.error, whole.error)))
    return Split(inside_is_smaller, share, apart_from_tol(part.problems + whole.problems))


def with_model(joint: Joint, region: Quantity) -> tuple[Split, Split]:
    """The prior's split and the posterior's."""
    joint.refuse_improper([region])
    prior = prior_of(joint.target, joint.read_by([region]))
    if not prior.dim:
        raise ModelError(f"'{region.text}' has no continuous variable. Leave out model= and pass prior draws.")
    whole = Estimate(0.0, joint.target.log_prior_mass_error)
    before = _integrated(joint, prior, region, joint.prior_positions(prior, 2048), whole)
    if before.smaller.log_value == -np.inf:
        raise one_sided_prior(region, before, "The prior")
    positions = joint.positions(joint.target)
    positions = positions[np.isfinite(positions).all(1)]
    return before, _integrated(joint, joint.target, region, positions, joint.evidence)


def one_sided_prior(region: Quantity, split: Split, what: str) -> ModelError:
    return ModelError(
        f"{what} {'never' if split.inside_is_smaller else 'always'} satisfies '{region.text}', so there is nothing "
        "to compare. Check the condition against the variables' supports; a very small region needs model=."
    )
