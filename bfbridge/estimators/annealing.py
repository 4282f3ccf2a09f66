"""Anneals from a reference to the posterior: once adaptively, to tune, and then in independent replicates."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.stats import qmc

from bfbridge.estimators.estimate import REPLICATES, effective_size, log_sum, resample
from bfbridge.estimators.layers import Matrix
from bfbridge.estimators.paths import FromReference, Particles, adapted, leapfrog_steps, move, next_beta
from bfbridge.estimators.reference import Pool

_MAX_PILOT_STAGES = 200
_MOST_STEPS = 10
_CHUNK_ELEMENTS = 2**16
_MAX_SOBOL = 400


@dataclass(frozen=True)
class Pilot:
    pool: Pool
    log_evidence: float
    efficiency: float  # the effective share of the reference's own draws
    betas: Matrix
    steps: Matrix


def pilot(path: FromReference, count: int, moves: int, rng: np.random.Generator) -> Pilot | None:
    """Adaptive SMC from the reference, then `moves` moves whose draws make a new pool. None if no draw is possible."""
    reference, many = path.frame, len(path.frame.components) > 8
    particles = path.at(
        rng.standard_normal((count, path.target.dim)), reference.pick((np.arange(count) + rng.random()) / count), 0.0
    )
    if not np.isfinite(particles.log_ratio).any():
        return None
    efficiency = effective_size(particles.log_ratio) / count
    log_weight, betas, steps, step = np.full(count, -np.log(count)), [0.0], [1.0], 1.0
    while betas[-1] < 1:
        hurried = path.budget.out_of_time(0.7) or len(betas) > _MAX_PILOT_STAGES
        beta = 1.0 if hurried else next_beta(_within_components(particles, particles.log_ratio), betas[-1])
        log_weight = log_weight + (beta - betas[-1]) * particles.log_ratio
        particles, log_weight = _resample_keeping_modes(particles, log_weight, rng)
        history: list[Particles] = []
        for _ in range(moves + (0 if reference.gradients or many else 5)):
            particles, acceptance = move(path, particles, beta, step, rng, _MOST_STEPS)
            # One step serves all the components, and the roughest must not hold back the rest.
            step = max(adapted(step, acceptance), 0.25 * many)
            history += [particles] * (acceptance > 0.35 or many)
            if len(history) == (moves if beta == 1 else 1) or hurried:
                break
        betas.append(beta)
        steps.append(step)
    pool = Pool.join([each.pool(log_weight) for each in history or [particles]])
    return Pilot(pool, float(log_sum(log_weight)), efficiency, np.array(betas), np.array(steps))


def _within_components(particles: Particles, values: Matrix) -> Matrix:
    """Less each component's median, since wrong shares of the modes need no tempering."""
    centred = values.copy()
    for index in np.unique(particles.component):
        if (rows := (particles.component == index) & np.isfinite(values)).any():
            centred[rows] -= np.median(values[rows])
    return centred


def _resample_keeping_modes(
    particles: Particles, log_weight: Matrix, rng: np.random.Generator
) -> tuple[Particles, Matrix]:
    """Light components keep more particles than their mass would give them, unless it is negligible."""
    total = log_sum(log_weight)
    masses = np.log(np.bincount(particles.component, np.exp(log_weight - total)))
    boost = np.where(masses > -14, -0.85 * masses, 0.0)[particles.component]
    rows = resample(log_weight + boost, rng)
    return particles.rows(rows), log_sum(log_weight + boost) - boost[rows] - np.log(len(rows))


@dataclass(frozen=True)
class Schedule:
    """Inverse temperatures from 0 to 1, with a step size for each. With none between, it is importance sampling."""

    betas: Matrix
    steps: Matrix

    @classmethod
    def of(cls, tuned: Pilot, temperatures: int) -> "Schedule":
        places = np.linspace(0, len(tuned.betas) - 1, temperatures + 2)
        knots = np.arange(len(tuned.betas))
        return cls(np.interp(places, knots, tuned.betas), np.interp(places, knots[1:], tuned.steps[1:]))

    @property
    def evaluations(self) -> float:
        return 0.6 + sum(leapfrog_steps(step, _MOST_STEPS) for step in self.steps[1:-1])

    def run(
        self, path: FromReference, z: Matrix, component: Matrix, rng: np.random.Generator, backward: bool = False
    ) -> Matrix:
        """The log weight of each particle's trip. Backward trips start at posterior draws."""
        if len(self.betas) == 2:
            return path.log_weights(z, component)
        return self.travel(path, z, component, rng, backward)[0]

    def travel(
        self, path: FromReference, z: Matrix, component: Matrix, rng: np.random.Generator, backward: bool = False
    ) -> tuple[Matrix, Matrix]:
        """Each trip's log weight, and the position at which it ends."""
        betas, steps = (self.betas[::-1], self.steps[::-1]) if backward else (self.betas, self.steps)
        particles = path.at(z, component, betas[0])
        log_weight = np.zeros(len(z))
        for earlier, beta, step in zip(betas[:-1], betas[1:], steps[1:], strict=True):
            log_weight += abs(beta - earlier) * particles.log_ratio
            if 0 < beta < 1 and not path.budget.out_of_time():  # Leaving out moves keeps the weights valid.
                particles = move(path, particles, beta, step, rng, _MOST_STEPS)[0]
        return log_weight, particles.x


class Replicates:
    """Independent streams of weighted trips from the reference, each starting from its own scrambled Sobol points."""

    def __init__(self, path: FromReference, schedule: Schedule, rng: np.random.Generator) -> None:
        self.path, self.schedule, self._rng = path, schedule, rng
        width = path.target.dim + 1 if path.target.dim <= _MAX_SOBOL and len(schedule.betas) == 2 else 1
        self._streams = [qmc.Sobol(width, rng=child) for child in rng.spawn(REPLICATES)]
        self.log_weights = np.empty((REPLICATES, 0))
        self._heavy: list[tuple[float, Matrix, Matrix]] = []

    def seconds(self, each: int) -> float:
        return REPLICATES * each * self.schedule.evaluations * self.path.seconds

    def _starts(self, streams: slice, length: int, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
        uniforms = np.vstack([stream.random(length) for stream in self._streams[streams]]) + 2.0**-31
        shape = (len(uniforms), self.path.target.dim)
        z = special.ndtri(uniforms[:, 1:]) if uniforms.shape[1] > 1 else rng.standard_normal(shape)
        return z, self.path.frame.pick(uniforms[:, 0])

    def weighted_draws(self, rng: np.random.Generator, each: int) -> tuple[Matrix, Matrix]:
        """The log weights and end points of `each` trips from fresh streams, one stream after another."""
        starts = Replicates(self.path, self.schedule, rng)._starts(slice(None), each, rng)
        return self.schedule.travel(self.path, *starts, rng)

    def heaviest_starts(self) -> Matrix:
        _, z, component = zip(*sorted(self._heavy, key=lambda trip: -trip[0])[:16], strict=True)
        return self.path.frame.forward(np.array(z), np.array(component))[0]

    def extend(self, each: int) -> None:
        """Add `each` trips, a power of two, to every stream."""
        dim = self.path.target.dim
        rows = min(2 ** int(np.log2(max(_CHUNK_ELEMENTS / dim, 32))), max(REPLICATES * each // 2, 1), 4096)
        together, length = max(rows // each, 1), min(rows, each)

        def run(job: tuple[int, np.random.Generator]) -> Matrix:
            first, rng = job
            parts: list[Matrix] = []
            while len(parts) * length < each and not (parts and self.path.budget.out_of_time()):
                z, component = self._starts(slice(first, first + together), length, rng)
                parts.append(self.schedule.run(self.path, z, component, rng).reshape(together, length))
                top = parts[-1].argmax()
                self._heavy.append((parts[-1].max(), z[top].copy(), component[top]))
            return np.hstack(parts)

        starts = range(0, REPLICATES, together)
        results = self.path.budget.map(run, zip(starts, self._rng.spawn(len(starts)), strict=True), self.seconds(each))
        done = min(result.shape[1] for result in results)
        self.log_weights = np.hstack([self.log_weights, np.vstack([result[:, :done] for result in results])])
