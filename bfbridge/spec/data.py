"""The named numbers and columns that a spec is applied to."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import listing, shorten, suggest
from bfbridge.spec.columns import CellError, Column


def header_key(header: str) -> str:
    """What is left of a header without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", header.casefold())


@dataclass(frozen=True, eq=False)
class Dataset:
    """Scalar `constants` and equally long `columns`. `lines` holds each row's line in the file `source`."""

    constants: Mapping[str, float] = field(default_factory=dict)
    columns: tuple[tuple[str, Column], ...] = ()
    source: str | None = None
    lines: np.ndarray | None = None

    def __post_init__(self) -> None:
        lengths = {len(column.cells): name for name, column in self.columns}
        if len(lengths) > 1:
            sizes = listing(f"{name} has {length}" for length, name in lengths.items())
            raise ModelError(
                f"the columns differ in length ({sizes}). Put samples of unequal size in one column, "
                "with a second column that names each row's group."
            )
        if 0 in lengths:
            raise ModelError(f"{self.source or 'the data'} has no rows.")

    @property
    def rows(self) -> int:
        return len(self.columns[0][1].cells) if self.columns else 1

    @property
    def names(self) -> list[str]:
        return [*self.constants, *(name for name, _ in self.columns)]

    @cached_property
    def _by_key(self) -> dict[str, list[tuple[str, Column]]]:
        found: dict[str, list[tuple[str, Column]]] = {}
        for header, column in self.columns:
            found.setdefault(header_key(header), []).append((header, column))
        return found

    def has_column(self, name: str) -> bool:
        return header_key(name) in self._by_key

    def __contains__(self, name: str) -> bool:
        return name in self.constants or self.has_column(name)

    def column(self, name: str) -> Column:
        if name in self.constants:
            raise ModelError(f"{name} is a single number, but a column is needed here.")
        similar = self._by_key.get(header_key(name), [])
        found = [entry for entry in similar if entry[0] == name] or similar
        if not found:
            raise ModelError(f"{self.source or 'the data'} has no column {name!r}. {suggest(name, self.names)}")
        if len(found) > 1:
            headers = listing(repr(header) for header, _ in found)
            raise ModelError(
                f"{name} could be any of the columns {headers} in {self.source or 'the data'}. Rename one."
            )
        return found[0][1]

    def numbers(self, name: str) -> Any:
        if name in self.constants:
            return np.float64(self.constants[name])
        with self._naming_cells(name):
            return self.column(name).numbers

    def levels(self, name: str) -> tuple[tuple[Any, ...], np.ndarray]:
        """A column's sorted levels, and each row's position among them."""
        with self._naming_cells(name):
            column = self.column(name).as_levels
        return column.labels or (), column.cells

    def rows_by(self, name: str) -> dict[Any, np.ndarray]:
        """The rows of each level of a column that has any."""
        labels, codes = self.levels(name)
        rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes, minlength=len(labels)))[:-1])
        return {label: own for label, own in zip(labels, rows, strict=True) if own.size}

    def matches(self, name: str, text: str) -> np.ndarray:
        with self._naming_cells(name):
            return self.column(name).matches(text)

    def place(self, row: int) -> str:
        """A row, as the user would find it."""
        return f"row {row + 1}" if self.lines is None else f"{self.source}, line {self.lines[row]}"

    def with_values(self, values: Mapping[str, Any]) -> "Dataset":
        """A copy with numbers or columns added or replaced."""
        constants = {name: value for name, value in self.constants.items() if name not in values}
        columns = [(name, column) for name, column in self.columns if name not in values]
        for name, value in values.items():
            if isinstance(value, Column):
                columns.append((name, value))
            elif isinstance(value, list | tuple) or np.ndim(value):
                columns.append((name, Column.from_values(name, value)))
            elif np.asarray(value).dtype.kind in "biuf" and math.isfinite(value):
                constants[name] = np.asarray(value).item()
            else:
                raise ModelError(f"{name} must be a finite number or a list, not {shorten(repr(value))}.")
        same_rows = self.lines is not None and bool(columns) and len(columns[0][1].cells) == len(self.lines)
        return replace(self, constants=constants, columns=tuple(columns), lines=self.lines if same_rows else None)

    def take(self, rows: np.ndarray) -> "Dataset":
        columns = tuple((name, column.take(rows)) for name, column in self.columns)
        return replace(self, columns=columns, lines=None if self.lines is None else self.lines[rows])

    @contextmanager
    def _naming_cells(self, name: str) -> Iterator[None]:
        try:
            yield
        except CellError as error:
            place = self.place(error.row) if error.row >= 0 else self.source or "the data"
            raise ModelError(f"{place}: column {name!r} {error}") from None
