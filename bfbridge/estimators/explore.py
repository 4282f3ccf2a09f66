"""Finds the posterior by adaptive tempering from the prior."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import stats

from bfbridge.estimators.budget import Budget
from bfbridge.estimators.conditional import Conditional
from bfbridge.estimators.estimate import log_mean, resample
from bfbridge.estimators.layers import Affine, Layer, Matrix, Transport
from bfbridge.estimators.paths import WIDE, FromPrior, Particles, adapted, move, next_beta
from bfbridge.estimators.reference import Pool
from bfbridge.estimators.structure import MAX_DENSE, Structure
from bfbridge.target import Target

_MAX_STAGES = 2000
_MAX_DENSE_FRAME = 128


@dataclass(frozen=True)
class Stage:
    beta: float
    frame: Layer
    step: float


def _roughness(frame: Layer, x: Matrix, score: Matrix) -> float:
    """How far the scores are from a standard normal's in this frame, for all but the worst few particles."""
    z = frame.inverse(x)[0]
    return float(np.quantile(np.nan_to_num(np.square(frame.forward(z)[2](score) + z).sum(1), nan=1e300), 0.75))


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

    def _place(self, x: Matrix, beta: float) -> Particles:
        frame = Affine(np.zeros(x.shape[1]), np.ones(x.shape[1]), 0.0)
        return FromPrior.of(self.target, frame, self.budget, self.wide_start).place(x, beta)

    def start(self, count: int) -> Particles | None:
        """Particles at which the data are possible, or None if there seem to be none."""
        found: list[Matrix] = []
        tried = 0
        while sum(len(x) for x in found) < count / 2 and tried * self.target.seconds < 3 and tried < 200 * count:
            particles = self._place(self.seeds(tried or count), 0.0)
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
        return self._place(x[np.arange(count) % len(x)], 0.0) if len(x) else None

    def _flat_frame(self, x: Matrix, score: Matrix) -> Layer:
        return Affine.fit(x, score, slice(None) if self.target.dim <= min(_MAX_DENSE_FRAME, 2 * len(x)) else None)

    def mix(
        self, x: Matrix, beta: float, moves: int, fit: Callable[[Matrix, Matrix], Layer] | None = None
    ) -> list[Particles]:
        """Fit a frame to the particles at this temperature and move them, more often if the step has to shrink."""
        particles = self._place(x, beta)
        frame = (fit or self._flat_frame)(x, particles.score)
        path = FromPrior.of(self.target, frame, self.budget, self.wide_start)
        z, log_det = frame.inverse(x)
        force = frame.forward(z)[2](particles.score) + z
        particles = particles._replace(
            z=z, force=force, log_det=particles.log_det + log_det, log_start=particles.log_start + log_det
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

    def settle(self, x: Matrix, size: int, structure: Callable[[Matrix, Matrix], Structure] | None) -> Pool:
        """Move at the posterior until the particles stop drifting, and collect about `size` draws.

        The scale of a hierarchy lags far behind the temperature, and only a frame in which the other coordinates
        follow it lets it catch up.
        """
        found = structure(x, self._place(x, 1.0).score) if structure and self.target.dim > 12 else None
        found = found if found and found.is_hierarchy else None
        layer: Conditional | None = None

        def following(x: Matrix, score: Matrix) -> Layer:
            assert found
            nonlocal layer
            # A table serves until the drivers have spread or drifted well beyond what it was made for.
            if layer is None or np.abs((x[:, layer.globals] - layer.centre) / layer.spread).mean(0).max() > 1.8:
                layer = replace(found, x=x, score=score).conditional(found.coupled and self.target.dim <= MAX_DENSE)
            z = layer.inverse(x)[0]
            frames = [self._flat_frame(x, score)]
            if np.isfinite(z).all():
                columns = slice(None) if self.target.dim <= 40 else layer.globals
                frames.append(Transport((layer, Affine.fit(z, layer.forward(z)[2](score), columns))))
            return min(frames, key=lambda frame: _roughness(frame, x, score))

        level, fit = -np.inf, following if found else None
        for _ in range(40):
            history = self.mix(x, 1.0, 2, fit)
            last = history[-1]
            if found and isinstance(self.stages[-1].frame, Transport):
                z, score = last.z[:, found.drivers], (last.force - last.z)[:, found.drivers]
                # At rest, scores average zero and so does 1 + score * deviation.
                terms = np.hstack([score * z.std(0), 1 + score * (z - z.mean(0))])
                resting = (np.abs(terms.mean(0)) < np.maximum(0.5, 2.5 * terms.std(0) / np.sqrt(len(x)))).all()
                density = last.log_joint + last.log_det
            else:
                resting, density = True, last.log_joint
            # Stragglers are stuck where the posterior has no mass. If a real mode is lost, the scouts find it again.
            keep = np.flatnonzero(density > np.quantile(density, 0.75) - 15 - 6 * np.sqrt(x.shape[1]))
            risen, level = np.median(last.log_joint) - level, np.median(last.log_joint)
            x = last.x[keep[np.arange(len(x)) * len(keep) // len(x)]]
            resting = resting and abs(risen) < 4 * max(stats.iqr(last.log_joint), 1) / np.sqrt(len(x))
            if resting or self.budget.out_of_time(0.5):
                break
        history = self.mix(x, 1.0, -(-size // len(x)), fit)
        return Pool.join([particles.pool() for particles in history])
