"""Evaluate a hypothesis line by line. Checking, simulating, solving and both compilers are kinds of this walk."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import located, shorten, suggest
from bfbridge.spec.data import Dataset
from bfbridge.spec.distributions import Family
from bfbridge.spec.expressions import Node, apply, as_number, position
from bfbridge.spec.statements import Draw, Statement

ROWS = "_rows"
_REDUCTIONS = ("sum", "mean", "std")


@dataclass(frozen=True)
class Quantity:
    """An array, with what its axes mean. Shapes alone could confuse rows, levels and list entries of equal count."""

    array: Any
    axis: str | None = None  # what the first axis runs over: ROWS, a group's column, or nothing
    length: int = 0  # the size of the last axis, if each value is a list
    known: bool = True  # whether `array` holds plain numbers
    reach: tuple[float, float] | None = None  # for a parameter used as it is, the ends of its prior


@dataclass(frozen=True)
class Site:
    """A variable to draw or observe, with its evaluated arguments, which broadcast against `batch`."""

    name: str
    family: Family
    quantities: Mapping[str, Quantity]  # the family's parameters, then any truncation bounds
    axis: str | None
    batch: tuple[int, ...]
    labels: tuple[Any, ...]  # for a group axis

    @property
    def args(self) -> list[Any]:
        return [self.quantities[name].array for name in self.family.parameters]

    @property
    def known(self) -> bool:
        return all(quantity.known for quantity in self.quantities.values())

    @property
    def length(self) -> int:
        return max(quantity.length for quantity in self.quantities.values()) if self.family.support.vector else 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.batch, self.length) if self.length else self.batch

    @property
    def truncation(self) -> tuple[Any, Any]:
        """The lower and upper bounds; None for one that is absent or cuts nothing off."""

        def bound(end: str, edge: float, cuts: Any) -> Any:
            quantity = None if end in self.family.parameters else self.quantities.get(end)
            if quantity is None or (quantity.known and not np.any(cuts(quantity.array, edge))):
                return None
            return quantity.array

        return bound("lower", self.family.support.lower, np.greater), bound("upper", self.family.support.upper, np.less)

    @property
    def truncated(self) -> bool:
        return any(bound is not None for bound in self.truncation)

    @property
    def ends(self) -> tuple[Any, Any]:
        """The lowest and highest value, as far as they are known."""
        ends = [self.family.support.lower, self.family.support.upper]
        for side, (end, tighter) in enumerate([("lower", np.maximum), ("upper", np.minimum)]):
            if end in self.quantities and self.quantities[end].known:
                ends[side] = tighter(ends[side], self.quantities[end].array)
        if "n" in self.quantities and self.quantities["n"].known and not self.length:
            ends[1] = self.quantities["n"].array
        if self.family.name == "Categorical":
            ends[1] = self.quantities["p"].length - 1
        return ends[0], ends[1]


class Walk:
    """Subclasses say how to `draw` a parameter, and set `xp` to the array module that their draws belong to."""

    xp: Any = np
    draws_are_known = False

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.values: dict[str, Quantity] = {}
        self.coords: dict[str, list[Any]] = {}
        self.dims: dict[str, list[str]] = {}  # of the names that vary over a group

    def draw(self, site: Site) -> Any:
        raise NotImplementedError

    def derive(self, name: str, quantity: Quantity) -> Any:
        """Called for each name that is a function of others. Returns the array that later lines should use."""
        return quantity.array

    def define(self, statements: Mapping[str, Statement], only: Collection[str] | None = None) -> None:
        """Give each name its value, in order."""
        for name, line in statements.items():
            if only is None or name in only:
                with located(f'{name} = "{shorten(line.text)}"'):
                    if isinstance(line, Draw):
                        self.values[name] = self._parameter(name, line)
                    else:
                        self.values[name] = self._derived(name, self.evaluate(line.root))

    def observations(self, observe: Mapping[str, Draw]) -> Iterator[tuple[Site, np.ndarray]]:
        """Each observed variable with its data."""
        for name, line in observe.items():
            seen = self._look_up(name)
            with located(f'observe {name} = "{shorten(line.text)}"'):
                category_rows = line.family.support.vector and not seen.length
                quantities = self._arguments(line, category_rows)
                if category_rows:
                    seen = self._rows_as_list(seen)
                    if not seen.length:
                        raise ModelError(f"{name} must be a list, with an entry for each category.")
                if "n" in line.family.parameters and "n" not in quantities:
                    quantities["n"] = Quantity(np.sum(seen.array, -1), seen.axis)
                if seen.axis is None and any(quantity.axis for quantity in quantities.values()):
                    raise ModelError(f"{name} is one observation, but its distribution varies by row or group.")
                site = self._site(name, line, quantities, seen.axis)
                if site.shape != np.shape(seen.array):
                    raise ModelError(f"{name} has shape {np.shape(seen.array)}, but its distribution {site.shape}.")
            yield site, seen.array

    def labels(self, axis: str | None) -> tuple[Any, ...]:
        return () if axis is None or axis == ROWS else self.data.levels(axis)[0]

    def evaluate(self, node: Node) -> Quantity:
        if node.op == "number":
            return Quantity(np.float64(node.detail))
        if node.op == "name":
            return self._look_up(node.detail)
        if node.op == "matches":
            return Quantity(self.data.matches(*node.detail), ROWS)
        if node.op == "index":
            return self._subscript(*node.detail)
        args = [self.evaluate(arg) for arg in node.args]
        axes = {arg.axis for arg in args} - {None}
        axis = ROWS if len(axes) > 1 else next(iter(axes), None)
        args = [self._along(arg, axis) for arg in args]
        if node.op == "outer":
            args, node = _pair_entries(*args), Node("*")
        lengths = {arg.length for arg in args} - {0}
        if len(lengths) > 1 or (lengths and node.op == "list"):
            raise ModelError("lists that are combined must be equally long, and cannot hold other lists.")
        length = next(iter(lengths), 0)
        arrays = [arg.array[..., None] if length and arg.axis and not arg.length else arg.array for arg in args]
        if node.op in (*_REDUCTIONS, "softmax") and not (length or axis):
            raise ModelError(f"{node.op}() needs a list or a column, not one number.")
        if node.op in _REDUCTIONS:
            axis, length = axis if length else None, 0
        elif node.op == "list":
            length = len(args)
        known = all(arg.known for arg in args)
        with np.errstate(all="ignore"):
            return Quantity(apply(np, node, arrays) if known else self.operate(node, arrays), axis, length, known)

    def operate(self, node: Node, arrays: Sequence[Any]) -> Any:
        """Carry out an operation that involves draws."""
        return apply(self.xp, node, arrays)

    def _look_up(self, name: str) -> Quantity:
        if name in self.values:
            return self.values[name]
        if name not in self.data:
            raise ModelError(f"unknown name {name!r}. {suggest(name, [*self.values, *self.data.names])}")
        array = self.data.numbers(name)
        return Quantity(array, ROWS if array.ndim else None, array.shape[1] if array.ndim == 2 else 0)

    def _subscript(self, name: str, keys: Sequence[str | float]) -> Quantity:
        value = self._look_up(name)
        for key in keys:
            if value.axis == ROWS and not value.length:
                raise ModelError(f"{name} has a value for each row, so it has no level {key!r}.")
            if value.axis not in (None, ROWS):
                labels = self.labels(value.axis)
                value = replace(value, array=value.array[position(name, key, labels, len(labels))], axis=None)
            elif value.length:
                value = replace(value, array=value.array[..., position(name, key, None, value.length)], length=0)
            else:
                raise ModelError(f"{name} is one number here, so it has no level {key!r}. Give its prior by=.")
        return value

    def _along(self, quantity: Quantity, axis: str | None) -> Quantity:
        """`quantity` with its group's values spread over the rows, if `axis` calls for that."""
        if quantity.axis is None or quantity.axis == axis:
            return quantity
        return replace(quantity, array=quantity.array[self.data.levels(quantity.axis)[1]], axis=ROWS)

    def _name_axes(self, name: str, axis: str | None, labels: tuple[Any, ...], length: int) -> None:
        if axis and labels:
            coords = {axis: list(labels)} | ({f"{name}_entry": list(range(length))} if length else {})
            self.coords |= coords
            self.dims[name] = list(coords)

    def _derived(self, name: str, quantity: Quantity) -> Quantity:
        quantity = replace(quantity, array=as_number(quantity.array))
        self._name_axes(name, quantity.axis, self.labels(quantity.axis), quantity.length)
        array = self.derive(name, quantity)
        return quantity if quantity.known else replace(quantity, array=array)

    def _rows_as_list(self, quantity: Quantity) -> Quantity:
        """A column as one list, for tables that give each category a row."""
        if quantity.axis == ROWS and not quantity.length:
            return replace(quantity, axis=None, length=self.data.rows)
        return quantity

    def _arguments(self, line: Draw, category_rows: bool) -> dict[str, Quantity]:
        quantities = {}
        for name, expression in {**line.args, **line.bounds}.items():
            quantity = self.evaluate(expression.root)
            wants_list = name in line.args and line.family.parameters[name].vector
            if wants_list and category_rows:
                quantity = self._rows_as_list(quantity)
            if wants_list != bool(quantity.length):
                raise ModelError(
                    f"{name} must be {'a list, such as [1, 1]' if wants_list else 'a number, not a list'}."
                )
            quantities[name] = replace(quantity, array=as_number(quantity.array))
        return quantities

    def _site(self, name: str, line: Draw, quantities: Mapping[str, Quantity], axis: str | None) -> Site:
        labels = self.labels(axis)
        batch = () if axis is None else (self.data.rows if axis == ROWS else len(labels),)
        return Site(name, line.family, {k: self._along(q, axis) for k, q in quantities.items()}, axis, batch, labels)

    def _parameter(self, name: str, line: Draw) -> Quantity:
        quantities = self._arguments(line, category_rows=line.family.support.vector)
        if line.family.parameters.keys() - quantities.keys():
            raise ModelError(f"as a prior, {line.family.name} needs n.")
        for argument, quantity in quantities.items():
            if quantity.axis is not None and (quantity.axis != line.by or line.ties):
                raise ModelError(
                    f"{argument} varies by {'row' if quantity.axis == ROWS else quantity.axis}, but a prior's "
                    "arguments may vary only with its own by= column, and not with tie=. Draw a standard parameter, "
                    "then shift and scale it on another line."
                )
        site = self._site(name, line, quantities, line.by)
        if line.ties:
            classes, labels = _tied_classes(name, line.ties, site.labels)
            site = replace(
                site, name=line.variable(name), axis=f"{name}_{line.by}", batch=(len(labels),), labels=labels
            )
        lowest, highest = site.ends
        certain = all(q.known for end, q in quantities.items() if end in ("lower", "upper"))
        reach = (float(np.min(lowest)), float(np.max(highest))) if certain else None
        self._name_axes(site.name, site.axis, site.labels, site.length)
        drawn = Quantity(self.draw(site), line.by, site.length, self.draws_are_known, reach)
        return self._derived(name, replace(drawn, array=drawn.array[classes])) if line.ties else drawn


def _pair_entries(first: Quantity, second: Quantity) -> list[Quantity]:
    if not (first.length and second.length) or first.length * second.length > 10_000:
        raise ModelError("outer() needs two lists, with at most 10000 pairs of entries.")
    picks = np.divmod(np.arange(first.length * second.length), second.length)
    return [replace(q, array=q.array[..., i], length=len(i)) for q, i in zip((first, second), picks, strict=True)]


def _tied_classes(
    name: str, ties: tuple[tuple[str | float, ...], ...], labels: tuple[Any, ...]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each level's position among the free parameters, and a label for each of those."""
    members = [[position(name, key, labels, len(labels)) for key in tie] for tie in ties]
    tied = [level for tie in members for level in tie]
    if len(set(tied)) < len(tied):
        raise ModelError("a level is tied twice. List the levels that are equal together, once.")
    members = sorted([*members, *([level] for level in set(range(len(labels))) - set(tied))], key=min)
    classes = np.empty(len(labels), np.int64)
    for index, levels in enumerate(members):
        classes[levels] = index
    return classes, tuple("=".join(str(labels[level]) for level in levels) for levels in members)
