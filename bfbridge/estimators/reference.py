"""The reference, a normalised density close to the posterior, and the draws that it is fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bfbridge.estimators.estimate import log_sum
from bfbridge.estimators.laplace import Laplace
from bfbridge.estimators.layers import Affine, Layer, Matrix, Pull, Transport, log_normal


class Pool(NamedTuple):
    """Posterior draws. Rare modes are over-represented, and `log_weight` undoes that."""

    x: Matrix
    score: Matrix
    log_density: Matrix
    log_weight: Matrix
    held_out: Matrix

    def rows(self, index: Matrix) -> "Pool":
        return Pool(*(column[index] for column in self))

    def held(self, most: int) -> "Pool":
        """Up to this many of the held-out draws, evenly spread."""
        rows = np.flatnonzero(self.held_out)
        return self.rows(rows[:: -(-len(rows) // most)])

    @classmethod
    def of(cls, x: Matrix, score: Matrix, log_density: Matrix, log_weight: Matrix | float = 0.0) -> "Pool":
        # Resampling leaves relatives side by side, so rows are held out in runs.
        return cls(x, score, log_density, np.zeros(len(x)) + log_weight, np.arange(len(x)) // 8 % 4 == 1)

    @classmethod
    def join(cls, pools: Sequence["Pool"]) -> "Pool":
        return cls(*map(np.concatenate, zip(*pools, strict=True)))


@dataclass(frozen=True)
class Reference:
    """A mixture of transported normals."""

    components: tuple[Transport, ...]
    log_shares: Matrix

    @cached_property
    def _layers(self) -> list[Layer]:
        return [layer for component in self.components for layer in component.layers]

    @cached_property
    def gradients(self) -> int:
        """How many of the model's gradients one draw takes."""
        return sum(len(layer.locals) + 4 for layer in self._layers if isinstance(layer, Laplace))

    @cached_property
    def seconds(self) -> float:
        """The rough cost of one coordinate of one draw, apart from those gradients."""
        matrices = [getattr(layer, name, None) for layer in self._layers for name in ("mix", "basis")]
        dense = sum(len(matrix) for matrix in matrices if matrix is not None)
        return 1e-9 * (
            sum(5 if isinstance(layer, Affine) else 50 for layer in self._layers)
            + 0.1 * dense
            + 20 * (1 + self.gradients)
        )

    @property
    def moves_well(self) -> bool:
        """Whether annealing pays. It does not if moves are blind, or each one is held to one small piece."""
        return not self.gradients and len(self.components) <= 8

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
