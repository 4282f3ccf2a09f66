"""Cuts draws into separate modes, or covers them with overlapping normals."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.special import softmax

from bfbridge.estimators.layers import Affine, Matrix, matrix_power

MAX_CLUSTERS = 160
_NEIGHBOURS = 12
_MAX_NORMALS = 48
_EM_STEPS = 25


def _views(x: Matrix, score: Matrix) -> Matrix:
    """The draws along the few directions in which the draws are most spread, given their scores."""
    frame = Affine.fit(x, score, slice(None) if len(x) > 8 * x.shape[1] and x.shape[1] <= 64 else None)
    z = frame.inverse(x)[0]
    z = z - z.mean(0)
    directions = z[np.argsort(np.square(z).sum(1))[:: -max(len(z) // 16, 1)][:4]].T
    for _ in range(4):
        directions = np.linalg.qr(z.T @ (z @ directions))[0]
    if x.shape[1] <= 16:  # Modes on a grid can hide in every principal direction.
        directions = np.hstack([directions, np.eye(x.shape[1])])
    return z @ directions


def _has_valley(log_density: Callable[[Matrix], Matrix], one: Matrix, other: Matrix) -> bool:
    """Whether the density dips between the two sides' facing draws, in nearly every pairing."""
    count = min(len(one), len(other), 5)
    shares = np.array([0, 1, 0.25, 0.5, 0.75])[:, None, None]
    along = log_density((one[:count] * shares + other[:count] * (1 - shares)).reshape(5 * count, -1)).reshape(5, count)
    return bool(np.mean(along[2:].min(0) < along[:2].min(0) - 1) > 0.7)


def _cut(x: Matrix, score: Matrix, log_density: Callable[[Matrix], Matrix]) -> Matrix | None:
    """Which draws go to one side, or None to leave them together."""
    count, dim = x.shape
    if count < 12:
        return None
    along = _views(x, score)
    order = np.argsort(along, axis=0)
    ordered, index = np.take_along_axis(along, order, 0), np.arange(count - 1)
    gaps, side = np.diff(ordered, axis=0), np.minimum(index + 1, count - 1 - index)[:, None]
    before, after = np.maximum(index - _NEIGHBOURS, 0), np.minimum(index + 1 + _NEIGHBOURS, count - 1)
    crowd = np.maximum(ordered[:-1] - ordered[before], ordered[after] - ordered[1:])
    # Copies left by resampling are no sign of a mode.
    distinct = np.cumsum(gaps > 0, axis=0)
    enough = np.minimum(distinct, distinct[-1] - distinct + 1) >= min(4 + dim, 16)
    worth = np.where((gaps > 1.2 * crowd) & enough, gaps * side, 0)
    for flat in np.argsort(-worth, axis=None)[: min(np.count_nonzero(worth), 3)]:
        row, direction = np.unravel_index(flat, worth.shape)
        if _has_valley(log_density, x[order[row::-1, direction]], x[order[row + 1 :, direction]]):
            return along[:, direction] <= ordered[row, direction]
    return None


def partition(x: Matrix, score: Matrix, log_density: Callable[[Matrix], Matrix]) -> list[Matrix]:
    """Row indices for each cluster."""
    done, waiting = [], [np.arange(len(x))]  # type: ignore[var-annotated]
    while waiting:
        rows = waiting.pop(0)
        side = _cut(x[rows], score[rows], log_density) if len(done) + len(waiting) + 1 < MAX_CLUSTERS else None
        if side is None:
            done.append(rows)
        else:
            waiting += [rows[side], rows[~side]]
    return done


def overlapping_normals(x: Matrix, log_weight: Matrix, rng: np.random.Generator) -> tuple[list[Affine], Matrix]:
    """A normal mixture fitted by EM, for ridges and for modes that bridges join, with each normal's mass."""
    from scipy.cluster.vq import kmeans2  # Slow to import, and seldom needed.

    count, dim = x.shape
    centre, scale = x.mean(0), x.std(0) + 1e-300
    points = (x - centre) / scale
    size = int(np.clip(count // (24 + 8 * dim), 2, _MAX_NORMALS))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An empty cluster is dropped below.
        owner = np.eye(size)[kmeans2(points, points[rng.choice(count, size, replace=False)], 6, "matrix")[1]]
    # A normal's log density is linear in these, which makes each half of a step one matrix product.
    features = np.column_stack([(points[:, :, None] * points[:, None]).reshape(count, -1), points, np.ones(count)])
    for _ in range(_EM_STEPS):
        owner = owner[:, owner.sum(0) > dim + 4]
        sums = owner.T @ features
        members, means = sums[:, -1], sums[:, -1 - dim : -1] / sums[:, -1:]
        covariances = (
            sums[:, : dim * dim].reshape(-1, dim, dim) / members[:, None, None] - means[:, :, None] * means[:, None]
        )
        covariances += np.eye(dim) * (covariances * (0.3 * dim / members)[:, None, None] + 1e-8)
        precisions = np.linalg.inv(covariances)
        pulls = np.einsum("kij,kj->ki", precisions, means)
        levels = np.log(members) - (np.linalg.slogdet(covariances)[1] + (pulls * means).sum(1)) / 2
        owner = softmax(features @ np.column_stack([-precisions.reshape(-1, dim * dim) / 2, pulls, levels]).T, axis=1)
    normals = []
    for mean, covariance, total in zip(means, covariances, members, strict=True):
        # Few draws understate a spread.
        mix, unmix = matrix_power(covariance * (1 + 3 * dim / total), 0.5, -0.5)
        normals.append(
            Affine(
                centre + scale * mean, scale, np.log(scale).sum() + np.linalg.slogdet(mix)[1], slice(None), mix, unmix
            )
        )
    return normals, softmax(log_weight) @ owner
