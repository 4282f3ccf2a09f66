"""Hypotheses about one data set, stated once."""

import copy
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import listing, located, shorten, suggest
from bfbridge.spec.checks import check_comparable, check_data, check_definition
from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.expressions import Expression
from bfbridge.spec.hypothesis import Hypothesis
from bfbridge.spec.reading import read_csv
from bfbridge.spec.statements import ancestors, in_dependency_order, parse_table
from bfbridge.spec.walk import Walk


class Spec(Mapping[str, Hypothesis]):
    """An immutable mapping from names to hypotheses. The first is the null.

    Parameters
    ----------
    data
        A CSV path, a DataFrame, or a dict of numbers, columns and expressions that derive more. In a dict,
        `file` names a CSV file and `decimal` its decimal mark.
    observe
        The distribution of each observed name, such as `{"k": "Binomial(n, p)"}`.
    hypotheses
        For each hypothesis, a dict of priors, with an optional `constraint` and its own `observe`.
    title
        The question, for reports.
    prior_probs
        The hypotheses' prior probabilities, by name or in order.
    sensitivity
        For constants of `data`, the values or range that a report should try.
    source
        The file that messages should name.
    new_data
        Data that takes the place of the file and columns in `data`, as in `with_data`.
    """

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        data: Any,
        observe: Mapping[str, str] | None = None,
        hypotheses: Mapping[str, Mapping[str, Any]] | None = None,
        title: str | None = None,
        prior_probs: Mapping[str, float] | Sequence[float] | None = None,
        sensitivity: Mapping[str, Sequence[float]] | None = None,
        *,
        source: str | None = None,
        new_data: Any = None,
    ) -> None:
        with located(source):
            if not isinstance(title, str | None):
                raise ModelError("title must be text, in quotes.")
            self._source, self._title = source, title
            self._definitions = _parse_hypotheses(observe, hypotheses)
            self._prior_probs = _check_prior_probs(prior_probs, list(self._definitions))
            self._decimal: str | None = None
            self._derived: dict[str, Expression] = {}
            self._fixed: frozenset[str] = frozenset()  # derived names whose values were given instead
            self._given = Dataset()
            self._read(data, with_rows=new_data is None)
            if new_data is not None:
                self._replace_data(new_data)
            self._bind()
            self._sensitivity = _check_sensitivity(sensitivity, self._given.names)

    def __getitem__(self, name: str) -> Hypothesis:
        if name not in self._definitions:
            raise KeyError(f"no hypothesis {name!r}. {suggest(name, self)}")
        return Hypothesis(name, self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._definitions)

    def __len__(self) -> int:
        return len(self._definitions)

    def __repr__(self) -> str:
        return f"Spec(title={self.title!r}, hypotheses={list(self)}, rows={self.rows})"

    @property
    def title(self) -> str | None:
        return self._title

    @property
    def prior_probs(self) -> dict[str, float] | None:
        return copy.copy(self._prior_probs)

    @property
    def sensitivity(self) -> dict[str, list[float]]:
        return copy.deepcopy(self._sensitivity)

    @property
    def constants(self) -> dict[str, float]:
        """The named single numbers that were given, such as a prior's scale."""
        return dict(self._given.constants)

    @property
    def rows(self) -> int:
        return self._data.rows

    @property
    def data(self) -> Dataset:
        """The given and the derived data."""
        return self._data

    @property
    def derived(self) -> dict[str, Expression]:
        return {name: line for name, line in self._derived.items() if name not in self._fixed}

    @property
    def definitions(self) -> dict[str, Definition]:
        return dict(self._definitions)

    def with_data(self, data: Any) -> "Spec":
        """The same hypotheses on other data. Constants stay unless `data` names them; observed values never do."""
        spec = copy.copy(self)
        with located(self._source):
            spec._replace_data(data)
            spec._bind()
        return spec

    def with_values(self, /, **values: Any) -> "Spec":
        """A copy with some numbers or columns replaced."""
        with located(self._source):
            if unknown := [name for name in values if name not in self._data]:
                raise ModelError(f"the data has no {unknown[0]!r} to replace. {suggest(unknown[0], self._data.names)}")
            return self._on(self._given.with_values(values), fixed=values)

    def take(self, row_indices: Any) -> "Spec":
        """A copy with only these rows. Groups keep all their levels."""
        with located(self._source):
            rows = np.arange(self.rows)[row_indices] if isinstance(row_indices, slice) else np.asarray(row_indices)
            if rows.dtype == bool and rows.shape == (self.rows,):
                rows = np.flatnonzero(rows)
            if rows.ndim != 1 or rows.dtype.kind not in "iu" or np.any((rows < -self.rows) | (rows >= self.rows)):
                raise ModelError(f"take needs a list of one or more row numbers, from 0 to {self.rows - 1}.")
            lines = [line for d in self._definitions.values() for line in [*d.priors.values(), *d.observe.values()]]
            names = {name for line in lines for name in line.level_names}
            levels = {name: self._data.column(name).as_levels for name in names}
            compared = {name for line in self.derived.values() for name in line.level_names} - self.derived.keys()
            levels |= {name: self._given.column(name).as_levels for name in compared}
            return self._on(self._given.with_values(levels).take(rows), fixed=levels)

    def groups(self, column: str) -> dict[Any, "Spec"]:
        """One spec for each level of `column` that has rows."""
        with located(self._source):
            members, specs = self._data.rows_by(column), {}
        for label, rows in members.items():
            with located(f"{column} {label!r}"):
                specs[label] = self.take(rows)
        return specs

    def _on(self, given: Dataset, fixed: Iterable[str]) -> "Spec":
        spec = copy.copy(self)
        spec._given, spec._fixed = given, self._fixed.union(fixed)
        spec._bind()
        return spec

    def _inputs(self) -> set[str]:
        return ancestors([name for d in self._definitions.values() for name in d.inputs], self._derived)

    def _read(self, data: Any, with_rows: bool = True) -> None:
        """Add what `data` holds to the given data and the derivations."""
        entries = _entries(data)
        path = entries.pop("file") if isinstance(entries.get("file"), str | os.PathLike) else None
        if isinstance(entries.get("decimal"), str):
            self._decimal = entries.pop("decimal")
            if self._decimal not in (".", ","):
                raise ModelError('decimal must be "." or ",".')
        with located("[data]"):
            lines = parse_table({name: entries.pop(name) for name in list(entries) if isinstance(entries[name], str)})
            ordered, self._derived = in_dependency_order({**self._derived, **lines}, recoding=True), {}
            for name, line in ordered.items():
                if not isinstance(line, Expression):
                    raise ModelError(f"{name} has a distribution. Move it to [observe] or to a hypothesis.")
                self._derived[name] = line
        table = Dataset()
        if path is not None and with_rows:
            wanted = self._inputs() - entries.keys()
            recoded = {name for name, line in self._derived.items() if name in line.names}
            needed = wanted - self._given.constants.keys() - (self._derived.keys() - recoded)
            table = read_csv(Path(path), wanted, needed or wanted, self._decimal)
        columns = getattr(data, "columns", [])
        if len(set(map(str, columns))) < len(columns):
            raise ModelError("the DataFrame has two columns of the same name. Rename one.")
        table = table.with_values(entries)
        kept = {name: value for name, value in self._given.constants.items() if name not in table}
        self._given = table.with_values(kept)
        # New data may hold a derived column ready-made, without what it is derived from.
        self._fixed = frozenset(
            name
            for name, line in self._derived.items()
            if name in self._given and not all(part in self._given or part in self._derived for part in line.names)
        )

    def _replace_data(self, data: Any) -> None:
        observed = next(iter(self._definitions.values())).observe
        # A constant in an observed expression, such as the value tested against, is a setting unless all are.
        sources = ancestors(observed, self._derived) - self._derived.keys()
        stale = sources if sources <= self._given.constants.keys() else set(observed)
        self._given = Dataset({name: value for name, value in self._given.constants.items() if name not in stale})
        self._read(data)

    def _bind(self) -> None:
        """Work out the derived data and check it against every hypothesis."""
        self._data = self._given
        for name, line in self.derived.items():
            with located(f'[data] {name} = "{shorten(line.text)}"'):
                self._data = self._data.with_values({name: Walk(self._data).evaluate(line.root).array})
        check_data(self._definitions, self._data)


def _entries(data: Any) -> dict[str, Any]:
    if isinstance(data, str | os.PathLike):
        return {"file": data}
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        return {str(name): data[name] for name in getattr(data, "columns", data)}
    raise ModelError(f"data must be a CSV path, a DataFrame or a table of names, not {shorten(repr(data))}.")


def _parse_hypotheses(observe: Any, hypotheses: Any) -> dict[str, Definition]:
    if not isinstance(hypotheses, Mapping) or not hypotheses:
        raise ModelError("there are no hypotheses. Add a table of priors for each, such as [hypotheses.null].")
    with located("[observe]"):
        shared = parse_table({} if observe is None else observe)
    definitions = {}
    for name, table in hypotheses.items():
        with located(f"hypothesis {name!r}"):
            definitions[str(name)] = Definition.parse(table, shared)
    parameters = {name for definition in definitions.values() for name in definition.priors}
    for name, definition in definitions.items():
        with located(f"hypothesis {name!r}"):
            check_definition(definition, parameters)
    check_comparable(definitions)
    return definitions


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list | tuple | np.ndarray) and all(
        isinstance(x, Real) and math.isfinite(x) for x in values
    )


def _check_prior_probs(probs: Any, names: list[str]) -> dict[str, float] | None:
    if probs is None:
        return None
    if isinstance(probs, Mapping) and probs.keys() == set(names):
        probs = [probs[name] for name in names]
    if not _are_numbers(probs) or len(probs) != len(names) or min(probs) <= 0 or abs(sum(probs) - 1) > 0.011:
        raise ModelError(f"prior_probs needs a number above 0 for each of {listing(names)}, and they must sum to 1.")
    return {name: float(prob / sum(probs)) for name, prob in zip(names, probs, strict=True)}


def _check_sensitivity(table: Any, names: list[str]) -> dict[str, list[float]]:
    if not isinstance(table, Mapping | None):
        raise ModelError("[sensitivity] must be a table of lines like scale = [0.1, 2.0].")
    for name, values in (table or {}).items():
        if name not in names:
            raise ModelError(f"[sensitivity] names {name!r}, which is not a number in [data]. {suggest(name, names)}")
        if not _are_numbers(values) or len(values) < 2:
            raise ModelError(f"[sensitivity] {name} needs a list of two or more numbers, such as [0.1, 2.0].")
    return {name: [float(value) for value in values] for name, values in (table or {}).items()}
