"""Chooses the form of the reference, and fits it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bfbridge.estimators.clusters import overlapping_normals, partition
from bfbridge.estimators.conditional import Conditional
from bfbridge.estimators.estimate import log_sum
from bfbridge.estimators.laplace import Laplace, OnColumns
from bfbridge.estimators.layers import Affine, Evaluate, Layer, Marginal, Matrix, Transport, log_normal
from bfbridge.estimators.reference import Pool, Reference
from bfbridge.estimators.structure import MAX_DENSE, Structure, natural_unit

_MAX_LAPLACE = 600
_CHEAP_LAPLACE = 60
_MAX_OVERLAPPING = 24
_GOOD_ENOUGH = 0.15  # variance of the held-out log weights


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

    @cached_property
    def misfit(self) -> float:
        """The variance of the held-out log weights. It is zero for a perfect fit, wherever the draws lie."""
        return float(np.nan_to_num(np.var(self.pool.log_density[self.pool.held_out] - self.log_densities), nan=np.inf))

    @property
    def merit(self) -> float:
        """The held-out log density. That alone would favour a narrow fit to draws that have bunched up."""
        return float(self.log_densities.mean() - min(2 * np.sqrt(self.misfit), 20)) if self.layers else -np.inf

    @property
    def good_enough(self) -> bool:
        # Behind a wall, a fit can have the right shape and yet put most of its mass on the wrong side.
        dim = self.z.shape[1]
        return self.misfit < _GOOD_ENOUGH + 0.002 * dim and np.square(self.z).sum(1).mean() < 1.1 * dim + 1

    def then(self, fit: Callable[..., Layer], *settings: object, needed: bool = False) -> "_Stack":
        """With one more layer, if the held-out draws gain by it."""
        train = ~self.pool.held_out
        try:
            layer = fit(self.z[train], None if self.score is None else self.score[train], *settings)
        except np.linalg.LinAlgError:
            return self
        z, log_det = layer.inverse(self.z)
        back, _, pull = layer.forward(z)
        score = None if self.score is None else pull(self.score)
        grown = _Stack(self.pool, (*self.layers, layer), z, score, self.log_det + log_det)
        # A fit that has run away loses the draws to rounding, and then appears to explain them perfectly.
        usable = (np.abs(back - self.z) <= 1e-6 * self.z.std(0) + 1e-10 * np.abs(self.z)).all() and (
            score is None or np.isfinite(score).all()
        )
        return grown if usable and (needed or grown.merit > self.merit + 0.002) else self

    def transport(self) -> Transport:
        """With heavier tails than the draws suggest, at a cost of a few percent of the effective sample size."""
        dim = self.z.shape[1]
        least = np.full(dim, np.sqrt(0.03 / dim))
        for layer in self.layers:
            if isinstance(layer, Conditional):
                least[layer.globals] = np.sqrt(0.03 / len(layer.globals))
        if self.layers and isinstance(last := self.layers[-1], Marginal):
            return Transport((*self.layers[:-1], last.guarded(least)))
        return Transport((*self.layers, Marginal.tails(least)))


@dataclass(frozen=True)
class Fitter:
    """Fits references of rising cost, until the held-out draws are content or the forms run out."""

    evaluate: Evaluate
    blocks: Sequence[slice]  # the coordinates of each variable
    bounded: Sequence[bool]  # whether each variable's support is
    smooth: bool
    rng: np.random.Generator

    def structure(self, x: Matrix, score: Matrix) -> Structure:
        return Structure(self.evaluate, self.blocks, x, score, self.rng)

    def _stacks(self, pool: Pool, thorough: bool) -> Iterator[_Stack]:
        """The forms worth trying, most promising first."""
        count, dim = pool.x.shape
        dense = slice(None) if 1 < dim <= min(MAX_DENSE, 2 * count) else None
        draws_alone = _Stack(pool, (), pool.x, None, np.zeros(count))
        start = replace(draws_alone, score=pool.score) if self.smooth else draws_alone
        found = self.structure(pool.x, pool.score) if thorough and dim > 1 and count >= 128 else None

        def flat() -> Iterator[_Stack]:
            stack = start.then(Affine.fit, None, needed=True)
            stack = max(stack, start.then(Affine.fit, dense), key=lambda each: each.merit) if dense else stack
            yield stack.then(Marginal.fit) if count >= 48 else stack

        def hierarchical(found: Structure) -> Iterator[_Stack]:
            mixes = dense if dim <= 40 or found.coupled else None
            for rotated in [True, False] if found.coupled else [False, True]:
                if not rotated or (mixes and dim - len(found.drivers) > 1):
                    stack = start.then(lambda _, __, rotated: found.conditional(rotated), rotated, needed=True)
                    if stack.layers:
                        stack = stack.then(Affine.fit, found.drivers if rotated else found.globals, needed=True)
                        yield (stack.then(Affine.fit, mixes) if mixes else stack).then(Marginal.fit)

        def paired(x: Matrix, score: Matrix, *pair: Matrix) -> Layer:
            assert found
            return found.paired(*pair)

        if found and dim > 12 and found.is_hierarchy:
            yield from hierarchical(found)
            yield from flat()
        else:
            yield from flat()
            yield from hierarchical(found) if found else ()
        for pair in found.pairs() if found and found.coupled else ():
            for locals, partners in (pair, pair[::-1])[: 1 + (dim <= 12)]:
                stack = start.then(paired, locals, partners, needed=True).then(Affine.fit, None, needed=True)
                yield stack.then(Affine.fit, dense).then(Marginal.fit)
        if 10 * dim < count and (thorough or count >= 200) and (dim <= 60 or not self.smooth):
            yield draws_alone.then(Marginal.fit, needed=True).then(Affine.fit, dense)

    def _best(self, pool: Pool, thorough: bool) -> _Stack:
        if len(pool.x) < 16 or not 0 < pool.held_out.sum() < len(pool.x) - 4:  # Too few to hold any out.
            pool = Pool.join([pool._replace(held_out=np.full(len(pool.x), flag)) for flag in (False, True)])
        pool, best = pool.rows(np.arange(0, len(pool.x), 1 + len(pool.x) // 2500)), None
        for stack in self._stacks(pool, thorough):
            best = stack if best is None or stack.merit > best.merit else best
            if best.good_enough:
                break
        assert best
        return best

    def _mixture(self, pool: Pool, clusters: list[Matrix], thorough: bool) -> Reference:
        masses = np.array([log_sum(pool.log_weight[rows]) for rows in clusters])
        shares = np.exp(masses - log_sum(masses)) + 0.05 / len(clusters)
        # With many clusters, the costly forms are only for those that hold much of the mass.
        worthy = thorough & ((shares > 0.12) | (len(clusters) <= 4))
        parts = (self._best(pool.rows(rows), flag).transport() for rows, flag in zip(clusters, worthy, strict=True))
        return Reference(tuple(parts), np.log(shares / shares.sum()))

    def modes(self, pool: Pool) -> list[Matrix]:
        return partition(pool.x, pool.score, lambda x: self.evaluate(x)[0])

    def fit(self, pool: Pool, insist: bool = False) -> Reference:
        """`insist` says that the last reference did badly, however well it suited the draws."""
        held = pool.rows(pool.held_out)

        def log_weights(reference: Reference) -> Matrix:
            return held.log_density - reference.log_density(held.x)

        modes = self.modes(pool)
        best = self._mixture(pool, modes, thorough=True)
        # Small pieces fit their own draws too well, and they have thin tails, so more of them must gain clearly.
        misfit, dim = np.var(log_weights(best)), pool.x.shape[1]
        if 1 < len(modes) <= 4 and misfit > 2:
            whole = self._mixture(pool, [np.arange(len(pool.x))], thorough=True)
            best = whole if np.mean(log_weights(whole) - log_weights(best)) < 0.1 else best
        if (
            (insist or misfit > min(0.6, 0.08 * dim) + 0.002 * dim)
            and 2 < dim <= _MAX_LAPLACE
            and len(best.components) <= 4
            and misfit < 20 + 10 * dim
        ):
            clusters = modes if len(best.components) > 1 else [np.arange(len(pool.x))]
            parts = [self._laplace(pool.rows(rows)) for rows in clusters]
            if all(parts):
                exact, few = (
                    Reference(tuple(filter(None, parts)), best.log_shares),
                    slice(None, None, -(-len(held.x) // 96)),
                )
                theirs, ours = log_weights(best)[few], held.log_density[few] - exact.log_density(held.x[few])
                if np.var(ours) < min(0.7 * misfit + 0.3 * insist, 4) and np.mean(ours - theirs) < 0.2:
                    return exact
        if dim <= _MAX_OVERLAPPING and misfit > 0.15 * dim and len(pool.x) >= 256:
            train = pool.rows(~pool.held_out)
            normals, masses = overlapping_normals(train.x, train.log_weight, self.rng)
            tails, shares = Marginal.tails(np.full(dim, np.sqrt(0.06 / dim))), 0.9 * masses + 0.1 / len(masses)
            pieced = Reference(tuple(Transport((normal, tails)) for normal in normals), np.log(shares))
            best = pieced if np.mean(log_weights(best) - log_weights(pieced)) > 0.2 + 0.05 * dim else best
        if len(best.components) == 1 or np.var(log_weights(best)) < 0.3:
            return best
        # Pieces that fit loosely leave holes between them, which one broad component fills.
        spread = Affine.fit(pool.x, None, slice(None) if dim <= MAX_DENSE else None)
        broad = Transport((spread, Marginal.tails(np.full(dim, np.sqrt(0.1 / dim)))))
        return Reference((*best.components, broad), np.append(best.log_shares + np.log(0.92), np.log(0.08)))

    def _laplace(self, pool: Pool) -> Transport | None:
        train = pool.rows(~pool.held_out)
        structure = self.structure(train.x, train.score)
        # Many independent locals are served by the tabulated layers, with skew and at a fraction of the cost.
        if len(train.x) < 96 or (train.x.shape[1] > _CHEAP_LAPLACE and not structure.coupled):
            return None
        if not len(scales := structure.scales(self.bounded)):
            return None
        layer = Laplace.fit(train.x, self.evaluate, scales, natural_unit(train.x, train.score))
        drawn, dim = train.x[:, scales], pool.x.shape[1]
        # The draws seldom show the far end of a scale's tail, so the guard on it is a strong one.
        guard = np.full(len(scales), np.sqrt(0.06 / len(scales)))
        shapes = Marginal.fit(drawn, None)
        marginal = Transport((shapes.guarded(guard), Affine.fit(shapes.inverse(drawn)[0], None)))
        if self.smooth and dim > _CHEAP_LAPLACE:
            marginal = self._by_scores(layer, marginal, guard, train.x[0])
        return Transport((layer, OnColumns(marginal, scales), Marginal.tails(np.full(dim, np.sqrt(0.02 / dim)))))

    def _by_scores(self, layer: Laplace, marginal: Transport, guard: Matrix, row: Matrix) -> Transport:
        """Where each draw is costly, a few exact scores of the globals say more than hundreds of lagging draws."""
        rows = np.tile(row, (24 + 6 * len(guard), 1))
        for _ in range(3):
            z = self.rng.standard_normal((len(rows), len(guard)))
            drawn, _, pull = marginal.forward(z)
            rows[:, layer.globals] = drawn
            scores = layer.marginal_scores(rows)
            usable = np.square(pull(scores) + z).sum(1) < 1e4
            drawn, scores = drawn[usable], scores[usable]
            if usable.mean() < 0.8:
                break
            ties = Affine.fit(drawn, scores)
            z = ties.inverse(drawn)[0]
            marginal = Transport((ties, Marginal.fit(z, ties.forward(z)[2](scores), exact=True).guarded(guard)))
        return marginal
