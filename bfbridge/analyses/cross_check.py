"""Every backend and method on the same models, beside each other and the exact value."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from bfbridge.analyses import contenders, ports
from bfbridge.analyses.agreement import AGREES, DISAGREES, NOT_APPLICABLE, UNRELIABLE, CrossCheck, Row, judge
from bfbridge.analyses.comparing import compare
from bfbridge.analyses.comparison import combine
from bfbridge.analyses.contenders import Contender
from bfbridge.analyses.nesting.point_null import savage_dickey
from bfbridge.api import BACKENDS, Options, evidence_with, seed_of
from bfbridge.backends import samplers
from bfbridge.backends.sources import Source
from bfbridge.errors import ModelError, NotApplicable
from bfbridge.messages import apart_from_tol
from bfbridge.methods import Nested, PyMCSMC
from bfbridge.results import BayesFactor, Evidence
from bfbridge.spec import Hypothesis

MODEL_METHODS = ("auto", "smc", "ais", "nested", "forward", "pymc-smc")
RATIO_METHODS = ("supermodel", "savage-dickey")


Run = Callable[[], Evidence | BayesFactor]
Job = tuple[Row, Run | None]  # A row, and what fills it in unless it is complete.


def _filled(row: Row, result: Evidence | BayesFactor, seconds: float) -> Row:
    problems = apart_from_tol(result.problems)  # A loose error is no fault here, since the gap is measured in it.
    return replace(
        row,
        log_evidence=result.log_evidence if isinstance(result, Evidence) else result.log_bf10,
        error=result.error,
        seconds=seconds,
        verdict=UNRELIABLE if problems else AGREES,
        remark=" ".join(problems),
        replicates=len(result.diagnostics.get("replicates", range(16))),
    )


def _finished(row: Row, run: Run | None) -> Row:
    started = time.perf_counter()
    try:
        return _filled(row, run(), time.perf_counter() - started) if run else row
    except NotApplicable as reason:
        return replace(row, verdict=NOT_APPLICABLE, remark=str(reason))


class _Check:
    def __init__(
        self, models: Mapping[str, Contender], methods: Sequence[str], options: Options, same_data: bool, seed: int
    ) -> None:
        self.methods, self.options, self.same_data = methods, options, same_data
        self.models = {name: model for name, (model, _) in models.items()}
        self.pins = {name: pins for name, (_, pins) in models.items()}
        self.rng = np.random.default_rng(seed)
        self.sources = {name: self._writings(model) for name, model in self.models.items()}
        self.defaults: dict[tuple[str, str], Evidence] = {}
        self.notes: list[str] = []

    def _seed(self) -> int:
        return int(self.rng.integers(2**32))

    def _writings(self, model: Any) -> dict[str, Source]:
        if isinstance(model, Hypothesis):
            return {
                backend: replace(self.options, backend=backend).read(model)
                for backend in BACKENDS
                if self.options.backend in (None, backend)
            }
        found: dict[str, Source] = {}
        for source in map(self.options.read, model if isinstance(model, list | tuple) else [model]):
            found[source.model.backend + f" {len(found) + 1}" * (source.model.backend in found)] = source
        return found

    def _exact(self, name: str) -> float:
        model = self.models[name]
        closed = model.exact() if isinstance(model, Hypothesis) and self.pins[name] is None else None
        return math.nan if closed is None else closed.log_evidence

    def _model_jobs(self, name: str) -> Iterator[Job]:
        """The default method runs at once, as the other rows need its result."""
        for backend, source in self.sources[name].items():
            found = evidence_with(replace(self.options, method="auto"), source, self._seed(), null=self.pins[name])
            self.defaults[name, backend], row = found, Row(name, backend, found.method, exact=self._exact(name))
            if not self.options.shared_improper:
                yield _filled(row, found, found.seconds), None
            if found.method == "exact":  # With nothing to integrate, every method gives this.
                continue
            for method in (each for each in MODEL_METHODS[1:] if each in self.methods):
                options = replace(self.options, method=PyMCSMC(draws=300, chains=8) if method == "pymc-smc" else method)
                yield (
                    replace(row, method=method),
                    partial(evidence_with, options, source, self._seed(), null=self.pins[name]),
                )
        first, *others = self.sources[name]
        for backend in others:
            yield self._densities(name, first, backend), None

    def _densities(self, name: str, one: str, other: str) -> Row:
        row = Row(name, f"{one}, {other}", "densities")
        try:
            wrong = ports.differences(self.defaults[name, one].fit, self.defaults[name, other].fit, self.rng)
        except NotApplicable as reason:
            return replace(row, verdict=NOT_APPLICABLE, remark=str(reason))
        return replace(row, verdict=DISAGREES if wrong else AGREES, remark=" ".join(wrong))

    def _supermodel(self, sources: Mapping[str, Source]) -> BayesFactor:
        keywords: dict[str, Any] = vars(self.options) | {"method": "supermodel", "same_data": self.same_data}
        (null, _), (name, source) = sources.items()
        pins = self.pins[null]
        found = compare(sources if pins is None else source, null=pins, random_seed=self._seed(), **keywords)
        return found.bayes_factor(name, null)

    def _savage_dickey(self, name: str, null: str, backend: str) -> BayesFactor:
        pair = self.models[name], self.models[null]
        in_spec = self.pins[null] is None and all(isinstance(model, Hypothesis) for model in pair)
        if not (restrictions := in_spec and pair[1].nested_in(pair[0])):
            raise NotApplicable(
                "'savage-dickey' needs a spec whose null is the alternative with parameters fixed or tied."
            )
        source = self.sources[name][backend]
        draws = samplers.nuts(source, self.rng, chains=2)
        shared: dict[str, Any] = {
            "shared_improper": self.options.shared_improper,
            "progressbar": False,
            "random_seed": self._seed(),
        }
        try:
            return savage_dickey(draws, restrictions, model=source, method="conditional", **shared)
        except ModelError as reason:
            raise NotApplicable(str(reason)) from reason

    def _ratio_jobs(self, name: str, null: str) -> Iterator[Job]:
        for backend, source in self.sources[name].items():
            partner = backend if backend in self.sources[null] else next(iter(self.sources[null]))
            row = Row(f"{name} / {null}", backend, "auto", exact=self._exact(name) - self._exact(null))
            evidences = {null: self.defaults[null, partner], name: self.defaults[name, backend]}
            pair = combine(evidences, None, self.options.shared_improper, self.same_data)
            self.notes += pair.notes
            yield _filled(row, pair.bayes_factor(name, null), sum(each.seconds for each in evidences.values())), None
            runs: dict[str, Run] = {
                "supermodel": partial(self._supermodel, {null: self.sources[null][partner], name: source}),
                "savage-dickey": partial(self._savage_dickey, name, null, backend),
            }
            yield from ((replace(row, method=method), run) for method, run in runs.items() if method in self.methods)

    def jobs(self) -> Iterator[Job]:
        for name in self.models:
            yield from self._model_jobs(name)
        null, *alternatives = self.models
        for name in alternatives:
            yield from self._ratio_jobs(name, null)
        if "nested" in self.methods and not self.options.shared_improper:
            for found in (each for each in self.defaults.values() if each.method != "exact"):
                with suppress(NotApplicable):
                    Nested().iteration(found.fit.target)  # It compiles for seconds, while the other rows run.


def cross_check(
    models: Any,
    methods: Sequence[str] | None = None,
    *,
    null: Any = None,
    same_data: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> CrossCheck:
    """Estimate each model by every backend and method, and say whether they agree.

    `models` is a Spec, a dict of models whose first is the null, or one model, which may have a `null`. A list in place
    of a model holds several writings of it, whose densities are then compared variable by variable. `methods` picks
    some of the methods; the default method always runs. `tol` is 0.05 here and `max_seconds` is for each row. Other
    keywords are `compare`'s.
    """
    models = contenders.named(models if isinstance(models, Mapping) or null is not None else {"model": models}, null)
    methods = [methods] if isinstance(methods, str) else MODEL_METHODS + RATIO_METHODS if methods is None else methods
    if unknown := [method for method in methods if method not in ("exact", *MODEL_METHODS, *RATIO_METHODS)]:
        raise ModelError(f"There is no method {unknown[0]!r}. Use some of {[*MODEL_METHODS, *RATIO_METHODS]}.")
    options.setdefault("tol", 0.05)
    settings, seed = Options(**options).with_improper_of(model for model, _ in models.values()), seed_of(random_seed)
    check = _Check(models, methods, replace(settings, progressbar=False), same_data, seed)
    progress = partial(tqdm, delay=1, mininterval=2, leave=False, disable=not settings.progressbar)
    jobs = list(progress(check.jobs(), bar_format="cross-check: the default method [{elapsed}]"))
    order = sorted(range(len(jobs)), key=lambda index: jobs[index][0].method == "nested")
    style = "cross-check: {n_fmt} of {total_fmt} rows [{elapsed}]"
    rows = {index: _finished(*jobs[index]) for index in progress(order, bar_format=style)}
    return CrossCheck(judge([rows[index] for index in sorted(rows)]), tuple(dict.fromkeys(check.notes)), seed)
