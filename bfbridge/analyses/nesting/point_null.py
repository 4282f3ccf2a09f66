"""`savage_dickey`: the Bayes factor of a fitted model over the same model at a null value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bfbridge.analyses import comparison
from bfbridge.analyses.nesting import conditioning, curves, from_draws, session
from bfbridge.analyses.nesting.conditional import conditional_average
from bfbridge.analyses.nesting.draws import Draws, mixing_problems
from bfbridge.analyses.nesting.joint import Joint
from bfbridge.analyses.nesting.quantities import Point
from bfbridge.analyses.nesting.smoothing import Measured
from bfbridge.api import Options, describe, evidence_with, seed_of
from bfbridge.errors import ModelError, NotApplicable
from bfbridge.fitting import Fit
from bfbridge.messages import apart_from_tol
from bfbridge.results import BayesFactor, Evidence

METHODS = {
    "auto": "the Savage-Dickey ratio, integrating the model's density",
    "conditional": "the Savage-Dickey ratio, averaging the conditional density over the draws",
    "density": "the Savage-Dickey ratio, with a local likelihood fit to the draws",
    "kde": "the Savage-Dickey ratio, with a Gaussian kernel density estimate",
    "window": "the Savage-Dickey ratio, with the share of draws in a window",
}
_PRIOR_DRAWS, _DRAWS_FOR_A_CURVE = 50_000, 2048


def texts_and_values(var: Any, value: Any) -> tuple[list[str], list[Any]]:
    if isinstance(var, Mapping):
        texts, values = list(var), list(var.values())
    elif isinstance(var, str) or not isinstance(var, Sequence):
        texts, values = [var], [value]
    else:
        texts, values = list(var), [value] * len(var) if np.isscalar(value) else list(value)
    if not texts or len(texts) != len(values):
        raise ModelError(f"The null has {len(texts)} name(s) and {len(values)} value(s). Give one value for each name.")
    return texts, values


def _log_exact_prior(given: Joint | Draws, null: Point, points: np.ndarray) -> np.ndarray | None:
    """The prior density at rows of values of the tested quantities, where it has a closed form."""
    if isinstance(given, Draws):
        return from_draws.log_exact_prior(given, null, points)
    return conditioning.log_exact_prior(given, null, points)


def _picture(given: Joint | Draws, null: Point, log_prior: float | None, log_bf10: float) -> dict[str, Any]:
    """The two ordinates and, for one continuous quantity, the two curves."""
    found: dict[str, Any] = {"quantity": null.subject, "value": null.value.tolist()}
    posterior = given.posterior_draws(null.quantities)
    if len(null.value) == 1 and len(np.unique(posterior)) > 50:
        points = curves.span(posterior, null.value[0])
        exact = _log_exact_prior(given, null, points[:, None])
        if exact is None:
            prior = curves.from_draws(given.prior_draws(null.quantities, _DRAWS_FOR_A_CURVE))
        else:
            prior = curves.from_density(points, exact)
        if log_prior is None:  # The ratio did not need it, so the picture reads it from the curve.
            log_prior = float(np.log(np.interp(null.value[0], prior["x"], prior["density"])))
        found["curves"] = {"prior": prior, "posterior": curves.from_draws(posterior), "span": points[[0, -1]].tolist()}
    if log_prior is not None:
        found |= {"log_prior_ordinate": log_prior, "log_posterior_ordinate": log_prior - log_bf10}
    return found


def _with_model(joint: Joint, null: Point, method: str) -> BayesFactor:
    conditioned = conditioning.condition(joint, null)
    if method == "conditional":
        ratio = conditional_average(joint, conditioned)
        log_bf10, error, problems, extra = -ratio.log_value, ratio.error, ratio.problems, ratio.diagnostics
    else:
        # The draws are no guide to a null that lies far from them, so its integral starts from the prior.
        one, zero = joint.evidence, joint.integrate(conditioned.target)
        log_bf10, error = one.log_value - zero.log_value, math.hypot(one.error, zero.error)
        problems, extra = apart_from_tol(one.problems + zero.problems), {}
    return BayesFactor(
        log_bf10,
        error,
        METHODS[method],
        ("alternative", str(null)),
        notes=(
            *joint.notes(null.quantities),
            *conditioned.notes,
            *conditioning.nesting_note(null, conditioned.entangled),
        ),
        problems=problems,
        diagnostics={"log_prior_ordinate": conditioned.log_prior_ordinate, **extra},
    )


def _with_draws(given: Joint | Draws, null: Point, method: str, window: float | None) -> BayesFactor:
    notes: tuple[str, ...] = ()
    entangled = []
    if isinstance(given, Joint):  # The model can say whether the ratio exists, and what null it tests.
        notes, entangled = given.notes(null.quantities), conditioning.condition(given, null).entangled
    draws = given.posterior_draws(null.quantities)
    estimate = from_draws.estimator(method, draws, null, window)
    if (exact := _log_exact_prior(given, null, null.value[None])) is None:
        prior_draws = given.prior_draws(null.quantities, _PRIOR_DRAWS)
        prior = from_draws.prior_ordinate(prior_draws, null, estimate)
        entangled = from_draws.entangled(given, null, prior_draws) if isinstance(given, Draws) else entangled
    else:
        prior = from_draws.exact_prior_ordinate(float(exact[0]), null)
    posterior: Measured = estimate(draws, null.value)
    problems = mixing_problems(draws)
    if posterior.kind == "sparse":
        notes += (
            f"Too few posterior draws come near {null} to measure the density there. This is a lower bound on BF10, "
            "if the density keeps falling toward that value. For the value itself, pass model= with method='auto'.",
        )
    if posterior.kind == "pile up":
        problems.append(f"The posterior has a spike at {null} that the draws cannot resolve. Pass model=.")
    return BayesFactor(
        prior.log_value - posterior.log_value,
        math.hypot(prior.error, posterior.error),
        METHODS["density" if method == "auto" else method],
        ("alternative", str(null)),
        bound="lower" if posterior.kind == "sparse" else None,
        notes=(*notes, *conditioning.nesting_note(null, entangled)),
        problems=tuple(problems),
        diagnostics={"log_prior_ordinate": prior.log_value},
    )


def ratio(given: Joint | Draws, null: Point, method: str, window: float | None = None) -> BayesFactor:
    if not isinstance(method, str) or method not in METHODS:
        raise ModelError(f"There is no method {method!r} for a density ratio. Use one of {list(METHODS)}.")
    if window is not None and not (method == "window" and window > 0):
        raise ModelError(f"window is {window}. It must be above zero, and it needs method='window'.")
    if isinstance(given, Joint) and method in ("auto", "conditional"):
        return _with_model(given, null, method)
    if method == "conditional":
        raise NotApplicable("'conditional' needs the model's density. Pass model=.")
    return _with_draws(given, null, method, window)


def _corrected(joint: Joint, null: Point, null_model: Any, options: Options, seed: int) -> BayesFactor:
    """The Verdinelli-Wasserman factor is the ratio of the two nulls' evidences, so the conditioned one cancels."""
    settings = replace(options, tol=options.tol / 2).with_improper_of([null_model])
    theirs = null_model if isinstance(null_model, Evidence) else evidence_with(settings, null_model, seed)
    ours = describe(Fit(joint.source, joint.target, joint.evidence, seed))
    shared = sorted({*settings.shared_improper, *joint.improper})
    found = comparison.combine({"null": theirs, "alternative": ours}, shared_improper=shared).bayes_factor(
        "alternative", "null"
    )
    found = replace(
        found,
        method="the Savage-Dickey ratio with the Verdinelli-Wasserman correction",
        names=("alternative", str(null)),
        problems=apart_from_tol(found.problems),
    )
    try:
        plain = _with_model(joint, null, "auto")
    except ModelError:
        return replace(
            found, notes=(*found.notes, "The plain ratio does not exist, so this compares the two models directly.")
        )
    correction = found.log_bf10 - plain.log_bf10
    note = (
        f"The null model's own prior changes log BF10 by {correction:+.3f} from the plain ratio's {plain.log_bf10:.3f}."
    )
    picture = _picture(joint, null, plain.diagnostics["log_prior_ordinate"], plain.log_bf10)
    return replace(found, notes=(*found.notes, note), diagnostics=picture | {"log_correction": correction})


def savage_dickey(
    idata: Any,
    var: str | Sequence[str] | Mapping[str, Any],
    value: Any = 0.0,
    *,
    model: Any = None,
    prior: Any = None,
    null_model: Any = None,
    window: float | None = None,
    random_seed: Any = None,
    **options: Any,
) -> BayesFactor:
    """The Bayes factor of a fitted model over the null that `var` equals `value`.

    Parameters
    ----------
    idata
        The draws: a DataTree, InferenceData, NumPyro `MCMC` or dict.
    var, value
        A variable, an element such as "b['age']" or an expression such as "p1 - p2". A vector, a list of those or a
        dict with their values tests them all at once.
    model
        The model that was fitted. With it, the result is accurate however far the null lies from the draws.
    prior
        Without the model: a SciPy, PyMC or NumPyro distribution or an array of draws of `var`, or a dict with one
        for each variable. By default, the "prior" group of `idata`.
    null_model
        The null as you would write it, if its priors are not the alternative's conditioned on the value.
    method
        "auto"; "conditional", which averages the model's conditional density over the draws; or, from draws alone,
        "density", "kde" or "window", for which `window` is the half-width. Other keywords are those of `evidence`.
    """
    settings, seed, model = Options(**options), seed_of(random_seed), session.model_of(idata, model, prior)
    texts, values = texts_and_values(var, value)
    with session.opened(idata, model, prior, texts, settings, seed) as given:
        null = Point.of(given.quantities, values)
        if null_model is None:
            found = ratio(given, null, settings.method, window)
            known = {name: each for name, each in found.diagnostics.items() if each is not None}
            found = replace(
                found, diagnostics=known | _picture(given, null, known.get("log_prior_ordinate"), found.log_bf10)
            )
        elif isinstance(given, Joint) and settings.method == "auto":
            found = _corrected(given, null, null_model, settings, seed + 1)
        else:
            raise NotApplicable("null_model= needs the alternative's density. Pass model= too, with method='auto'.")
    return session.finished(found, given, settings, seed)
