"""Prints results.json as Markdown tables, and draws docs/error-against-time.png."""

import json
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import common

HERE = Path(__file__).parent
OURS, PEERS = ("numpyro", "pymc"), {"bridge": "NUTS + bridge", "pymc_smc": "pm.sample_smc", "dynesty": "dynesty"}
TRUTH_PRECISION = 1e-5


class Score(NamedTuple):
    first: float
    later: float
    rmse: float
    runs: list

    @classmethod
    def of(cls, row):
        seconds, misses = ([run[key] for run in row["runs"]] for key in ("seconds", "miss"))
        return cls(seconds[0], np.median(seconds[1:] or seconds), np.sqrt(np.mean(np.square(misses))), row["runs"])

    @property
    def efficiency(self):
        return 1 / (self.rmse**2 * self.later)

    def __str__(self):
        return (
            f"{self.first:.1f} / {self.later:.2g} / "
            f"{np.format_float_positional(self.rmse, 2, fractional=False, trim='-')}"
        )


def table(header, rows):
    print(
        "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)), end="\n\n"
    )


def honesty(runs):
    misses, errors = np.abs([run["miss"] for run in runs]), np.array([run["error"] for run in runs])
    reliable = np.array([run["reliable"] for run in runs])
    wrong = reliable & (misses > np.maximum(5 * errors, 0.05))
    covered = np.mean(misses <= 2 * (errors + TRUTH_PRECISION))
    return (
        len(runs),
        f"{covered:.0%}",
        f"{errors.mean() / np.sqrt(np.mean(misses**2)):.1f}",
        (~reliable).sum(),
        wrong.sum(),
    )


def ratios(row):
    """The best peer against the worse of our two backends: first call, error and efficiency."""
    ours, peers = [row[tool] for tool in OURS], [row[tool] for tool in PEERS if tool in row]
    close = [peer.first for peer in peers if peer.rmse <= 0.1]
    return (
        min(close) / max(each.first for each in ours) if close else np.nan,
        min(peer.rmse for peer in peers) / max(each.rmse for each in ours),
        min(each.efficiency for each in ours) / max(peer.efficiency for peer in peers),
    )


def plot(scores):
    figure, axes = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    labels = {"numpyro": "bfbridge, NumPyro", "pymc": "bfbridge, PyMC"} | PEERS
    styles = zip("osD^x", ["#0072B2", "#56B4E9", "#E69F00", "#CC79A7", "black"], strict=True)
    for (tool, label), (marker, colour) in zip(labels.items(), styles, strict=True):
        points = np.array([row[tool][:3] for row in scores if tool in row])
        for column, ax in enumerate(axes):
            ax.loglog(points[:, column], points[:, 2], marker, color=colour, label=label, markersize=5)
    axes[0].set(xlabel="first call (s)", ylabel="RMSE (nats)")
    axes[1].set(xlabel="later calls (s)")
    axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(HERE.parent / "docs" / "error-against-time.png", dpi=110)


def main():
    results = json.loads((HERE / "results.json").read_text())
    scores = {name: {tool: Score.of(each) for tool, each in row.items()} for name, row in results.items()}
    everyday = {name: scores[name] for name in common.COMMON if name in scores}
    table(
        ["Problem", "bfbridge, NumPyro", "bfbridge, PyMC", *PEERS.values()],
        [[name, *(row.get(tool, "") for tool in (*OURS, *PEERS))] for name, row in everyday.items()],
    )
    gains = {name: ratios(row) if row.keys() & PEERS.keys() else (np.nan,) * 3 for name, row in everyday.items()}
    table(
        [
            "Problem",
            "First call",
            "Error",
            "Efficiency",
            "Runs",
            "Within 2 errors",
            "Stated / RMSE",
            "Unreliable",
            "Wrong",
        ],
        [
            [
                name,
                *(f"{gain:,.1f}" if gain < 10 else f"{gain:,.0f}" for gain in gains[name]),
                *honesty([run for tool in OURS for run in row[tool].runs]),
            ]
            for name, row in everyday.items()
        ],
    )
    print("All runs:", honesty([run for row in everyday.values() for tool in OURS for run in row[tool].runs]))
    print(f"Geometric mean efficiency: {np.exp(np.nanmean([np.log(gain[2]) for gain in gains.values()])):,.0f}\n")
    table(
        [
            "Problem",
            "First / later / RMSE",
            "Peak MB",
            "Runs",
            "Within 2 errors",
            "Stated / RMSE",
            "Unreliable",
            "Wrong",
        ],
        [
            [name, row["numpyro"], f"{results[name]['numpyro']['megabytes']:.0f}", *honesty(row["numpyro"].runs)]
            for name, row in scores.items()
            if name not in everyday
        ],
    )
    pairs = [
        (name, ours, peer)
        for name, row in everyday.items()
        for ours, peer in (("smc", "pymc_smc"), ("nested", "dynesty"))
        if {ours, peer} <= row.keys()
    ]
    table(
        ["Problem", "Method", "First / later / RMSE", "Efficiency over its peer"],
        [
            [name, ours, scores[name][ours], f"{scores[name][ours].efficiency / scores[name][peer].efficiency:.1f}"]
            for name, ours, peer in pairs
        ],
    )
    plot(everyday.values())


if __name__ == "__main__":
    main()
