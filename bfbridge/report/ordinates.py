"""The Savage-Dickey picture: the prior and posterior densities, with their heights at the null."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from bfbridge.errors import ModelError
from bfbridge.formatting import from_log
from bfbridge.report.canvas import BLUE, GUIDE, RED, label, legend
from bfbridge.results import BayesFactor


def plot_savage_dickey(result: BayesFactor, ax: Axes | None = None) -> Axes:
    """Draw a result of `savage_dickey` for one continuous quantity. BF10 is the ratio of the two marked heights."""
    facts = result.diagnostics
    if "curves" not in facts:
        raise ModelError("Only a result of savage_dickey() for one continuous quantity has densities to draw.")
    ax = ax or plt.subplots(figsize=(6.4, 4), layout="constrained")[1]
    curves, (value,) = facts["curves"], facts["value"]
    ax.axvline(value, **GUIDE)
    top = 0.0
    for name, colour, line, fill in (("prior", RED, "--", "white"), ("posterior", BLUE, "-", BLUE)):
        x, density = np.array(curves[name]["x"]), np.array(curves[name]["density"])
        log_height = facts[f"log_{name}_ordinate"]
        below = name == "posterior" and result.bound is not None
        text = f"{name}, {'under ' * below}{from_log(log_height, 0.02, show_error=False)} at the null"
        ax.plot(x, density, color=colour, linestyle=line)
        style: dict[str, Any] = {
            "color": colour,
            "linestyle": line,
            "marker": "v" if below else "o",
            "markerfacecolor": fill,
        }
        ax.plot(value, math.exp(log_height), markersize=8, clip_on=False, zorder=3, label=text, **style)
        # A prior's spike must not flatten the rest.
        peak = np.nanquantile(density, 1.0 if name == "posterior" else 0.9) if len(x) else 0.0
        top = max(top, peak, math.exp(log_height) if log_height < math.inf else 0.0)
    factor = f"BF10 {'>' if result.bound else '='} {from_log(result.log_bf10, result.error, not result.bound)}"
    ax.set(xlim=curves["span"], ylim=(0, 1.08 * top), xlabel=label(facts["quantity"]), ylabel="density")
    ax.set_title(factor + " (not reliable)" * (not result.reliable), loc="left", pad=24)
    ax.spines[["top", "right"]].set_visible(False)
    legend(ax, 2)
    return ax
