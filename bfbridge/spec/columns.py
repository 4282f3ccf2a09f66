"""One column of data, read as numbers or as levels according to how the spec uses it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import shorten, suggest

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat", "-", "?", "."}
_WORDS = {"true": 1.0, "false": 0.0}
_NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}


class CellError(ModelError):
    """A bad cell, for the data set to describe by its file and line."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers in `cells`; or, with `labels`, each row's position among those.

    `decimal` is the mark to assume in text such as 1,234. It is `certain` if the user named it.
    """

    cells: np.ndarray
    labels: tuple[Any, ...] | None = None
    decimal: str = "."
    certain: bool = False
    in_order: bool = False  # whether the labels are checked and sorted
    memo: dict[str, Any] = field(default_factory=dict)  # work on the labels, which all subsets of rows share

    @classmethod
    def from_text(cls, texts: Sequence[str], decimal: str = ".", certain: bool = False) -> "Column":
        seen: dict[str, int] = {}
        codes = np.array([seen.setdefault(text.strip(), len(seen)) for text in texts], dtype=np.int64)
        return cls(codes, tuple(seen), decimal, certain)

    @classmethod
    def from_values(cls, name: str, values: Any) -> "Column":
        try:
            array = np.array(values)
        except ValueError:
            raise ModelError(f"the rows of {name} differ in length. Give each the same number of entries.") from None
        if np.ma.is_masked(values):
            raise ModelError(f"{name} has masked entries. Fill them in or remove their rows.")
        if array.dtype.kind in "biuf" and array.ndim in (1, 2):
            return cls(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
        if array.ndim != 1:
            raise ModelError(f"{name} must be a number, a list, or a list of rows of numbers, not {shorten(values)}.")
        return cls.from_text(["" if cell is None else str(cell) for cell in array])

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, cells=self.cells[rows])

    @cached_property
    def numbers(self) -> np.ndarray:
        """The cells as finite, read-only floats."""
        if self.labels is not None and "numbers" not in self.memo:
            self.memo["numbers"] = self._label_numbers()
        values = self.cells.astype(float) if self.labels is None else self.memo["numbers"][self.cells]
        if not np.isfinite(values).all():
            row = int(np.argwhere(~np.isfinite(values))[0, 0])
            cell = str(self.cells[row] if self.labels is None else self.labels[self.cells[row]])
            if cell.casefold() in _MISSING:
                raise _empty(row, cell)
            raise CellError(
                row,
                f"holds {shorten(cell)!r}, which is not a finite number. Correct the cell or, for text, "
                "compare it in [data], as in success = \"answer == 'yes'\".",
            )
        values.flags.writeable = False
        return values

    @cached_property
    def as_levels(self) -> "Column":
        """The same column with sorted labels. Whole numbers are labelled by integers."""
        if self.in_order:
            return self
        if self.cells.ndim > 1:
            raise CellError(0, "holds a list, so it cannot name a group.")
        labels: list[Any]
        if self.labels is None:
            _ = self.numbers  # refuses missing values
            distinct, codes = np.unique(self.cells, return_inverse=True)
            labels = [int(x) if x == int(x) else x for x in distinct.tolist()]
            return Column(codes, tuple(labels), in_order=True)
        self._check_labels(self.labels)
        whole = all(re.fullmatch(r"0|-?[1-9]\d{0,30}", str(label)) for label in self.labels)
        labels = [int(label) for label in self.labels] if whole else list(self.labels)
        order = sorted(range(len(labels)), key=labels.__getitem__)
        cells = np.argsort(order)[self.cells]
        return replace(self, cells=cells, labels=tuple(labels[i] for i in order), in_order=True, memo={})

    def matches(self, text: str) -> np.ndarray:
        """Which rows hold `text`. A likely misspelling is refused, as it would count every row as false."""
        levels = self.as_levels
        labels = [str(label) for label in levels.labels or ()]
        if text in labels:
            return levels.cells == labels.index(text)
        if len(labels) > 1 or labels[0].casefold() == text.strip().casefold():
            raise CellError(-1, f"never holds {text!r}. {suggest(text, labels)}")
        return np.zeros(len(self.cells), bool)

    def _first_row(self, code: int) -> int:
        return int(np.argmax(self.cells == code))

    def _check_labels(self, labels: Sequence[Any]) -> None:
        spellings: dict[str, str] = {}
        for code, label in enumerate(map(str, labels)):
            folded = " ".join(label.casefold().split())
            if folded in _MISSING:
                raise _empty(self._first_row(code), label)
            if (other := spellings.setdefault(re.sub(r"(?<=\d)[.,]0+$", "", folded), label)) != label:
                raise CellError(self._first_row(code), f"holds both {other!r} and {label!r}. Spell the level one way.")

    def _label_numbers(self) -> np.ndarray:
        texts = [str(label).replace("\u2212", "-") for label in self.labels or ()]
        assumed = np.array([_number(text, self.decimal) for text in texts])
        other_mark = "," if self.decimal == "." else "."
        if self.certain or not any(other_mark in text for text in texts):
            return assumed
        other = np.array([_number(text, other_mark) for text in texts])
        if np.isnan(other).any() or np.isnan(assumed).any():
            return min(assumed, other, key=lambda values: np.isnan(values).sum())
        code = int(np.argmax(assumed != other))
        raise CellError(
            self._first_row(code),
            f"holds {texts[code]!r}, which may mean {assumed[code]:g} or {other[code]:g}. "
            'Name the decimal mark in [data]: decimal = "." or decimal = ",".',
        )


def _empty(row: int, cell: str) -> CellError:
    state = f"is missing ({cell!r})" if cell else "is empty"
    return CellError(row, f"{state}. Fill it in or delete the row: bfbridge drops no rows itself.")


def _number(text: str, decimal: str) -> float:
    if not _NUMBER[decimal].fullmatch(text):
        return _WORDS.get(text.casefold(), math.nan)
    try:
        return float(re.sub(rf"[^\deE+{decimal}-]", "", text).replace(",", "."))
    except ValueError:
        return math.nan
