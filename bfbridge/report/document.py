"""One self-contained HTML page with all that a referee asks for."""

import base64
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from bfbridge import storage
from bfbridge.analyses.agreement import DISAGREES, CrossCheck
from bfbridge.analyses.comparing import compare
from bfbridge.analyses.comparison import Comparison
from bfbridge.analyses.contenders import NothingToVary, named
from bfbridge.analyses.cross_check import cross_check
from bfbridge.analyses.sensitivity import Sensitivity, sensitivity
from bfbridge.api import BACKENDS, child_seeds, seed_of
from bfbridge.errors import ModelError
from bfbridge.formatting import Page
from bfbridge.report import plots
from bfbridge.results import Displayed, versions
from bfbridge.spec import Spec

QUICK_METHODS = ("auto", "smc")
_DISAGREEMENT = "The methods of the cross-check disagree, so at least one of them is wrong."


def _image(result: Any) -> str:
    """The result's plot as a data URI. As an image, nothing in it can act on the page."""
    figure, file = Figure(**plots.FIGURE), io.BytesIO()
    plots.fit_height(plots.plot(result, figure.subplots()))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bfbridge"}):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


@dataclass(frozen=True, repr=False, eq=False)
class Report(Displayed):
    """The results that a report shows."""

    title: str
    comparison: Comparison
    cross_check: CrossCheck
    curves: tuple[Sensitivity, ...]
    constants: Mapping[str, float]

    @property
    def reliable(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self.judged.problems, *(text for curve in self.curves for text in curve.problems))

    @property
    def table(self) -> Any:
        return self.comparison.table

    @property
    def judged(self) -> Comparison:
        """The comparison, which gives no verdict if the cross-check contradicts it."""
        doubts = (_DISAGREEMENT,) * (not self.cross_check.agrees)
        wrong = [row.model for row in self.cross_check.rows if row.verdict == DISAGREES]
        evidences = dict(self.comparison.evidences)
        for name in [name for name in evidences if name in wrong] or evidences:
            evidences[name] = replace(evidences[name], problems=evidences[name].problems + doubts)
        return replace(self.comparison, evidences=evidences)

    def page(self) -> Page:
        return self.judged.page()._replace(title=self.title, problems=self.problems)

    def paragraph(self) -> str:
        """A methods paragraph, ready to paste."""
        sentences = [self.judged.paragraph()]
        methods = dict.fromkeys(row.method for row in self.cross_check.rows if not math.isnan(row.log_evidence))
        backends = dict.fromkeys(row.backend for row in self.cross_check.rows if row.method in methods)
        sentences.append(
            f"We cross-checked the result by the methods {', '.join(methods)} on {' and '.join(backends)}."
        )
        sentences.append(self.cross_check.page().summary[-1])
        for curve in self.curves:
            sentences += ["We varied {} for '{}' (1) over '{}' (0).".format(curve.name, *curve.reference.names)]
            sentences += curve.page().summary
        return " ".join(sentences)

    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("bfbridge.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        backends = sorted({row.backend for row in self.cross_check.rows} & set(BACKENDS))
        software = self.comparison.versions | versions("jax", *backends)
        return environment.get_template("page.html").render(report=self, image=_image, versions=software)


def write_report(
    models: Any,
    path: str | os.PathLike,
    *,
    null: Any = None,
    vary: Mapping[str, Sequence[float]] | None = None,
    methods: Sequence[str] = QUICK_METHODS,
    title: str | None = None,
    prior_probs: Any = None,
    random_seed: Any = None,
    **options: Any,
) -> Report:
    """Compare the models, cross-check them, vary their priors, and write it all to one HTML file.

    `models` is a Spec, a dict of models with the null first, or one model with a `null`. `vary` is as for
    `sensitivity`, with any number of names; by default it is the spec's `[sensitivity]` table. `methods` are those of
    the cross-check. Other keywords are those of `compare`.
    """
    if not Path(path).parent.is_dir() or Path(path).is_dir():  # Say so before the work, and not after it.
        raise ModelError(f"{path} cannot be written. Name a file in a folder that exists.")
    spec, seed = models if isinstance(models, Spec) else None, seed_of(random_seed)
    vary = spec.sensitivity if vary is None and spec else vary or {}
    comparison = compare(models, prior_probs, null=null, random_seed=seed, **options)
    (first, (baseline, pins)), *alternatives = (jobs := named(models, null)).items()
    # The comparison has the seed itself, so that compare() repeats it, and takes its first children.
    seeds, curves = iter(child_seeds(seed, len(jobs) * (len(vary) + 2))[len(jobs) :]), []
    for name, values in vary.items():
        absences = []
        for label, (model, _) in alternatives:
            try:
                found = sensitivity(model, pins or baseline, vary={name: values}, random_seed=next(seeds), **options)
                curves.append(found.named(label, first))
            except NothingToVary as error:
                absences.append(error)
        if len(absences) == len(alternatives):
            raise absences[0]
    options.pop("method", None)
    check = cross_check(models, methods=list(methods), null=null, random_seed=next(seeds), **options)
    report = Report(
        title or comparison.title or "Model comparison",
        comparison,
        check,
        tuple(curves),
        spec.constants if spec else {},
    )
    storage.write_text(path, report.html())
    return report
