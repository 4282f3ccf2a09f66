"""The Bayes factor as the observations arrive."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bfbridge.analyses import contenders
from bfbridge.analyses.contenders import Contender
from bfbridge.analyses.curves import Curve, estimated
from bfbridge.api import Options, child_seeds, evidence_with, seed_of
from bfbridge.errors import ModelError
from bfbridge.results import Evidence
from bfbridge.spec import Hypothesis

if TYPE_CHECKING:
    from bfbridge.target import Target

MOST_STEPS = 200
Steps = tuple[np.ndarray, dict[str, list[Evidence]]]


class Sequential(Curve):
    """The Bayes factor of the first n observations, for each n in `values`."""

    @property
    def crossing(self) -> int | None:
        """The first of the steps at which the Bayes factor reaches the threshold in either direction, if any does."""
        past = np.flatnonzero(self._sides() * self.trusted)
        return int(self.values[past[0]]) if len(past) else None

    def _title(self) -> str:
        return "Sequential Bayes factor"

    def _findings(self) -> list[str]:
        findings = [f"At n = {self.values[-1]}, BF10 = {self._value_text(-1)}."]
        if not self.reliable:
            return findings
        if self.crossing is None:
            findings.append(f"At every step, the data favour {self._side_text(0)}.")
        else:
            side = self._sides()[self.values == self.crossing][0]
            findings.append(f"The data first favour {self._side_text(side)} at n = {self.crossing}.")
        could, must = (np.append(self._sides(margin), 1).nonzero()[0][0] for margin in (-2, 2))
        if could < must:
            findings.append(f"At n = {self.values[could]}, the Bayes factor is within two errors of the threshold.")
        if np.any(np.diff(self.values) > 1):
            findings.append("Not every n was tried, so a crossing between two steps may have been missed.")
        return findings


def _steps(steps: Sequence[int] | None, improper: int, total: int) -> np.ndarray:
    """An improper prior has no posterior until there are more observations than it has dimensions."""
    if steps is None:
        first = (
            min(improper + 3, total) if improper else 1
        )  # The first two posteriors have tails too heavy to be cheap.
        steps = np.linspace(first, total, min(total - first + 1, MOST_STEPS)).round().astype(int).tolist()
    found = np.unique(steps)
    if found.dtype.kind not in "iu" or found[0] <= improper or found[-1] > total or improper >= total:
        raise ModelError(f"steps must be numbers of observations, from {improper + 1} to {total}.")
    return found


def _rows(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The number of observations, given the shape of each log likelihood term."""
    for name, shape in shapes.items():
        if not shape or shape[0] < 2:
            raise ModelError(
                f"'{name}' is scored as one whole, such as a total or a joint density, so it has no order of arrival. "
                "Observe a column with one entry for each trial."
            )
    if len(lengths := {name: shape[0] for name, shape in shapes.items()}) and len(set(lengths.values())) > 1:
        raise ModelError(
            f"The observed variables differ in length, {lengths}, so their order of arrival is unknown. Put them in "
            "one column, in that order."
        )
    return next(iter(lengths.values()))


def _closed(pair: Mapping[str, Hypothesis], steps: Sequence[int] | None, settings: Options, seed: int) -> Steps:
    data = {key: model.observed() for key, model in pair.items()}
    contenders.aligned_names(data)
    key, last = list(pair.items())[-1]
    lists = {name: line.family.support.vector for name, line in last.definition.observe.items()}
    total = _rows({name: value.shape[: value.ndim - lists[name]] for name, value in data[key].items()})
    exact = last.exact()
    assert exact
    sizes = _steps(steps, sum(exact.flat.values()), total)
    evidences = {}
    for key, model in pair.items():
        # Derived data, such as a standardised predictor, keeps the values that all the rows give it.
        spec = model.spec.with_values(**{name: model.spec.data.numbers(name) for name in model.spec.derived})
        evidences[key] = [evidence_with(settings, spec.take(slice(size))[model.name], seed) for size in sizes]
    return sizes, evidences


def _first(target: "Target", shapes: Mapping[str, tuple[int, ...]], size: int) -> "Target":
    return target.with_weights(
        {name: np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1)) < size for name, shape in shapes.items()}
    )


def _general(pair: Mapping[str, Contender], steps: Sequence[int] | None, settings: Options, seed: int) -> Steps:
    from bfbridge.fitting import prepare

    *seeds, own = child_seeds(seed, 3)
    rng, budget = np.random.default_rng(own), settings.budget(polish=False)
    sources = {key: settings.read(model) for key, model in {id(model): model for model, _ in pair.values()}.items()}
    targets, shapes = {}, {}
    with budget.running("bfbridge, checking the priors", settings.progressbar):
        for key, (model, pins) in pair.items():
            target = targets[key] = prepare(sources[id(model)], rng, budget, pins, settings.shared_improper)
            terms = target.pointwise(np.zeros((1, target.dim)), rng)
            shapes[key] = {name: terms[name].shape[1:] for name in target.layout.likelihood_terms}
    data = {key: contenders.observed(target) for key, target in targets.items()}
    contenders.aligned_names(data)
    total = _rows({name: shape for own in shapes.values() for name, shape in own.items()})
    for key, own_data in data.items():
        _rows(shapes[key] | {f"the data of {name}": value.shape for name, value in own_data.items()})
    improper = sum(
        int(free.sum()) for name, free in target.layout.free.items() if target.sites[name].prior == "improper"
    )
    sizes, evidences = _steps(steps, improper, total), {}
    for (key, (model, _)), child in zip(pair.items(), seeds, strict=True):
        whole = _first(targets[key], shapes[key], total)  # The steps share its programs.
        evidences[key] = estimated(
            [(sources[id(model)], _first(whole, shapes[key], n)) for n in sizes], settings, child
        )
    return sizes, evidences


def sequential(
    alternative: Any,
    null: Any = None,
    *,
    threshold: float = 10.0,
    steps: Sequence[int] | None = None,
    random_seed: Any = None,
    **options: Any,
) -> Sequential:
    """The Bayes factor after each observation, in the order of the observed data's first axis.

    `alternative` and `null` are models as for `bayes_factor`, or one Spec of two hypotheses. `threshold` applies in
    both directions. `steps` lists the numbers of observations to try: by default all, or 200 evenly spaced ones.
    Other keywords are those of `bayes_factor`. `max_seconds` applies to each estimate.
    """
    contenders.check_threshold(threshold)
    pair, seed = contenders.pair(alternative, null), seed_of(random_seed)
    settings = contenders.settings_for([model for model, _ in pair.values()], options)
    if contenders.have_closed_forms(pair.values(), settings):
        sizes, evidences = _closed({key: model for key, (model, _) in pair.items()}, steps, settings, seed)
    else:
        sizes, evidences = _general(pair, steps, settings, seed)
    return Sequential.of("n", sizes, evidences, threshold, sizes[-1], settings, False, seed)
