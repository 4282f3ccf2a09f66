"""Paths of tempered densities that end at the posterior, and the Markov moves along them.

Particles move in coordinates z in which the current density is roughly a standard normal.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import effective_size
from bfbridge.estimators.layers import Layer, Matrix, Transport, log_normal
from bfbridge.estimators.reference import Pool, Reference
from bfbridge.target import Target

_CALL_SECONDS = 2e-4
QUARTER_TURN = np.pi / 2


class Particles(NamedTuple):
    """At inverse temperature beta, the log density of z is log_start + beta * log_ratio."""

    z: Matrix
    component: Matrix
    x: Matrix
    log_det: Matrix
    log_start: Matrix
    log_ratio: Matrix
    log_joint: Matrix
    score: Matrix  # in x
    force: Matrix  # the score in z, less the standard normal's

    def rows(self, index: Matrix | slice) -> "Particles":
        return Particles(*(column[index] for column in self))

    def where(self, take: Matrix, other: "Particles") -> "Particles":
        return Particles(
            *(
                np.where(take if mine.ndim == 1 else take[:, None], new, mine)
                for mine, new in zip(self, other, strict=True)
            )
        )

    def pool(self, log_weight: Matrix | float = 0.0) -> Pool:
        return Pool.of(self.x, self.score, self.log_joint, log_weight)


@dataclass(frozen=True)
class Path:
    target: Target
    frame: Reference  # the map from z to x
    budget: Budget

    @property
    def seconds(self) -> float:
        return self.target.seconds * (1 + self.frame.gradients) + 1.5 * self.target.dim * self.frame.seconds

    def _charge(self, count: int, share: float = 1.0) -> None:
        self.budget.spend(
            _CALL_SECONDS + share * count * (self.seconds - self.target.seconds * self.frame.gradients), count
        )

    def at(self, z: Matrix, component: Matrix, beta: float) -> Particles:
        raise NotImplementedError

    def force(self, z: Matrix, component: Matrix, beta: float) -> Matrix:
        return self.at(z, component, beta).force

    def force_scale(self, beta: float) -> float:
        return 1.0

    def place(self, x: Matrix, beta: float, component: Matrix | None = None) -> Particles:
        component = np.zeros(len(x), int) if component is None else component
        return self.at(self.frame.inverse(x, component), component, beta)


@dataclass(frozen=True)
class FromPrior(Path):
    """Tempers the likelihood. If the prior cannot be drawn from, it starts from a wide density instead."""

    wide_start: bool = False

    @classmethod
    def of(cls, target: Target, frame: Layer, budget: Budget, wide_start: bool = False) -> "FromPrior":
        return cls(target, Reference((Transport((frame,)),), np.zeros(1)), budget, wide_start)

    def at(self, z: Matrix, component: Matrix, beta: float) -> Particles:
        x, log_det, pull = self.frame.forward(z, component)
        self._charge(len(z))
        start, ratio, score = self.target.gradients(x, 1.0 if self.wide_start else beta)
        joint = start + ratio
        if self.wide_start:
            start = WIDE.logpdf(x).sum(1)
            ratio, score = joint - start, beta * score - (1 - beta) * 3 * x / (8 + x * x)
        return Particles(z, component, x, log_det, start + log_det, ratio, joint, score, pull(score) + z)


WIDE = stats.t(2, scale=2)


class FromReference(Path):
    """From the reference to the posterior. Each particle keeps its mixture component."""

    def _log_ratio(self, z: Matrix, x: Matrix, log_det: Matrix, log_joint: Matrix) -> Matrix:
        log_reference = log_normal(z) - log_det if len(self.frame.components) == 1 else self.frame.log_density(x)
        ratio = log_joint - log_reference
        return np.where(ratio < np.inf, ratio, -np.inf)

    def at(self, z: Matrix, component: Matrix, beta: float) -> Particles:
        x, log_det, pull = self.frame.forward(z, component)
        self._charge(len(z))
        prior, likelihood, score = self.target.gradients(x)
        joint = prior + likelihood
        return Particles(
            z,
            component,
            x,
            log_det,
            log_normal(z),
            self._log_ratio(z, x, log_det, joint),
            joint,
            score,
            pull(score) + z,
        )

    def force(self, z: Matrix, component: Matrix, beta: float) -> Matrix:
        """The force alone needs only each particle's own component."""
        x, _, pull = self.frame.forward(z, component)
        self._charge(len(z), 1 / np.sqrt(len(self.frame.components)))
        return pull(self.target.gradients(x).gradient) + z

    def force_scale(self, beta: float) -> float:
        return beta

    def log_weights(self, z: Matrix, component: Matrix) -> Matrix:
        """Importance weights alone, which need no gradient."""
        x, log_det, _ = self.frame.forward(z, component)
        self._charge(len(z), 0.6)
        return self._log_ratio(z, x, log_det, np.add(*self.target.densities(x)))


def leapfrog_steps(step: float, most: int) -> int:
    return int(np.clip(np.ceil(0.8 * QUARTER_TURN / step), 1, most))


def move(
    path: Path, particles: Particles, beta: float, step: float, rng: np.random.Generator, most_steps: int = 8
) -> tuple[Particles, float]:
    """One Hamiltonian move of every particle, and the share accepted.

    The standard normal's part of the motion is an exact rotation, so a frame that fits well allows a quarter turn,
    which is an independent draw, in one step. Some particles take much shorter steps, to get out of narrow places.
    """
    count, scale = len(particles.z), path.force_scale(beta)
    cautious = rng.random(count) < 0.2
    angle = (step * np.where(cautious, 10 ** rng.uniform(-1.5, 0, count), rng.uniform(0.7, 1.2, count)))[:, None]
    cos, sin = np.cos(angle), np.sin(angle)
    momentum = rng.standard_normal(particles.z.shape)
    energy = log_normal(momentum) + particles.log_start + beta * particles.log_ratio

    def kick(force: Matrix) -> Matrix:
        return (np.nan_to_num(force) * (scale / 2 * angle)).clip(-3, 3)

    def turn(z: Matrix, momentum: Matrix) -> tuple[Matrix, Matrix]:
        return cos * z + sin * momentum, cos * momentum - sin * z

    z, momentum = turn(particles.z, momentum + kick(particles.force))
    for _ in range(0 if path.frame.gradients else leapfrog_steps(step, most_steps) - 1):
        z, momentum = turn(z, momentum + 2 * kick(path.force(z, particles.component, beta)))
    proposal = path.at(z, particles.component, beta)
    momentum += kick(proposal.force)
    accepted = (
        np.log(rng.random(count)) < log_normal(momentum) + proposal.log_start + beta * proposal.log_ratio - energy
    )
    particles = particles.where(accepted, proposal)
    for _ in range(min(len(path.target.stepped), 32)):
        particles = _hop(path, particles, beta, rng)
    return particles, float(accepted[~cautious].mean()) if not cautious.all() else 0.5


def _hop(path: Path, particles: Particles, beta: float, rng: np.random.Generator) -> Particles:
    """A Metropolis move of one discrete variable in each particle."""
    count, x = len(particles.x), particles.x.copy()
    x[np.arange(count), rng.choice(path.target.stepped, count)] += (
        rng.standard_normal(count) * 4 * rng.random(count) ** 2
    )
    proposal = path.place(x, beta, particles.component)
    old, new = (each.log_start + beta * each.log_ratio - each.log_det for each in (particles, proposal))
    return particles.where(np.log(rng.random(count)) < new - old, proposal)


def adapted(step: float, acceptance: float) -> float:
    return float(np.clip(step * np.exp(1.8 * (acceptance - 0.7)), 1e-6, QUARTER_TURN))


def next_beta(log_ratio: Matrix, beta: float, keep: float = 0.5) -> float:
    """The next inverse temperature, at which the given share of the particles that can survive is effective."""
    ratio = log_ratio[np.isfinite(log_ratio)]

    def surplus(log_step: float) -> float:
        return effective_size(np.exp(log_step) * ratio) - keep * len(ratio)

    if not len(ratio) or surplus(np.log(1 - beta)) >= 0:
        return 1.0
    smallest = np.log(0.01 / min(np.ptp(ratio), 1e300))
    step = smallest if surplus(smallest) <= 0 else optimize.brentq(surplus, smallest, np.log(1 - beta), xtol=0.03)
    return float(min(beta + np.exp(step), 1.0))
