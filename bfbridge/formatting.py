"""Results as text, with digits that follow the error."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SCALE_NAME = "Lee and Wagenmakers"
GRADES = ((3, "anecdotal"), (10, "moderate"), (30, "strong"), (100, "very strong"), (math.inf, "extreme"))


def _decimals(error: float, most: int) -> int:
    """Enough to show the error's first digit, or its first two if it starts with a one."""
    if not error > 0:
        return most
    return int(np.clip(-math.floor(math.log10(error / 2)), 0, most)) if math.isfinite(error) else 0


def with_error(value: float, error: float, most: int = 4) -> str:
    """Such as '-3.045 ± 0.002'."""
    if not math.isfinite(value):
        return str(value)
    decimals = _decimals(error, most)
    # An error is never shown as zero.
    return f"{value:.{decimals}f}" + (f" ± {max(error, 10**-decimals):.{decimals}f}" if error else "")


def from_log(log_value: float, log_error: float = 0.0, show_error: bool = True) -> str:
    """exp(log_value) at any size, such as '3.22 ± 0.01' or '(7.25 ± 0.02)e+14'."""
    if not math.isfinite(log_value):
        return {math.inf: "inf", -math.inf: "0"}.get(log_value, "undefined")
    exponent, fraction = divmod(log_value / math.log(10) + 1e-12, 1)
    plain = -3 <= exponent < 5
    value = math.exp(log_value) if plain else 10**fraction
    most = int(max(4 - exponent, 1)) if plain else 4
    text = with_error(value, value * log_error, most if exponent >= 0 or not plain else most - 1)
    if log_error > 0.25:  # The error is lopsided on this scale, so it is given as a factor.
        text = f"{value:.2g}" if value < 100 else f"{value:.0f}"
    elif not show_error:
        text = text.split(" ")[0]
    if not plain:
        text = (f"({text})" if "±" in text else text) + f"e{int(exponent):+d}"
    if log_error > 0.25 and show_error:
        factor = from_log(log_error, show_error=False) if log_error > 9 else f"{math.exp(log_error):.1f}"
        text += f" (within a factor of {factor})"
    return text


def probability_text(probability: float, error: float) -> str:
    if probability > 0.9999 and error < 1e-4:
        return "> 0.9999"
    return "< 0.0001" if probability < 0.0001 and error < 1e-4 else with_error(probability, error)


def grade(log_bayes_factor: float) -> str:
    """The word for a Bayes factor's size, whichever way it points."""
    return next((word for limit, word in GRADES if abs(log_bayes_factor) < math.log(limit)), GRADES[-1][1])


def parameter_text(value: np.ndarray | None) -> str:
    """A distribution's parameter. None stands for one that depends on other variables."""
    if value is None or not np.size(value):
        return "..."
    flat = np.ravel(value)
    if (flat == flat[0]).all():
        return f"{flat[0]:.4g}"
    return "[" + ", ".join(f"{number:.4g}" for number in flat[:4]) + (", ...]" if len(flat) > 4 else "]")


class Page(NamedTuple):
    """A titled table with remarks below it. Every string is plain text, whoever wrote it."""

    title: str
    rows: Sequence[Sequence[str]]
    problems: Sequence[str] = ()
    notes: Sequence[str] = ()
    header: Sequence[str] = ()
    summary: Sequence[str] = ()

    def _remarks(self) -> list[str]:
        return [
            *self.summary,
            *(f"NOT RELIABLE: {text}" for text in self.problems),
            *(f"Note: {text}" for text in self.notes),
        ]

    def text(self) -> str:
        rows = [row for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        remarks = [line for text in self._remarks() for line in textwrap.wrap(text, 100, subsequent_indent="  ")]
        # A name from a file must not be able to send commands to the terminal.
        return "\n".join(
            "".join(c if c.isprintable() else "?" for c in line) for line in (self.title, *table, *remarks)
        )

    def html(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
                + "</tr>"
            )

        table = line("th", self.header) * bool(self.header) + "".join(line("td", row) for row in self.rows)
        remarks = "".join(f"<p>{html.escape(text)}</p>" for text in self._remarks())
        title = f"<p><strong>{html.escape(self.title)}</strong></p>"
        return f'<div class="bfbridge">{title}<table>{table}</table>{remarks}</div>'
