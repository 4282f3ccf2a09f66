"""Bayes factors and posterior model probabilities."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bfbridge.analyses import compatibility
from bfbridge.api import Options, child_seeds, evidence_with, seed_of
from bfbridge.errors import ModelError
from bfbridge.formatting import SCALE_NAME, Page, from_log, probability_text, with_error
from bfbridge.results import BayesFactor, Displayed, Evidence, Saveable, method_sentences, model_probabilities
from bfbridge.spec import Hypothesis, Spec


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


def with_spec_improper(options: Options, models: Collection[Any]) -> Options:
    """A spec has already checked that its hypotheses share their improper priors."""
    names = {name for model in models if isinstance(model, Hypothesis) for name in model.improper}
    return replace(options, shared_improper=sorted({*options.shared_improper, *names}))


def _evidences(
    options: Options, jobs: Mapping[str, tuple[Any, Mapping[str, Any] | None]], seed: int
) -> dict[str, Evidence]:
    """Each job is a model and its pins. They share `max_seconds`, and `tol` is a ceiling on the error of a ratio."""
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
    return replace(
        evidence, problems=tuple(text for text in evidence.problems if evidence.error > tol or "above tol" not in text)
    )


def compare(
    models: Mapping[str, Any],
    prior_probs: Any = None,
    *,
    same_data: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> Comparison:
    """Posterior probabilities of several models of the same data.

    `models` is a Spec, or a dict of models or Evidences. `prior_probs` is a dict or a list, equal by default.
    `shared_improper=[...]` vouches for improper priors that all the models share, and `same_data=True` for models
    that observe different encodings of the data. Other keywords are those of `evidence`, and reach every model.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ModelError("compare() needs a Spec, or a dict of at least two named models.")
    title = ""
    if isinstance(models, Spec):
        title, prior_probs = models.title or "", models.prior_probs if prior_probs is None else prior_probs
    normalised_priors(prior_probs, list(models))
    settings, seed = with_spec_improper(Options(**options), models.values()), seed_of(random_seed)
    evidences = _evidences(settings, {name: (model, None) for name, model in models.items()}, seed)
    found = combine(evidences, prior_probs, settings.shared_improper, same_data, title, seed)
    tests = [(name, model.p_value()) for name, model in models.items() if isinstance(model, Hypothesis)]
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
    if null is None:
        raise ModelError("bayes_factor() needs a null: a second model, or pinned values such as null={'delta': 0}.")
    if not 0 < prior_probability < 1:
        raise ModelError(f"prior_probability is {prior_probability}. It must lie between 0 and 1.")
    settings, seed = with_spec_improper(Options(**options), [alternative, null]), seed_of(random_seed)
    if isinstance(null, dict):
        source = alternative.fit.source if isinstance(alternative, Evidence) else settings.read(alternative)
        label = ", ".join(f"{name} = {value}" for name, value in null.items())
        jobs = {
            label: (source, null),
            "alternative": (alternative if isinstance(alternative, Evidence) else source, None),
        }
    else:
        names = [
            model.name if isinstance(model, Hypothesis) else default
            for model, default in ((null, "null"), (alternative, "alternative"))
        ]
        jobs = dict(
            zip(
                names if len(set(names)) == 2 else ["null", "alternative"],
                [(null, None), (alternative, None)],
                strict=True,
            )
        )
    found = combine(
        _evidences(settings, jobs, seed),
        [1 - prior_probability, prior_probability],
        settings.shared_improper,
        same_data,
        seed=seed,
    )
    return found.bayes_factor(*reversed(jobs))
