"""Compares two writings of one model, term by term at common points."""

import numpy as np

from bfbridge.errors import NotApplicable
from bfbridge.fitting import Fit

_POINTS = 32


def differences(one: Fit, other: Fit, rng: np.random.Generator) -> list[str]:
    """A sentence for each variable whose log density differs between the two."""
    shapes = [{name: site.shape for name, site in fit.target.sites.items()} for fit in (one, other)]
    if unlike := sorted(name for name, _ in shapes[0].items() ^ shapes[1].items()):
        raise NotApplicable(
            f"'{unlike[0]}' is absent from one of the two or has another shape there, so they share no points."
        )
    draws = [
        fit.target.constrain(fit.positions(_POINTS, rng), rng, derived=False)
        for fit in (one, other)
        if fit.estimate.log_value > -np.inf
    ]
    if shapes[0] and draws:
        points = {name: np.concatenate([each[name] for each in draws]) for name in shapes[0]}
        terms = [fit.target.constrained_densities(points) for fit in (one, other)]
    else:
        terms = [fit.target.pointwise(np.zeros((1, fit.target.dim)), rng) for fit in (one, other)]
    first, second = ({name: value.reshape(len(value), -1).sum(1) for name, value in each.items()} for each in terms)
    pairs = {f"'{name}'": (first[name], second[name]) for name in first if name in second}
    if renamed := sorted(first.keys() ^ second.keys()):
        totals = (sum(each[name] for name in renamed if name in each) + np.zeros(1) for each in (first, second))
        pairs[" and ".join(map(repr, renamed))] = tuple(totals)  # type: ignore[assignment]
    found = []
    for name, (a, b) in pairs.items():
        with np.errstate(invalid="ignore"):
            gap = np.where(np.isclose(a, b, rtol=1e-7, atol=1e-6), 0.0, a - b)
        if gap.any():
            part = "prior" if name.strip("'") in one.target.layout.prior_terms else "likelihood"
            size = (
                f"a constant {gap[0]:+.3g}"
                if np.allclose(gap, gap[0], atol=1e-6)
                else f"up to {np.nanmax(np.abs(gap)):.3g}"
            )
            found.append(f"The log {part} of {name} differs by {size} nats.")
    return found
