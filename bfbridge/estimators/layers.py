"""Invertible maps that carry a standard normal toward a posterior, each fitted to draws and their scores.

A score is the gradient of the log density. Fits that use scores have no noise when the map can match the
posterior exactly, so they need far fewer draws. Passing no scores fits by maximum likelihood, which also holds
where the density has steps or walls. All of this is NumPy, so that only the model is ever compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

Matrix = np.ndarray
Pull = Callable[[Matrix], Matrix]  # from the score at the output to the score at the input
Evaluate = Callable[[Matrix], tuple[Matrix, Matrix]]  # the log joint density and its score


class Layer(Protocol):
    def forward(self, z: Matrix) -> tuple[Matrix, Matrix | float, Pull]:
        """The output, the log determinant of its Jacobian, and the pull-back of scores."""

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix | float]:
        """The input, and the same log determinant."""


def _tamed(rows: Matrix) -> Matrix:
    """Centred rows, with outliers shrunk along their own direction so that linear relations survive."""
    rows, sample = np.nan_to_num(rows).clip(-1e100, 1e100), slice(None, None, -(-len(rows) // 96))
    centred = rows - np.median(rows[sample], axis=0)
    typical = np.median(np.abs(centred[sample]), axis=0) + 1e-3 * np.abs(centred).mean(0) + 1e-300
    centred *= np.minimum(1, 10 / (np.abs(centred / typical).max(1, keepdims=True) + 1e-300))
    return centred - centred.mean(0)


def matrix_power(symmetric: Matrix, *powers: float) -> list[Matrix]:
    values, vectors = np.linalg.eigh(np.nan_to_num(symmetric).clip(-1e150, 1e150))
    values = np.maximum(np.abs(values), 1e-14 * np.abs(values).max() + 1e-300)
    return [vectors * values**power @ vectors.T for power in powers]


@dataclass(frozen=True)
class Affine:
    """x = shift + scale * z, after mixing the chosen columns of z."""

    shift: Matrix
    scale: Matrix
    log_det: float
    columns: Matrix | slice | None = None
    mix: Matrix | None = None  # symmetric, so that each output stays close to its own input
    unmix: Matrix | None = None

    @classmethod
    def fit(cls, x: Matrix, scores: Matrix | None, columns: Matrix | slice | None = slice(None)) -> "Affine":
        """With scores, the covariance S solves S Cov(score) S = Cov(x), which is exact for a normal."""
        centred = _tamed(x)
        scale = np.sqrt(np.square(centred).mean(0))
        scale = np.where(scale > 1e-13 * np.abs(x[0]), scale, 1e-3 + 1e-3 * np.abs(x[0]))
        if scores is not None:
            pushes = _tamed(scores)
            strength = np.sqrt(np.square(pushes).mean(0))
            # A score too weak for the spread belongs to a flat density between walls.
            scale = np.sqrt(scale / np.maximum(strength, 0.3 / scale))
        layer = cls(np.median(x, axis=0), scale, float(np.log(scale).sum()))
        if columns is not None and (part := (centred / scale)[:, columns]).shape[1] > 1:
            ridge = np.eye(part.shape[1]) * (1e-9 if len(x) > 2 * part.shape[1] else 0.05)
            covariance = part.T @ part / len(x) + ridge
            if scores is not None:
                push = (pushes * scale)[:, columns]
                root, inverse_root = matrix_power(
                    push.T @ push / len(x) + ridge + np.diag(np.maximum(0.1 - np.square(push).mean(0), 0)), 0.5, -0.5
                )
                covariance = inverse_root @ matrix_power(root @ covariance @ root, 0.5)[0] @ inverse_root
            mix, unmix = matrix_power(covariance, 0.5, -0.5)
            layer = replace(
                layer, columns=columns, mix=mix, unmix=unmix, log_det=layer.log_det + np.linalg.slogdet(mix)[1]
            )
        if scores is None:
            return layer
        # Each draw and its score point at the mean. Where they disagree widely, the draws alone are better.
        z = layer.inverse(x)[0]
        pointed = z + layer.forward(z)[2](scores)
        centre = np.where(pointed.std(0) < 1, np.median(pointed, axis=0), 0.0)
        return replace(layer, shift=layer.forward(centre[None])[0][0])

    def _mixed(self, rows: Matrix, matrix: Matrix | None) -> Matrix:
        if matrix is None:
            return rows
        if isinstance(self.columns, slice):
            return rows @ matrix
        rows = rows.copy()
        rows[:, self.columns] = rows[:, self.columns] @ matrix
        return rows

    def forward(self, z: Matrix) -> tuple[Matrix, float, Pull]:
        return (
            self.shift + self.scale * self._mixed(z, self.mix),
            self.log_det,
            lambda score: self._mixed(score * self.scale, self.mix),
        )

    def inverse(self, x: Matrix) -> tuple[Matrix, float]:
        return self._mixed((x - self.shift) / self.scale, self.unmix), self.log_det


def _skewed(u: Matrix, skew: Matrix) -> tuple[Matrix, Matrix]:
    """u + skew * u**2 on the long side and its mirror image on the short one, with the slope. -skew inverts it."""
    bend = skew * u
    long, short = np.maximum(bend, 0), np.sqrt(1 - 4 * np.minimum(bend, 0))
    return u * (1 + long) * 2 / (1 + short), (1 + 2 * long) / short


_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(12)
_LIGHTEST_TAIL = 1e-6
_MARGINAL_ELEMENTS = 150_000


@dataclass(frozen=True)
class Marginal:
    """Gives each coordinate its own location, scale, skew and two tails. A tail of h is like Student's t at 1 / h."""

    shift: Matrix
    scale: Matrix
    skew: Matrix
    left: Matrix
    right: Matrix

    def _shape(self, z: Matrix) -> tuple[Matrix, Matrix, Matrix, Matrix, Matrix]:
        tail = np.where(z < 0, self.left, self.right)
        power = np.minimum(tail * z * z, 600.0) + 1e-100
        grown = np.expm1(power)
        stretch = np.sqrt(grown / power)
        shaped, skew_slope = _skewed(z * stretch, self.skew)
        return shaped, skew_slope, (grown + 1) / stretch, power, z * stretch

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix, Pull]:
        shaped, skew_slope, tail_slope, power, stretched = self._shape(z)
        slope = skew_slope * tail_slope

        def pull(score: Matrix) -> Matrix:
            skew_bend = 2 * self.skew * np.where(skew_slope > 1, 1 / skew_slope, skew_slope * skew_slope)
            tail_bend = (2 * power + 1) / (z + 1e-100) - tail_slope / (stretched + 1e-100)
            return score * self.scale * slope + skew_bend * tail_slope + tail_bend

        return self.shift + self.scale * shaped, np.log(slope).sum(1) + np.log(self.scale).sum(), pull

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix]:
        stretched, inverse_slope = _skewed((x - self.shift) / self.scale, -self.skew)
        grown = np.where(stretched < 0, self.left, self.right) * stretched * stretched + 1e-100
        shrink = np.sqrt(np.log1p(grown) / grown)
        return stretched * shrink, np.log((grown + 1) * shrink / inverse_slope).sum(1) + np.log(self.scale).sum()

    def _directions(self, z: Matrix) -> Matrix:
        """How z would have to move to mimic a small change in each parameter."""
        shaped, skew_slope, tail_slope, power, stretched = self._shape(z)
        inverse_slope = 1 / (skew_slope * tail_slope)
        bend = np.where(skew_slope > 1, stretched * stretched, shaped * shaped * skew_slope)
        tails = z * z * z / (4 + 1.6 * power)
        return np.stack(
            [inverse_slope, shaped * inverse_slope, bend * inverse_slope, np.minimum(tails, 0), np.maximum(tails, 0)]
        )

    def _likelihood_scores(self, z: Matrix) -> Matrix:
        directions = self._directions(z)
        return z * directions - (self._directions(z + 1e-5) - directions) * 1e5

    def _likelihood_equations(self, z: Matrix) -> tuple[Matrix, Matrix]:
        on_nodes = self._likelihood_scores(np.repeat(_NODES[:, None], z.shape[1], axis=1))
        fisher = np.einsum("pnd,qnd->dpq", on_nodes * _NODE_WEIGHTS[:, None] / _NODE_WEIGHTS.sum(), on_nodes)
        return fisher, self._likelihood_scores(z).mean(1).T

    def _improved(self, x: Matrix, scores: Matrix | None, exact: bool) -> tuple["Marginal", float]:
        """One Gauss-Newton step, and the gain that it predicts."""
        z = self.inverse(x)[0]
        residual = (np.full(z.shape, np.inf) if scores is None else z + self.forward(z)[2](scores)).T
        # Where the score is nearly the normal's, regress what is left on how each parameter would change it.
        z, t = z.clip(-8, 8), z.T.clip(-8, 8)
        tails = t * (t * t - 1.5)
        effects = np.stack([np.ones_like(t), 2 * t, 3 * t * t - 2, tails * (t < 0), tails * (t > 0)], axis=1)
        fisher, gradient = effects @ effects.swapaxes(1, 2) / len(z), (effects @ residual[..., None])[..., 0] / len(z)
        if (noisy := ~(np.square(residual).mean(1) < 0.5) | (self.left + self.right > 0.4)).any() and not exact:
            subset = Marginal(*(part[noisy] for part in vars(self).values()))
            fisher[noisy], gradient[noisy] = subset._likelihood_equations(z[:, noisy])
        fisher += 3 / len(z) * np.diag([0.01, 0.01, 1, 3, 3])
        step = np.linalg.solve(fisher, gradient[..., None])[..., 0]
        tails = np.stack([self.left, self.right], 1)
        fisher[:, [3, 4], [3, 4]] += 1e9 * (tails + step[:, 3:] < 0) * (tails < 0.01)
        step = np.nan_to_num(np.linalg.solve(fisher, gradient[..., None])[..., 0])
        step /= np.maximum(1, np.abs(step / [0.7, 0.5, 0.15, 0.3, 0.3]).max(1, keepdims=True))
        left, right = (tails + step[:, 3:]).clip(_LIGHTEST_TAIL, 3.0).T
        moved = Marginal(
            self.shift + self.scale * step[:, 0],
            self.scale * np.exp(step[:, 1]),
            (self.skew + step[:, 2]).clip(-1, 1),
            left,
            right,
        )
        return moved, float(np.abs((step * gradient).sum(1)).sum() / 2)

    @classmethod
    def fit(cls, x: Matrix, scores: Matrix | None, exact: bool = False) -> "Marginal":
        """`exact` says to go by the scores even where they are far from a normal's."""
        rows = slice(None, None, 1 if scores is None else max(min(x.size // _MARGINAL_ELEMENTS, len(x) // 300), 1))
        x, scores = x[rows], None if scores is None else scores[rows]
        lowest, low, middle, high, highest = np.quantile(x, [0.025, 0.25, 0.5, 0.75, 0.975], axis=0)
        scale = np.maximum((high - low) / 1.349, 1e-9 * (highest - lowest) + 1e-300)
        reach = np.minimum(middle - lowest, highest - middle) / (1.96 * scale)
        tail = (np.log(np.maximum(reach / 1.2, 1)) * 0.7).clip(_LIGHTEST_TAIL, 2.0)
        layer = cls(middle, scale, np.zeros(len(scale)), tail, tail)
        for _ in range(10):
            layer, gain = layer._improved(x, scores, exact)
            if gain < 0.002 + 0.0005 * len(scale):
                break
        return layer

    @classmethod
    def tails(cls, heaviness: Matrix) -> "Marginal":
        return cls(0 * heaviness, np.ones(len(heaviness)), 0 * heaviness, heaviness, heaviness)

    def guarded(self, least: Matrix) -> "Marginal":
        """With tails at least this heavy, which bounds the importance weights."""
        return replace(self, left=self.left + least, right=self.right + least)


@dataclass(frozen=True)
class Transport:
    """Layers in the order that they were fitted: from the posterior's side to the normal's."""

    layers: tuple[Layer, ...]

    def forward(self, z: Matrix) -> tuple[Matrix, Matrix, Pull]:
        total, pulls = np.zeros(len(z)), []
        for layer in reversed(self.layers):
            z, log_det, pull = layer.forward(z)
            total += log_det
            pulls.append(pull)

        def pull_all(score: Matrix) -> Matrix:
            for pull in reversed(pulls):
                score = pull(score)
            return score

        return z, total, pull_all

    def inverse(self, x: Matrix) -> tuple[Matrix, Matrix]:
        total = np.zeros(len(x))
        for layer in self.layers:
            x, log_det = layer.inverse(x)
            total += log_det
        return x, total


def log_normal(z: Matrix) -> Matrix:
    return -0.5 * (np.einsum("nd,nd->n", z, z) + z.shape[1] * np.log(2 * np.pi))
