"""A Bayes factor at each of a run of settings: the part that sensitivity and sequential analyses share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bfbridge.analyses.comparison import combine
from bfbridge.api import Options, describe
from bfbridge.formatting import Page, from_log, with_error
from bfbridge.messages import listing, located
from bfbridge.results import BayesFactor, Displayed, Evidence, method_sentences

if TYPE_CHECKING:
    from bfbridge.backends.sources import Source
    from bfbridge.estimators.estimate import Estimate
    from bfbridge.target import Target

_ROWS_SHOWN = 10
Stops = Sequence[tuple["Source", "Target"]]


def estimates(stops: Stops, settings: Options, rng: np.random.Generator) -> list["Estimate"]:
    """The integral of each Target, with neighbours sharing draws where they can."""
    from bfbridge import fitting
    from bfbridge.analyses import reweighting
    from bfbridge.methods import resolve

    method = resolve(settings.method)

    def estimate(index: int) -> "Estimate":
        budget = settings.budget(polish=False)
        with budget.running(f"bfbridge, point {index + 1} of {len(stops)}", settings.progressbar):
            return fitting.estimate(*stops[index], method, rng, budget)

    with settings.budget().running("", progressbar=False):
        return reweighting.along([target for _, target in stops], estimate, settings.tol, rng)


def estimated(stops: Stops, settings: Options, seed: int) -> list[Evidence]:
    """The Evidence of each prepared Target."""
    from bfbridge.fitting import Fit

    found = estimates(stops, settings, np.random.default_rng(seed))
    fits = (Fit(*stop, each, seed) for stop, each in zip(stops, found, strict=True))
    return [describe(fit, settings.method_name) for fit in fits]


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Displayed):
    """The Bayes factor at each of `values`. `error` is the standard error of each log."""

    name: str
    values: np.ndarray
    log_bf10: np.ndarray
    error: np.ndarray
    reweighted: np.ndarray  # true where draws were reused
    failures: tuple[tuple[str, ...], ...]  # the failed diagnostics at each value
    threshold: float
    reference: BayesFactor  # at one value, for its names, priors and notes
    stated: float | None  # that value, if it is the one that the models state

    @classmethod
    def of(
        cls,
        name: str,
        values: np.ndarray,
        evidences: Mapping[str, Sequence[Evidence]],
        threshold: float,
        stated: float | None,
        settings: Options,
        same_data: bool,
        seed: int,
    ) -> Self:
        """`evidences` has the null's at each value, and then the alternative's."""
        factors = []
        for value, *both in zip(values, *evidences.values(), strict=True):
            with located(f"{name} = {value:g}"):
                named = dict(zip(evidences, both, strict=True))
                comparison = combine(named, None, settings.shared_improper, same_data, seed=seed)
            factors.append(comparison.bayes_factor(*reversed(named)))
        reference = factors[0 if stated is None else values.tolist().index(stated)]
        return cls(
            name,
            values,
            np.array([each.log_bf10 for each in factors]),
            np.array([each.error for each in factors]),
            np.array([any("reweighted" in one.diagnostics for one in each.evidences) for each in factors]),
            tuple(each.problems for each in factors),
            threshold,
            replace(reference, evidences=tuple(replace(each, fitted=None) for each in reference.evidences)),
            stated,
        )

    def named(self, alternative: str, null: str) -> Self:
        """The same curve, with other names for its models."""
        names = (alternative, null)
        evidences = tuple(replace(each, name=name) for each, name in zip(self.reference.evidences, names, strict=True))
        return replace(self, reference=replace(self.reference, names=names, evidences=evidences))

    @property
    def trusted(self) -> np.ndarray:
        """True at each value whose diagnostics passed."""
        return np.array([not each for each in self.failures])

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> tuple[str, ...]:
        if not (failed := np.flatnonzero(~self.trusted)).size:
            return ()
        where = listing((f"{value:.4g}" for value in self.values[failed]), limit=8)
        return (f"The diagnostics failed at {self.name} = {where}. At the first, {' '.join(self.failures[failed[0]])}",)

    @property
    def notes(self) -> tuple[str, ...]:
        return self.reference.notes

    @property
    def table(self) -> Any:
        """A DataFrame with a row for each value."""
        import pandas as pd

        with np.errstate(over="ignore"):
            columns = {"log_bf10": self.log_bf10, "error": self.error, "bf10": np.exp(self.log_bf10)}
        flags = {"reliable": self.trusted, "reweighted": self.reweighted}
        return pd.DataFrame(columns | flags, index=pd.Index(self.values, name=self.name))

    def _sides(self, margin: float = 0.0) -> np.ndarray:
        """1 or -1 where the Bayes factor is past the threshold, by `margin` errors or more, and 0 between."""
        past = np.abs(self.log_bf10) - margin * self.error >= math.log(self.threshold) - 1e-12
        return np.where(past, np.sign(self.log_bf10), 0).astype(int)

    def _side_text(self, side: int) -> str:
        if not side:
            return f"neither hypothesis by a factor of {self.threshold:g}"
        return f"'{self.reference.names[int(side < 0)]}' by a factor of {self.threshold:g} or more"

    def _value_text(self, index: int) -> str:
        return from_log(self.log_bf10[index], self.error[index])

    def _title(self) -> str:
        raise NotImplementedError

    def _findings(self) -> list[str]:
        raise NotImplementedError

    def page(self) -> Page:
        shown = np.unique(np.linspace(0, len(self.values) - 1, _ROWS_SHOWN).round().astype(int))
        rows = [
            (f"{self.values[i]:.5g}", self._value_text(i), with_error(self.log_bf10[i], self.error[i])) for i in shown
        ]
        title = "{}: '{}' (1) over '{}' (0)".format(self._title(), *self.reference.names)
        return Page(title, rows, self.problems, self.notes, (self.name, "BF10", "log BF10"), self._findings())

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        reference, worst = self.reference, float(self.error.max())
        sentences = ["We compared the hypothesis '{}' (H1) with '{}' (H0).".format(*reference.names)]
        sentences += [each.model_sentence() for each in reference.evidences]
        sentences.append(
            f"We computed the Bayes factor at {len(self.values)} values of {self.name}, from {self.values[0]:.5g} to "
            f"{self.values[-1]:.5g}" + f", with an error of at most {worst:.2g} in its log" * bool(worst) + "."
        )
        methods = reference.method.split(" and ") + ["reweighting those draws"] * bool(self.reweighted.any())
        how = method_sentences(methods, worst, reference.versions, reference.random_seed, self.problems)
        return " ".join([*sentences, *self._findings(), how])
