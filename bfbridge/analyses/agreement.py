"""A table of estimates, and the verdict on whether they agree."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from scipy import stats

from bfbridge.formatting import Page, from_log, with_error
from bfbridge.results import Displayed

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
        """Whether nothing disagrees, and every model has an estimate that is exact or was confirmed."""
        agreeing = [row for row in self.rows if row.verdict == AGREES]
        confirmed = {row.model for row in agreeing if row.method == "exact" or not math.isnan(row.gap)}
        confirmed |= {f"{one} / {other}" for one in confirmed for other in confirmed}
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
