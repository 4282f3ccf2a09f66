"""Design analysis and a calibration check, from the Bayes factors of simulated data sets."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from bfbridge.analyses import calibration, contenders, jobs
from bfbridge.analyses.comparison import normalised_priors
from bfbridge.analyses.trials import Data, EstimatedTrials, ExactTrials, Score, Trials
from bfbridge.api import child_seeds, seed_of
from bfbridge.errors import ModelError
from bfbridge.formatting import Page, with_error
from bfbridge.results import METHOD_NAMES, Displayed, Evidence, method_sentences
from bfbridge.spec import Spec, numeric
from bfbridge.spec.messages import located

CALIBRATION_LEVEL = 0.001
_DATASETS_IN_A_JOB = 50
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


def _resized(spec: Spec, name: str | None, size: int) -> Spec:
    if name is None:
        if spec.rows == 1:
            raise ModelError(
                "The spec has no rows to repeat. Name the number that holds its size: sizes={'n': [20, 50]}."
            )
        # Steps of the golden ratio keep groups in proportion, whether their rows come in blocks or alternate.
        order = np.argsort(np.arange(spec.rows) * (math.sqrt(5) - 1) / 2 % 1)
        return spec.take(np.sort(np.resize(order, size)))
    values = {name: np.full(np.shape(spec.data.numbers(name)), size)}
    # The spec's own observations may be impossible at this size, so a simulated data set takes their place.
    definition = list(spec.definitions.values())[-1]
    return spec.with_values(
        **values, **numeric.simulate(definition, spec.data.with_values(values), np.random.default_rng(0))
    )


def _designs(
    models: Any, sizes: Sequence[int] | Mapping[str, Sequence[int]] | None
) -> Iterator[tuple[int | None, Any]]:
    """Each size with its models, made only when they are needed: a function may resize the same ones in place."""
    if sizes is None and not callable(models):
        yield None, models
        return
    name, values = next(iter(sizes.items())) if isinstance(sizes, Mapping) and len(sizes) == 1 else (None, sizes)
    if (wanted := np.atleast_1d(np.asarray(values))).dtype.kind not in "iu" or wanted.min() < 1:
        raise ModelError(f"sizes is {sizes!r}. Use whole numbers from 1 up, as in sizes=[20, 50].")
    if not (isinstance(models, Spec) or callable(models)):
        raise ModelError(
            "These models have one size. Pass a function that takes a size and returns the dict of models."
        )
    for size in np.unique(wanted).tolist():
        with located(f"size {size}"):
            design = _resized(models, name, size) if isinstance(models, Spec) else models(size)
        yield size, design


def _scores(trials: Trials, datasets: Sequence[Data], seed: int, executor: Executor | None) -> list[list[Score]]:
    """Each distinct data set is scored once."""
    keys = [b"".join(np.asarray(value, float).tobytes() for value in data.values()) for data in datasets]
    distinct = dict(zip(keys, datasets, strict=True))
    work = list(distinct.values())
    chunks = [work[start : start + _DATASETS_IN_A_JOB] for start in range(0, len(work), _DATASETS_IN_A_JOB)]
    # An error in a data set that recurs does not average out, so the time saved goes into precision.
    tol = trials.settings.tol * max(math.sqrt(len(work) / len(datasets)), 0.1)
    items = [(chunk, child, tol) for chunk, child in zip(chunks, child_seeds(seed, len(chunks)), strict=True)]
    rows: list[list[Score]] = []
    for chunk, result in zip(chunks, jobs.run(trials, items, executor, trials.settings.progressbar), strict=True):
        rows += (
            [[Score(np.nan, np.nan, result.reason)] * len(trials.models)] * len(chunk)
            if isinstance(result, jobs.Failure)
            else result
        )
    scored = dict(zip(distinct, rows, strict=True))
    return [scored[key] for key in keys]


def _problem(scores: Sequence[Score], truth: int) -> str:
    """A rival that finds the data impossible wherever it looks has lost, and that is no failure."""
    doubts = [each.problem for i, each in enumerate(scores) if each.log_evidence != -np.inf or i == truth]
    impossible = "The hypothesis that gave the data finds them impossible." * (scores[truth].log_evidence == -np.inf)
    return next(filter(None, doubts), impossible)


def simulate(
    models: Mapping[str, Any] | Callable[[int], Mapping[str, Any]],
    sizes: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
    *,
    datasets: int = 1000,
    threshold: float = 10.0,
    prior_probs: Any = None,
    at: Mapping[str, Any] | None = None,
    executor: Executor | None = None,
    tol: float = 0.1,
    random_seed: Any = None,
    **options: Any,
) -> Simulation:
    """Draw data sets from the hypotheses, and compare the hypotheses on each.

    Parameters
    ----------
    models
        A Spec, a dict of models, or a function that makes either from a sample size. Their observed values only give
        the shape of a data set; predictors stay as they are.
    sizes
        Sample sizes: the function's arguments, numbers of a spec's rows, or values of one of its numbers, as in
        `{"n": [20, 50]}`.
    datasets
        How many to draw at each size. Each comes from a hypothesis drawn by `prior_probs`.
    threshold
        The Bayes factor that counts as compelling.
    at
        Values that generate the data in place of draws from the prior, in each model that has the variable.
    executor
        Runs the jobs. The result is the same without one.
    tol
        A ceiling on the error of each log Bayes factor.

    Other keywords are those of `compare`.
    """
    contenders.check_threshold(threshold)
    if not isinstance(datasets, int | np.integer) or datasets < 1:
        raise ModelError(f"datasets is {datasets!r}. Use a whole number from 1 up.")
    seed, at = seed_of(random_seed), dict(at or {})
    rng, described = np.random.default_rng(seed), dict[str, Evidence]()
    all_sizes, all_truths, scores = [], [], []
    for size, design in _designs(models, sizes):
        if not isinstance(design, Mapping) or len(design) < 2 or list(design) != list(described or design):
            raise ModelError(
                "simulate() needs a Spec, or a dict of two or more models with the same names at every size."
            )
        stated = design.prior_probs if isinstance(design, Spec) and prior_probs is None else prior_probs
        prior = normalised_priors(stated, list(design))
        settings = contenders.settings_for(design.values(), options | {"tol": tol})
        closed = contenders.have_closed_forms([(model, None) for model in design.values()], settings)
        exact = (
            closed and not at and not settings.shared_improper and len({id(each.spec) for each in design.values()}) == 1
        )
        trials = (ExactTrials if exact else EstimatedTrials)(dict(design), settings, int(rng.integers(2**62)))
        described = trials.evidences()
        truths = np.sort(rng.choice(len(prior), datasets, p=prior))
        counts = zip(design, np.bincount(truths, minlength=len(prior)).tolist(), strict=True)
        drawn = [data for name, count in counts if count for data in trials.draw(name, count, at, rng)]
        scores += _scores(trials, drawn, int(rng.integers(2**62)), executor)
        all_truths += truths.tolist()
        all_sizes += [size or getattr(described[next(iter(design))].fingerprint, "count", 0)] * datasets
    failures = {row: text for row, text in enumerate(map(_problem, scores, all_truths)) if text}
    if len(failures) == len(scores):
        raise ModelError(f"Every data set failed. For the first: {failures[0]}")
    logs, errors = np.array([[each[:2] for each in row] for row in scores]).transpose(2, 0, 1)
    described = {name: replace(each, fitted=None) for name, each in described.items()}
    return Simulation(
        described, prior, np.array(all_sizes), np.array(all_truths), logs, errors, failures, threshold, at, seed
    )
