"""Follow parameters symbolically through sums and multiples, to recognise conjugate structure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bfbridge.spec.data import Dataset
from bfbridge.spec.expressions import Node, as_number
from bfbridge.spec.walk import Site, Walk

_MAX_TERMS = 100


class NoClosedForm(Exception):
    """The hypothesis has a structure that no closed form covers."""


@dataclass(frozen=True)
class Linear:
    """An array of `offset + sum(weight * elements[index])`, where `elements` lines up all parameters' entries."""

    offset: np.ndarray
    terms: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    @classmethod
    def of(cls, value: Any) -> "Linear":
        if isinstance(value, Product | Positive):
            raise NoClosedForm
        return value if isinstance(value, Linear) else cls(np.asarray(as_number(value), float))

    def broadcast(self, shape: tuple[int, ...]) -> "Linear":
        terms = tuple((np.broadcast_to(index, shape), np.broadcast_to(weight, shape)) for index, weight in self.terms)
        return Linear(np.broadcast_to(self.offset, shape), terms)

    def __getitem__(self, key: Any) -> "Linear":
        full = self.broadcast(self.offset.shape)
        return Linear(full.offset[key], tuple((index[key], weight[key]) for index, weight in full.terms))

    def plus(self, other: "Linear") -> "Linear":
        if len(self.terms) + len(other.terms) > _MAX_TERMS:
            raise NoClosedForm
        return Linear(self.offset + other.offset, self.terms + other.terms)

    def times(self, factor: Any) -> "Linear":
        return Linear(self.offset * factor, tuple((index, weight * factor) for index, weight in self.terms))

    def single(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(offset, index, weight), flattened, if each entry involves at most one element. Weight 0 means none."""
        full = self.broadcast(shape)
        index, weight = np.zeros(shape, np.int64), np.zeros(shape)
        for term_index, term_weight in full.terms:
            if np.any((weight != 0) & (term_weight != 0) & (index != term_index)):
                raise NoClosedForm
            index, weight = np.where(term_weight != 0, term_index, index), weight + term_weight
        return full.offset.ravel(), index.ravel(), weight.ravel()


@dataclass(frozen=True)
class Product:
    factors: tuple[Linear, Linear]

    def __getitem__(self, key: Any) -> "Product":
        if self.factors[0].offset.shape != self.factors[1].offset.shape:
            raise NoClosedForm
        return Product((self.factors[0][key], self.factors[1][key]))


@dataclass(frozen=True)
class Positive:
    """The condition that each of `differences` is above zero."""

    differences: tuple[Linear, ...]

    def __getitem__(self, key: Any) -> "Positive":
        raise NoClosedForm


class Tracer(Walk):
    """Numbers the parameters' entries in order, and follows them as far as they stay linear."""

    def __init__(self, data: Dataset) -> None:
        super().__init__(data)
        self.sites: list[tuple[Site, np.ndarray]] = []
        self.size = 0

    def draw(self, site: Site) -> Linear:
        index = self.size + np.arange(np.prod(site.shape, dtype=int)).reshape(site.shape)
        self.sites.append((site, index))
        self.size += index.size
        return Linear(np.zeros(site.shape), ((index, np.ones(site.shape)),))

    def operate(self, node: Node, arrays: Sequence[Any]) -> Any:
        if node.op == "and" and all(isinstance(condition, Positive) for condition in arrays):
            return Positive(tuple(difference for condition in arrays for difference in condition.differences))
        forms = [Linear.of(array) for array in arrays]
        match node.op, forms:
            case "+", [a, b]:
                return a.plus(b)
            case "-", [a, b]:
                return a.plus(b.times(-1))
            case "negative", [a]:
                return a.times(-1)
            case "*", [a, b] if a.terms and b.terms:
                return Product((a, b))
            case "*", [a, b]:
                return a.times(b.offset) if a.terms else b.times(a.offset)
            case "/", [a, b] if not b.terms:
                return a.times(1 / b.offset)
            case "where", [condition, a, b] if not condition.terms:
                return a.times(condition.offset != 0).plus(b.times(condition.offset == 0))
            case "compare", _ if not {"==", "!="} & set(node.detail):
                links = zip(node.detail, forms, forms[1:], strict=False)
                return Positive(tuple(a.plus(b.times(-1)).times(1 if ">" in sign else -1) for sign, a, b in links))
        raise NoClosedForm
