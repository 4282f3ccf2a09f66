"""The density ratio as an average, over the draws, of the model's own conditional density at the null."""

import numpy as np
from scipy import stats

from bfbridge import stacks
from bfbridge.analyses.nesting import pivots
from bfbridge.analyses.nesting.conditioning import Conditioned
from bfbridge.analyses.nesting.draws import mixing_problems
from bfbridge.analyses.nesting.joint import Joint
from bfbridge.errors import NotApplicable
from bfbridge.estimators.estimate import Estimate, effective_size, log_mean
from bfbridge.messages import apart_from_tol

_FEWEST_TERMS = 100
_WEIGHT_COVERS = 0.95


def _log_weight(dropped: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """A normal regression of the dropped coordinates on the rest. Each half of the draws is scored by the other's."""
    count, size = dropped.shape
    design, halves = np.column_stack([np.ones(count), kept]), np.array_split(np.arange(count), 2)
    found = np.empty(count)
    for fitted, scored in (halves, halves[::-1]):
        residuals = dropped - design @ np.linalg.lstsq(design[fitted], dropped[fitted])[0]
        normal = stats.multivariate_normal(np.zeros(size), np.cov(residuals[fitted].T))
        density = normal.logpdf(residuals[scored])
        # With its tails cut off, the weight cannot outlast the posterior's.
        central = 2 * (normal.logpdf(np.zeros(size)) - density) < stats.chi2.ppf(_WEIGHT_COVERS, size)
        found[scored] = np.where(central, density - np.log(_WEIGHT_COVERS), -np.inf)
    return found


def conditional_average(joint: Joint, null: Conditioned) -> Estimate:
    """Log BF01, as the mean over the draws of an unbiased estimate of the conditional density at the null.

    Each term is the density with the tested coordinates moved to the null, over the density at the draw, times any
    normalised weight on those coordinates.
    """
    full, target = joint.target, null.target
    if len(full.stepped):
        raise NotApplicable(
            "'conditional' cannot handle a discrete variable that is not summed out. Use method='auto'."
        )
    positions = joint.positions(full)
    if len(positions) < max(2 * _FEWEST_TERMS, 4 * full.dim) or not np.isfinite(positions).all():
        raise NotApplicable("'conditional' needs some hundreds of draws, all inside the support. Use method='auto'.")
    shared = [
        column
        for name, free in target.layout.free.items()
        for column in np.arange(full.dim)[full.slices[name]][free.ravel()]
    ]
    kept = [column for index, column in enumerate(shared) if index not in null.fillers]
    at_null = positions[:, shared]
    at_null[:, null.fillers] = 0.0
    terms = np.add(*target.densities(at_null)) - pivots.log_filler(at_null[:, null.fillers])
    terms -= np.add(*full.densities(positions))
    if len(kept) < full.dim:
        terms += _log_weight(np.delete(positions, kept, 1), positions[:, kept])
    value, shape = float(log_mean(terms)), stacks.pareto_k(terms)
    advice = "Use method='auto', which does not depend on the draws."
    if not np.isfinite(value):
        return Estimate(value, np.inf, (f"The null has no density at any of the draws. {advice}",))
    shares = np.exp(terms - value)
    useful, heaviest = effective_size(terms), shares.max() / len(shares)
    error = stacks.mean_error(shares.reshape(joint.leading))
    problems = [*mixing_problems(positions.reshape(*joint.leading, -1)), *apart_from_tol(target.problems)]
    if useful < _FEWEST_TERMS or (shape > 0.7 and heaviest > 0.005):
        problems.append(f"The average has too few useful terms (about {useful:.0f}; Pareto k = {shape:.2f}). {advice}")
    errors = [error, heaviest * (shape > 0.5), target.log_prior_mass_error, full.log_prior_mass_error]
    return Estimate(value, float(np.linalg.norm(errors)), tuple(problems), {"useful_terms": useful, "pareto_k": shape})
