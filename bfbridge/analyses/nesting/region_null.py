"""`hypothesis`: the Bayes factor of a direction, an interval or an order, from prior and posterior mass."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from bfbridge.analyses.nesting import point_null, regions, session
from bfbridge.analyses.nesting.draws import Draws, mixing_problems
from bfbridge.analyses.nesting.joint import Joint
from bfbridge.analyses.nesting.quantities import Point, Quantity
from bfbridge.api import Options, seed_of
from bfbridge.errors import ModelError
from bfbridge.results import BayesFactor


def _counted(given: Draws, region: Quantity) -> tuple[regions.Split, regions.Split]:
    both = [region, region.as_margin()]
    prior, posterior = (
        regions.counted(draws[..., :-1].all(-1), draws[..., -1])
        for draws in (given.prior_draws(both), given.posterior_draws(both))
    )
    if prior.smaller.kind == "sparse":
        raise regions.one_sided_prior(region, prior, "As far as its draws show, the prior")
    return prior, replace(posterior, problems=tuple(mixing_problems(given.posterior_draws(both[1:]))))


def _mass_ratio(given: Joint | Draws, region: Quantity, against_complement: bool) -> BayesFactor:
    if not region.is_condition:
        raise ModelError(f"'{region.text}' is not a condition. Write one such as 'delta > 0' or 'a < b < c'.")
    prior, posterior = regions.with_model(given, region) if isinstance(given, Joint) else _counted(given, region)
    (before, prior_error), (after, error) = prior.log_mass(against_complement), posterior.log_mass(against_complement)
    found = BayesFactor(
        after - before,
        math.hypot(prior_error, error),
        "the ratio of posterior to prior mass, "
        + ("integrating the model's density" if isinstance(given, Joint) else "counting draws"),
        (region.text, f"not ({region.text})" if against_complement else "unrestricted"),
        notes=given.notes([region]) if isinstance(given, Joint) else (),
        problems=tuple(dict.fromkeys(prior.problems + posterior.problems)),
        diagnostics={"log_prior_mass": prior.log_mass(False)[0], "log_posterior_mass": posterior.log_mass(False)[0]},
    )
    if posterior.smaller.kind == "sparse" and (posterior.inside_is_smaller or against_complement):
        where = "in" if posterior.inside_is_smaller else "outside"
        note = f"Too few posterior draws lie {where} the region, so this is a bound. For the value itself, pass model=."
        return replace(found, bound="upper" if posterior.inside_is_smaller else "lower", notes=(note,))
    return found


def _over_point(region: BayesFactor, point: BayesFactor, same_draws: bool) -> BayesFactor:
    """The region over the full model, times the full model over the point."""
    if region.bound and point.bound:
        raise ModelError(f"The draws reach neither '{region.names[0]}' nor {point.names[1]}. Pass model=.")
    return replace(
        region,
        log_bf10=region.log_bf10 + point.log_bf10,
        # Two estimates from the same draws may err together.
        error=region.error + point.error if same_draws else math.hypot(region.error, point.error),
        method=f"{region.method} and {point.method}",
        names=(region.names[0], point.names[1]),
        bound=region.bound or point.bound,
        notes=tuple(dict.fromkeys(region.notes + point.notes)),
        problems=tuple(dict.fromkeys(region.problems + point.problems)),
    )


def hypothesis(
    idata: Any,
    condition: str,
    *,
    against: str | float | Mapping[str, Any] = "full",
    model: Any = None,
    prior: Any = None,
    random_seed: Any = None,
    **options: Any,
) -> BayesFactor:
    """The Bayes factor of the model restricted to `condition`, such as "delta > 0" or "a < b < c".

    `against` is the "full" model, the "complement" of the condition, or a point null: a dict such as
    {"a - b": 0}, or a number if the condition is about one variable. Other keywords are those of `savage_dickey`.
    """
    settings, seed, model = Options(**options), seed_of(random_seed), session.model_of(idata, model, prior)
    if settings.method != "auto":
        raise ModelError(
            f"hypothesis() has no method {settings.method!r}. It integrates with model=, and counts draws without."
        )
    if not isinstance(against, Real | Mapping) and against not in ("full", "complement"):
        raise ModelError(f"against is {against!r}. Use 'full', 'complement' or a point null such as {{'delta': 0}}.")
    texts, values = point_null.texts_and_values(against, None) if isinstance(against, Mapping) else ([], [against])
    with session.opened(idata, model, prior, [condition, *texts], settings, seed) as given:
        region, *tested = given.quantities
        found = _mass_ratio(given, region, against == "complement")
        if not isinstance(against, str):
            point = point_null.ratio(given, Point.of(tested or [region.subject()], values), "auto")
            found = _over_point(found, point, isinstance(given, Draws))
    return session.finished(found, given, settings, seed)
