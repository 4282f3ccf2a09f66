"""The default estimator: explore, fit a reference, anneal from it, check, and escalate until the checks pass."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bfbridge.estimators import annealing, scouts
from bfbridge.estimators.annealing import Pilot, Replicates, Schedule
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.clusters import MAX_CLUSTERS
from bfbridge.estimators.estimate import (
    NO_SUPPORT,
    Estimate,
    combine,
    effective_size,
    log_mean,
    log_sum,
    resample,
    summarise,
)
from bfbridge.estimators.explore import Explorer
from bfbridge.estimators.layers import Matrix
from bfbridge.estimators.paths import FromReference
from bfbridge.estimators.reference import Fitter, Pool, Reference
from bfbridge.stacks import pareto_k
from bfbridge.target import Target

_MAX_REFITS = 8
_MAX_ATTEMPTS = 6
_FINEST_ERROR = 1e-4
_CHEAP_SECONDS = 0.1


@dataclass(frozen=True)
class Auto:
    """Annealing from a reference that is fitted to the posterior.

    `particles` explore from the prior. By default there are 64 to 512, by the cost of the model.
    """

    particles: int | None = None
    name = "auto"

    def __call__(
        self, target: Target, rng: np.random.Generator, budget: Budget, start: Matrix | None = None
    ) -> Estimate:
        cost = target.seconds + 4e-8 * target.dim
        count = 4 * -(-self.particles // 4) if self.particles else 2 ** int(np.log2(np.clip(2e-3 / cost, 64, 512)))
        return _Run(target, rng, budget, count).estimate(start)


class _Run:
    def __init__(self, target: Target, rng: np.random.Generator, budget: Budget, count: int) -> None:
        self.target, self.rng, self.budget, self.count = target, rng, budget, count
        self.explorer = Explorer(target, rng, budget)
        self.fitter = Fitter(
            self._evaluate,
            list(target.slices.values()),
            [target.sites[name].support != "real" or bool(target.sites[name].integers) for name in target.slices],
            not len(target.stepped),
            rng,
        )
        self.pool_size = int(
            np.clip(min(2 / target.seconds, 1024 if target.dim > 200 else 2048), 256 + 4 * min(target.dim, 64), 2048)
        )
        self.unfinished: list[str] = []

    def _evaluate(self, x: Matrix) -> tuple[Matrix, Matrix]:
        self.budget.spend(len(x) * self.target.seconds, len(x))
        prior, likelihood, score = self.target.gradients(x)
        return prior + likelihood, score

    def _settle(self, x: Matrix) -> Pool:
        return self.explorer.settle(x, self.pool_size // 2, self.fitter.structure if self.fitter.smooth else None)

    def _first_pool(self, start: Matrix | None) -> tuple[Pool | None, Matrix]:
        """Rough posterior draws, and points from elsewhere that may lie in other modes."""
        none = np.empty((0, self.target.dim))
        if start is not None:
            start = start[self.rng.permutation(len(start))[: self.pool_size // 2]]
            start = start[np.isfinite(self._evaluate(start)[0])]
        if start is None or not len(start):
            particles = self.explorer.start(self.count)
            hurry = 1.0 if self.target.dim <= 12 and self.count >= 128 else 2.0
            x = particles and self.explorer.temper(particles, hurry, moves=1 if self.target.dim > 12 else 2).x
            return None if x is None else self._settle(x), none
        particles = self.explorer.start(32)
        elsewhere = self.explorer.temper(particles, least_growth=5.0, moves=1).x if particles else none
        self.explorer.log_evidence = None
        count = max(self.count, self.pool_size // 16 * 4)
        return self._settle(start[np.arange(count) % len(start)]), elsewhere

    def _pilot(self, reference: Reference) -> Pilot | None:
        count = max(self.pool_size // 8 * 4, (32 + 4 * min(self.target.dim, 24)) * len(reference.components))
        path = FromReference(self.target, reference, self.budget)
        if reference.gradients:
            return annealing.pilot(path, int(np.clip(0.3 / path.seconds, 384, 2 * count)), 1, self.rng)
        return annealing.pilot(path, count, 2, self.rng)

    def _refine(self, pool: Pool) -> tuple[Reference, Pilot] | None:
        """Fit a reference, get better draws by way of it, and fit again for as long as that gains much."""
        self.budget.stage("fitting a reference")
        reference = self.fitter.fit(pool)
        if (tuned := self._pilot(reference)) is None:
            return None
        for _ in range(_MAX_REFITS):
            held = tuned.pool.rows(np.flatnonzero(tuned.pool.held_out)[:: 1 + 2 * bool(reference.gradients)])
            log_reference = reference.log_density(held.x)
            log_weights = held.log_density - log_reference - tuned.log_evidence
            if (
                tuned.efficiency > (0.4 if reference.gradients else 0.6) and log_weights.max() < 2.5
            ) or self.budget.out_of_time(0.6):
                break
            refitted = self.fitter.fit(tuned.pool)
            gain = np.mean(refitted.log_density(held.x) - log_reference)
            if not gain > 0 or (retuned := self._pilot(refitted)) is None:
                break
            # A fit to bunched-up draws pleases them, but its own draws find less of the evidence or vary more.
            noise = 0.1 * max(len(tuned.betas), len(retuned.betas))
            change = retuned.log_evidence - tuned.log_evidence
            if change < -5 * noise or (change < noise and len(retuned.betas) > len(tuned.betas) + 1):
                break
            reference, tuned = refitted, retuned
            if gain < 0.05 + 0.2 * np.mean(log_weights) and change < noise:
                break
        return reference, tuned

    def _with_every_mode(self, pool: Pool, elsewhere: Matrix) -> tuple[Reference, Pilot] | None:
        for _ in range(6):
            if (fitted := self._refine(pool)) is None or self.budget.out_of_time(0.7):
                return fitted
            reference, tuned = fitted
            self.budget.stage("looking for other modes")
            count = max(self.count // (1 if self.target.dim <= 12 else 4), 12 * len(reference.components))
            points = np.vstack([scouts.climb(self._evaluate, self.explorer.seeds(count), tuned.pool), elsewhere])
            found = scouts.new_modes(self._evaluate, points, reference, tuned.pool, tuned.log_evidence, self.rng)
            pool, elsewhere = Pool.join([tuned.pool, *found]), elsewhere[:0]
            # Light finds that no valley cuts off are the far ends of a ridge, which annealing reaches anyway.
            light = log_sum(pool.log_weight) - log_sum(tuned.pool.log_weight) < 0.01
            if not found or (light and len(self.fitter.modes(pool)) <= len(self.fitter.modes(tuned.pool))):
                return fitted
            if len(reference.components) + len(found) > MAX_CLUSTERS:
                break
        self.unfinished.append(
            "Every search found more modes, so some are probably still missing. If they are relabellings of one "
            "another, order the components; otherwise narrow the prior."
        )
        return self._refine(pool)

    def estimate(self, start: Matrix | None) -> Estimate:
        pool, elsewhere = self._first_pool(start)
        fitted = pool and self._with_every_mode(pool, elsewhere)
        if not fitted:
            return NO_SUPPORT
        if self.budget.out_of_time(0.5) and fitted[1].efficiency < 0.3:
            self.unfinished.append(
                "Time ran out before the posterior was found. Raise max_seconds, or pass posterior=."
            )
        reference, tuned = fitted
        temperatures = 0 if tuned.efficiency > 0.12 else int(np.ceil(0.7 * (len(tuned.betas) - 1) ** 2))
        for attempt in range(_MAX_ATTEMPTS):
            replicates = Replicates(
                FromReference(self.target, reference, self.budget), Schedule.of(tuned, temperatures), self.rng
            )
            last = attempt == _MAX_ATTEMPTS - 1
            estimate, spread = self._measure(replicates, tuned.pool, last)
            if spread is None:
                break
            # Whatever the reference missed, a longer run from it finds some of, and more temperatures forgive the rest.
            temperatures = int(max(temperatures, 1.5) * np.clip(spread, 2, 6))
        return estimate

    def _measure(self, replicates: Replicates, pool: Pool, last: bool) -> tuple[Estimate, float | None]:
        """Extend the replicates until the error is small. If the weights are poor, stop and give their log variance."""
        budget, path, target = self.budget, replicates.path, self.target
        held = pool.x[pool.held_out][: max(32, int(0.5 / replicates.seconds(1) * 16))]
        component = path.frame.assign(held, self.rng)
        backward = replicates.schedule.run(
            path, path.frame.inverse(held, component), component, self.rng, backward=True
        )
        cheap = budget.spent + max(_CHEAP_SECONDS, min(budget.spent, 3.0)) if budget.polish else 0.0
        each = 2 ** int(np.log2(np.clip(_CHEAP_SECONDS / replicates.seconds(1), 32, 1024 if budget.polish else 64)))
        while True:
            replicates.extend(each)
            estimate, poor = self._judge(replicates, backward, pool.log_weight[pool.held_out][: len(held)])
            budget.stage(f"{len(replicates.schedule.betas) - 2} temperatures, error {estimate.error:.2g}")
            each = done = replicates.log_weights.shape[1]
            spread = np.log(replicates.log_weights.size / max(estimate.diagnostics["effective_draws"], 1))
            cost = replicates.seconds(each)
            # Temperatures cost more for each draw, so they are added only when draws alone would cost more still.
            hopeless = spread > 3 or (poor and (done >= 2048 or cost > 1))
            costly = (
                cost * (estimate.error / budget.tol) ** 2 > 10 and spread > 1.8 and len(replicates.schedule.betas) > 2
            )
            if (hopeless or costly) and not last and budget.allows(40 * replicates.seconds(32), target.seconds):
                return estimate, spread
            needed = poor or estimate.error > budget.tol * (0.6 if cost < 10 else 1.0)
            wanted = estimate.error > _FINEST_ERROR and budget.spent + cost < cheap
            if not (needed or wanted) or not budget.allows(cost, target.seconds) or done >= 2**18:
                return estimate, None

    def _judge(self, replicates: Replicates, backward: Matrix, backward_shares: Matrix) -> tuple[Estimate, bool]:
        """The estimate so far, and whether its weights are too uneven to trust."""
        forward, streams = replicates.log_weights.ravel(), log_mean(replicates.log_weights, axis=1)
        value, error = combine(streams)
        shape = pareto_k(forward if len(forward) < 50_000 else np.partition(forward, -50_000)[-50_000:])
        heaviest = float(np.exp(forward.max() - value) / len(forward))
        # Replicates all come out low together if the reference misses mass. Posterior draws show that: their
        # weights are then too large for the forward trips ever to have met.
        beyond = np.where(backward > forward.max(), np.minimum(np.exp(backward - value) / len(forward), 1), 0)
        missed = float(np.average(beyond, weights=np.exp(backward_shares - backward_shares.max())))
        # At a wall, evenly spread points can fall the same way in every replicate.
        walled = not np.isfinite(forward).all() or len(self.target.stepped)
        problems = []
        if (shape > 0.7 and heaviest > 0.002) or effective_size(forward) < 100:
            problems.append(f"A few draws carry the estimate (Pareto k = {shape:.2f}).")
        if missed > 0.01:
            problems.append(f"The reference misses about {missed:.0%} of the posterior.")
        explored = self.explorer.log_evidence
        if explored is not None and explored - value > 4 + len(self.explorer.stages) / np.sqrt(self.count):
            problems.append(f"Tempering from the prior gave a much higher value, {explored:.1f}.")
        error = float(np.sqrt(error**2 + missed**2 + (heaviest**2 if shape > 0.5 or walled else 0)))
        if problems:  # The backward trips bound the evidence from above, as the forward ones do from below.
            error = max(
                error,
                float(np.nan_to_num(np.median(backward) - value, nan=np.inf)) if missed > 0.01 else 0,
                explored - value if explored else 0,
            )
        error = np.inf if self.unfinished else error
        advice = " Raise max_seconds, reparameterise the model, or compare with method='smc'."
        diagnostics = summarise(forward, streams, shape) | {
            "temperatures": len(replicates.schedule.betas) - 2,
            "reference_components": len(replicates.path.frame.components),
            "missed_share": missed,
            "exploration_log_evidence": explored and float(explored),
        }
        failed = [*self.unfinished, *(problem + advice for problem in problems)] or self.budget.shortfall(error)
        draw = partial(_draw, self.target, replicates.path.frame)
        return Estimate(value, error, tuple(failed), diagnostics, draw, replicates.weighted_draws), bool(problems)


@np.errstate(all="ignore")
def _draw(target: Target, reference: Reference, rng: np.random.Generator, count: int) -> Matrix:
    tuned = annealing.pilot(FromReference(target, reference, Budget(np.inf)), max(count, 256), 4, rng)
    assert tuned
    last = tuned.pool.rows(np.arange(-max(count, 256), 0))
    return last.x[rng.permutation(resample(last.log_weight, rng, count))]
