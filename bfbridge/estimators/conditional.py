"""The layer for hierarchies: most coordinates get a location and a scale that depend on a few others."""

from dataclasses import dataclass, replace

import numpy as np

from bfbridge.estimators.layers import Matrix, Pull


def _gram(weights: Matrix, left: Matrix, right: Matrix) -> Matrix:
    """For each column of weights, the weighted product of two feature matrices."""
    products = (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
    return (weights.T @ products).reshape(-1, left.shape[1], right.shape[1])


def _solve(gram: Matrix, moments: Matrix, ridge: Matrix | float) -> Matrix:
    diagonal = np.arange(gram.shape[1])
    gram[:, diagonal, diagonal] = gram[:, diagonal, diagonal] * (1 + 1e-10) + ridge
    return np.linalg.solve(gram, moments.T[..., None])[..., 0].T


@dataclass(frozen=True)
class Conditional:
    """local = location + scale * z, in a fixed basis of the local coordinates.

    The log scale is a spline in the global coordinates. The location is a spline plus linear terms times the scale
    and its square: the form that a normal prior and a normal likelihood give, centred or not.
    """

    globals: Matrix
    locals: Matrix
    drivers: int  # how many of the leading globals get curved features
    centre: Matrix
    spread: Matrix
    basis: Matrix | None
    inverse_basis: Matrix | None
    log_det_basis: float
    log_scale: Matrix
    location: tuple[Matrix, ...]

    def _features(self, rows: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Linear features, all features, and the curved ones' slopes. The last features are squares."""
        t = (rows[:, self.globals] - self.centre) / self.spread
        knots = np.array([-1.5, 0.0, 1.5] if self.drivers <= 4 else [0.0])[:, None]
        offsets = t[:, None, : self.drivers] - knots
        hinges, driving = np.sqrt(1 + offsets * offsets), t[:, None, : self.drivers]
        linear = np.column_stack([np.ones(len(t)), t])
        curved = np.concatenate([hinges, driving * driving], axis=1).reshape(len(t), -1)
        return linear, np.hstack([linear, curved]), np.concatenate([offsets / hinges, 2 * driving], axis=1)

    def _moments(self, linear: Matrix, features: Matrix) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        log_scale = (features @ self.log_scale).clip(-150, 150)
        scale = np.exp(log_scale)
        first, second = scale * (linear @ self.location[1]), scale * scale * (linear @ self.location[2])
        return (
            features @ self.location[0] + first + second,
            scale,
            log_scale.sum(1) + self.log_det_basis,
            first + 2 * second,
        )

    def _to_basis(self, x: Matrix) -> Matrix:
        return x[:, self.locals] if self.basis is None else x[:, self.locals] @ self.inverse_basis

    def _score_in_basis(self, score: Matrix) -> Matrix:
        return score[:, self.locals] if self.basis is None else score[:, self.locals] @ self.basis.T

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix, Pull]:
        linear, features, slopes = self._features(z)
        location, scale, log_det, location_by_log_scale = self._moments(linear, features)
        deviation, x = scale * z[:, self.locals], z.copy()
        x[:, self.locals] = location + deviation if self.basis is None else (location + deviation) @ self.basis

        def pull(score: Matrix) -> Matrix:
            local, pulled, width = self._score_in_basis(score), score.copy(), linear.shape[1]
            pulled[:, self.locals] = scaled = local * scale
            by_feature = (
                local @ self.location[0].T + (local * (deviation + location_by_log_scale) + 1) @ self.log_scale.T
            )
            by_global = (by_feature[:, :width] + scaled @ self.location[1].T + (scaled * scale) @ self.location[2].T)[
                :, 1:
            ]
            by_global[:, : self.drivers] += (by_feature[:, width:].reshape(slopes.shape) * slopes).sum(1)
            pulled[:, self.globals] += by_global / self.spread
            return pulled

        return x, log_det, pull

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix]:
        location, scale, log_det, _ = self._moments(*self._features(x)[:2])
        z = x.copy()
        z[:, self.locals] = (self._to_basis(x) - location) / scale
        return z, log_det

    @classmethod
    def fit(
        cls, x: Matrix, scores: Matrix | None, globals: Matrix, drivers: int, basis: Matrix | None = None
    ) -> "Conditional":
        """Alternates least squares for the location with Newton steps for the log scale."""
        locals = np.setdiff1d(np.arange(x.shape[1]), globals)
        inverse, log_det = (None, 0.0) if basis is None else (np.linalg.inv(basis), np.linalg.slogdet(basis)[1])
        centre, spread = x[:, globals].mean(0), x[:, globals].std(0) + 1e-300
        layer = cls(globals, locals, drivers, centre, spread, basis, inverse, log_det, np.zeros(0), ())
        linear, features, _ = layer._features(x)
        local, pushes = layer._to_basis(x), None if scores is None else layer._score_in_basis(scores)
        # Squares would make the scale explode far out. Only the drivers move it.
        moves_scale = np.ones(features.shape[1], bool)
        moves_scale[1 + drivers : linear.shape[1]] = moves_scale[len(moves_scale) - drivers :] = False
        scaling = features[:, moves_scale]
        ridge = np.r_[1e-6, np.full(drivers, 0.1), np.full(scaling.shape[1] - drivers - 1, 0.3)]
        size = np.abs(local - np.median(local, axis=0) if pushes is None else pushes)
        size = np.log(size + 1e-3 * np.median(size, axis=0) + 1e-300) + 0.635  # E log|N(0, 1)| is -0.635.
        coefficients = np.linalg.solve(
            scaling.T @ scaling + 30 * np.diag(ridge), scaling.T @ (size if pushes is None else -size)
        )
        for iteration in range(12):
            scale = np.exp((scaling @ coefficients).clip(-150, 150))
            aim = local if pushes is None else local + scale * scale * pushes
            location, fitted = _fit_location(aim, scale, linear, features)
            squared = np.square((local - fitted) / scale)
            wanted = 1.0 if pushes is None else np.square(scale * pushes)
            gradient = scaling.T @ (squared - wanted) - ridge[:, None] * coefficients * np.minimum(
                np.abs(squared - wanted).mean(0), 1
            )
            step = _solve(_gram(2 * (squared + wanted), scaling, scaling), gradient, ridge)
            if np.square(scaling @ step).mean() < 1e-4 or iteration == 11:
                break
            coefficients = coefficients + step
        log_scale = np.zeros((features.shape[1], len(locals)))
        log_scale[moves_scale] = coefficients
        return replace(layer, log_scale=log_scale, location=location)


def _fit_location(aim: Matrix, scale: Matrix, linear: Matrix, features: Matrix) -> tuple[tuple[Matrix, ...], Matrix]:
    """Least squares in units of the scale. Returns the three blocks of coefficients, and the fitted values."""
    typical, offset = np.exp(np.log(scale).mean(0)), aim.mean(0)
    relative, aim = scale / typical, (aim - offset) / scale
    blocks = [(1 / relative, features), (np.ones_like(relative), linear), (relative, linear)]
    gram = np.block([[_gram(a * b, left, right) for b, right in blocks] for a, left in blocks])
    moments = np.vstack([block.T @ (factor * aim) for factor, block in blocks])
    ridge = np.full(len(moments), 0.05)
    ridge[: linear.shape[1]] = 1e-6
    plain, first, second = np.split(_solve(gram, moments, ridge), np.cumsum([features.shape[1], linear.shape[1]]))
    plain, second = plain * typical, second / typical
    plain[0] += offset
    return (plain, first, second), features @ plain + scale * (linear @ first + scale * (linear @ second))
