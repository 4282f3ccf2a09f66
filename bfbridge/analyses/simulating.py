"""`simulate`: draws data sets from the hypotheses, and compares the hypotheses on each."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from bfbridge.analyses import contenders, jobs
from bfbridge.analyses.comparison import normalised_priors
from bfbridge.analyses.simulation import Simulation
from bfbridge.analyses.trials import Data, EstimatedTrials, ExactTrials, Score, Trials
from bfbridge.api import child_seeds, seed_of
from bfbridge.errors import ModelError
from bfbridge.messages import located
from bfbridge.results import Evidence
from bfbridge.spec import Spec, numeric

_DATASETS_IN_A_JOB = 50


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
