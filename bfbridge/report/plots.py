"""A plot for each kind of result."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from bfbridge.analyses.agreement import AGREES, DISAGREES, NOT_APPLICABLE, UNRELIABLE, CrossCheck
from bfbridge.analyses.averaging import Inclusion
from bfbridge.analyses.comparison import Comparison
from bfbridge.analyses.curves import Curve
from bfbridge.analyses.groups import Groups
from bfbridge.analyses.sensitivity import Sensitivity
from bfbridge.analyses.sequential import Sequential
from bfbridge.analyses.simulation import Simulation
from bfbridge.errors import ModelError
from bfbridge.formatting import from_log, probability_text, with_error
from bfbridge.report.canvas import (
    BLUE,
    FAILED,
    GREY,
    GUIDE,
    HOLLOW,
    RED,
    as_factors,
    as_log_scale,
    label,
    legend,
    series,
)
from bfbridge.report.ordinates import plot_savage_dickey
from bfbridge.results import BayesFactor, Evidence

FIGURE: dict[str, Any] = {"figsize": (7.0, 4.0), "layout": "constrained"}
_MOST_ROW_LABELS = 60
_OFF_SCALE = 6.0  # standard errors


def plot(result: Any, ax: Axes | None = None, *, kind: str | None = None) -> Axes:
    """Draw a result, and return the axes. Bands and bars reach two standard errors.

    `kind` chooses the second plot of a result that has two: "calibration" for a simulation, and "weights" for an
    Evidence.
    """
    draw = _draw.dispatch(type(result)) if kind is None else _KINDS.get((type(result), kind))
    if draw in (None, _draw.dispatch(object)):
        raise ModelError(
            f"There is no {f'{kind!r} ' * bool(kind)}plot of a {type(result).__name__}. Pass a bfbridge result; kind "
            "may be 'calibration' for a simulation or 'weights' for an Evidence."
        )
    assert draw
    if own := ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(**FIGURE)[1]
    assert ax is not None
    draw(result, ax)
    for text in ax.findobj(Text):  # A dollar sign in a name is a dollar sign.
        text.set(parse_math=False, usetex=False)
    ax.spines[["top", "right"]].set_visible(False)
    if own:
        fit_height(ax)
    return ax


def fit_height(ax: Axes) -> None:
    """Give a plot with a row for each item the height that its rows need."""
    if ax.yaxis_inverted() and isinstance(ax.figure, Figure):
        ax.figure.set_figheight(1.3 + 0.3 * min(ax.get_ylim()[0] + 0.5, _MOST_ROW_LABELS))


@singledispatch
def _draw(result: Any, ax: Axes) -> None:
    raise NotImplementedError


def _rows(ax: Axes, names: Sequence[str], remarks: Sequence[str]) -> None:
    """Name the rows on the left, from the top, and give their values on the right."""
    shown = slice(None, None, math.ceil(len(names) / _MOST_ROW_LABELS))
    places = range(len(names))[shown]
    ax.set_yticks(places, names[shown])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    for place, text in zip(places, remarks[shown], strict=True):
        ax.text(1.02, place, text, transform=ax.get_yaxis_transform(), va="center", fontsize="small")


def _factors(ax: Axes, names: Sequence[str], factors: Sequence[BayesFactor], title: str) -> None:
    logs, errors = np.array([(each.log_bf10, each.error) for each in factors]).T
    finite, trusted = np.isfinite(logs) & np.isfinite(errors), np.array([each.reliable for each in factors])
    rows = np.arange(len(logs))
    ax.axvline(0, **GUIDE)
    ax.hlines(rows[finite], 0, logs[finite], color="0.7")
    ax.errorbar(logs[finite], rows[finite], xerr=2 * errors[finite], linestyle="none", **series(0))
    if not trusted.all():
        ax.plot(logs[~trusted], rows[~trusted], label="not reliable", **FAILED)
    ax.update_datalim([(-1.1, 0), (1.1, 0)])
    ax.autoscale_view()
    as_factors(ax.xaxis)
    ax.set_xlabel(title)
    bounds = {"lower": "> ", "upper": "< ", None: ""}
    _rows(ax, names, [bounds[each.bound] + from_log(each.log_bf10, each.error, not each.bound) for each in factors])
    legend(ax)


@_draw.register
def _bayes_factor(result: BayesFactor, ax: Axes) -> None:
    if "curves" in result.diagnostics:
        plot_savage_dickey(result, ax)
        return
    _factors(ax, [label(result.names[0])], [result], f"Bayes factor over '{label(result.names[1])}'")


@_draw.register
def _inclusion(result: Inclusion, ax: Axes) -> None:
    _factors(ax, [label(term) for term in result.factors], list(result.factors.values()), "Inclusion Bayes factor")


@_draw.register
def _groups(result: Groups, ax: Axes) -> None:
    factors = result.factors()
    several = len({name for _, name in factors}) > 1
    names = [label(group, 24) + f": {label(name, 24)}" * several for group, name in factors]
    alternative, null = map(label, next(iter(factors.values())).names)
    _factors(
        ax, names, list(factors.values()), "Bayes factor " + f"of '{alternative}' " * (not several) + f"over '{null}'"
    )
    ax.set_ylabel(label(result.column) + f" ({len(result.failures)} failed)" * bool(result.failures))


@_draw.register
def _comparison(result: Comparison, ax: Axes) -> None:
    table = result.table
    rows, chances, errors = np.arange(len(table)), table["probability"], table["probability_error"]
    ax.barh(rows, chances, 0.55, xerr=2 * errors, color=BLUE, label="posterior")
    ax.plot(table["prior_probability"], rows, "D", color="black", markerfacecolor="white", label="prior")
    if (failed := ~table["reliable"]).any():
        ax.plot(chances[failed], rows[failed], label="not reliable", clip_on=False, **FAILED)
    ax.set(xlim=(0, 1), xlabel="Probability of the model")
    _rows(ax, [label(name) for name in table.index], list(map(probability_text, chances, errors)))
    legend(ax)


def _curve(result: Curve, ax: Axes) -> None:
    x, logs, reach = result.values, result.log_bf10, 2 * result.error
    ax.plot(x, logs, color=BLUE, marker="." if len(x) <= 40 else "")
    if reach.any():
        with np.errstate(invalid="ignore"):
            ax.fill_between(x, logs - reach, logs + reach, color=BLUE, alpha=0.25, linewidth=0, label="± 2 errors")
    if not result.reliable:
        ax.plot(x[~result.trusted], logs[~result.trusted], label="not reliable", **FAILED)
    ax.axhline(0, **GUIDE)
    limit = math.log(result.threshold)
    ax.axhline(limit, linestyle="--", label=f"{result.threshold:g} and 1/{result.threshold:g}", **GUIDE)
    ax.axhline(-limit, linestyle="--", **GUIDE)
    ax.update_datalim([(x[0], -1.15 * limit), (x[0], 1.15 * limit)])
    ax.margins(y=0.1)
    for name, height, side in zip(result.reference.names, (0.99, 0.01), ("top", "bottom"), strict=True):
        ax.text(0.01, height, f"favours '{label(name)}'", transform=ax.transAxes, va=side, color=GREY, fontsize="small")
    as_factors(ax.yaxis)
    ax.set_ylabel("Bayes factor BF10")


def _mark(result: Curve, value: float, text: str, ax: Axes) -> None:
    style: dict[str, Any] = {"color": "black", "markerfacecolor": "white", "markersize": 8, "markeredgewidth": 1.5}
    ax.plot(value, result.log_bf10[result.values == value][0], "o", label=text, **style)


@_draw.register
def _sensitivity(result: Sensitivity, ax: Axes) -> None:
    _curve(result, ax)
    if result.stated is not None:
        _mark(result, result.stated, f"as stated, {result.stated:.3g}", ax)
    if result.stands:
        ax.axvspan(*result.stands, color="0.93", zorder=0, label="same conclusion")
    if 0 < 8 * result.values[0] < result.values[-1]:
        as_log_scale(ax)
    ax.set_xlabel(label(result.name, 70))
    legend(ax, 5)


@_draw.register
def _sequential(result: Sequential, ax: Axes) -> None:
    _curve(result, ax)
    if result.crossing is not None:
        _mark(result, result.crossing, f"first crossing, n = {result.crossing}", ax)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.set_xlabel("Observations")
    legend(ax, 4)


@_draw.register
def _design(result: Simulation, ax: Axes) -> None:
    table = result.table
    sizes = table.index.unique("size")
    for index, (truth, own) in enumerate(table.groupby("truth", sort=False)):
        for name, style in (("compelling", series(index)), ("misleading", series(index) | HOLLOW)):
            x, text = own.index.get_level_values("size"), f"{name}, if '{label(truth, 24)}' is true"
            ax.errorbar(x, own[name], 2 * own[f"{name}_error"], label=text, capsize=2, **style)
    ax.set(ylim=(-0.03, 1.03), xlabel="Sample size", ylabel=f"Chance of a Bayes factor past {result.threshold:g}")
    if 15 * sizes[0] < sizes[-1]:
        as_log_scale(ax)
    if len(sizes) <= 8:
        ax.set_xticks(sizes)
    legend(ax, 2)


def _calibration(result: Simulation, ax: Axes) -> None:
    ax.plot([0, 1], [0, 1], label="calibrated", **GUIDE)
    names = list(result.models)
    for index, name in enumerate(names[1:] if len(names) == 2 else names):  # Of two, one mirrors the other.
        own = result.calibration.loc[name]
        ax.errorbar(
            own["stated"], own["true"], 2 * own["error"], linestyle="none", label=f"'{label(name)}'", **series(index)
        )
    outcome = {True: "passed", False: "FAILED", None: "does not apply"}[result.calibrated]
    ax.text(0.02, 0.98, f"The check {outcome}", transform=ax.transAxes, va="top")
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xlabel="Posterior probability", ylabel="Share that were true")
    legend(ax, 4)


@_draw.register
def _cross_check(result: CrossCheck, ax: Axes) -> None:
    table = result.table
    table = table[(table["verdict"] != NOT_APPLICABLE) & (table["log_evidence"].notna() | (table["verdict"] != AGREES))]
    apart = table["gap"].mask(table["gap"].isna() & (table["verdict"] == DISAGREES), np.inf)  # Densities have no gap.
    gaps, rows = apart.clip(-_OFF_SCALE, _OFF_SCALE).to_numpy(), np.arange(len(table))
    ax.axvspan(-2, 2, color="0.93", zorder=0)
    ax.axvline(0, **GUIDE)
    styles = {AGREES: series(0), UNRELIABLE: series(2) | HOLLOW, DISAGREES: FAILED}
    for verdict, style in styles.items():
        if (own := (table["verdict"] == verdict).to_numpy()).any():
            ax.plot(gaps[own], rows[own], label=verdict, **style)[0].set_linestyle("none")
    ax.set(xlim=(-_OFF_SCALE - 0.3, _OFF_SCALE + 0.3), xlabel="Gap in standard errors, and the log value")
    ax.set_xticks(np.linspace(-_OFF_SCALE, _OFF_SCALE, 7), ["≤ -6", "-4", "-2", "0", "2", "4", "≥ 6"])
    names = [", ".join(filter(None, (label(row.model), row.backend, row.method))) for row in table.itertuples()]
    _rows(
        ax,
        names,
        ["" if math.isnan(row.log_evidence) else with_error(row.log_evidence, row.error) for row in table.itertuples()],
    )
    legend(ax)


def _diagnostic(result: Evidence, name: str) -> np.ndarray:
    if not len(values := np.asarray(result.diagnostics.get(name, ()), float)):
        raise ModelError(f"The evidence of '{result.name}', by the method '{result.method}', has no {name} to plot.")
    return values


def _summary(result: Evidence, ax: Axes) -> None:
    known = {"effective_draws": "{:,.0f} effective draws", "pareto_k": "Pareto k = {:.2f}"}
    parts = [text.format(result.diagnostics[name]) for name, text in known.items() if name in result.diagnostics]
    parts = [f"'{label(result.name, 24)}' by {result.method}", *parts, *["NOT RELIABLE"] * (not result.reliable)]
    ax.set_title(", ".join(parts), loc="left", fontsize="medium", pad=22, color="black" if result.reliable else RED)
    legend(ax)


@_draw.register
def _replicates(result: Evidence, ax: Axes) -> None:
    values = _diagnostic(result, "replicates")
    ax.plot(np.arange(len(values)) + 1, values, linestyle="none", label="independent replicates", **series(0))
    if math.isfinite(result.log_evidence + result.error):
        ax.axhline(result.log_evidence, label=with_error(result.log_evidence, result.error), **GUIDE)
        ax.axhspan(
            *(result.log_evidence + 2 * result.error * np.array([-1, 1])), color="0.9", zorder=0, label="± 2 errors"
        )
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Replicate", ylabel="Log evidence")
    _summary(result, ax)


def _weights(result: Evidence, ax: Axes) -> None:
    logs = _diagnostic(result, "log_weight_quantiles")
    ratios = np.exp(logs - np.logaddexp.reduce(_diagnostic(result, "replicates"))) * len(
        result.diagnostics["replicates"]
    )
    ax.plot(np.linspace(0, 1, len(logs)), ratios, color=BLUE, label="weights, sorted")
    ax.axhline(1, linestyle="--", label="equal weights, the ideal", **GUIDE)
    ax.set(xlabel="Share of the draws", ylabel="Weight over the mean weight", ylim=(0, None))
    _summary(result, ax)


_KINDS: dict[tuple[type, str], Any] = {(Simulation, "calibration"): _calibration, (Evidence, "weights"): _weights}
