"""Cuts a set of draws into modes, or into pieces that are each roughly normal."""

from collections.abc import Callable

import numpy as np

from bfbridge.estimators.layers import Affine, Matrix

MAX_CLUSTERS = 160
_NEIGHBOURS = 12


def _views(x: Matrix, score: Matrix) -> tuple[Matrix, Matrix]:
    """Draws and scores along the few directions in which the draws are most spread, given their scores."""
    frame = Affine.fit(x, score, slice(None) if len(x) > 8 * x.shape[1] and x.shape[1] <= 64 else None)
    z = frame.inverse(x)[0]
    pulled, z = frame.forward(z)[2](score), z - z.mean(0)
    directions = z[np.argsort(np.square(z).sum(1))[:: -max(len(z) // 16, 1)][:4]].T
    for _ in range(4):
        directions = np.linalg.qr(z.T @ (z @ directions))[0]
    if x.shape[1] <= 16:  # Modes on a grid can hide in every principal direction.
        directions = np.hstack([directions, np.eye(x.shape[1])])
    return z @ directions, pulled @ directions


def _has_valley(log_density: Callable[[Matrix], Matrix], one: Matrix, other: Matrix) -> bool:
    """Whether the density dips between the two sides' facing draws, in nearly every pairing."""
    count = min(len(one), len(other), 5)
    shares = np.array([0, 1, 0.25, 0.5, 0.75])[:, None, None]
    along = log_density((one[:count] * shares + other[:count] * (1 - shares)).reshape(5 * count, -1)).reshape(5, count)
    return bool(np.mean(along[2:].min(0) < along[:2].min(0) - 1) > 0.7)


def _cut(x: Matrix, score: Matrix, log_density: Callable[[Matrix], Matrix], gaps_only: bool) -> Matrix | None:
    """Which draws go to one side, or None to leave them together."""
    count, dim = x.shape
    if count < 12:
        return None
    along, pushes = _views(x, score)
    order = np.argsort(along, axis=0)
    ordered, index = np.take_along_axis(along, order, 0), np.arange(count - 1)
    gaps, side = np.diff(ordered, axis=0), np.minimum(index + 1, count - 1 - index)[:, None]
    before, after = np.maximum(index - _NEIGHBOURS, 0), np.minimum(index + 1 + _NEIGHBOURS, count - 1)
    crowd = np.maximum(ordered[:-1] - ordered[before], ordered[after] - ordered[1:])
    worth = np.where((gaps > 1.2 * crowd) & (side >= 4), gaps * side, 0)
    for flat in np.argsort(-worth, axis=None)[: min(np.count_nonzero(worth), 3)]:
        row, direction = np.unravel_index(flat, worth.shape)
        if _has_valley(log_density, x[order[row::-1, direction]], x[order[row + 1 :, direction]]):
            return along[:, direction] <= ordered[row, direction]
    excess = np.nan_to_num(along.var(0) * pushes.var(0) / (1 + np.sqrt(dim / count)) ** 4)  # 1 for a normal
    direction = excess.argmax()
    worth = np.where(side[:, 0] >= max(32 + 4 * dim, count / 4), gaps[:, direction], 0)
    if gaps_only or excess[direction] < 1.5 or not worth.any():
        return None
    return along[:, direction] <= ordered[worth.argmax(), direction]


def partition(x: Matrix, score: Matrix, log_density: Callable[[Matrix], Matrix], gaps_only: bool) -> list[Matrix]:
    """Row indices for each cluster."""
    done, waiting = [], [np.arange(len(x))]  # type: ignore[var-annotated]
    while waiting:
        rows = waiting.pop(0)
        side = (
            _cut(x[rows], score[rows], log_density, gaps_only) if len(done) + len(waiting) + 1 < MAX_CLUSTERS else None
        )
        if side is None:
            done.append(rows)
        else:
            waiting += [rows[side], rows[~side]]
    return done
