"""Plain SMC and AIS from the prior. They use no reference, so they are second opinions on the default."""

import operator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import (
    NO_SUPPORT,
    REPLICATES,
    Estimate,
    combine,
    effective_size,
    equal_draws,
    log_mean,
    resample,
    summarise,
)
from bfbridge.estimators.explore import Explorer, Stage
from bfbridge.estimators.layers import Matrix
from bfbridge.estimators.paths import FromPrior, leapfrog_steps, move
from bfbridge.stacks import pareto_k
from bfbridge.target import Array, Target

_MAX_ELEMENTS = 2**21


@dataclass(frozen=True)
class _Tempering:
    particles: int = 256  # in each replicate, at first
    moves: int = 2  # for each temperature that the tuning run chose
    resamples: ClassVar[bool]

    def _stages(self, tuned: list[Stage], moves: int) -> list[Stage]:
        """The tuned stages, each split into one for every move."""
        if self.resamples:
            return [stage for stage in tuned for _ in range(moves)]
        betas = [0.0, *(stage.beta for stage in tuned)]
        return [
            Stage(beta, stage.frame, stage.step)
            for earlier, stage in zip(betas, tuned, strict=False)
            for beta in (np.geomspace if earlier else np.linspace)(earlier, stage.beta, moves + 1)[1:]
        ]

    def _run(
        self, target: Target, stages: list[Stage], x: Array, rng: np.random.Generator, budget: Budget
    ) -> tuple[Matrix, Matrix]:
        """One replicate: final positions, and log weights whose mean estimates the evidence without bias."""
        log_weights, likelihood, beta, particles = np.zeros(len(x)), target.densities(x)[1], 0.0, None
        for stage in stages:
            path = FromPrior.of(target, stage.frame, budget)
            if stage.beta > beta:
                log_weights, beta = log_weights + (stage.beta - beta) * likelihood, stage.beta
                if not np.isfinite(log_weights).any():
                    break
                if self.resamples:
                    x, log_weights = x[resample(log_weights, rng)], np.full(len(x), log_mean(log_weights))
                particles = path.place(x, beta)
            assert particles
            if not budget.out_of_time():  # Leaving out moves keeps the estimate unbiased.
                particles = move(path, particles, beta, stage.step, rng)[0]
            x, likelihood = particles.x, particles.log_ratio
        return x, log_weights

    def __call__(
        self, target: Target, rng: np.random.Generator, budget: Budget, start: Matrix | None = None
    ) -> Estimate:
        # Tuning on the same particles would bias the result, so a separate run chooses temperatures and steps.
        explorer = Explorer(target, rng, budget)
        if (particles := explorer.start(max(self.particles, 64))) is None:
            return NO_SUPPORT
        explorer.temper(particles)
        moves = self.moves if self.resamples else self.moves * max(2, len(explorer.stages) // 2)
        count, runs = self.particles, []
        while True:
            stages = self._stages(explorer.stages, moves)
            each = sum(1 + leapfrog_steps(stage.step, 8) for stage in stages) * (target.seconds + 5e-8 * target.dim)
            while count > 16 and not budget.allows(REPLICATES * count * each, target.seconds):
                count //= 2
            jobs = [
                partial(self._run, target, stages, target.sample_prior(child, count), child, budget)
                for child in rng.spawn(REPLICATES)
            ]
            runs += budget.map(operator.call, jobs, REPLICATES * count * each)
            replicates = np.array([log_mean(log_weights) for _, log_weights in runs])
            value, error = combine(replicates)
            budget.stage(f"{len(runs)} replicates of {count}, error {error:.2g}")
            if error <= budget.tol or not budget.allows(REPLICATES * count * each, target.seconds):
                break
            # Larger replicates are better than more of them, while the budget has room to start afresh.
            growth = 2 ** int(np.clip(np.ceil(2 * np.log2(min(error, 1e3) / budget.tol)), 0, 4))
            while growth > 2 and not (
                count * growth * target.dim <= _MAX_ELEMENTS
                and budget.allows(REPLICATES * count * growth * each, target.seconds)
            ):
                growth //= 2
            if growth > 2:
                runs = []
                if error > 0.15:
                    moves, growth = moves * 2, growth // 2
                count *= growth
        x, log_weights = map(np.concatenate, zip(*runs, strict=True))
        shape = 0.0 if self.resamples else pareto_k(log_weights)
        problems = budget.shortfall(error)
        if (
            np.std(replicates) > 1
            or not np.isfinite(replicates).all()
            or effective_size(log_weights) < 100
            or (shape > 0.7 and error > 0.02)
        ):
            # A few lucky replicates carry the mean, so their spread on the log scale is the honest figure.
            error = max(error, float(np.nan_to_num(np.var(replicates) / 2 + np.std(replicates), nan=np.inf)))
            problems = [
                "A few particles carry the estimate, so it is probably too low. "
                "Use method='auto', or raise max_seconds."
            ]
        diagnostics = summarise(log_weights, replicates, shape) | {
            "temperatures": len({stage.beta for stage in stages})
        }
        return Estimate(
            value,
            error,
            tuple(problems),
            diagnostics,
            partial(equal_draws, x, log_weights),
        )


@dataclass(frozen=True)
class SMC(_Tempering):
    """Sequential Monte Carlo: the particles are resampled at each temperature, and moved `moves` times."""

    name = "smc"
    resamples = True


@dataclass(frozen=True)
class AIS(_Tempering):
    """Annealed importance sampling: each particle keeps its own weight, over a finer ladder of temperatures."""

    name = "ais"
    resamples = False
