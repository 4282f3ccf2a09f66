"""The layer of last resort for hierarchies with several scales: a Laplace approximation for every single draw."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from bfbridge.estimators.layers import Evaluate, Layer, Matrix, Pull, matrix_power

_CHUNK_ELEMENTS = 2**18


def curvatures(evaluate: Evaluate, points: Matrix, unit: Matrix, columns: Matrix) -> Matrix:
    """At each point, minus the Hessian over the given columns, in the given units, by differences of the score."""
    nearby = np.repeat(points[:, None], len(columns) + 1, axis=1)
    nearby[:, np.arange(len(columns)), columns] += 1e-3 * unit[columns]
    scores = evaluate(nearby.reshape(-1, points.shape[1]))[1].reshape(nearby.shape)[..., columns] * unit[columns]
    hessians = (scores[:, -1:] - scores[:, :-1]) * 500
    return hessians + hessians.swapaxes(1, 2)


def _factor(hessian: Matrix) -> Matrix:
    upper, failed = lapack.dpotrf(hessian)
    if failed or not np.isfinite(upper).all():
        positive = matrix_power(np.nan_to_num(hessian, posinf=0, neginf=0), 1.0)[0]
        upper = lapack.dpotrf(positive + np.eye(len(hessian)) * (0.1 + 1e-12 * positive.max()))[0]
    return upper


@dataclass(frozen=True)
class Laplace:
    """Given the globals, the locals are normal around their mode. That is exact for a linear mixed model.

    Each draw costs a gradient for every local, and scores cannot be pulled back, so moves through it are blind.
    """

    evaluate: Evaluate
    globals: Matrix
    locals: Matrix
    unit: Matrix
    limits: Matrix  # of the globals, past which the first guess stops following them
    slopes: Matrix

    @classmethod
    def fit(cls, x: Matrix, evaluate: Evaluate, globals: Matrix, unit: Matrix) -> "Laplace":
        locals = np.setdiff1d(np.arange(x.shape[1]), globals)
        slopes = np.linalg.lstsq(np.column_stack([np.ones(len(x)), x[:, globals]]), x[:, locals])[0]
        return cls(evaluate, globals, locals, unit, np.quantile(x[:, globals], [0.03, 0.97], axis=0), slopes)

    def _solve(self, rows: Matrix) -> tuple[Matrix, list[Matrix]]:
        """The locals' mode and the upper Cholesky factor of their precision, as functions of the globals alone."""
        points, unit = rows.copy(), self.unit[self.locals]
        points[:, self.locals] = self.slopes[0] + rows[:, self.globals].clip(*self.limits) @ self.slopes[1:]
        factors: list[Matrix] = [np.zeros(0)] * len(rows)
        active = np.arange(len(rows))
        for _ in range(3):
            for row, hessian in zip(
                active, curvatures(self.evaluate, points[active], self.unit, self.locals), strict=True
            ):
                factors[row] = _factor(hessian)
            (height, score), length, gains = self.evaluate(points[active]), np.ones(len(active)), []
            for _ in range(4):
                push = score[:, self.locals] * unit
                steps = np.array([lapack.dpotrs(factors[row], each)[0] for row, each in zip(active, push, strict=True)])
                gains.append((steps * push).sum(1))
                if not (gains[-1] > 1e-4).any():
                    break
                trial = points[active]
                trial[:, self.locals] += (length * (gains[-1] > 1e-4))[:, None] * steps * unit
                new_height, new_score = self.evaluate(trial)
                better = new_height > height
                points[active[better]], height[better], score[better] = (
                    trial[better],
                    new_height[better],
                    new_score[better],
                )
                length = np.where(better, 1.0, length / 4)
            # The Hessian needs taking again only if the mode was far off and one step did not land on it.
            active = active[(gains[0] > 0.1 * len(unit)) & (gains[min(1, len(gains) - 1)] > 1e-3) & np.isfinite(height)]
            if not len(active):
                break
        return points[:, self.locals], factors

    def marginal_scores(self, rows: Matrix) -> Matrix:
        """The score of the globals with the locals integrated out: the mean of their score, by sigma points."""
        scores = []
        for row in rows:
            (mode,), (factor,) = self._solve(row[None])
            steps = lapack.dtrtri(factor)[0].T * self.unit[self.locals]
            points = np.tile(row, (2 * len(mode) + 1, 1))
            points[:, self.locals] = mode + np.vstack([0 * mode, steps, -steps])
            centre, *around = self.evaluate(points)[1][:, self.globals]
            scores.append(centre + np.sum(around - centre, axis=0) / 2)
        return np.array(scores)

    def _map(self, rows: Matrix, outward: bool) -> tuple[Matrix, Matrix]:
        mapped, log_det, unit = rows.copy(), np.empty(len(rows)), self.unit[self.locals]
        size = max(_CHUNK_ELEMENTS // rows.shape[1] ** 2, 1)
        for start in range(0, len(rows), size):
            for row, (mode, factor) in enumerate(zip(*self._solve(rows[start : start + size]), strict=True), start):
                local = rows[row, self.locals]
                mapped[row, self.locals] = (
                    mode + unit * lapack.dtrtrs(factor, local)[0] if outward else factor @ ((local - mode) / unit)
                )
                log_det[row] = np.log(unit / factor.diagonal()).sum()
        return mapped, log_det

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix, Pull]:
        return *self._map(z, outward=True), lambda score: np.full(score.shape, np.nan)

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix]:
        return self._map(x, outward=False)


@dataclass(frozen=True)
class OnColumns:
    """A layer on some of the coordinates, behind a Laplace layer, which pulls no scores back."""

    layer: Layer
    columns: Matrix

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix | float, Pull]:
        x = z.copy()
        x[:, self.columns], log_det, _ = self.layer.forward(z[:, self.columns])
        return x, log_det, lambda score: score

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix | float]:
        z = x.copy()
        z[:, self.columns], log_det = self.layer.inverse(x[:, self.columns])
        return z, log_det
