"""Rough density curves, which a result keeps for its picture. No reported number comes from them."""

import numpy as np
from scipy import signal

Curve = dict[str, list[float]]


def span(posterior: np.ndarray, value: float) -> np.ndarray:
    """Points across the posterior and the null, with room on each side."""
    low, high = np.quantile(posterior, [0.002, 0.998])
    low, high = min(low, value), max(high, value)
    return np.union1d(np.linspace(low - 0.25 * (high - low), high + 0.25 * (high - low), 150), value)


def from_density(points: np.ndarray, log_density: np.ndarray) -> Curve:
    return {"x": points.tolist(), "density": np.nan_to_num(np.exp(log_density), posinf=np.nan).tolist()}


def from_draws(draws: np.ndarray) -> Curve:
    """From the gaps between quantiles, which follow bounds and heavy tails by themselves."""
    levels = np.sin(np.linspace(0.03, np.pi / 2 - 0.03, 49)) ** 2  # closer together in the tails
    edges, first = np.unique(np.quantile(draws, levels), return_index=True)
    if len(edges) < 20:
        return {"x": [], "density": []}
    log_density = signal.savgol_filter(np.log(np.diff(levels[first]) / np.diff(edges)), 15, 2)
    return from_density((edges[1:] + edges[:-1]) / 2, log_density)
