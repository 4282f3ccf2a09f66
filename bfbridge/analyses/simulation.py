"""Design analysis and a calibration check, from the Bayes factors of simulated data sets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bfbridge.analyses import calibration
from bfbridge.formatting import Page, with_error
from bfbridge.results import METHOD_NAMES, Displayed, Evidence, method_sentences

CALIBRATION_LEVEL = 0.001
_MOST_LOST = 0.01


@dataclass(frozen=True, repr=False, eq=False)
class Simulation(Displayed):
    """The evidence of every hypothesis (columns) for every simulated data set (rows)."""

    models: Mapping[str, Evidence]  # only their descriptions mean anything
    prior_probs: tuple[float, ...]
    sizes: np.ndarray
    truths: np.ndarray  # the column of the hypothesis that gave each data set
    log_evidences: np.ndarray
    errors: np.ndarray
    failures: Mapping[int, str]  # the rows that are left out of every summary, and why
    threshold: float
    at: Mapping[str, Any]
    random_seed: int

    @cached_property
    def _kept(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.truths)), list(self.failures))

    @cached_property
    def probabilities(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return special.softmax(self.log_evidences + np.log(self.prior_probs), axis=1)

    @property
    def datasets(self) -> Any:
        """A DataFrame with a row for each data set. `log_bf` is the true hypothesis's, over its strongest rival."""
        import pandas as pd

        rows, true = np.arange(len(self.truths)), self.truths[:, None] == np.arange(len(self.models))
        rival = np.argsort(np.where(true, np.inf, self.log_evidences), axis=1, kind="stable")[:, -2]
        with np.errstate(invalid="ignore"):
            log_bf = self.log_evidences[rows, self.truths] - self.log_evidences[rows, rival]
        columns = {
            "size": self.sizes,
            "truth": pd.Categorical.from_codes(self.truths, list(self.models)),
            "log_bf": log_bf,
            "error": np.hypot(self.errors[rows, self.truths], self.errors[rows, rival]),
            "reliable": self._kept,
        }
        return pd.DataFrame(columns | {f"P({name})": self.probabilities[:, i] for i, name in enumerate(self.models)})

    @property
    def table(self) -> Any:
        """For each size and true hypothesis, the chances of compelling and misleading evidence, with their errors."""
        import pandas as pd

        rows: dict[Any, dict[str, float]] = {}
        for key, own in self.datasets[self._kept].groupby(["size", "truth"], observed=True):
            rows[key] = {"datasets": len(own)}
            for name, sign in (("compelling", 1), ("misleading", -1)):
                excess = sign * own["log_bf"].to_numpy() - math.log(self.threshold)
                rows[key][name], rows[key][f"{name}_error"] = _chance(excess, own["error"].to_numpy())
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["size", "truth"])

    @property
    def calibration(self) -> Any:
        """A DataFrame of the `stated` probability of each hypothesis, in bins, and the share of times it was `true`."""
        import pandas as pd

        rows = {}
        for column, name in enumerate(self.models):
            stated, true = self.probabilities[self._kept, column], self.truths[self._kept] == column
            for index in np.unique(bins := calibration.bins(stated)):
                own = stated[bins == index]
                error = math.sqrt(np.sum(own * (1 - own))) / len(own)
                rows[name, index / calibration.BINS] = (len(own), own.mean(), true[bins == index].mean(), error)
        index = pd.MultiIndex.from_tuples(rows, names=["model", "from"])
        return pd.DataFrame(list(rows.values()), index, ["datasets", "stated", "true", "error"])

    @cached_property
    def calibration_p_value(self) -> float | None:
        """None if `at` was given, since the data then do not come from the priors."""
        rng = np.random.default_rng(self.random_seed).spawn(1)[0]  # The seed's own stream drew the truths.
        return None if self.at else calibration.p_value(self.probabilities[self._kept], self.truths[self._kept], rng)

    @property
    def calibrated(self) -> bool | None:
        return None if self.calibration_p_value is None else self.calibration_p_value > CALIBRATION_LEVEL

    @property
    def reliable(self) -> bool:
        return not self.problems

    def _losses(self) -> list[str]:
        lost, reason = len(self.failures), next(iter(self.failures.values()), "")
        return [f"{lost} of {len(self.truths)} data sets were left out. For the first: {reason}"] * bool(lost)

    @property
    def _many_lost(self) -> bool:
        cells = self.datasets.groupby(["size", "truth"], observed=True)["reliable"]
        return bool(cells.mean().min() < 1 - _MOST_LOST)

    @property
    def problems(self) -> tuple[str, ...]:
        wrong = (
            "The posterior probabilities are not calibrated, so an evidence is wrong. Check that each custom density "
            "is normalised and agrees with its sampler, and run cross_check()."
        )
        return (*self._losses() * self._many_lost, *[wrong] * (self.calibrated is False))

    @property
    def notes(self) -> tuple[str, ...]:
        own = dict.fromkeys(note for each in self.models.values() for note in each.notes)
        return (*self._losses() * (not self._many_lost), *own)

    def _findings(self) -> list[str]:
        meaning = (
            f"Evidence is compelling if the true hypothesis beats every rival by a factor of {self.threshold:g}, and "
            "misleading if a rival beats it by that much."
        )
        if self.calibrated is None:
            fixed = ", ".join(f"{name} = {value}" for name, value in self.at.items())
            return [meaning, f"The data were drawn at {fixed} and not from the priors, so calibration was not checked."]
        outcome = "passed" if self.calibrated else "failed"
        return [
            meaning,
            f"The calibration check {outcome} (p = {self.calibration_p_value:.2g}; it fails at {CALIBRATION_LEVEL}).",
        ]

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                str(size),
                truth,
                f"{row['datasets']:.0f}",
                *(with_error(row[k], row[f"{k}_error"]) for k in ("compelling", "misleading")),
            )
            for (size, truth), row in self.table.iterrows()
        ]

    def page(self) -> Page:
        header = ("size", "true hypothesis", "data sets", "compelling", "misleading")
        return Page("Design analysis", self._rows(), self.problems, self.notes, header, self._findings())

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        models = list(self.models.values())
        priors = ", ".join(
            f"{prior:.3g} for '{name}'" for name, prior in zip(self.models, self.prior_probs, strict=True)
        )
        chances = "; ".join("at size {0} under '{1}', {3} and {4}".format(*row) for row in self._rows())
        meaning, check = self._findings()
        versions = {name: version for each in models for name, version in each.versions.items()}
        quick = "adaptive importance sampling or, where that failed its checks, " + METHOD_NAMES["auto"]
        methods = [quick if each.method == "auto" else each.method for each in models]
        return " ".join(
            [
                f"We simulated {len(self.truths)} data sets, from hypotheses drawn with probability {priors}.",
                *(each.model_sentence() for each in models),
                meaning,
                f"The chances of compelling and of misleading evidence were: {chances}.",
                check,
                method_sentences(methods, 1.0, versions, self.random_seed, self.problems),
            ]
        )


def _chance(excess: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """The share of values from zero up. Its error counts both sampling and values that may be on the wrong side."""
    count, past = len(excess), int(np.sum(excess >= -1e-12))
    padded = (past + 2) / (count + 4)  # Agresti and Coull's, which is never zero
    # Equal data sets share one estimate, and so are misjudged together.
    _, first, copies = np.unique(excess, return_index=True, return_counts=True)
    with np.errstate(all="ignore"):
        doubt, mass = np.nan_to_num(special.ndtr(-np.abs(excess) / errors))[first], copies / count
    return past / count, math.sqrt(padded * (1 - padded) / (count + 4) + doubt @ mass**2 + (doubt @ mass) ** 2)
