"""The evidences of a run of similar Targets: a few are estimated, and those between reuse their draws."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bfbridge.estimators.estimate import REPLICATES, Estimate, combine, effective_size, log_mean, shares
from bfbridge.stacks import pareto_k
from bfbridge.target import Target

_FEWEST_TO_REACH = 50
_FEWEST_TO_ESTIMATE = 200
_SECONDS_FOR_A_POINT = 2e-3
_MOST_ELEMENTS = 2**23
_PROBES = 256


def _log_joint(target: Target, x: np.ndarray) -> np.ndarray:
    return np.add(*target.densities(x))


def _replicates(log_weights: np.ndarray) -> np.ndarray:
    return log_mean(log_weights.reshape(REPLICATES, -1), axis=1)


def _full_error(spread: float, heaviest: float, target: Target) -> float:
    """Replicates can agree by chance on which side of an edge a draw falls, so the heaviest draw's share counts too."""
    return float(np.linalg.norm([spread, heaviest, target.log_prior_mass_error]))


class _Anchor:
    """An estimated Target, with fresh weighted draws of its posterior."""

    def __init__(self, target: Target, estimate: Estimate, tol: float, rng: np.random.Generator) -> None:
        assert estimate.weighted_draws
        self.target, self.estimate = target, estimate
        wanted = max(estimate.diagnostics["draws"], min(_SECONDS_FOR_A_POINT / target.seconds, 4096))
        each = 2 ** int(np.log2(max(min(wanted, _MOST_ELEMENTS / target.dim) / REPLICATES, 64)))
        log_weights, self.x = estimate.weighted_draws(rng, each)
        if len(log_weights) > estimate.diagnostics["draws"]:
            # These are more, and unlike the first they were not stopped for having a small spread.
            value, spread = combine(_replicates(log_weights))
            if (error := _full_error(spread, shares(log_weights).max(), target)) <= tol:
                self.estimate = replace(estimate, log_value=value, error=error)
        self.log_joint = _log_joint(target, self.x)
        # Adding another Target's log density to these gives its log weights.
        self.log_base = np.where(self.log_joint > -np.inf, log_weights - self.log_joint, -np.inf)

    def reproduces(self, other: "_Anchor", log_joint: np.ndarray) -> bool:
        """Whether these draws alone find the other's evidence. `log_joint` is its density at them."""
        log_weights = self.log_base + log_joint
        value, error = combine(_replicates(log_weights))
        allowed = 4 * np.hypot(error, other.estimate.error)
        return effective_size(log_weights) >= _FEWEST_TO_REACH and abs(value - other.estimate.log_value) <= allowed


class _Bridge:
    """Importance sampling from an even mixture of two anchors' posteriors."""

    def __init__(self, one: _Anchor, other: _Anchor) -> None:
        self._anchors = (one, other)
        self._log_bases, self.holds = [], False
        for here, there in ((one, other), (other, one)):
            theirs = _log_joint(there.target, here.x)
            # Good weights say nothing of a mode that both anchors lack, so one must be wide enough to hold the other.
            self.holds |= here.reproduces(there, theirs)
            odds = theirs - there.estimate.log_value - (here.log_joint - here.estimate.log_value)
            self._log_bases.append(np.where(here.log_base > -np.inf, here.log_base - np.logaddexp(0, odds), -np.inf))
        probes = np.vstack(
            [3 * x - 2 * x.mean(0) for x in (each.x[:: len(each.x) // _PROBES] for each in self._anchors)]
        )
        self._outside = probes[np.isinf(_log_joint(one.target, probes)) & np.isinf(_log_joint(other.target, probes))]

    def estimate(self, target: Target, tol: float) -> Estimate | None:
        """None if the weights do not allow it, or the Target has support where neither anchor has."""
        if len(self._outside) and np.isfinite(_log_joint(target, self._outside)).any():
            return None
        parts = [base + _log_joint(target, each.x) for each, base in zip(self._anchors, self._log_bases, strict=True)]
        value, error = combine(np.logaddexp(*map(_replicates, parts)))
        log_shares = np.concatenate([part - np.log(len(part)) for part in parts]) - value
        if not error <= tol or (effective := effective_size(log_shares)) < _FEWEST_TO_ESTIMATE:
            return None
        heaviest = float(np.exp(log_shares.max()))
        if heaviest > 0.002 and pareto_k(log_shares) > 0.7:
            return None
        error = _full_error(error, heaviest, target)
        diagnostics = {"reweighted": True, "effective_draws": effective}
        return Estimate(value, error, target.problems, diagnostics) if error <= tol else None


def along(
    targets: Sequence[Target], estimate: Callable[[int], Estimate], tol: float, rng: np.random.Generator
) -> list[Estimate]:
    """An Estimate for each Target. `estimate(i)` is called for both ends, and for the middle of what they miss."""
    found: dict[int, Estimate] = {}

    def anchor(index: int) -> _Anchor | None:
        each = found[index] = estimate(index)
        if not each.weighted_draws or each.problems:
            return None
        made = _Anchor(targets[index], each, tol, rng)
        found[index] = made.estimate
        return made

    def fill(left: _Anchor | None, between: Sequence[int], right: _Anchor | None) -> None:
        alike = left and right and all(targets[i].slices == left.target.slices == right.target.slices for i in between)
        if between and left and right and alike and (bridge := _Bridge(left, right)).holds:
            found.update({index: each for index in between if (each := bridge.estimate(targets[index], tol))})
        if missing := [index for index in between if index not in found]:
            half = len(missing) // 2
            middle = anchor(missing[half])
            fill(left, missing[:half], middle)
            fill(middle, missing[half + 1 :], right)

    last = len(targets) - 1
    if last:
        fill(anchor(0), range(1, last), anchor(last))
    return [found[index] if last else estimate(index) for index in range(len(targets))]
