"""Layers for hierarchies: local coordinates get a location and a scale that follow the coordinate driving them.

Both are tabulated along the driver, by solving for the locals' normal approximation at one node after another,
outward from the centre. That needs no draws out there, so it holds deep in a funnel's neck.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bfbridge.estimators.layers import Evaluate, Matrix, Pull

_REACH, _SPACING = 3.0, 0.2  # Node k lies at REACH * sinh(SPACING * k) standard deviations.
_MAX_NODE = 14
_SCALING_GLOBALS = 4
_DEPTH = 18.0  # nats below the peak at which a table ends
_COLLAPSE = 3.5  # how far a log scale may fall below the trend of the nodes before it
_CATMULL_ROM = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2

# From standardised local values to whole positions' log densities, and the scores of those locals.
Probe = Callable[[Matrix], tuple[Matrix, Matrix]]


def _node(number: int) -> float:
    return _REACH * np.sinh(_SPACING * number)


def _interpolation(t: Matrix, first: int, count: int) -> tuple[Matrix, Matrix, Matrix]:
    """In a table of `count` nodes from number `first`: each t's four rows, their weights, and their slopes."""
    place = np.nan_to_num(np.arcsinh(t / _REACH) / _SPACING - first)
    rate = ((place > 0) & (place < count - 1)) / (_SPACING * np.hypot(t, _REACH))
    place = place.clip(0, count - 1)
    row = place.astype(int)[..., None]
    powers = (place[..., None] - row) ** np.arange(4)
    slopes = (powers[..., :3] * [1, 2, 3]) @ _CATMULL_ROM[1:] * rate[..., None]
    return (row + np.arange(-1, 3)).clip(0, count - 1), powers @ _CATMULL_ROM, slopes


def _against_a_wall(push: Matrix, bend: Matrix, lean: Matrix) -> tuple[Matrix, Matrix]:
    """The exact step in location and log scale if the score is a constant plus an exponential.

    That is the log of a small rate, where the steps that would suit a normal undo each other and run away. The wall's
    steepness follows from `lean`, the score's second difference over its first.
    """
    steepness = 2 * np.arctanh(lean.clip(-1 + 1e-9, 1 - 1e-9))
    steepness = np.copysign(np.maximum(np.abs(steepness), 1e-4), steepness)
    curvature, ratio = np.maximum(push * steepness + bend * steepness / np.tanh(steepness), bend / 4), np.ones(1)
    for _ in range(4):
        ratio = np.sqrt(steepness * ratio / np.tanh(steepness * ratio) / curvature)
    return np.log(np.sinh(steepness) / (bend * ratio * np.sinh(steepness * ratio))) / steepness, np.log(ratio)


class Normal(NamedTuple):
    """Coefficients of the locals' location and log scale, on the features and on the first few of them."""

    location: Matrix
    log_scale: Matrix

    def solved(
        self, probe: Probe, features: Matrix, signs: Matrix, iterations: int, skewed: bool = False
    ) -> tuple["Normal", float]:
        """Newton steps on two-point quadrature, which has no noise, and the log mass that the locals then hold.

        `skewed` probes the centre too, to read each local's skew. That holds only if the locals are independent.
        """
        scaling = features[:, : len(self.log_scale)]
        fit_location, fit_scale = np.linalg.pinv(features), np.linalg.pinv(scaling)
        normal, log_mass, sides = self, -np.inf, (1, -1, 0) if skewed else (1, -1)
        for _ in range(iterations):
            location, log_scale = features @ normal.location, scaling @ normal.log_scale
            scale = np.exp(log_scale)
            density, score = probe(np.vstack([location + side * scale * signs for side in sides]))
            if not np.isfinite(density).all():
                return normal, log_mass
            ahead, behind, *middle = score.reshape(len(sides), *scale.shape) * scale
            bend, push = (behind - ahead) * signs / 2, (ahead + behind) / 2
            typical, curved = np.maximum(bend.mean(0), 0.25), bend.mean(0) > 0.25
            shift, widen = push / typical, -0.5 * np.log(typical) - 0.5 * (bend / typical - 1).clip(-1, 2) * curved
            if skewed:
                lean = (middle[0] - push).mean(0) / typical
                exact = _against_a_wall(push, np.maximum(bend, typical / 8), lean)
                shift, widen = np.where(curved, exact, (shift, widen))
            # The least squares are not weighted, so each row's step is in its own scale.
            step, change = fit_location @ (shift * scale), fit_scale @ widen
            log_mass = float(np.max(density.reshape(len(sides), -1)[:2].mean(0) + log_scale.sum(1)))
            normal = Normal(normal.location + step, normal.log_scale + change)
            if np.square(features @ step / scale).mean() + np.square(scaling @ change).mean() < 3e-3:
                break
        return normal, log_mass


def _tabulate(
    centre: Normal, solve: Callable[[Normal, float], tuple[Normal, float]], depth: float
) -> tuple[int, Matrix, Matrix]:
    """The first node's number, and the location and log scale at each node."""
    table, peak = {}, -np.inf
    table[0], peak = solve(centre, 0.0)
    for way in (-1, 1):
        for number in range(way, way * (_MAX_NODE + 1), way):
            last, before = table[number - way], table.get(number - 2 * way, table[number - way])
            # The location keeps pace with the scale: it settles in a neck, and recedes from a wall.
            growth = last.log_scale - before.log_scale
            guess = Normal(
                last.location + (last.location - before.location) * np.exp(np.minimum(2 * growth[0], growth[0])),
                last.log_scale + growth,
            )
            found, log_mass = solve(guess, _node(number))
            # A collapsed scale would leave a hole that no check sees, since their draws could not enter it either.
            if abs(number) > 1 and (collapsed := ~(found.log_scale[0] > guess.log_scale[0] - _COLLAPSE)).any():
                table[number] = Normal(*(np.where(collapsed, *pair) for pair in zip(guess, found, strict=True)))
                continue
            if log_mass == -np.inf:
                break
            table[number], peak = found, max(peak, log_mass)
            if log_mass < peak - depth and abs(number) > 4:
                break
    return min(table), *(np.array(column) for column in zip(*(table[number] for number in sorted(table)), strict=True))  # type: ignore[return-value]


def _signs(rng: np.random.Generator, rows: int, columns: int) -> Matrix:
    return rng.choice([-1.0, 1.0], (rows, columns))


class _Table(NamedTuple):
    driver: int
    members: Matrix | slice
    first: int
    location: Matrix  # (nodes, features, members)
    log_scale: Matrix


@dataclass(frozen=True)
class Conditional:
    """local = location + scale * z, in a fixed basis. Each local follows one driver, and the other globals linearly."""

    globals: Matrix  # the drivers come first
    locals: Matrix
    centre: Matrix
    spread: Matrix
    basis: Matrix | None
    inverse_basis: Matrix | None
    log_det_basis: float
    tables: tuple[_Table, ...]

    def _shape(self, rows: Matrix) -> tuple[Matrix, Matrix, Callable[[Matrix, Matrix], Matrix]]:
        """The location, the log scale, and the map from their scores to the globals'."""
        features = np.column_stack([np.ones(len(rows)), (rows[:, self.globals] - self.centre) / self.spread])
        shaped, splines = np.empty((2, len(rows), len(self.locals))), []
        for table in self.tables:
            nodes, *parts = _interpolation(features[:, 1 + table.driver], table.first, len(table.location))
            cells = (nodes + len(table.location) * np.arange(len(rows))[:, None]).ravel()
            weights, slopes = (
                np.bincount(cells, part.ravel(), len(rows) * len(table.location)).reshape(len(rows), -1, 1)
                for part in parts
            )
            splines.append((weights, slopes))
            for result, values in zip(shaped, (table.location, table.log_scale), strict=True):
                products = (weights * features[:, None, : values.shape[1]]).reshape(len(rows), -1)
                result[:, table.members] = products @ values.reshape(products.shape[1], -1)

        def pull(*scores: Matrix) -> Matrix:
            total = np.zeros(features.shape)
            for table, (weights, slopes) in zip(self.tables, splines, strict=True):
                for score, values in zip(scores, (table.location, table.log_scale), strict=True):
                    width = values.shape[1]
                    each = (score[:, table.members] @ values.reshape(-1, values.shape[2]).T).reshape(
                        len(rows), -1, width
                    )
                    total[:, :width] += (each * weights).sum(1)
                    total[:, 1 + table.driver] += ((each * slopes).sum(1) * features[:, :width]).sum(1)
            return total[:, 1:] / self.spread

        return shaped[0], shaped[1].clip(-200, 200), pull

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix, Pull]:
        return _forward(self, z, self.basis, self.log_det_basis)

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix]:
        return _inverse(self, x, self.inverse_basis, self.log_det_basis)

    @classmethod
    def fit(
        cls,
        x: Matrix,
        evaluate: Evaluate,
        globals: Matrix,
        drivers: int,
        basis: Matrix | None,
        independent: bool,
        unit: Matrix,
        rng: np.random.Generator,
    ) -> "Conditional":
        """`x` is rough draws, and `unit` each coordinate's rough width. The basis is scaled to be of width one."""
        locals = np.setdiff1d(np.arange(x.shape[1]), globals)
        centre, spread = np.median(x[:, globals], axis=0), x[:, globals].std(0) + 1e-300
        inverse = None if basis is None else np.linalg.inv(basis)
        everywhere = np.column_stack([np.ones(len(x)), (x[:, globals] - centre) / spread])
        # Mirrored rows cancel the error that curvature in the other globals would leave in the slopes.
        half = everywhere[rng.integers(len(x), size=4 + len(globals) + len(globals) // 2), 1:].clip(-2, 2)
        half += 0.3 * rng.standard_normal(half.shape)
        rows = np.column_stack([np.ones(2 * len(half)), np.vstack([half, -half])])
        signs = _signs(rng, len(rows), len(locals))

        def solve(normal: Normal, features: Matrix, placed: Matrix, iterations: int) -> tuple[Normal, float]:
            def probe(values: Matrix) -> tuple[Matrix, Matrix]:
                points = np.empty((len(values), x.shape[1]))
                points[:, globals] = np.tile(centre + spread * placed[:, 1:], (len(values) // len(placed), 1))
                points[:, locals] = values if basis is None else values @ basis
                density, score = evaluate(points)
                return density, score[:, locals] if basis is None else score[:, locals] @ basis.T

            return normal.solved(probe, features, signs, iterations, skewed=independent)

        # A gamma's shape sets its locals' widths without bending them, so it is seldom found as a driver.
        log_scale = np.zeros((1 + max(drivers, min(len(globals), _SCALING_GLOBALS)), len(locals)))
        log_scale[0] = np.log(unit[locals]) if basis is None else 0.0
        location = np.linalg.lstsq(everywhere, x[:, locals] if inverse is None else x[:, locals] @ inverse)[0]
        near = rows * np.r_[1, np.full(drivers, 0.5), np.ones(len(globals) - drivers)]
        middle = solve(Normal(location, log_scale), near, near, 10)[0]
        owner = np.abs(middle.log_scale[1 : 1 + drivers] * np.r_[1.0, np.full(drivers - 1, 0.7)][:, None]).argmax(0)
        tables = []
        for driver in np.unique(owner):

            def at(normal: Normal, t: float, column: int = 1 + driver) -> tuple[Normal, float]:
                features, placed = rows.copy(), rows.copy()
                features[:, column], placed[:, column] = 0.0, t
                return solve(normal, features, placed, 5)

            without = Normal(*(np.where(np.arange(len(part))[:, None] == 1 + driver, 0.0, part) for part in middle))
            first, locations, log_scales = _tabulate(without, at, _DEPTH + 0.2 * np.sqrt(len(locals)))
            members = slice(None) if (owner == driver).all() else np.flatnonzero(owner == driver)
            tables.append(
                _Table(int(driver), members, first, locations[..., members].copy(), log_scales[..., members].copy())
            )
        log_det = 0.0 if basis is None else np.linalg.slogdet(basis)[1]
        return cls(globals, locals, centre, spread, basis, inverse, log_det, tuple(tables))


@dataclass(frozen=True)
class Paired:
    """Each local has a driver of its own, such as its scale in a horseshoe, to which common drivers may add."""

    globals: Matrix
    locals: Matrix
    index: Matrix  # (globals, locals): each local's standardised driver is x[globals] @ index - centre
    centre: Matrix
    first: int
    table: Matrix  # (location and log scale, nodes, locals)

    def _shape(self, rows: Matrix) -> tuple[Matrix, Matrix, Callable[[Matrix, Matrix], Matrix]]:
        nodes, weights, slopes = _interpolation(
            rows[:, self.globals] @ self.index - self.centre, self.first, self.table.shape[1]
        )
        values = self.table[:, nodes, np.arange(len(self.locals))[:, None]]
        location, log_scale = np.einsum("knlw,nlw->knl", values, weights)
        return (
            location,
            log_scale,
            lambda *scores: (np.einsum("knlw,nlw->knl", values, slopes) * scores).sum(0) @ self.index.T,
        )

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix, Pull]:
        return _forward(self, z, None, 0.0)

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix]:
        return _inverse(self, x, None, 0.0)

    @classmethod
    def fit(
        cls,
        x: Matrix,
        scores: Matrix,
        evaluate: Evaluate,
        locals: Matrix,
        partners: Matrix,
        common: Matrix,
        unit: Matrix,
        rng: np.random.Generator,
    ) -> "Paired":
        # The size of a score reads the log scale. All the pairs share the ratio of the common drivers' effect on it
        # to the partner's.
        centred, size = x - x.mean(0), np.log(np.abs(scores[:, locals]) + 1e-3 / unit[locals])
        design = np.column_stack([centred[:, partners].ravel(), np.repeat(centred[:, common], len(locals), axis=0)])
        slopes = np.linalg.lstsq(design, (size - size.mean(0)).ravel())[0]
        ratios = slopes[1:] * slopes[0] / (slopes[0] ** 2 + 1e-3)
        rows = x[rng.integers(len(x), size=8)]
        driving = x[:, partners] + (x[:, common] @ ratios)[:, None]
        centre, spread, signs = np.median(driving, axis=0), driving.std(0) + 1e-300, _signs(rng, len(rows), len(locals))

        def at(normal: Normal, t: float) -> tuple[Normal, float]:
            def probe(values: Matrix) -> tuple[Matrix, Matrix]:
                points = np.tile(rows, (2, 1))
                points[:, partners], points[:, locals] = (
                    centre + spread * t - (points[:, common] @ ratios)[:, None],
                    values,
                )
                density, score = evaluate(points)
                return density, score[:, locals]

            return normal.solved(probe, np.ones((len(rows), 1)), signs, 8) if abs(t) < 8 else (normal, -np.inf)

        first, *table = _tabulate(Normal(np.median(x[:, locals], axis=0)[None], np.log(unit[locals])[None]), at, np.inf)
        index = np.vstack([np.eye(len(locals)), np.tile(ratios[:, None], len(locals))]) / spread
        return cls(np.r_[partners, common], locals, index, centre / spread, first, np.array(table)[:, :, 0])


def _forward(
    layer: Conditional | Paired, z: Matrix, basis: Matrix | None, log_det: float
) -> tuple[Matrix, Matrix, Pull]:
    location, log_scale, pull_globals = layer._shape(z)
    scale, x = np.exp(log_scale), z.copy()
    deviation = scale * z[:, layer.locals]
    x[:, layer.locals] = location + deviation if basis is None else (location + deviation) @ basis

    def pull(score: Matrix) -> Matrix:
        local, pulled = score[:, layer.locals] if basis is None else score[:, layer.locals] @ basis.T, score.copy()
        pulled[:, layer.locals] = local * scale
        pulled[:, layer.globals] += pull_globals(local, local * deviation + 1)
        return pulled

    return x, log_scale.sum(1) + log_det, pull


def _inverse(
    layer: Conditional | Paired, x: Matrix, inverse_basis: Matrix | None, log_det: float
) -> tuple[Matrix, Matrix]:
    location, log_scale, _ = layer._shape(x)
    local, z = x[:, layer.locals], x.copy()
    z[:, layer.locals] = ((local if inverse_basis is None else local @ inverse_basis) - location) * np.exp(-log_scale)
    return z, log_scale.sum(1) + log_det
