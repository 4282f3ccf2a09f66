"""The reference: a normalised density close to the posterior, and the choice of its form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from bfbridge.estimators.clusters import partition
from bfbridge.estimators.conditional import Conditional
from bfbridge.estimators.estimate import log_sum
from bfbridge.estimators.layers import Affine, Layer, Marginal, Matrix, Pull, Transport, log_normal, matrix_power

MAX_DENSE = 1500
_MAX_DRIVERS = 6
_MAX_GLOBALS = 24
_GOOD_ENOUGH = 0.15  # variance of the held-out log weights


class Pool(NamedTuple):
    """Posterior draws. Rare modes are over-represented, and `log_weight` undoes that."""

    x: Matrix
    score: Matrix
    log_density: Matrix
    log_weight: Matrix
    held_out: Matrix

    def rows(self, index: Matrix) -> "Pool":
        return Pool(*(column[index] for column in self))

    @classmethod
    def join(cls, pools: Sequence["Pool"]) -> "Pool":
        return cls(*map(np.concatenate, zip(*pools, strict=True)))


@dataclass(frozen=True)
class Reference:
    """A mixture of transported normals."""

    components: tuple[Transport, ...]
    log_shares: Matrix

    @property
    def seconds(self) -> float:
        """The rough cost of one coordinate of one draw."""
        layers = [layer for component in self.components for layer in component.layers]
        dense = sum(
            len(getattr(layer, name, None) if getattr(layer, name, None) is not None else ())
            for layer in layers
            for name in ("mix", "basis")
        )
        return 1e-9 * (sum(5 if isinstance(layer, Affine) else 50 for layer in layers) + 0.1 * dense + 20)

    def pick(self, uniforms: Matrix) -> Matrix:
        return np.searchsorted(np.cumsum(np.exp(self.log_shares))[:-1], uniforms)

    def log_density(self, x: Matrix) -> Matrix:
        each = [log_normal(z) - log_det for z, log_det in (component.inverse(x) for component in self.components)]
        return log_sum(np.nan_to_num(np.array(each), nan=-np.inf, neginf=-np.inf) + self.log_shares[:, None], axis=0)

    def assign(self, x: Matrix, rng: np.random.Generator) -> Matrix:
        """A component for each point, drawn by its responsibility."""
        each = [Reference((part,), self.log_shares[[i]]).log_density(x) for i, part in enumerate(self.components)]
        return (np.array(each) + rng.gumbel(size=(len(each), len(x)))).argmax(0)

    def forward(self, z: Matrix, component: Matrix) -> tuple[Matrix, Matrix, Pull]:
        if len(self.components) == 1:
            return self.components[0].forward(z)
        x, log_det, pulls = np.empty(z.shape), np.empty(len(z)), []
        for index in np.unique(component):
            rows = np.flatnonzero(component == index)
            x[rows], log_det[rows], pull = self.components[index].forward(z[rows])
            pulls.append((rows, pull))

        def pull_each(score: Matrix) -> Matrix:
            pulled = np.empty(score.shape)
            for rows, pull in pulls:
                pulled[rows] = pull(score[rows])
            return pulled

        return x, log_det, pull_each

    def inverse(self, x: Matrix, component: Matrix) -> Matrix:
        z = np.empty(x.shape)
        for index in np.unique(component):
            z[component == index] = self.components[index].inverse(x[component == index])[0]
        return z


@dataclass(frozen=True)
class _Stack:
    """Layers fitted so far, with the pool carried through them."""

    pool: Pool
    layers: tuple[Layer, ...]
    z: Matrix
    score: Matrix | None
    log_det: Matrix

    @cached_property
    def log_densities(self) -> Matrix:
        return np.nan_to_num(log_normal(self.z) - self.log_det, nan=-np.inf)[self.pool.held_out]

    @property
    def merit(self) -> float:
        return float(self.log_densities.mean()) if self.layers else -np.inf

    @property
    def good_enough(self) -> bool:
        return bool(np.var(self.pool.log_density[self.pool.held_out] - self.log_densities) < _GOOD_ENOUGH)

    def then(self, fit: Callable[..., Layer], *settings: object, needed: bool = False) -> "_Stack":
        """With one more layer, if the held-out draws gain by it."""
        train = ~self.pool.held_out
        try:
            layer = fit(self.z[train], None if self.score is None else self.score[train], *settings)
        except np.linalg.LinAlgError:
            return self
        z, log_det = layer.inverse(self.z)
        score = None if self.score is None else layer.forward(z)[2](self.score)
        grown = _Stack(self.pool, (*self.layers, layer), z, score, self.log_det + log_det)
        usable = np.isfinite(z).all() and (score is None or np.isfinite(score).all())
        return grown if usable and (needed or grown.merit > self.merit + 0.002) else self

    def transport(self) -> Transport:
        """With heavier tails than the draws suggest, at a cost of a few percent of the effective sample size."""
        dim = self.z.shape[1]
        least = np.full(dim, np.sqrt(0.03 / dim))
        for layer in self.layers:
            if isinstance(layer, Conditional):
                least[layer.globals] = np.sqrt(0.03 / len(layer.globals))
        last = self.layers[-1]
        if isinstance(last, Marginal):
            return Transport((*self.layers[:-1], last.guarded(least)))
        return Transport((*self.layers, Marginal(np.zeros(dim), np.ones(dim), np.zeros(dim), least, least)))


@dataclass(frozen=True)
class Fitter:
    """Fits references of rising cost, until the held-out draws are content or the forms run out."""

    score: Callable[[Matrix], Matrix]
    blocks: Sequence[slice]  # the coordinates of each variable
    smooth: bool
    rng: np.random.Generator

    def _drivers(self, pool: Pool) -> Matrix:
        """The coordinates on which the curvature depends most, from second differences of the score."""
        at, one, other = (self.rng.integers(len(pool.x), size=48) for _ in range(3))
        step = 0.05 * (pool.x[one] - pool.x[other])
        ahead, behind = np.split(self.score(np.vstack([pool.x[at] + step, pool.x[at] - step])), 2)
        strength = np.median(np.abs(ahead + behind - 2 * pool.score[at]), axis=0) * pool.x.std(0)
        order = np.argsort(-strength)[: min(_MAX_DRIVERS, max(1, len(strength) // 2))]
        return order[strength[order] >= min(strength.max(), max(0.03 * strength.max(), 3 * np.median(strength)))]

    def _basis(self, pool: Pool, drivers: Matrix) -> Matrix:
        """A basis in which the other coordinates' Hessian stays diagonal as the first driver moves."""
        dim = pool.x.shape[1]
        others = np.setdiff1d(np.arange(dim), drivers)
        unit = 1 / np.sqrt(np.median(np.square(pool.score), axis=0) + 0.1 / pool.x.var(0))
        central = np.argsort(np.square((pool.x - pool.x.mean(0)) / pool.x.std(0))[:, drivers].sum(1))[:6]
        shift = np.eye(1, dim, drivers[0])[0] * pool.x.std(0) / 2
        low, high = (
            np.mean([curvature(self.score, pool.x[row] + sign * shift, unit, others) for row in central], axis=0)
            for sign in (-1, 1)
        )
        return linalg.eigh(high - low, matrix_power(high + low, 1.0)[0] / 2)[1].T * unit[others]

    def _globals(self, drivers: Matrix) -> Matrix:
        """The drivers, and the variables that are much smaller than the largest."""
        chosen, largest = list(drivers), max(block.stop - block.start for block in self.blocks)
        for block in sorted(self.blocks, key=lambda block: block.stop - block.start):
            if 3 * (size := block.stop - block.start) <= largest and len(chosen) + size <= _MAX_GLOBALS:
                chosen += [column for column in range(block.start, block.stop) if column not in chosen]
        return np.array(chosen)

    def _stacks(self, pool: Pool, thorough: bool) -> Iterator[_Stack]:
        count, dim = pool.x.shape
        dense = slice(None) if dim <= min(MAX_DENSE, 2 * count) else None
        draws_alone = _Stack(pool, (), pool.x, None, np.zeros(count))
        start = replace(draws_alone, score=pool.score) if self.smooth else draws_alone
        plain = start.then(Affine.fit, None, needed=True)
        if dense and dim > 1:
            plain = max(plain, start.then(Affine.fit, dense), key=lambda stack: stack.merit)
        if count < 48:
            yield plain
            return
        hierarchical = thorough and dim > 1 and count >= 128
        if dim <= 100 or not hierarchical:
            yield plain.then(Marginal.fit)
        else:
            yield plain
        if hierarchical:
            drivers = self._drivers(pool)
            chosen = self._globals(drivers)
            stack = start.then(Conditional.fit, chosen, len(drivers), needed=True).then(Affine.fit, chosen, needed=True)
            stack = stack.then(Affine.fit, dense) if dense else stack
            yield stack.then(Marginal.fit)
            if dense and self.smooth and dim - len(drivers) > 1:
                stack = start.then(Conditional.fit, drivers, len(drivers), self._basis(pool, drivers), needed=True)
                yield stack.then(Affine.fit, drivers, needed=True).then(Affine.fit, dense).then(Marginal.fit)
        if 10 * dim < count:
            yield draws_alone.then(Marginal.fit, needed=True).then(Affine.fit, dense)

    def _best(self, pool: Pool, thorough: bool) -> _Stack:
        if len(pool.x) < 16 or not 0 < pool.held_out.sum() < len(pool.x) - 4:  # Too few to hold any out.
            pool = Pool.join([pool._replace(held_out=np.full(len(pool.x), flag)) for flag in (False, True)])
        best = None
        for stack in self._stacks(pool, thorough):
            best = stack if best is None or stack.merit > best.merit else best
            if best.good_enough:
                break
        assert best
        return best

    def _mixture(self, pool: Pool, clusters: list[Matrix], thorough: bool) -> Reference:
        masses = np.array([log_sum(pool.log_weight[rows]) for rows in clusters])
        shares = np.exp(masses - log_sum(masses)) + 0.05 / len(clusters)
        return Reference(
            tuple(self._best(pool.rows(rows), thorough).transport() for rows in clusters), np.log(shares / shares.sum())
        )

    def fit(self, pool: Pool) -> Reference:
        def merit(reference: Reference) -> float:
            return float(reference.log_density(pool.x[pool.held_out]).mean())

        def misfit(reference: Reference) -> float:
            return float(np.var(pool.log_density[pool.held_out] - reference.log_density(pool.x[pool.held_out])))

        modes = partition(pool.x, pool.score, gaps_only=True) if self.smooth else [np.arange(len(pool.x))]
        best = self._mixture(pool, modes, thorough=True)
        alternatives = [[np.arange(len(pool.x))]] if len(modes) > 1 else []
        if pool.x.shape[1] <= 40 and misfit(best) > 3 * _GOOD_ENOUGH:
            alternatives.append(partition(pool.x, pool.score, gaps_only=False))
        for clusters in alternatives:
            if len(clusters) != len(modes) and misfit(best) > 3 * _GOOD_ENOUGH:
                other = self._mixture(pool, clusters, thorough=len(clusters) == 1)
                best = (
                    other if merit(other) > merit(best) + 0.02 * np.sign(len(clusters) - len(best.components)) else best
                )
        return best


def curvature(score: Callable[[Matrix], Matrix], point: Matrix, unit: Matrix, columns: Matrix) -> Matrix:
    """Minus the Hessian over the given columns, in the given units, by differences of the score."""
    points = np.tile(point, (len(columns) + 1, 1))
    points[np.arange(len(columns)), columns] += 1e-3 * unit[columns]
    scores = score(points)[:, columns] * unit[columns]
    hessian = (scores[-1] - scores[:-1]) * 1e3
    return (hessian + hessian.T) / 2
