"""The first half of the default estimator: from the prior, or from rough draws, to a reference with every mode."""

from functools import partial
from typing import NamedTuple

import numpy as np

from bfbridge.estimators import annealing, scouts
from bfbridge.estimators.annealing import Pilot
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.clusters import MAX_CLUSTERS
from bfbridge.estimators.estimate import log_sum
from bfbridge.estimators.explore import Explorer
from bfbridge.estimators.fitter import Fitter
from bfbridge.estimators.layers import Matrix
from bfbridge.estimators.paths import FromReference
from bfbridge.estimators.reference import Pool, Reference
from bfbridge.target import Target

_MAX_REFITS = 8
_MAX_SEARCHES = 8
_FEW_DIMENSIONS = 12
_OUT_OF_TIME = "Time ran out before the search for the posterior ended. Raise max_seconds, or pass posterior=."
_MORE_MODES = (
    "Every search found more modes, so some are probably still missing. If they are relabellings of one another, "
    "order the components; otherwise narrow the prior."
)


class Found(NamedTuple):
    reference: Reference
    pilot: Pilot  # a run from that reference, whose draws played no part in fitting it
    problems: tuple[str, ...] = ()
    overlooked: float = 0.0  # the share of the evidence in slight modes that the reference leaves out


class Search:
    def __init__(self, target: Target, rng: np.random.Generator, budget: Budget, particles: int) -> None:
        self.target, self.rng, self.budget, self.particles = target, rng, budget, particles
        self.explorer = Explorer(target, rng, budget)
        bounded = [
            site.support != "real" or bool(site.integers) for site in map(target.sites.__getitem__, target.slices)
        ]
        self.fitter = Fitter(self._evaluate, list(target.slices.values()), bounded, not len(target.stepped), rng)
        affordable = min(2 / target.seconds, 1024 if target.dim > 200 else 2048)
        self.pool_size = int(max(affordable, 256 + 4 * min(target.dim, 64)))

    def _evaluate(self, x: Matrix, beta: float = 1.0) -> tuple[Matrix, Matrix]:
        self.budget.spend(len(x) * self.target.seconds, len(x))
        prior, likelihood, score = self.target.gradients(x, beta)
        return prior + beta * likelihood, score

    def _settle(self, x: Matrix) -> Pool:
        return self.explorer.settle(x, self.pool_size // 2, self.fitter.structure if self.fitter.smooth else None)

    def first(self, start: Matrix | None) -> Found | None:
        """None if the data seem impossible. `start` replaces most of the exploration."""
        elsewhere = np.empty((0, self.target.dim))
        if start is not None:
            start = start[self.rng.permutation(len(start))[: self.pool_size // 2]]
            start = start[np.isfinite(self._evaluate(start)[0])]
        if start is not None and len(start):
            if particles := self.explorer.start(32):
                elsewhere = self.explorer.temper(particles, least_growth=5.0, moves=1).x
            self.explorer.log_evidence = None
            x = start[np.arange(max(self.particles, self.pool_size // 16 * 4)) % len(start)]
        elif particles := self.explorer.start(self.particles):
            small = self.target.dim <= _FEW_DIMENSIONS
            least_growth = 4.0 if self.particles < 64 else 1.0 if small and self.particles >= 128 else 2.0
            x = self.explorer.temper(particles, least_growth, moves=1 + small).x
        else:
            return None
        return self._with_every_mode(self._settle(x), elsewhere)

    def again(self, found: Found, heavy: Matrix) -> Found:
        """With twice the draws, and a look around the points that got the heaviest weights."""
        self.pool_size *= 2
        tuned = self._pilot(found.reference) or found.pilot
        return self._with_every_mode(tuned.pool, heavy) or found

    def _pilot(self, reference: Reference) -> Pilot | None:
        count = max(self.pool_size // 8 * 4, (32 + 8 * min(self.target.dim, 16)) * len(reference.components))
        path = FromReference(self.target, reference, self.budget)
        if reference.gradients:
            return annealing.pilot(path, int(np.clip(0.3 / path.seconds, 256, 2 * count)), 1, self.rng)
        return annealing.pilot(path, count, 2, self.rng)

    def _peaks(self, pool: Pool, count: int) -> Matrix:
        """Where climbs from the prior end. Some first follow the likelihood alone, far into the prior's tail."""
        seeds = self.explorer.seeds(count)
        seeds[: count // 4] = scouts.climb(partial(self._evaluate, beta=1e12), seeds[: count // 4], pool, 20)
        return scouts.climb(self._evaluate, seeds, pool, 40)

    def _new_modes(self, found: Found, elsewhere: Matrix) -> tuple[Pool, float]:
        """The pilot's draws joined by those of any modes that the reference lacks, and those modes' share."""
        self.budget.stage("looking for other modes")
        reference, tuned = found.reference, found.pilot
        count = max(self.particles // (1 if self.target.dim <= _FEW_DIMENSIONS else 4), 12 * len(reference.components))
        points = np.vstack([self._peaks(tuned.pool, count), elsewhere])
        modes = scouts.new_modes(self._evaluate, points, reference, tuned.pool, tuned.log_evidence, self.rng)
        pool = Pool.join([tuned.pool, *modes])
        return pool, float(-np.expm1(log_sum(tuned.pool.log_weight) - log_sum(pool.log_weight)))

    def _refitted(self, found: Found) -> tuple[Found, bool]:
        """A reference fitted to the pilot's draws, if one is needed and is better, and whether to try once more."""
        reference, tuned = found.reference, found.pilot
        held = tuned.pool.held(64 if reference.gradients else 512)
        log_reference = reference.log_density(held.x)
        log_weights = held.log_density - log_reference - tuned.log_evidence
        costly = not reference.moves_well or self.target.dim > 64
        if tuned.efficiency > (0.3 if costly else 0.6) and log_weights.max() < (4 if costly else 2.5):
            return found, False
        refitted = self.fitter.fit(tuned.pool, insist=tuned.efficiency < 0.3)
        gain = np.mean(refitted.log_density(held.x) - log_reference)
        if not gain > 0 or (retuned := self._pilot(refitted)) is None:
            return found, False
        noise, change = 0.1 * max(len(tuned.betas), len(retuned.betas)), retuned.log_evidence - tuned.log_evidence
        if change < -5 * noise:  # A fit to bunched-up draws pleases them, but finds less of the evidence.
            return found, False
        # If the efficiency falls, the new draws have reached a part that the reference covers badly.
        discovered = change > noise or (retuned.efficiency < 0.6 * tuned.efficiency and reference.moves_well)
        return Found(refitted, retuned), discovered or gain > 0.05 + 0.3 * np.mean(log_weights)

    def _with_every_mode(self, pool: Pool, elsewhere: Matrix) -> Found | None:
        """Fit a reference, get better draws by way of it, and go round again until nothing is gained or found."""
        found, refits = None, 0
        for search in range(_MAX_SEARCHES):
            self.budget.stage("fitting a reference")
            if (tuned := self._pilot(reference := self.fitter.fit(pool))) is None:
                return found
            found, again, share = Found(reference, tuned), True, 0.0
            negligible = min(self.budget.tol, 0.01) * min(0.07 * 2**search, 0.6)
            while share <= negligible:
                if self.budget.out_of_time(0.7) and (search or found.pilot.efficiency < 0.3):
                    return found._replace(problems=(_OUT_OF_TIME,))
                # Several modes suggest more. With one, the search waits for the best reference.
                earlier = found
                if len(found.reference.components) > 1:
                    pool, share = self._new_modes(found, elsewhere)
                if again := again and share <= negligible and refits < _MAX_REFITS and not self.budget.out_of_time(0.6):
                    (found, again), refits = self._refitted(found), refits + 1
                if not again and share <= negligible:
                    if found is not earlier or len(found.reference.components) == 1:
                        pool, share = self._new_modes(found, elsewhere)
                    if share <= negligible:
                        return found._replace(overlooked=share)
            if len(found.reference.components) >= MAX_CLUSTERS:
                break
        return found and found._replace(problems=(_MORE_MODES,))
