"""The default estimator: find a reference, anneal from it, check, and escalate until the checks pass."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bfbridge.estimators import annealing
from bfbridge.estimators.annealing import Replicates, Schedule
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import (
    NO_SUPPORT,
    REPLICATES,
    Estimate,
    combine,
    effective_size,
    equal_draws,
    log_mean,
    shares,
    summarise,
)
from bfbridge.estimators.layers import Matrix
from bfbridge.estimators.paths import FromReference
from bfbridge.estimators.reference import Pool, Reference
from bfbridge.estimators.search import Search
from bfbridge.stacks import pareto_k
from bfbridge.target import Target

_MAX_ATTEMPTS = 6
_MAX_TEMPERATURES = 1000
_FINEST_ERROR = 2e-4
_CHEAP_SECONDS = 0.05
_ADVICE = " Raise max_seconds, reparameterise the model, or compare with method='smc'."


@dataclass(frozen=True)
class Auto:
    """Annealing from a reference that is fitted to the posterior.

    `particles` explore from the prior. By default there are 32 to 512, by the cost of the model.
    """

    particles: int | None = None
    name = "auto"

    def __call__(
        self, target: Target, rng: np.random.Generator, budget: Budget, start: Matrix | None = None
    ) -> Estimate:
        cost = target.seconds + 4e-8 * target.dim
        particles = (
            max(self.particles, 16)
            if self.particles
            else 2 ** int(np.log2(np.clip(2e-3 / cost, 64 if cost < 1e-3 or target.dim > 12 else 32, 512)))
        )
        search = Search(target, rng, budget, particles)
        if (found := search.first(start)) is None:
            return NO_SUPPORT
        explored = search.explorer.log_evidence
        # Exploration's own estimate is unbiased, so it is seldom far above the truth.
        floor = -np.inf if explored is None else explored - 4 - len(search.explorer.stages) / np.sqrt(particles)
        least = 0
        for attempt in range(_MAX_ATTEMPTS):
            tuned = found.pilot
            needed = (
                0
                if tuned.efficiency > (0.12 if found.reference.moves_well else 0.01)
                else int(np.ceil(0.7 * (len(tuned.betas) - 1) ** 2))
            )
            temperatures = min(max(needed, least), _MAX_TEMPERATURES)
            replicates = Replicates(
                FromReference(target, found.reference, budget), Schedule.of(tuned, temperatures), rng
            )
            trial = _Trial(replicates, tuned.pool, floor, rng)
            if found.problems:
                trial.replicates.extend(32)
                return replace(trial.judge()[0], error=np.inf, problems=found.problems)
            estimate, spread = trial.run(may_give_up=attempt < _MAX_ATTEMPTS - 1)
            if spread is None:
                break
            if attempt in (0, 3):
                found = search.again(found, replicates.heaviest_starts())
            if attempt:
                least = int(max(temperatures, 1.5) * np.clip(spread, 2, 6))
        error = float(np.hypot(estimate.error, found.overlooked))
        return replace(estimate, error=error, problems=estimate.problems or tuple(budget.shortfall(error)))


class _Trial:
    """One reference and schedule, run for as long as that pays."""

    def __init__(self, replicates: Replicates, pool: Pool, floor: float, rng: np.random.Generator) -> None:
        self.replicates, self.floor, path = replicates, floor, replicates.path
        held = pool.held(int(np.clip(0.5 * REPLICATES / replicates.seconds(1), 32, 1024)))
        component = path.frame.assign(held.x, rng)
        self.backward = replicates.schedule.run(
            path, path.frame.inverse(held.x, component), component, rng, backward=True
        )
        self.backward_shares = shares(held.log_weight)

    def run(self, may_give_up: bool) -> tuple[Estimate, float | None]:
        """Extend the replicates until the error is small. If the weights are poor, stop and give their log variance."""
        replicates, path = self.replicates, self.replicates.path
        budget, temperatures = path.budget, len(replicates.schedule.betas) - 2
        cheap = budget.spent + max(_CHEAP_SECONDS, min(budget.spent / 2, 3.0)) if budget.polish else 0.0
        each = 2 ** int(np.log2(np.clip(_CHEAP_SECONDS / replicates.seconds(1), 32, 512 if budget.polish else 64)))
        while True:
            replicates.extend(each)
            estimate, poor = self.judge()
            budget.stage(f"{temperatures} temperatures, error {estimate.error:.2g}")
            each = replicates.log_weights.shape[1]
            cost = replicates.seconds(each)
            spread = np.log(replicates.log_weights.size / max(estimate.diagnostics["effective_draws"], 1))
            # Starting again costs more for each draw, so it waits until more draws would cost more still.
            patience = 1 if path.frame.moves_well else 8
            hopeless = spread > 2.7 + 0.3 * patience or (poor and (each >= 2048 * patience or cost > patience))
            slow = cost * np.square(estimate.error / budget.tol) > 10 * patience and spread > 1.8
            if (hopeless or slow) and may_give_up and budget.allows(40 * replicates.seconds(32), path.seconds):
                return estimate, spread
            needed = poor or estimate.error > budget.tol * (0.6 if cost < 10 else 1.0)
            wanted = estimate.error > _FINEST_ERROR and budget.spent + cost < cheap
            if not (needed or wanted) or not budget.allows(cost, path.seconds) or each >= 2**18:
                return estimate, None

    def judge(self) -> tuple[Estimate, bool]:
        """The estimate so far, and whether its weights are too uneven to trust."""
        replicates, path, backward = self.replicates, self.replicates.path, self.backward
        forward, streams = replicates.log_weights.ravel(), log_mean(replicates.log_weights, axis=1)
        value, error = combine(streams)
        shape = pareto_k(forward if len(forward) < 50_000 else np.partition(forward, -50_000)[-50_000:])
        heaviest = float(np.exp(forward.max() - value) / len(forward))
        # Replicates all come out low together if the reference misses mass. Posterior draws show that: their
        # weights are then too large for the forward trips ever to have met.
        beyond = np.where(backward > forward.max(), np.minimum(np.exp(backward - value) / len(forward), 1), 0)
        missed = float(beyond @ self.backward_shares)
        # At a wall or a step, evenly spread points can fall the same way in every replicate.
        walled = not np.isfinite(forward).all() or len(path.target.stepped)
        error = float(np.sqrt(error**2 + missed**2 + heaviest**2 * (2 if walled else shape > 0.5)))
        problems = []
        if (shape > 0.7 and heaviest > 0.002) or effective_size(forward) < 100:
            problems.append(f"A few draws carry the estimate (Pareto k = {shape:.2f}).")
        if missed > 0.01:
            problems.append(f"The reference misses about {missed:.0%} of the posterior.")
            # The backward trips bound the evidence from above, as the forward ones do from below.
            error = max(error, float(np.nan_to_num(np.median(backward) - value, nan=np.inf)))
        if value < self.floor:
            problems.append("Tempering from the prior gave a much higher value.")
            error = max(error, self.floor - value + 4)
        diagnostics = summarise(forward, streams, shape) | {
            "temperatures": len(replicates.schedule.betas) - 2,
            "reference_components": len(path.frame.components),
            "missed_share": missed,
        }
        failed = [problem + _ADVICE for problem in problems] or path.budget.shortfall(error)
        draw = partial(_draw, path.target, path.frame)
        return Estimate(value, error, tuple(failed), diagnostics, draw, replicates.weighted_draws), bool(problems)


@np.errstate(all="ignore")
def _draw(target: Target, reference: Reference, rng: np.random.Generator, count: int) -> Matrix:
    size = max(count, 256)
    tuned = annealing.pilot(
        FromReference(target, reference, Budget(np.inf)), size, 1 if reference.gradients else 4, rng
    )
    assert tuned
    last = tuned.pool.rows(np.arange(-size, 0))
    return equal_draws(last.x, last.log_weight, rng, count)
