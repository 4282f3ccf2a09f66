"""Nested sampling, by BlackJAX's slice sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bfbridge.errors import NotApplicable
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import (
    NO_SUPPORT,
    REPLICATES,
    Estimate,
    combine,
    effective_size,
    equal_draws,
    log_sum,
)
from bfbridge.estimators.layers import Matrix
from bfbridge.target import Array, Target
from bfbridge.target.compiled import float64

_MAX_DIM = 100
_TIE_BREAK = 1e-9
_LEFT_OVER = 1e-3  # the share of the evidence that the live points may still hold at the end


def _replace_worst(densities: Callable[..., Any], steps: int, replaced: int, seed: Array, live: Array) -> Any:
    """One iteration. A last coordinate, normal and all but weightless, orders points on a plateau of the likelihood."""
    from blackjax.ns import adaptive, base, nss

    def state_at(x: Array, loglikelihood_birth: Array = jnp.nan) -> Any:
        prior, likelihood = densities(x[:-1])
        prior, likelihood = (
            jnp.where(prior < jnp.inf, prior, -jnp.inf),
            jnp.where(likelihood < jnp.inf, likelihood, -jnp.inf),
        )
        return base.StateWithLogLikelihood(
            x, prior - x[-1] ** 2 / 2, likelihood + _TIE_BREAK * x[-1], jnp.zeros(()) + loglikelihood_birth
        )

    state = adaptive.init(live, jax.vmap(state_at), update_inner_kernel_params_fn=nss.live_covariance_factor)
    state, dead = nss.build_kernel(state_at, steps, replaced)(jax.random.key(seed), state)
    return (
        state.particles.position,
        state.particles.loglikelihood,
        dead.particles.position,
        dead.particles.loglikelihood,
    )


@dataclass(frozen=True)
class Nested:
    """Independent runs of `live_points` each. `steps` slice moves make a new point; by default, 3 (dim + 1)."""

    live_points: int = 512
    steps: int | None = None
    name = "nested"

    def _run(
        self,
        target: Target,
        iterate: Callable[..., Any],
        live: Matrix,
        rng: np.random.Generator,
        budget: Budget,
        seconds: float,
    ) -> tuple[Matrix, Matrix]:
        """Points, and the logs of their shares of the evidence."""
        count, replaced = len(live), len(live) // 4
        live = np.column_stack([live, rng.standard_normal(count)])
        # Each death leaves 1 - 1 / n of the volume, which makes the sum unbiased.
        shrink = np.log1p(-1 / np.arange(count, count - replaced, -1))
        log_slices = np.cumsum(shrink) - shrink - np.log(np.arange(count, count - replaced, -1))
        points, log_masses, log_volume, total = [], [], 0.0, -np.inf
        with float64():
            while True:
                budget.spend(seconds, replaced)
                live, likelihood, dead, dead_likelihood = map(np.asarray, iterate(rng.integers(2**62), live))
                order = np.argsort(dead_likelihood)
                points.append(dead[order])
                log_masses.append(dead_likelihood[order] + log_volume + log_slices)
                log_volume, total = log_volume + shrink.sum(), np.logaddexp(total, log_sum(log_masses[-1]))
                if (
                    likelihood.max() + log_volume < total + np.log(_LEFT_OVER)
                    or np.ptp(likelihood) < 0.1
                    or budget.out_of_time()
                ):
                    break
        return np.vstack([*points, live])[:, :-1], np.concatenate(
            [*log_masses, likelihood + log_volume - np.log(count)]
        )

    def _start(self, target: Target, rng: np.random.Generator) -> tuple[Matrix, float]:
        """Prior draws at which the data are possible, and the log of that region's prior mass."""
        found, tried = np.empty((0, target.dim)), 0
        while len(found) < self.live_points and tried < 200 * self.live_points:
            x = target.sample_prior(rng, self.live_points)
            assert x is not None
            if np.mean((x <= target.safe_range[0]) | (x >= target.safe_range[1])) > 0.01:
                raise NotApplicable(
                    "Nested sampling cannot follow a prior this diffuse in floating point. Use method='auto'."
                )
            found, tried = np.vstack([found, x[np.isfinite(target.densities(x)[1])]]), tried + len(x)
        return found[: self.live_points], float(np.log(len(found) / tried))

    def _steps(self, target: Target) -> int:
        return self.steps or 3 * (target.dim + 1)

    def iteration(self, target: Target) -> Callable[..., Any]:
        """The function that replaces the worst quarter of the live points. Asking for it starts its compilation."""
        if target.dim > _MAX_DIM:
            raise NotApplicable(
                f"Nested sampling takes up to {_MAX_DIM} parameters, and the model has {target.dim}. Use method='auto'."
            )
        example = np.int64(0), np.zeros((self.live_points, target.dim + 1))
        return target.layout.log_densities.executable(
            _replace_worst, target.device_arguments, *example, static=(self._steps(target), self.live_points // 4)
        )

    def __call__(
        self, target: Target, rng: np.random.Generator, budget: Budget, start: Matrix | None = None
    ) -> Estimate:
        iterate = self.iteration(target)
        seconds, runs = 10 * self._steps(target) * (self.live_points // 4) * (target.seconds / 2), []  # type: ignore[var-annotated]
        while True:
            before = budget.spent
            children = rng.spawn(REPLICATES // 2)
            starts = [self._start(target, child) for child in children]
            if any(len(live) < self.live_points for live, _ in starts):
                return NO_SUPPORT
            batch = budget.map(
                lambda job: self._run(target, iterate, job[0][0], job[1], budget, seconds),
                zip(starts, children, strict=True),
                1.0,
            )
            runs += [
                (points, log_masses + log_share)
                for (points, log_masses), (_, log_share) in zip(batch, starts, strict=True)
            ]
            replicates = np.array([log_sum(log_masses) for _, log_masses in runs])
            value, error = combine(replicates)
            budget.stage(f"{len(runs)} runs, error {error:.2g}")
            if (error <= budget.tol and len(runs) >= REPLICATES) or not budget.allows(
                budget.spent - before, target.seconds
            ):
                break
        x, log_masses = map(np.concatenate, zip(*runs, strict=True))
        problems = budget.shortfall(error)
        if np.std(replicates) > 1 or (budget.out_of_time() and len(runs) <= REPLICATES):
            error = np.inf if budget.out_of_time() else max(error, float(np.std(replicates)))
            problems = ["The runs disagree, or were cut short. Raise max_seconds or live_points, or use method='auto'."]
        diagnostics = {
            "draws": len(x),
            "effective_draws": effective_size(log_masses),
            "replicates": replicates.tolist(),
        }
        return Estimate(
            value,
            error,
            tuple(problems),
            diagnostics,
            partial(equal_draws, x, log_masses),
        )
