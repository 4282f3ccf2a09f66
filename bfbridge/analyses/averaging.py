"""Conclusions that average over the models of a comparison: inclusion Bayes factors and posterior draws."""

import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bfbridge import stacks
from bfbridge.analyses.comparison import Comparison
from bfbridge.api import seed_of
from bfbridge.errors import ModelError
from bfbridge.formatting import Page, from_log, probability_text
from bfbridge.results import BayesFactor, Displayed

# A prior's text starts with a distribution, unless the name is pinned, a point or a function of others.
_FREE = re.compile(r"(?!Delta\b)[A-Z]\w*\(")


@dataclass(frozen=True, repr=False, eq=False)
class Inclusion(Displayed):
    """For each term, the Bayes factor of the models that have it over those that do not."""

    comparison: Comparison
    terms: Mapping[str, tuple[str, ...]]  # the models that include each term
    factors: Mapping[str, BayesFactor]

    @property
    def reliable(self) -> bool:
        return self.comparison.reliable

    @property
    def table(self) -> Any:
        """A DataFrame with a row for each term. The probabilities are those of its inclusion."""
        import pandas as pd

        columns = ("log_bf10", "error", "bf10", "prior_probability", "probability", "probability_error", "reliable")
        rows = [[getattr(each, column) for column in columns] for each in self.factors.values()]
        return pd.DataFrame(rows, pd.Index(list(self.factors), name="term"), list(columns))

    def page(self) -> Page:
        rows = [
            (
                term,
                from_log(each.log_bf10, each.error),
                f"{each.prior_probability:.3g}",
                probability_text(each.probability, each.probability_error),
                ", ".join(self.terms[term]),
            )
            for term, each in self.factors.items()
        ]
        header = ("term", "inclusion BF", "prior", "posterior probability", "in the models")
        return Page("Inclusion Bayes factors", rows, self.comparison.problems, self.comparison.notes, header)

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        values = ", ".join(f"{from_log(each.log_bf10, each.error)} for {term}" for term, each in self.factors.items())
        return (
            f"{self.comparison.paragraph()} The inclusion Bayes factors, which are the posterior odds of the models "
            f"with a term over their prior odds, were {values}."
        )


def _pooled(comparison: Comparison, members: np.ndarray) -> tuple[float, float]:
    """The log of some models' average evidence, weighted by their prior probabilities, and its error."""
    prior = np.array(comparison.prior_probs)[members]
    scores = np.array(comparison.log_relative)[members] + np.log(prior / prior.sum())
    errors = np.array([each.error for each in comparison.evidences.values()])[members]
    if not np.isfinite(total := np.logaddexp.reduce(scores)):
        return float(total), float(errors.max())
    shares = np.exp(scores - total)
    return float(total), float(np.linalg.norm(shares[shares > 0] * errors[shares > 0]))


def inclusion(comparison: Comparison, terms: Mapping[str, Collection[str]] | None = None) -> Inclusion:
    """Inclusion Bayes factors, from the result of `compare`.

    `terms` lists the models that include each term. By default a term is a variable that is free in some models only.
    """
    models = comparison.evidences
    if terms is None:
        free = {name: [key for key, text in each.priors.items() if _FREE.match(text)] for name, each in models.items()}
        terms = {term: [name for name in models if term in free[name]] for own in free.values() for term in own}
        terms = {term: members for term, members in terms.items() if len(members) < len(models)}
    if not terms:
        raise ModelError("No variable is free in only some models. Say which have each term: terms={'age': ['full']}.")
    factors = {}
    for term, members in terms.items():
        if not set() < set(members) < models.keys():
            raise ModelError(f"terms gives '{term}' the models {members!r}. List some, but not all, of {list(models)}.")
        inside = np.array([name in members for name in models])
        (one, one_error), (zero, zero_error) = _pooled(comparison, inside), _pooled(comparison, ~inside)
        factors[term] = BayesFactor(
            log_bf10=one - zero,
            error=float(np.hypot(one_error, zero_error)),
            method=" and ".join(dict.fromkeys(each.method for each in models.values())),
            names=(f"with {term}", f"without {term}"),
            prior_probability=float(np.dot(comparison.prior_probs, inside)),
            problems=comparison.problems,
            random_seed=comparison.random_seed,
            versions=comparison.versions,
        )
    return Inclusion(comparison, {term: tuple(members) for term, members in terms.items()}, factors)


def average(comparison: Comparison, absent: Mapping[str, float] | None = None, *, random_seed: Any = None) -> Any:
    """ArviZ draws from the model-averaged posterior, with each draw's model in `sample_stats`.

    It holds the variables that every model has, and those in `absent`, which gives their value in models without them.
    """
    import xarray as xr

    if not comparison.reliable:
        warnings.warn(f"The models' weights are not reliable. {' '.join(comparison.problems)}", stacklevel=2)
    absent, chances = dict(absent or {}), comparison.table["probability"]
    posteriors = {
        name: stacks.group(each.posterior, "posterior") for name, each in comparison.evidences.items() if chances[name]
    }
    posteriors = {name: xr.Dataset() if each is None else each for name, each in posteriors.items()}
    everything = list(dict.fromkeys(str(name) for each in posteriors.values() for name in each.data_vars))
    if unknown := absent.keys() - {
        *everything,
        *(name for each in comparison.evidences.values() for name in each.priors),
    }:
        raise ModelError(f"absent names '{min(unknown)}', which is in no model. Use one of {everything}.")
    names = [name for name in everything if name in absent or all(name in each for each in posteriors.values())]
    if not names:
        raise ModelError(
            f"The models share none of {everything}. Say what a missing one equals, as in absent={{'slope': 0}}."
        )
    sizes = next(each.sizes for each in posteriors.values() if each.data_vars)
    rng = np.random.default_rng(seed_of(random_seed))
    picks = rng.choice(list(posteriors), (sizes["chain"], sizes["draw"]), p=chances[list(posteriors)].to_numpy())
    averaged = {}
    for name in names:
        arrays = [each[name] if name in each else xr.DataArray(absent[name]) for each in posteriors.values()]
        widest = max(arrays, key=np.ndim)
        if not all(each.ndim <= 2 or each.sizes == widest.sizes for each in arrays):
            raise ModelError(f"'{name}' has different shapes in different models. Give each its own name.")
        averaged[name] = widest.astype(float)
        for model, array in zip(posteriors, arrays, strict=True):
            try:
                averaged[name] = xr.where(xr.DataArray(picks, dims=("chain", "draw")) == model, array, averaged[name])
            except ValueError as error:
                raise ModelError(
                    f"'{name}' has different labels in different models. Give them the same coords."
                ) from error
    found = xr.Dataset(averaged)
    groups = {"posterior": {name: found[name].values for name in names}, "sample_stats": {"model": picks}}
    coords = {str(dim): labels.values for dim, labels in found.coords.items()}
    return stacks.to_arviz(groups, coords, {name: found[name].dims[2:] for name in names})
