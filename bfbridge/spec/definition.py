"""What a hypothesis says, apart from any data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.spec.data import Dataset
from bfbridge.spec.expressions import Expression
from bfbridge.spec.statements import Draw, Statement, ancestors, in_dependency_order, parse_table


@dataclass(frozen=True, eq=False)
class Definition:
    """A parsed hypothesis. Each line follows those it uses."""

    priors: Mapping[str, Statement]
    observe: Mapping[str, Draw]
    constraint: Expression | None

    @classmethod
    def parse(cls, table: Any, shared_observe: Mapping[str, Statement]) -> Definition:
        observe = dict(shared_observe)
        if isinstance(table, Mapping) and "observe" in table:
            table = dict(table)
            observe |= parse_table(table.pop("observe"))
        priors = parse_table(table)
        constraint = priors.pop("constraint", None)
        if isinstance(constraint, Draw):
            raise ModelError("the constraint must be a comparison, not a distribution.")
        if not observe or not all(isinstance(line, Draw) for line in observe.values()):
            raise ModelError('[observe] must give each observed name a distribution, as in k = "Binomial(n, p)".')
        return cls(in_dependency_order(priors), cast(dict[str, Draw], in_dependency_order(observe)), constraint)

    @cached_property
    def draws(self) -> dict[str, Draw]:
        return {name: line for name, line in self.priors.items() if isinstance(line, Draw)}

    @cached_property
    def prior_inputs(self) -> frozenset[str]:
        """The names that the priors and the constraint use."""
        return frozenset().union(*(line.names for line in [*self.priors.values(), self.constraint] if line))

    @cached_property
    def used(self) -> frozenset[str]:
        return self.prior_inputs.union(self.observe, *(line.names for line in self.observe.values()))

    @cached_property
    def inputs(self) -> frozenset[str]:
        """The names that must come from the data."""
        return self.used - self.priors.keys()

    @cached_property
    def needed(self) -> frozenset[str]:
        """The names on which the evidence depends."""
        lines = [*self.observe.values(), self.constraint]
        return frozenset(ancestors([name for line in lines if line for name in line.names], self.priors))

    def observed(self, data: Dataset) -> dict[str, np.ndarray]:
        return {
            name: np.array(data.numbers(name), np.int64 if line.family.discrete else np.float64)
            for name, line in self.observe.items()
        }

    @property
    def potentials(self) -> dict[str, str]:
        """The terms that the compiled models add to the prior."""
        names = [
            f"{line.variable(name)}_jeffreys" for name, line in self.draws.items() if line.family.name == "Jeffreys"
        ]
        return dict.fromkeys([*names, "constraint"] if self.constraint else names, "prior")
