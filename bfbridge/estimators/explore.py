"""Finds the posterior by adaptive tempering from the prior."""

from dataclasses import dataclass, field

import numpy as np

from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import log_mean, resample
from bfbridge.estimators.layers import Affine, Matrix
from bfbridge.estimators.paths import WIDE, FromPrior, Particles, adapted, move, next_beta
from bfbridge.estimators.reference import Pool
from bfbridge.target import Target

_MAX_STAGES = 2000
_MAX_DENSE_FRAME = 128


@dataclass(frozen=True)
class Stage:
    beta: float
    frame: Affine
    step: float


@dataclass
class Explorer:
    """A population that tunes its own moves as it goes."""

    target: Target
    rng: np.random.Generator
    budget: Budget
    wide_start: bool = False
    step: float = 0.7
    stages: list[Stage] = field(default_factory=list)
    log_evidence: float | None = 0.0  # None once a shortcut has spoilt it

    def seeds(self, count: int) -> Matrix:
        """Draws from the prior or, if it has no sampler, from a wide density."""
        drawn = (
            self.target.sample_prior(self.rng, count) if self.target.model.separable and not self.wide_start else None
        )
        self.wide_start = drawn is None
        return WIDE.rvs((count, self.target.dim), random_state=self.rng) if drawn is None else drawn

    def _place(self, x: Matrix, beta: float, frame: Affine | None = None) -> tuple[FromPrior, Particles]:
        frame = frame or Affine(np.zeros(x.shape[1]), np.ones(x.shape[1]), 0.0)
        path = FromPrior.of(self.target, frame, self.budget, self.wide_start)
        return path, path.place(x, beta)

    def start(self, count: int) -> Particles | None:
        """Particles at which the data are possible, or None if there seem to be none."""
        found, tried = [], 0
        while sum(map(len, found)) < count / 2 and tried * self.target.seconds < 3 and tried < 200 * count:
            particles = self._place(self.seeds(tried or count), 0.0)[1]
            found.append(particles.x[np.isfinite(particles.log_joint)])
            tried += len(particles.x)
        x = np.concatenate(found)
        self.log_evidence = np.log(len(x) / tried) if self.target.exact_prior_draws else None
        if len(x) < 4:  # Likelihoods underflow far out, so look nearer the origin.
            near = self.rng.standard_normal((8 * count, self.target.dim)) * 10 ** self.rng.uniform(
                -2, 0.5, (8 * count, 1)
            )
            x, self.log_evidence = np.vstack([x, near[np.isfinite(self.target.densities(near)[1])]]), None
        if len(x) == tried == count:
            return particles
        return self._place(x[np.arange(count) % len(x)], 0.0)[1] if len(x) else None

    def mix(self, x: Matrix, beta: float, moves: int) -> list[Particles]:
        """Fit a frame to the particles at this temperature and move them, more often if the step has to shrink."""
        particles = self._place(x, beta)[1]
        dense = self.target.dim <= min(_MAX_DENSE_FRAME, 2 * len(x))
        frame = Affine.fit(x, particles.score, slice(None) if dense else None)
        path = FromPrior.of(self.target, frame, self.budget, self.wide_start)
        z = frame.inverse(x)[0]
        force = frame.forward(z)[2](particles.score) + z
        particles = particles._replace(
            z=z, force=force, log_det=particles.log_det + frame.log_det, log_start=particles.log_start + frame.log_det
        )
        history: list[Particles] = []
        for _ in range(moves + 6):
            particles, acceptance = move(path, particles, beta, self.step, self.rng)
            self.step = adapted(self.step, acceptance)
            history += [particles] * (acceptance > 0.3)
            if len(history) == moves or self.budget.out_of_time(0.5):
                break
        self.stages.append(Stage(beta, frame, self.step))
        return history or [particles]

    def temper(self, particles: Particles, least_growth: float = 1.0, moves: int = 2) -> Particles:
        """Go from beta = 0 to 1. A `least_growth` above one hurries, and gives up the estimate of the evidence."""
        beta = 0.0
        while beta < 1:
            careful = next_beta(particles.log_ratio, beta)
            hurried = self.budget.out_of_time(0.5) or len(self.stages) > _MAX_STAGES
            following = 1.0 if hurried else min(max(careful, least_growth * beta), 1.0)
            log_weights = (careful - beta) * particles.log_ratio
            if self.log_evidence is not None:
                self.log_evidence = self.log_evidence + log_mean(log_weights) if following == careful else None
            beta = following
            self.budget.stage(f"exploring, at inverse temperature {beta:.2g}")
            particles = self.mix(particles.x[resample(log_weights, self.rng)], beta, moves)[-1]
        return particles

    def settle(self, x: Matrix, size: int) -> Pool:
        """Move at the posterior until the density stops rising, and collect about `size` draws."""
        level = -np.inf
        for _ in range(30):
            history = self.mix(x, 1.0, 2)
            density = history[-1].log_joint
            # Stragglers are stuck where the posterior has no mass. If a real mode is lost, the scouts find it again.
            keep = np.flatnonzero(density > np.quantile(density, 0.75) - 15 - 6 * np.sqrt(x.shape[1]))
            risen, level = np.median(density) - level, np.median(density)
            x = history[-1].x[keep[np.arange(len(x)) % len(keep)] if len(keep) < 0.9 * len(x) else slice(None)]
            if risen < 3 * min(density.std(), np.sqrt(x.shape[1])) / np.sqrt(len(x)) or self.budget.out_of_time(0.5):
                break
        if (missing := -(-size // len(x)) - len(history)) > 0:
            history += self.mix(x, 1.0, missing)
        return Pool.join([particles.pool() for particles in history])
