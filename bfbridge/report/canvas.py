"""The look that all plots share: colours that survive print and colour blindness, and an axis of Bayes factors."""

import math
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from bfbridge.formatting import from_log
from bfbridge.messages import shorten

# Okabe and Ito's colours. Each series also has its own marker, so none is told by colour alone.
BLUE, RED, GREY = "#0072B2", "#D55E00", "#555555"
_COLOURS = (BLUE, RED, "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^Dv<>P"
FAILED: dict[str, Any] = {"color": RED, "marker": "x", "markersize": 8, "markeredgewidth": 2, "linestyle": "none"}
HOLLOW: dict[str, Any] = {"linestyle": "--", "markerfacecolor": "white"}
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "zorder": 1}


def series(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5}


def label(text: object, width: int = 36) -> str:
    """A name of the user's, fit to draw."""
    return shorten("".join(c if c.isprintable() else "?" for c in str(text)), width)


class _FactorLocator(ticker.Locator):
    """Round Bayes factors, on an axis whose coordinates are their natural logs."""

    def __call__(self) -> Any:
        assert self.axis
        low, high = sorted(self.axis.get_view_interval())
        if high - low > math.log(3000):
            powers = ticker.MaxNLocator(6, integer=True).tick_values(low / math.log(10), high / math.log(10))
            return np.multiply(powers, math.log(10))
        steps = [1, 3] if high - low > math.log(15) else [1, 1.5, 2, 3, 5]
        decades = np.arange(
            int(max(min(abs(low), abs(high)) * (low * high > 0), 0) / math.log(10)), max(-low, high) / math.log(10)
        )
        logs = np.add.outer(decades * math.log(10), np.log(steps)).ravel()
        return np.union1d(-logs, logs)


def _factor_text(log: float, position: int | None = None) -> str:
    size = f"{math.exp(abs(log)):.5g}" if abs(log) < 11.5 else from_log(abs(log))
    mantissa, _, exponent = size.partition("e+")
    return "1/" * bool(log < -1e-9) + (f"{float(mantissa):g}e{exponent}" if exponent else size)


def as_factors(axis: Axis) -> None:
    axis.set_major_locator(_FactorLocator())
    axis.set_major_formatter(ticker.FuncFormatter(_factor_text))


def as_log_scale(ax: Axes) -> None:
    """A logarithmic x axis, labelled in plain numbers."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high / low < 2000 else (1,)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())


def legend(ax: Axes, columns: int = 3) -> None:
    """Above the axes, where it hides nothing."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False, fontsize="small", borderaxespad=0.2
        )
