"""Every backend and method on the same models, beside each other and the exact value."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from tqdm.auto import tqdm

from bfbridge.analyses import ports
from bfbridge.analyses.comparison import bayes_factor, combine, with_spec_improper
from bfbridge.api import BACKENDS, Options, evidence_with, seed_of
from bfbridge.backends import samplers
from bfbridge.backends.sources import Source
from bfbridge.errors import ModelError, NotApplicable
from bfbridge.formatting import Page, from_log, with_error
from bfbridge.methods import PyMCSMC
from bfbridge.results import BayesFactor, Displayed, Evidence
from bfbridge.spec import Hypothesis

MODEL_METHODS = ("auto", "smc", "ais", "nested", "forward", "pymc-smc")
RATIO_METHODS = ("supermodel", "savage-dickey")
AGREES, DISAGREES, UNRELIABLE, NOT_APPLICABLE = "agrees", "DISAGREES", "unreliable", "not applicable"
_FALSE_ALARM = 0.002  # for the whole table


@dataclass(frozen=True)
class Row:
    """One estimate. If `model` is 'a / b', it is their log Bayes factor."""

    model: str
    backend: str
    method: str
    log_evidence: float = math.nan
    error: float = math.nan
    exact: float = math.nan
    gap: float = math.nan  # in standard errors: from the exact value, or else from the other rows' weighted mean
    seconds: float = math.nan
    verdict: str = AGREES
    remark: str = ""
    replicates: int = 16  # how many the error rests on


@dataclass(frozen=True, repr=False)
class CrossCheck(Displayed):
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()
    random_seed: int | None = None

    @property
    def agrees(self) -> bool:
        return all(row.verdict != DISAGREES for row in self.rows)

    @property
    def reliable(self) -> bool:
        """Whether nothing disagrees, and every model has an estimate that was confirmed."""
        confirmed = {row.model for row in self.rows if row.verdict == AGREES and not math.isnan(row.gap)}
        return self.agrees and all(
            row.model in confirmed for row in self.rows if row.verdict != NOT_APPLICABLE and row.method != "densities"
        )

    @property
    def table(self) -> Any:
        import pandas as pd

        return pd.DataFrame(map(asdict, self.rows)).drop(columns="replicates")

    def page(self) -> Page:
        def number(value: float, pattern: str) -> str:
            return "" if math.isnan(value) else format(value, pattern)

        cells, remarks, factors = [], {}, []  # type: ignore[var-annotated]
        for row in self.rows:
            estimate = "" if math.isnan(row.log_evidence) else with_error(row.log_evidence, row.error)
            mark = f" [{remarks.setdefault(row.remark, len(remarks) + 1)}]" if row.remark else ""
            numbers = number(row.exact, ".4f"), number(row.gap, "+.1f"), number(row.seconds, ".1f")
            cells.append((row.model, row.backend, row.method, estimate, *numbers, row.verdict + mark))
            if " / " in row.model and row.method == "auto" and estimate:
                factors.append(
                    f"By {row.backend}, the Bayes factor {row.model} is {from_log(row.log_evidence, row.error)}."
                )
        if not self.agrees:
            verdict = "THE METHODS DISAGREE, by more than their errors allow."
        else:
            verdict = (
                "All the reliable estimates agree."
                if self.reliable
                else "Too few estimates were reliable to confirm the result."
            )
        header = ("model", "backend", "method", "log value", "exact", "gap (se)", "seconds", "verdict")
        return Page(
            "Cross-check",
            cells,
            (),
            self.notes,
            header,
            [*(f"[{index}] {text}" for text, index in remarks.items()), *factors, verdict],
        )


def _timed(row: Row, run: Callable[[], Evidence | BayesFactor]) -> tuple[Row, Any]:
    started = time.perf_counter()
    try:
        result = run()
    except NotApplicable as reason:
        return replace(row, verdict=NOT_APPLICABLE, remark=str(reason)), None
    # A loose error is no fault here, since the gap is measured in it.
    problems = [text for text in result.problems if "above tol" not in text]
    return replace(
        row,
        log_evidence=result.log_evidence if isinstance(result, Evidence) else result.log_bf10,
        error=result.error,
        seconds=time.perf_counter() - started,
        verdict=UNRELIABLE if problems else AGREES,
        remark=" ".join(problems),
        replicates=len(result.diagnostics.get("replicates", range(16))),
    ), result


def judge(rows: Sequence[Row]) -> tuple[Row, ...]:
    """Fill in the gaps and verdicts. The bar allows for the number of rows, and for errors that are estimates too."""
    judged = []
    for row in rows:
        others = [
            other
            for other in rows
            if other.model == row.model
            and other is not row
            and other.verdict == AGREES
            and not math.isnan(other.log_evidence)
        ]
        if math.isnan(row.log_evidence) or (math.isnan(row.exact) and not others):
            judged.append(row)
            continue
        centre, spread = row.exact, 0.0
        if math.isnan(centre):
            weights = np.array([1 / (other.error**2 + 1e-14) for other in others])
            centre, spread = (
                np.average([other.log_evidence for other in others], weights=weights),
                weights.sum() ** -0.5,
            )
        rounding = 1e-5 + 1e-9 * abs(centre) if math.isfinite(centre) else 1.0
        gap = (
            0.0
            if row.log_evidence == centre
            else float(
                np.nan_to_num(
                    (row.log_evidence - centre) / math.hypot(row.error, spread, rounding), posinf=np.inf, neginf=-np.inf
                )
            )
        )
        too_far = abs(gap) > stats.t.isf(_FALSE_ALARM / 2 / len(rows), row.replicates - 1)
        judged.append(replace(row, gap=gap, verdict=DISAGREES if too_far and row.verdict == AGREES else row.verdict))
    return tuple(judged)


class _Check:
    def __init__(
        self, models: Mapping[str, Any], methods: Sequence[str], options: Options, same_data: bool, seed: int
    ) -> None:
        self.models, self.methods, self.options, self.same_data = models, methods, options, same_data
        self.rng = np.random.default_rng(seed)
        self.sources = {name: self._writings(model) for name, model in models.items()}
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
        closed = self.models[name].exact() if isinstance(self.models[name], Hypothesis) else None
        return math.nan if closed is None else closed.log_evidence

    def _model_rows(self, name: str) -> Iterator[Row]:
        for backend, source in self.sources[name].items():
            for method in dict.fromkeys(["auto", *(each for each in self.methods if each in MODEL_METHODS)]):
                options = replace(self.options, method=PyMCSMC(draws=500, chains=8) if method == "pymc-smc" else method)
                row, found = _timed(
                    Row(name, backend, method, exact=self._exact(name)),
                    partial(evidence_with, options, source, self._seed()),
                )
                self.defaults.setdefault((name, backend), found)
                if not self.options.shared_improper or row.verdict == NOT_APPLICABLE:
                    yield replace(row, method=found.method) if found else row
                if found and found.method == "exact":  # With nothing to integrate, every method gives this.
                    break
        (first, _), *others = self.sources[name].items()
        for backend, _ in others:
            row = Row(name, f"{first}, {backend}", "densities")
            try:
                wrong = ports.differences(self.defaults[name, first].fit, self.defaults[name, backend].fit, self.rng)
                yield replace(row, verdict=DISAGREES if wrong else AGREES, remark=" ".join(wrong))
            except NotApplicable as reason:
                yield replace(row, verdict=NOT_APPLICABLE, remark=str(reason))

    def _savage_dickey(self, name: str, null: str, backend: str) -> BayesFactor:
        from bfbridge.analyses.nesting import savage_dickey

        pair = self.models[name], self.models[null]
        restrictions = pair[1].nested_in(pair[0]) if all(isinstance(model, Hypothesis) for model in pair) else None
        if not restrictions:
            raise NotApplicable(
                "'savage-dickey' needs a spec whose null is the alternative with parameters fixed or tied."
            )
        source = self.sources[name][backend]
        draws = samplers.nuts(source, self.rng)
        shared: dict[str, Any] = {
            "shared_improper": self.options.shared_improper,
            "progressbar": False,
            "random_seed": self._seed(),
        }
        try:
            return savage_dickey(draws, restrictions, model=source, method="conditional", **shared)
        except ModelError as reason:
            raise NotApplicable(str(reason)) from reason

    def _ratio_rows(self, name: str, null: str) -> Iterator[Row]:
        for backend, source in self.sources[name].items():
            partner = backend if backend in self.sources[null] else next(iter(self.sources[null]))
            row = Row(f"{name} / {null}", backend, "auto", exact=self._exact(name) - self._exact(null))
            pair = combine(
                {null: self.defaults[null, partner], name: self.defaults[name, backend]},
                None,
                self.options.shared_improper,
                self.same_data,
            )
            self.notes += pair.notes
            yield replace(
                _timed(row, partial(pair.bayes_factor, name, null))[0],
                seconds=sum(each.seconds for each in pair.evidences.values()),
            )
            if "supermodel" in self.methods:
                keywords: dict[str, Any] = vars(self.options) | {
                    "method": "supermodel",
                    "random_seed": self._seed(),
                    "same_data": self.same_data,
                }
                yield _timed(
                    replace(row, method="supermodel"),
                    partial(bayes_factor, source, self.sources[null][partner], **keywords),
                )[0]
            if "savage-dickey" in self.methods:
                yield _timed(replace(row, method="savage-dickey"), partial(self._savage_dickey, name, null, backend))[0]

    def rows(self) -> Iterator[Row]:
        for name in self.models:
            yield from self._model_rows(name)
        null, *alternatives = self.models
        for name in alternatives:
            yield from self._ratio_rows(name, null)


def cross_check(
    models: Any,
    methods: Sequence[str] | None = None,
    *,
    same_data: bool = False,
    random_seed: Any = None,
    **options: Any,
) -> CrossCheck:
    """Estimate each model by every backend and method, and say whether they agree.

    `models` is a Spec, one model, or a dict of models whose first is the null. A list in place of a model holds several
    writings of it, whose densities are then compared variable by variable. `methods` picks some of the methods; the
    default method always runs. `tol` is 0.05 here and `max_seconds` is for each row. Other keywords are `compare`'s.
    """
    models = models if isinstance(models, Mapping) else {"model": models}
    methods = [methods] if isinstance(methods, str) else MODEL_METHODS + RATIO_METHODS if methods is None else methods
    if unknown := [method for method in methods if method not in ("exact", *MODEL_METHODS, *RATIO_METHODS)]:
        raise ModelError(f"There is no method {unknown[0]!r}. Use some of {[*MODEL_METHODS, *RATIO_METHODS]}.")
    options.setdefault("tol", 0.05)
    settings, seed = with_spec_improper(Options(**options), models.values()), seed_of(random_seed)
    check = _Check(models, methods, replace(settings, progressbar=False), same_data, seed)
    style = "cross-check: {n_fmt} rows [{elapsed}]"
    rows = list(
        tqdm(check.rows(), bar_format=style, delay=1, mininterval=2, leave=False, disable=not settings.progressbar)
    )
    return CrossCheck(judge(rows), tuple(dict.fromkeys(check.notes)), seed)
