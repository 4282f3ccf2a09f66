"""One model that holds all the hypotheses, and a discrete variable that chooses among them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bfbridge import fitting, prior_mass
from bfbridge.analyses.contenders import Contender
from bfbridge.api import Options, describe
from bfbridge.errors import NotApplicable
from bfbridge.estimators.budget import Budget
from bfbridge.estimators.estimate import REPLICATES, Estimate, shares
from bfbridge.estimators.explore import Explorer
from bfbridge.estimators.forward import prior_predictive_matches
from bfbridge.estimators.paths import FromPrior, move
from bfbridge.results import Evidence
from bfbridge.target import Target

_TRIAL_DRAWS, _MAX_DRAWS = 2**15, 2**20
_CHAINS, _MAX_SWEEPS = 1024, 512
_FEWEST_VISITS = 100


def _prior_draws(target: Target, rng: np.random.Generator, count: int) -> np.ndarray:
    drawn = target.sample_prior(rng, count)
    assert drawn is not None
    return drawn


def _by_rejection(targets: list[Target], rng: np.random.Generator, budget: Budget) -> tuple[np.ndarray, ...] | None:
    """Simulate the choice, the parameters and the data, and count the choices where the data match."""
    if any(target.fingerprint.count > 20 for target in targets):
        return None
    visits = np.zeros(len(targets))
    for done in range(_TRIAL_DRAWS, _MAX_DRAWS + 1, _TRIAL_DRAWS):
        for index, count in enumerate(rng.multinomial(_TRIAL_DRAWS, np.full(len(targets), 1 / len(targets)))):
            try:
                visits[index] += prior_predictive_matches(
                    targets[index], _prior_draws(targets[index], rng, count), rng
                ).sum()
            except NotApplicable:
                return None
        if visits.sum() < done / 1000:
            return None
        if (
            np.sqrt(2 / visits.min()) <= budget.tol
            or budget.out_of_time()
            or (visits.min() == 0 and done >= _MAX_DRAWS / 4)
        ):
            break
    return np.log(visits), 1 / np.sqrt(visits), visits


def _by_gibbs(targets: list[Target], rng: np.random.Generator, budget: Budget) -> tuple[np.ndarray, ...]:
    """Many chains, in which the parameters of the hypotheses that are not chosen follow their priors."""
    explorers, states = [Explorer(target, rng, budget) for target in targets], []
    for explorer in explorers:
        start = explorer.start(_CHAINS) if explorer.target.dim else None
        states.append(explorer.temper(start).x if start else _prior_draws(explorer.target, rng, _CHAINS))
    choice = np.arange(_CHAINS) % len(targets)
    history, entries = [], np.zeros(len(targets))
    while True:
        likelihoods = []
        for index, (explorer, x) in enumerate(zip(explorers, states, strict=True)):
            chosen = choice == index
            x[~chosen] = _prior_draws(explorer.target, rng, _CHAINS)[~chosen]
            if explorer.stages and chosen.any():
                path = FromPrior.of(explorer.target, explorer.stages[-1].frame, budget)
                x[chosen] = move(path, path.place(x[chosen], 1.0), 1.0, explorer.step, rng)[0].x
            likelihoods.append(explorer.target.densities(x)[1])
        following = (np.array(likelihoods) + rng.gumbel(size=(len(targets), _CHAINS))).argmax(0)
        history.append(
            (np.eye(len(targets))[following], np.bincount(following[following != choice], minlength=len(targets)))
        )
        choice, sweeps = following, len(history)
        if sweeps >= 32 and sweeps & (sweeps - 1) == 0:
            # The first half is warm-up. It is long enough once the chains have switched several times each.
            visits, entries = (np.sum(part, axis=0) for part in zip(*history[sweeps // 2 :], strict=True))
            groups = visits.reshape(REPLICATES, -1, len(targets)).sum(1)
            total, best = groups.sum(0), groups.sum(0).argmax()
            errors = 1.1 * (groups / total - (groups / total)[:, [best]]).std(0, ddof=1) * np.sqrt(REPLICATES)
            # Chains start spread evenly, and forget that at the rate at which they leave the less likely hypotheses.
            forgotten = np.nan_to_num(np.delete(entries / total, best)).min() * sweeps / 2 > 8 - np.log(
                shares(np.log(total)).min()
            )
            if (
                (forgotten and errors.max() <= budget.tol)
                or sweeps >= _MAX_SWEEPS
                or budget.out_of_time()
                or (not total.all() and sweeps >= 64)
            ):
                return np.log(total), errors, entries * forgotten + (total > 0)


def evidences(options: Options, jobs: Mapping[str, Contender], seed: int) -> dict[str, Evidence]:
    """Log evidences up to a constant that they share."""
    if any(isinstance(model, Evidence) for model, _ in jobs.values()) or options.shared_improper:
        raise NotApplicable("'supermodel' needs the models themselves, with proper priors. Use method='auto'.")
    rng, budget = np.random.default_rng(seed), options.budget()
    with budget.running("bfbridge", options.progressbar):
        sources = [options.read(model) for model, _ in jobs.values()]
        prepared = (
            fitting.prepare(source, rng, budget, null) for source, (_, null) in zip(sources, jobs.values(), strict=True)
        )
        targets = [prior_mass.with_exact_draws(target, rng, budget) for target in prepared]
        if not all(target.model.separable for target in targets):
            raise NotApplicable(
                "'supermodel' draws from the priors, and one cannot be told from its likelihood. Use method='auto'."
            )
        logs, errors, visits = _by_rejection(targets, rng, budget) or _by_gibbs(targets, rng, budget)
    if not visits.all():
        raise NotApplicable(
            f"The supermodel never visited '{list(jobs)[visits.argmin()]}', so it has no estimate. Use method='auto'."
        )
    found = {}
    for name, source, target, log, error, count in zip(jobs, sources, targets, logs, errors, visits, strict=True):
        problems = (
            budget.shortfall(error)
            if count >= _FEWEST_VISITS
            else ["The supermodel seldom moved to this hypothesis. Use method='auto'."]
        )
        fit = fitting.Fit(source, target, Estimate(float(log), float(error), tuple(problems)), seed)
        found[name] = replace(describe(fit, "supermodel"), method="supermodel", fitted=None)
    return found
