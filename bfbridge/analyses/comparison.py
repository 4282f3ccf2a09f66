"""Finished evidences side by side: their Bayes factors and posterior model probabilities."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bfbridge.analyses import compatibility
from bfbridge.errors import ModelError
from bfbridge.formatting import SCALE_NAME, Page, from_log, probability_text, with_error
from bfbridge.results import BayesFactor, Displayed, Evidence, Saveable, method_sentences, model_probabilities


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Displayed, Saveable):
    """Several models of the same data. The first is the null."""

    evidences: Mapping[str, Evidence]
    log_relative: tuple[float, ...]  # the log evidences, up to a shared constant if a prior is improper
    prior_probs: tuple[float, ...]
    title: str = ""
    remarks: tuple[str, ...] = ()  # the notes that are about the comparison and not one model
    random_seed: int | None = None

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(f"'{name}': {text}" for name, each in self.evidences.items() for text in each.problems)

    @property
    def notes(self) -> tuple[str, ...]:
        owners: dict[str, list[str]] = {}
        for name, each in self.evidences.items():
            for note in each.notes:
                owners.setdefault(note, []).append(name)
        own = (
            note if len(names) == len(self.evidences) else f"In {', '.join(map(repr, names))}: {note}"
            for note, names in owners.items()
        )
        return (*self.remarks, *own)

    @cached_property
    def _records(self) -> dict[str, dict[str, Any]]:
        logs, errors = np.array(self.log_relative), np.array([each.error for each in self.evidences.values()])
        probabilities, probability_errors = model_probabilities(logs, errors, np.array(self.prior_probs))
        with np.errstate(divide="ignore"):
            order = np.argsort(-(logs + np.log(self.prior_probs)), kind="stable")
        names, best = list(self.evidences), order[0]
        return {
            names[i]: {
                "rank": rank,
                "log_evidence": self.evidences[names[i]].log_evidence,
                "error": float(errors[i]),
                "log_bf": float(logs[i] - logs[best]),
                "log_bf_error": float(np.hypot(errors[i], errors[best])) if rank else 0.0,
                "prior_probability": self.prior_probs[i],
                "probability": float(probabilities[i]),
                "probability_error": float(probability_errors[i]),
                "reliable": self.evidences[names[i]].reliable,
                "method": self.evidences[names[i]].method,
            }
            for rank, i in enumerate(order)
        }

    @property
    def table(self) -> Any:
        """A DataFrame, most probable first. `log_bf` is each model's log Bayes factor over the first."""
        import pandas as pd

        return pd.DataFrame.from_dict(self._records, orient="index")

    def bayes_factor(self, alternative: str, null: str) -> BayesFactor:
        """The Bayes factor between two of the models."""
        one, zero = (list(self.evidences).index(name) for name in (alternative, null))
        pair = replace(self, evidences={name: self.evidences[name] for name in (alternative, null)})
        evidences = tuple(pair.evidences.values())
        return BayesFactor(
            log_bf10=self.log_relative[one] - self.log_relative[zero],
            error=math.hypot(*(each.error for each in evidences)),
            method=" and ".join(dict.fromkeys(each.method for each in evidences)),
            names=(alternative, null),
            prior_probability=self.prior_probs[one] / (self.prior_probs[one] + self.prior_probs[zero]),
            notes=pair.notes,
            problems=pair.problems,
            evidences=evidences,
            random_seed=self.random_seed,
            versions=self.versions,
        )

    @property
    def versions(self) -> dict[str, str]:
        return {name: version for each in self.evidences.values() for name, version in each.versions.items()}

    def _headline(self) -> BayesFactor:
        """Of two models, the second over the first; of more, the most probable over the next."""
        return self.bayes_factor(*(list(self.evidences)[::-1] if len(self.evidences) == 2 else list(self._records)[:2]))

    def to_dict(self) -> dict[str, Any]:
        """What `bfbridge compare --json` prints."""
        headline = self._headline()
        ratio = dict(zip(("alternative", "null"), headline.names, strict=True)) | {
            "log_bf10": headline.log_bf10,
            "error": headline.error,
            "verdict": headline.verdict,
        }
        extras = {
            "reliable": self.reliable,
            "problems": self.problems,
            "notes": self.notes,
            "random_seed": self.random_seed,
        }
        return {"title": self.title, "models": self._records, "bayes_factor": ratio} | extras

    def page(self) -> Page:
        rows = [
            (
                name,
                "arbitrary" if math.isnan(row["log_evidence"]) else with_error(row["log_evidence"], row["error"]),
                from_log(row["log_bf"], row["log_bf_error"]) if row["rank"] else "1",
                f"{row['prior_probability']:.3g}",
                probability_text(row["probability"], row["probability_error"]),
                row["method"],
            )
            for name, row in self._records.items()
        ]
        headline = self._headline()
        values = (from_log(sign * headline.log_bf10, headline.error) for sign in (1, -1))
        summary = ["BF10 = {} and BF01 = {}, where 1 is '{}' and 0 is '{}'.".format(*values, *headline.names)]
        summary += [f"That is {headline.verdict} ({SCALE_NAME} scale)."] * bool(headline.verdict and self.reliable)
        header = ("model", "log evidence", "BF against the best", "prior", "posterior probability", "method")
        return Page(self.title or "Model comparison", rows, self.problems, self.notes, header, summary)

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        if len(self.evidences) == 2:
            return self._headline().paragraph()
        (best, _), *rest = self._records.items()
        factors = ", ".join(f"{from_log(-row['log_bf'], row['log_bf_error'])} over '{name}'" for name, row in rest)
        chances = ", ".join(
            f"{probability_text(row['probability'], row['probability_error'])} for '{name}' (prior "
            f"{row['prior_probability']:.3g})"
            for name, row in self._records.items()
        )
        models = list(self.evidences.values())
        how = method_sentences(
            [each.method for each in models],
            max(each.error for each in models),
            self.versions,
            self.random_seed,
            self.problems,
        )
        sentences = [f"We compared {len(models)} models.", *(each.model_sentence() for each in models)]
        return " ".join(
            [
                *sentences,
                f"The Bayes factors of '{best}' were {factors}.",
                f"The posterior probabilities were {chances}.",
                how,
            ]
        )


def normalised_priors(
    prior_probs: Mapping[str, float] | Sequence[float] | None, names: Sequence[str]
) -> tuple[float, ...]:
    if isinstance(prior_probs, Mapping):
        prior_probs = [prior_probs[name] for name in names] if set(prior_probs) == set(names) else []
    weights = np.ones(len(names)) if prior_probs is None else np.asarray(prior_probs, float)
    if weights.shape != (len(names),) or not np.all((weights > 0) & np.isfinite(weights)):
        raise ModelError(f"prior_probs must give one positive number for each of {list(names)}.")
    return tuple((weights / weights.sum()).tolist())


def combine(
    evidences: Mapping[str, Evidence],
    prior_probs: Any = None,
    shared_improper: Collection[str] = (),
    same_data: bool = False,
    title: str = "",
    seed: int | None = None,
) -> Comparison:
    """Check that finished evidences belong together, and compare them."""
    evidences = {name: replace(each, name=name) for name, each in evidences.items()}
    logs = tuple(each.log_evidence for each in evidences.values())
    for name, log in zip(evidences, logs, strict=True):
        if math.isnan(log):
            raise ModelError(
                f"'{name}' has no evidence of its own, as it came from a supermodel or has an improper prior. "
                "Compare the models themselves."
            )
    remarks = compatibility.check_same_data(evidences, same_data) + compatibility.automatic_prior_notes(evidences)
    if max(logs) == -math.inf:
        raise ModelError(
            f"The data are impossible under every one of {list(evidences)}. "
            "Check the data, or add a model that allows them."
        )
    if shared := compatibility.check_shared_improper(evidences, shared_improper):
        remarks.append(
            f"The improper prior of {', '.join(map(repr, shared))} cancels in the ratio, but no model has an "
            "evidence of its own."
        )
    if shared or any(each.method == "supermodel" for each in evidences.values()):
        evidences = {name: replace(each, log_evidence=math.nan) for name, each in evidences.items()}
    return Comparison(evidences, logs, normalised_priors(prior_probs, list(evidences)), title, tuple(remarks), seed)
