"""One spec over every group of its rows."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bfbridge.analyses import jobs
from bfbridge.analyses.comparing import compare
from bfbridge.analyses.comparison import Comparison
from bfbridge.api import Options, child_seeds, seed_of
from bfbridge.errors import ModelError
from bfbridge.formatting import Page, from_log, probability_text
from bfbridge.results import BayesFactor, Displayed, method_sentences
from bfbridge.spec import Spec


@dataclass(frozen=True, repr=False, eq=False)
class Groups(Displayed):
    """A Comparison for each level of a column, or the reason that there is none."""

    column: str
    comparisons: Mapping[Any, Comparison]
    failures: Mapping[Any, str]
    rows: Mapping[Any, int]
    title: str
    random_seed: int

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> tuple[str, ...]:
        doubts = [(label, text) for label, each in self.comparisons.items() for text in each.problems]
        return tuple(f"{self.column} {label!r}: {text}" for label, text in [*self.failures.items(), *doubts])

    @property
    def notes(self) -> tuple[str, ...]:
        """Those that hold for every group. The rest are in `comparisons`."""
        first, *others = (each.notes for each in self.comparisons.values())
        return tuple(note for note in first if all(note in notes for notes in others))

    def factors(self) -> dict[tuple[Any, str], BayesFactor]:
        """For each group and each hypothesis after the first, its Bayes factor over the first."""
        null, *others = next(iter(self.comparisons.values())).evidences
        return {
            (label, name): each.bayes_factor(name, null) for label, each in self.comparisons.items() for name in others
        }

    @property
    def table(self) -> Any:
        """Every Comparison's table in one DataFrame, indexed by group and model."""
        import pandas as pd

        return pd.concat({label: each.table for label, each in self.comparisons.items()}, names=[self.column, "model"])

    def to_dict(self) -> dict[str, Any]:
        """What `bfbridge compare --by COLUMN --json` prints."""
        return {
            "title": self.title,
            "by": self.column,
            "groups": {str(label): each.to_dict() for label, each in self.comparisons.items()},
            "failures": {str(label): reason for label, reason in self.failures.items()},
            "reliable": self.reliable,
            "random_seed": self.random_seed,
        }

    def page(self) -> Page:
        rows, factors = [], self.factors()
        for (label, name), factor in factors.items():
            model = self.comparisons[label].to_dict()["models"][name]
            chance = probability_text(model["probability"], model["probability_error"])
            value = from_log(factor.log_bf10, factor.error)
            rows.append((str(label), str(self.rows[label]), name, value, chance, factor.verdict or "not reliable"))
        header = (self.column, "rows", "model", f"BF over '{factor.names[1]}'", "posterior probability", "verdict")
        return Page(f"{self.title or 'Model comparison'} (by {self.column})", rows, self.problems, self.notes, header)

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        first, factors = next(iter(self.comparisons.values())), self.factors()
        values = "; ".join(
            f"{from_log(each.log_bf10, each.error)} for '{name}' in {label}" for (label, name), each in factors.items()
        )
        methods = [one.method for each in self.comparisons.values() for one in each.evidences.values()]
        worst = max(each.error for each in factors.values())
        return " ".join(
            [
                f"We compared {len(first.evidences)} models separately in {len(self.rows)} groups, by {self.column}.",
                *(each.model_sentence() for each in first.evidences.values()),
                f"The Bayes factors over '{next(iter(first.evidences))}' were {values}.",
                method_sentences(methods, worst, first.versions, self.random_seed, self.problems),
            ]
        )


def _compare(options: Mapping[str, Any], job: tuple[Spec, int]) -> Comparison:
    found = compare(job[0], random_seed=job[1], **options)
    # As from a worker, the fits stay behind: thousands of them would fill the memory.
    return replace(found, evidences={name: replace(each, fitted=None) for name, each in found.evidences.items()})


def compare_groups(
    spec: Spec, by: str, *, executor: Executor | None = None, random_seed: Any = None, **options: Any
) -> Groups:
    """`compare`, separately for each level of the column `by`.

    Each group is a job for `executor`. One that fails is listed in `failures`, and the others are kept. Other keywords
    are those of `evidence`.
    """
    if not isinstance(spec, Spec):
        raise ModelError(f"compare_groups() needs a Spec, not a {type(spec).__name__}. Load one with bfbridge.load.")
    settings, seed, members = Options(**options), seed_of(random_seed), spec.data.rows_by(by)
    results: dict[Any, Any] = {label: jobs.attempt(spec.take, rows) for label, rows in members.items()}
    seeded = zip(results.items(), child_seeds(seed, len(results)), strict=True)
    valid = {label: (own, child) for (label, own), child in seeded if isinstance(own, Spec)}
    work = partial(_compare, options | {"progressbar": False})
    results.update(zip(valid, jobs.run(work, list(valid.values()), executor, settings.progressbar), strict=True))
    failures = {label: each.reason for label, each in results.items() if isinstance(each, jobs.Failure)}
    if len(failures) == len(results):
        raise ModelError("Every group failed. For {} {!r}: {}".format(by, *next(iter(failures.items()))))
    comparisons = {label: each for label, each in results.items() if label not in failures}
    return Groups(
        by, comparisons, failures, {label: len(rows) for label, rows in members.items()}, spec.title or "", seed
    )
