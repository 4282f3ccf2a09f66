"""Looks for modes that the reference lacks.

Tempering loses a narrow mode while it is hot and light. Climbing from the prior finds modes by the size of their
basins instead.
"""

import numpy as np

from bfbridge.estimators.estimate import log_mean, log_sum
from bfbridge.estimators.laplace import curvatures
from bfbridge.estimators.layers import Affine, Evaluate, Matrix
from bfbridge.estimators.reference import Pool, Reference
from bfbridge.estimators.structure import MAX_DENSE, natural_unit

_NEGLIGIBLE = 9.0  # nats below the evidence


def climb(evaluate: Evaluate, x: Matrix, pool: Pool, steps: int) -> Matrix:
    """Gradient ascent of every point, with Barzilai-Borwein steps, preconditioned by the pool's scores."""
    dense = 4 * x.shape[1] < len(pool.x)
    frame = Affine.fit(pool.score, None, slice(None) if dense else None)
    height, score = evaluate(x)

    def direction(score: Matrix) -> Matrix:
        whitened = frame.inverse(score + frame.shift)[0]
        return (whitened if frame.unmix is None else whitened @ frame.unmix) / frame.scale

    uphill = direction(score)
    rate = np.minimum(1, 1 / np.sqrt((uphill * score).sum(1) + 1e-300))
    stalled = 0
    for _ in range(steps):
        step = rate[:, None] * uphill
        new_height, new_score = evaluate(x + step)
        better = new_height > height
        stalled = 0 if (new_height > height + 0.01).any() else stalled + 1
        slope, bend = (step * score).sum(1), (step * (score - new_score)).sum(1)
        rate *= np.where(better, np.where(bend > 0, slope / bend, 8).clip(0.1, 8), 0.2)
        x, score = np.where(better[:, None], x + step, x), np.where(better[:, None], new_score, score)
        height, uphill = np.where(better, new_height, height), direction(score)
        if stalled > 8:
            break
    return x


def new_modes(
    evaluate: Evaluate, points: Matrix, reference: Reference, pool: Pool, log_evidence: float, rng: np.random.Generator
) -> list[Pool]:
    """Draws around each of the points that the reference misses and whose Laplace approximation has mass."""
    dim = points.shape[1]
    height = evaluate(points)[0]
    usual = pool.held(128)
    log_weights = usual.log_density - reference.log_density(usual.x)
    # A loose reference takes many more draws, which reach further by themselves.
    misfit = np.var(log_weights)
    bar = max(np.quantile(log_weights, 0.97) + 2, log_evidence + (4 if misfit < 0.5 else 6.5))
    missed = (height > np.quantile(pool.log_density, 0.05) - 30 - 3 * dim) & (
        height - reference.log_density(points) > bar
    )
    waiting = [row for row in np.argsort(-height) if missed[row]]
    unit = natural_unit(pool.x, pool.score)
    found: list[Pool] = []
    failures = 0
    while waiting and dim <= MAX_DENSE and len(found) < 64 and failures < max(2, 200 // dim):
        row = waiting.pop(0)
        values, vectors = np.linalg.eigh(curvatures(evaluate, points[[row]], unit, np.arange(dim))[0])
        widths = 1 / np.sqrt(np.abs(values) + 1e-13)
        distances = np.square((points[waiting] - points[row]) / unit @ vectors / widths).sum(1)
        waiting = [other for other, distance in zip(waiting, distances, strict=True) if distance > 9 + 3 * dim]
        z = rng.standard_normal((32 + 4 * min(dim, 50), dim))
        x = points[row] + (z * widths) @ vectors.T * unit
        density, scores = evaluate(x)
        # The Laplace mass, corrected by the density that draws from that normal really meet.
        log_masses = density + np.square(z).sum(1) / 2 + np.log(widths * unit).sum() + dim / 2 * np.log(2 * np.pi)
        log_masses = np.maximum(log_masses, -1e300)
        keep = np.isfinite(density) & (log_masses >= np.median(log_masses) - 10 - np.sqrt(dim))
        # Only the part that the reference would not reach counts. No single draw may decide its size.
        unreached = density - reference.log_density(x) > bar - 1
        log_mass = log_mean(np.where(unreached, np.minimum(log_masses, np.quantile(log_masses, 0.9)), -np.inf))
        if log_mass > log_evidence - _NEGLIGIBLE - np.sqrt(dim) and keep.sum() > 8:
            log_weight = min(log_mass - log_evidence, 5) - np.log(keep.sum()) + log_sum(pool.log_weight)
            found.append(Pool.of(x, scores, density, log_weight).rows(keep))
        else:
            failures += 1
    return found
