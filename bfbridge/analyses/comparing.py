"""`compare` and `bayes_factor`: estimate several models on one budget."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bfbridge.analyses import contenders
from bfbridge.analyses.comparison import Comparison, combine, normalised_priors
from bfbridge.api import Options, child_seeds, evidence_with, seed_of
from bfbridge.errors import ModelError
from bfbridge.messages import apart_from_tol
from bfbridge.results import BayesFactor, Evidence
from bfbridge.spec import Hypothesis, Spec


def _evidences(options: Options, jobs: Mapping[str, contenders.Contender], seed: int) -> dict[str, Evidence]:
    """Each job is a model and its pins. They share `max_seconds`, and `tol` is a ceiling on the error of a ratio."""
    for pinned in [model for model, pins in jobs.values() if pins is not None]:  # One reading serves both hypotheses.
        source = pinned.fit.source if isinstance(pinned, Evidence) else options.read(pinned)
        jobs = {
            name: (model if isinstance(model, Evidence) and pins is None else source, pins)
            for name, (model, pins) in jobs.items()
        }
    if options.method_name == "supermodel":
        from bfbridge.analyses import supermodel

        return supermodel.evidences(options, jobs, seed)
    found, started = {}, time.monotonic()
    for index, ((name, (model, null)), child) in enumerate(
        zip(jobs.items(), child_seeds(seed, len(jobs)), strict=True)
    ):
        left = options.max_seconds and max(options.max_seconds - (time.monotonic() - started), 1e-3) / (
            len(jobs) - index
        )
        each = replace(options, max_seconds=left, tol=options.tol / math.sqrt(2))
        found[name] = (
            model if isinstance(model, Evidence) else _within(options.tol, evidence_with(each, model, child, null=null))
        )
    return found


def _within(tol: float, evidence: Evidence) -> Evidence:
    """Each model aims below the shared ceiling, but only the user's own ceiling can fail it."""
    return evidence if evidence.error > tol else replace(evidence, problems=apart_from_tol(evidence.problems))


def compare(
    models: Any,
    prior_probs: Any = None,
    *,
    null: Any = None,
    same_data: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> Comparison:
    """Posterior probabilities of several models of the same data.

    `models` is a Spec, a dict of models or Evidences, or one model with a `null` as for `bayes_factor`.
    `prior_probs` is a dict or a list, equal by default.
    `shared_improper=[...]` vouches for improper priors that all the models share, and `same_data=True` for models
    that observe different encodings of the data. Other keywords are those of `evidence`, and reach every model.
    """
    if len(jobs := contenders.named(models, null)) < 2:
        raise ModelError("compare() needs a Spec, or a dict of at least two named models.")
    title = ""
    if isinstance(models, Spec):
        title, prior_probs = models.title or "", models.prior_probs if prior_probs is None else prior_probs
    normalised_priors(prior_probs, list(jobs))
    settings, seed = Options(**options).with_improper_of(model for model, _ in jobs.values()), seed_of(random_seed)
    found = combine(_evidences(settings, jobs, seed), prior_probs, settings.shared_improper, same_data, title, seed)
    tests = [(name, model.p_value()) for name, (model, _) in jobs.items() if isinstance(model, Hypothesis)]
    p_values = [
        f"For contrast, the exact two-sided p-value of '{name}' is {p:.3g}." for name, p in tests if p is not None
    ]
    return replace(found, remarks=(*p_values, *found.remarks))


def bayes_factor(
    alternative: Any = None,
    null: Any = None,
    *,
    prior_probability: float = 0.5,
    same_data: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> BayesFactor:
    """The Bayes factor of `alternative` over `null`.

    Each is a model or an Evidence. `null` may also be a dict such as {"delta": 0} or {"beta[1]": 0}, which pins those
    variables of the alternative and keeps its other priors. `prior_probability` is the alternative's. Other keywords
    are those of `compare`.
    """
    if not 0 < prior_probability < 1:
        raise ModelError(f"prior_probability is {prior_probability}. It must lie between 0 and 1.")
    jobs, seed = contenders.pair(alternative, null), seed_of(random_seed)
    settings = Options(**options).with_improper_of(model for model, _ in jobs.values())
    found = combine(
        _evidences(settings, jobs, seed),
        [1 - prior_probability, prior_probability],
        settings.shared_improper,
        same_data,
        seed=seed,
    )
    return found.bayes_factor(*reversed(jobs))
