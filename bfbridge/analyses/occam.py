"""Why a model won: its log evidence as fit less an Occam penalty."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bfbridge.analyses.comparison import Comparison
from bfbridge.errors import ModelError
from bfbridge.formatting import Page, with_error
from bfbridge.results import BayesFactor, Displayed, Evidence

_DRAWS = 8192


@dataclass(frozen=True, repr=False)
class Explanation(Displayed):
    """For each model, log_evidence = log_likelihood - penalty, and so -2 log_evidence = deviance + 2 penalty."""

    rows: Mapping[str, Mapping[str, float]]
    at_point: bool

    @property
    def table(self) -> Any:
        import pandas as pd

        return pd.DataFrame.from_dict(dict(self.rows), orient="index")

    def page(self) -> Page:
        columns = {
            "log_evidence": ("error", 1),
            "log_likelihood": ("fit_error", 1),
            "penalty": ("penalty_error", 1),
            "deviance": ("fit_error", 2),
        }
        rows = [
            (name, *(with_error(row[key], factor * row[error]) for key, (error, factor) in columns.items()))
            for name, row in self.rows.items()
        ]
        return Page(
            "Fit and Occam penalty, " + ("at the given point" if self.at_point else "averaged over the posterior"),
            rows,
            header=("model", "log evidence", "log likelihood", "penalty", "deviance"),
            summary=["The penalty is log posterior - log prior, and -2 log evidence = deviance + 2 penalty."],
        )


def _at_point(evidence: Evidence, point: Mapping[str, Any]) -> tuple[float, float]:
    """The log likelihood and the log prior."""
    target = evidence.fit.target
    if not target.sites:
        return float(target.densities(np.zeros((1, 0)))[1][0]), 0.0
    needed = [name for name in target.sites if name in target.layout.prior_terms]
    if missing := [name for name in needed if name not in point]:
        raise ModelError(
            f"at= gives no value for '{missing[0]}', a variable of '{evidence.name}'. Give one for each of {needed}."
        )
    values = {
        name: np.broadcast_to(point[name] if name in needed else 0.0, site.shape) for name, site in target.sites.items()
    }
    values |= {name: np.where(np.isnan(pin), values[name], pin) for name, pin in target.arguments["pins"].items()}
    terms = target.constrained_densities({name: value[None] for name, value in values.items()})
    terms |= {name: terms[name][0][np.isnan(pin)] for name, pin in target.arguments["pins"].items() if name in needed}
    likelihood, prior = (
        float(sum(terms[name].sum() for name in names))
        for names in (target.layout.likelihood_terms, target.layout.prior_terms)
    )
    if not np.isfinite(prior):
        raise ModelError(
            f"The prior density of '{evidence.name}' is zero or infinite at {dict(point)}. "
            "Choose a point inside its support."
        )
    return likelihood, prior - target.log_prior_mass


def _row(evidence: Evidence, point: Mapping[str, Any] | None) -> dict[str, float]:
    if np.isnan(evidence.log_evidence):
        raise ModelError(
            f"'{evidence.name}' has no evidence of its own to split. Use proper priors, and method='auto'."
        )
    if point is not None:
        (fit, prior), fit_error = _at_point(evidence, point), 0.0
    elif evidence.log_evidence == -np.inf:
        fit, fit_error = -np.inf, 0.0
    else:
        # Draws made together are related, so the error comes from separate batches.
        rng, target = np.random.default_rng(evidence.fit.seed), evidence.fit.target
        means = [target.densities(evidence.fit.positions(_DRAWS // 16, rng))[1].mean() for _ in range(16)]
        fit, fit_error = float(np.mean(means)), float(np.std(means, ddof=1) / 4) * bool(target.dim)
    penalty = fit - evidence.log_evidence
    row = {
        "log_evidence": evidence.log_evidence,
        "error": evidence.error,
        "log_likelihood": fit,
        "fit_error": fit_error,
    }
    row |= {"penalty": penalty, "penalty_error": float(np.hypot(fit_error, evidence.error)), "deviance": -2 * fit}
    return row if point is None else row | {"log_prior": prior, "log_posterior": prior + penalty}


def explain(result: Evidence | BayesFactor | Comparison, at: Mapping[str, Any] | None = None) -> Explanation:
    """Split each model's log evidence into fit and Occam penalty, at the point `at` or averaged over the posterior."""
    if isinstance(result, Evidence):
        evidences = [result]
    else:
        evidences = list(
            result.evidences.values() if isinstance(result, Comparison) else getattr(result, "evidences", ())
        )
    if not evidences:
        raise ModelError("explain() needs the result of evidence(), bayes_factor() or compare().")
    return Explanation({evidence.name: _row(evidence, at) for evidence in evidences}, at is not None)
