"""Cuts a set of draws into modes, or into pieces that are each roughly normal."""

import numpy as np

from bfbridge.estimators.layers import Affine, Matrix

MAX_CLUSTERS = 160


def _views(x: Matrix, score: Matrix) -> tuple[Matrix, Matrix]:
    """Draws and scores along the few directions in which the draws are most spread, given their scores."""
    frame = Affine.fit(x, score, slice(None) if len(x) > 4 * x.shape[1] else None)
    z = frame.inverse(x)[0]
    pulled, z = frame.forward(z)[2](score), z - z.mean(0)
    directions = z[np.argsort(np.square(z).sum(1))[-4:]].T
    for _ in range(4):
        directions = np.linalg.qr(z.T @ (z @ directions))[0]
    return z @ directions, pulled @ directions


def _cut(x: Matrix, score: Matrix, gaps_only: bool) -> Matrix | None:
    """Which draws go to one side, or None to leave them together."""
    count, dim = x.shape
    if count < 8:
        return None
    along, pushes = _views(x, score)
    order = np.argsort(along, axis=0)
    ordered, energy = np.take_along_axis(along, order, 0), np.cumsum(np.take_along_axis(pushes, order, 0) ** 2, axis=0)
    left = np.arange(1, count)[:, None]
    # A score of size g means a mode of width 1 / g. A far draw in a heavy tail has a small score, so it stays.
    stiffness = np.sqrt(np.minimum(energy[:-1] / left, np.abs(energy[-1] - energy[:-1]) / (count - left)))
    gaps = np.diff(ordered, axis=0)
    side = np.minimum(left, count - left)
    worth = np.where((gaps * stiffness > 2 + 8 / side) & (side >= 3), gaps * stiffness * side, 0)
    if not worth.any():
        excess = along.var(0) * pushes.var(0) / (1 + np.sqrt(dim / count)) ** 4  # 1 for a normal
        if gaps_only or not np.any(excess > 1.5):
            return None
        worth = np.where(side >= max(16 + 2 * dim, count / 4), gaps * (excess == np.nanmax(excess)), 0)
    row, direction = np.unravel_index(worth.argmax(), worth.shape)
    return along[:, direction] <= ordered[row, direction] if worth.any() else None


def partition(x: Matrix, score: Matrix, gaps_only: bool) -> list[Matrix]:
    """Row indices for each cluster."""
    done, waiting = [], [np.arange(len(x))]
    while waiting:
        rows = waiting.pop(0)
        side = _cut(x[rows], score[rows], gaps_only) if len(done) + len(waiting) + 1 < MAX_CLUSTERS else None
        if side is None:
            done.append(rows)
        else:
            waiting += [rows[side], rows[~side]]
    return done
