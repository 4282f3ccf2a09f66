"""Makes sure that a Target's prior integrates to one: measures and divides out its mass, or refuses the model."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np
from scipy import stats

from bfbridge.errors import ModelError
from bfbridge.estimators.auto import Auto
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import Estimate, log_mean
from bfbridge.messages import improper_priors, quoted
from bfbridge.target import Target

_PROBES = 256
_INDISTINGUISHABLE = 2e-3  # nats


def with_ancestors(target: Target, terms: Iterable[str]) -> set[str]:
    found, waiting = set(), list(terms)
    while waiting:
        if (term := waiting.pop()) not in found:
            found.add(term)
            waiting += target.reads[term]
    return found


def part(target: Target, terms: Iterable[str], potentials: Collection[str] = ()) -> Target:
    """The prior of the given terms and their ancestors, alone. `potentials` are to count as prior."""
    model = replace(
        target.model,
        inputs=target.arguments["inputs"],
        potentials={**target.model.potentials, **dict.fromkeys(potentials, "prior")},
    )
    return replace(
        Target.of(model, target.arguments["pins"], only=with_ancestors(target, terms)), exact_prior_draws=False
    )


def _measure(prior: Target, rng: np.random.Generator, budget: Budget) -> Estimate:
    if not prior.dim:
        return Estimate(float(prior.densities(np.zeros((1, 0)))[0][0]), 0.0)
    return Auto()(prior, rng, budget)


def _is_one(mass: Estimate) -> bool:
    return not mass.problems and abs(mass.log_value) < max(4 * mass.error, _INDISTINGUISHABLE)


def _refuse_improper(target: Target, allowed: Collection[str]) -> list[str]:
    improper = [
        name for name, site in target.sites.items() if site.prior == "improper" and name in target.layout.prior_terms
    ]
    if refused := [name for name in improper if name not in allowed]:
        raise improper_priors(refused)
    return improper


def _refuse_undeclared(target: Target, rng: np.random.Generator, budget: Budget) -> None:
    """A potential needs no role if the prior keeps its mass of one with the potential in it."""
    undeclared = [name for name, role in target.model.potentials.items() if role is None]
    if not target.model.observed and "likelihood" not in target.model.potentials.values():
        remedy = (
            f", or declare the likelihood with potentials={{'{undeclared[0]}': 'likelihood'}}" if undeclared else ""
        )
        raise ModelError(
            f"The model has no observed data: all of {quoted(target.sites) or 'its variables'} are latent. "
            f"Pass the data as observed= or obs= (a NumPyro model may need model_args or model_kwargs){remedy}."
        )
    if not undeclared:
        return
    draws, harmless = target.sample_prior(rng, 2048), False
    if draws is not None:
        terms = target.pointwise(draws[: max(8, int(0.2 / target.seconds))], rng)
        total = np.sum([terms[name].reshape(len(terms[name]), -1).sum(1) for name in undeclared], axis=0)
        plausible = abs(log_mean(total)) < 0.02 + 5 * np.exp(total - log_mean(total)).std() / np.sqrt(len(total)) < 1
        harmless = bool(plausible) and (
            (not any(target.reads[name] for name in undeclared) and not total.any())
            or _is_one(_measure(part(target, undeclared, undeclared), rng, budget))
        )
    if not harmless:
        raise ModelError(
            f"The potential {quoted(undeclared)} changes the evidence in one way as part of the prior, which is then "
            "renormalised, and in another as part of the likelihood. Say which it is: "
            f"potentials={{'{undeclared[0]}': 'prior'}} or 'likelihood'."
        )


def _forward_draws(target: Target, rng: np.random.Generator, count: int) -> np.ndarray:
    """Positions by the model's own samplers, NaN where a variable could not be drawn. None are rejected."""
    values = target.draw_prior(rng, count) if target.dim else None
    return np.empty((0, target.dim)) if values is None else target.unconstrain(values, rng)


def _sometimes_invalid(target: Target, draws: np.ndarray, rng: np.random.Generator) -> list[str]:
    """The variables whose own density is undefined somewhere, as when their parents give them bad parameters."""
    # A discrete variable that is sampled often lands outside its support, which is no fault of its parents.
    sampled = [name for name in target.slices if target.sites[name].integers]
    if not (latents := [name for name in target.layout.prior_terms if name in target.sites and name not in sampled]):
        return []
    # One coordinate in ten goes far out, where a normal parent would turn negative.
    shape = (max(len(draws), 16), target.dim)
    probes = rng.standard_normal(shape) * np.where(rng.random(shape) < 0.1, 4, 1)
    # Draws at which a bounded variable is extreme may fail by overflow alone.
    bounded = [part for name, part in target.slices.items() if target.sites[name].support != "real"]
    extreme = np.hstack([draws[:, :0], *(np.abs(draws[:, part]) > 10 for part in bounded)]).any(1)
    probes = np.vstack([probes, np.nan_to_num(draws[~extreme])])
    if not len(probes := probes[~np.isfinite(target.gradients(probes).log_prior)]):
        return []
    terms = target.pointwise(probes, rng)
    return [name for name in latents if not np.isfinite(terms[name]).all()]


def _refuse_heavy_ends(prior: Target, name: str) -> None:
    """A proper density holds less and less mass in each doubling of the distance, along every axis."""
    if name not in prior.slices:
        return
    axes = np.eye(prior.dim)[prior.slices[name]][:8]
    distances = (1e20, 1e40) if prior.sites[name].support == "real" else (100.0, 200.0)
    near, far = (prior.densities(np.vstack([axes, -axes]) * each)[0] + np.log(each) for each in distances)
    if np.any(np.isfinite(far) & (far > near - 0.01)):
        raise ModelError(f"The custom density of '{name}' does not fall off, so it is improper. Use a proper density.")


def _notes_on_draws(target: Target, draws: np.ndarray) -> list[str]:
    if not len(draws := draws[np.isfinite(draws).all(1)]):
        return []
    limited = [name for name in target.slices if np.isfinite(target.sites[name].safe_range[0])]
    if diffuse := [name for name in limited if (np.abs(draws[:, target.slices[name]]) > 20).mean() > 0.3]:
        return [
            f"The prior of {quoted(diffuse)} is very diffuse, and the Bayes factor depends on its width. Use one "
            "that you believe."
        ]
    prior, likelihood = target.densities(draws)
    if not 0.02 < (share := np.mean(likelihood[np.isfinite(prior)] == -np.inf)) < 1:
        return []
    return [
        f"On about {share:.0%} of the prior, the likelihood has invalid parameters or gives the data no probability. "
        f"That part counts as zero, which costs {-np.log1p(-share):.1g} nats against a prior that left it out."
    ]


def normalised(
    target: Target,
    rng: np.random.Generator,
    budget: Budget,
    shared_improper: Collection[str] = (),
    mass_of: Callable[[tuple[str, ...]], Estimate] | None = None,
) -> Target:
    """The Target with its prior's mass divided out, and notes on all that was mended.

    `mass_of` gives the mass of the named terms' `part`, for a caller that has a cheaper way to it.
    """
    improper = _refuse_improper(target, shared_improper)
    present = [target.sites[name] for name in target.layout.prior_terms if name in target.sites]
    restricted = [site.name for site in present if site.prior == "restricted"]
    custom = [site.name for site in present if site.prior == "custom"]
    # A potential on improper variables alone is part of their shared prior, as in Jeffreys'.
    potentials = [
        name
        for name in target.layout.prior_terms
        if name not in target.sites and not target.reads[name] <= set(improper)
    ]
    target.start_compiling()
    draws = _forward_draws(target, rng, _PROBES if target.seconds < 1e-3 else 16)
    invalid = [
        name
        for name in _sometimes_invalid(target, draws, rng)
        if name not in improper and not with_ancestors(target, [name]) & set(improper)
    ]
    suspects = list(dict.fromkeys(restricted + custom + potentials + invalid))
    target = replace(target, exact_prior_draws=not (suspects or improper))
    _refuse_undeclared(target, rng, budget)
    notes = [*target.model.notes, *(site.mend for site in present if site.mend), *_notes_on_draws(target, draws)]
    if not suspects:
        return replace(target, notes=tuple(notes))
    if tied := with_ancestors(target, suspects) & set(improper):
        raise ModelError(
            f"The prior of {quoted(suspects)} has to be renormalised, but it depends on the improper "
            f"{quoted(tied)}. Use a proper prior there."
        )
    for name in custom:
        _refuse_heavy_ends(part(target, [name]), name)
        # If the missing constant varies with the parents, no single number mends it.
        if target.reads[name] and not _is_one(mass := _measure(part(target, [name]), rng, budget)):
            raise ModelError(
                f"The custom density of '{name}' has a log mass of {mass.log_value:.3g}, not 0, and what is missing "
                f"may depend on {quoted(sorted(target.reads[name]))}. Normalise the density, or build it from a "
                "library distribution."
            )
    budget.stage("measuring the prior's mass")
    mass = mass_of(tuple(suspects)) if mass_of else _measure(part(target, suspects), rng, budget)
    if mass.log_value == -np.inf:
        raise ModelError(
            f"The prior of {quoted(suspects)} has no mass that could be found: its constraint or its parameters are "
            "never valid, or its density is infinite in floating point. If a scale is pinned at zero, write the "
            "hierarchy in non-centred form."
        )
    if custom and mass.error > 0.1:
        raise ModelError(
            f"The mass of the custom density of {quoted(custom)} could not be measured, so it may be "
            "improper. Use a proper, normalised density."
        )
    if _is_one(mass) and not (restricted or potentials):
        return replace(target, notes=tuple(notes))
    parents = sorted(
        {parent for name in suspects if name in target.sites for parent in target.reads[name]} - set(suspects)
    )
    tilt = f" The restriction also alters the prior of {quoted(parents)}." if parents else ""
    notes.append(
        f"The prior of {quoted(suspects)} has mass {np.exp(mass.log_value):.4g}, so it was renormalised, by "
        f"{-mass.log_value:+.4g} nats.{tilt}"
    )
    problems = tuple(f"In measuring the prior's mass: {problem}" for problem in mass.problems)
    return replace(
        target, log_prior_mass=mass.log_value, log_prior_mass_error=mass.error, notes=tuple(notes), problems=problems
    )


def _draws_follow_density(target: Target, rng: np.random.Generator) -> bool:
    """Stein's identity: under the density, f' + f * score averages zero for any bounded f."""
    if (x := target.sample_prior(rng, 1024 if target.seconds < 1e-3 else 64)) is None:
        return False
    smooth = np.setdiff1d(
        np.flatnonzero(((x > target.safe_range[0]) & (x < target.safe_range[1])).all(0)), target.stepped
    )
    score, spread = target.gradients(x, 0.0).gradient[:, smooth], stats.iqr(x[:, smooth], axis=0)
    odd = np.tanh((x[:, smooth] - np.median(x[:, smooth], axis=0)) / spread)
    even = 1 - odd**2
    terms = np.hstack([even + odd * score * spread, even * (score * spread - 2 * odd)])
    return bool(np.all(np.abs(terms.mean(0)) < 5.5 * terms.std(0) / np.sqrt(len(x))))


def with_exact_draws(target: Target, rng: np.random.Generator, budget: Budget) -> Target:
    """For methods that start from the prior: if its own sampler will not do, draw from it as from a posterior."""
    if not target.dim or (target.exact_prior_draws and _draws_follow_density(target, rng)):
        return target
    return replace(
        target, prior_sampler=Auto()(part(target, target.layout.prior_terms), rng, budget).draw, exact_prior_draws=True
    )
