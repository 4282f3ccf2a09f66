"""Finds the hierarchy in a posterior, from how its score responds to small steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from bfbridge.estimators.conditional import Conditional, Paired
from bfbridge.estimators.laplace import curvatures
from bfbridge.estimators.layers import Evaluate, Matrix, matrix_power

MAX_DENSE = 1500
_MAX_DRIVERS = 6
_MAX_GLOBALS = 24
_MAX_SCALES = 40


def natural_unit(x: Matrix, score: Matrix) -> Matrix:
    """Each coordinate's width with the others held fixed."""
    return 1 / np.sqrt(2.2 * np.median(np.square(score[:: -(-len(x) // 128)]), axis=0) + 0.1 / (x.var(0) + 1e-300))


@dataclass(frozen=True)
class Structure:
    """What holds around the draws `x`. `blocks` are the coordinates of each variable."""

    evaluate: Evaluate
    blocks: Sequence[slice]
    x: Matrix
    score: Matrix
    rng: np.random.Generator

    def _bending(self, moved: Matrix | float) -> Matrix:
        """How much the curvature along the moved coordinates depends on each, by second differences of the score."""
        at, one, other = self.rng.integers(len(self.x), size=(3, 32))
        step = 0.05 * (self.x[one] - self.x[other]) * moved
        ahead, behind = np.split(self.evaluate(np.vstack([self.x[at] + step, self.x[at] - step]))[1], 2)
        return np.median(np.abs(ahead + behind - 2 * self.score[at]), axis=0) * self.x.std(0)

    @cached_property
    def _strength(self) -> Matrix:
        return self._bending(1.0)

    def scales(self, bounded: Sequence[bool]) -> Matrix:
        """Few coordinates that leave the rest nearly normal: small bounded variables, and any others that bend it."""
        free, blocks = (
            np.ones(self.x.shape[1], bool),
            sorted(zip(self.blocks, bounded, strict=True), key=lambda each: each[0].stop - each[0].start),
        )

        def fits(block: slice) -> bool:
            return 0 < free[block].sum() <= min(_MAX_SCALES - (~free).sum(), free.sum() - 1)

        for block, is_bounded in blocks:
            free[block] &= not (is_bounded and fits(block))
        while candidates := [block for block, _ in blocks if fits(block)]:
            bending = self._bending(free) * free
            top = max(candidates, key=lambda block: bending[block].mean())
            if bending[top].mean() < 0.004 or 3 * bending[top].mean() < bending.max() or free[top].sum() > 12:
                break
            free[top] = False
        return np.flatnonzero(~free)

    @cached_property
    def _small(self) -> Matrix:
        """The coordinates of variables that are much smaller than the largest, smallest first."""
        columns = sorted((np.arange(block.start, block.stop) for block in self.blocks), key=len)
        return np.concatenate([np.zeros(0, int), *(each for each in columns if 3 * len(each) <= len(columns[-1]))])

    @cached_property
    def drivers(self) -> Matrix:
        strength = self._strength
        bar = np.full(len(strength), 0.5 * strength.max())
        bar[self._small] = min(bar[0], max(0.08 * strength.max(), 2 * np.median(strength)))
        order = np.argsort(-strength)
        return order[strength[order] >= bar[order]][: min(_MAX_DRIVERS, max(1, len(strength) // 2))]

    @property
    def is_hierarchy(self) -> bool:
        return bool(self._strength.max() > 8 * np.quantile(self._strength, 0.4) + 0.002)

    @cached_property
    def globals(self) -> Matrix:
        """The drivers, then the small variables."""
        return np.array(list(dict.fromkeys([*self.drivers, *self._small]))[: min(_MAX_GLOBALS, self.x.shape[1] - 1)])

    @cached_property
    def coupled(self) -> bool:
        """Whether the other coordinates depend on one another even with the globals fixed.

        A tight prior hides that, so it is also asked beyond both ends of the first driver's draws.
        """
        driver, unit = self.drivers[0], natural_unit(self.x, self.score)
        ordered, beyond = self.x[np.argsort(self.x[:, driver])], np.eye(1, len(unit), driver) * self.x[:, driver].std()

        def couples(rows: Matrix) -> bool:
            signs = self.rng.choice([-1.0, 1.0], (2, *rows.shape))
            signs[..., self.globals] = 0
            here, *moved = np.split(self.evaluate(np.vstack([rows, *(rows + 1e-3 * unit * signs)]))[1], 3)
            one, other = signs * (moved - here) * unit
            return bool((np.square(one - other).mean(0) / (np.square(one + other).mean(0) + 1e-300)).sum() > 0.1)

        anywhere = self.x[self.rng.integers(len(self.x), size=8)]
        return any(map(couples, (anywhere, ordered[:8] - beyond, ordered[-8:] + beyond)))

    @cached_property
    def basis(self) -> Matrix:
        """One in which the Hessian of all but the drivers stays diagonal as the first driver moves."""
        x, dim, unit = self.x, self.x.shape[1], natural_unit(self.x, self.score)
        others = np.setdiff1d(np.arange(dim), self.drivers)
        central = np.argsort(np.square((x - x.mean(0)) / x.std(0))[:, self.drivers].sum(1))[
            : int(np.clip(1200 // dim, 2, 8))
        ]
        shift = np.eye(1, dim, self.drivers[0])[0] * x.std(0) / 2
        low, high = (curvatures(self.evaluate, x[central] + sign * shift, unit, others).mean(0) for sign in (-1, 1))
        return linalg.eigh(high - low, matrix_power(high + low, 1.0)[0] / 2)[1].T * unit[others]

    def pairs(self) -> list[tuple[Matrix, Matrix]]:
        """For two variables of one size, their coordinates: first the one that drives the curvature less."""
        vectors = [np.arange(block.start, block.stop) for block in self.blocks if 1 < block.stop - block.start <= 400]
        vectors.sort(key=lambda columns: np.median(self._strength[columns]))
        return [(one, other) for i, one in enumerate(vectors) for other in vectors[i + 1 :] if len(one) == len(other)][
            :3
        ]

    def paired(self, locals: Matrix, partners: Matrix) -> Paired:
        common = np.setdiff1d(np.intersect1d(self.drivers, self._small), np.r_[locals, partners])
        return Paired.fit(
            self.x, self.score, self.evaluate, locals, partners, common, natural_unit(self.x, self.score), self.rng
        )

    def conditional(self, rotated: bool) -> Conditional:
        """With `rotated`, everything but the drivers is local, in `basis`. Otherwise locals keep their own axes."""
        globals, basis = (self.drivers, self.basis) if rotated else (self.globals, None)
        independent, unit = not (rotated or self.coupled), natural_unit(self.x, self.score)
        return Conditional.fit(self.x, self.evaluate, globals, len(self.drivers), basis, independent, unit, self.rng)
