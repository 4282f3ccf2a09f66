"""Refuse hypotheses and data that have no Bayes factor, before anything is compiled."""

from typing import Any

import numpy as np

from bfbridge.errors import ModelError
from bfbridge.messages import listing, located, shorten, suggest
from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.statements import ancestors
from bfbridge.spec.walk import ROWS, Quantity, Site, Walk


def check_definition(definition: Definition, parameters: set[str]) -> None:
    """What can be checked without data. `parameters` holds the names that any hypothesis defines."""
    priors, observe = definition.priors, definition.observe
    if missing := (definition.used & parameters) - priors.keys():
        raise ModelError(f'{min(missing)} has no prior here. Add one, or fix its value: {min(missing)} = "Delta(0)".')
    if clash := definition.prior_inputs & observe.keys():
        raise ModelError(f"a prior or constraint uses the observed {min(clash)}, which would count the data twice.")
    if both := priors.keys() & observe.keys():
        raise ModelError(f"{min(both)} is both observed and given a prior. Rename the parameter.")
    draws = definition.draws
    for name, line in draws.items():
        if name not in definition.needed:
            raise ModelError(f"{name} has a prior but does not affect the likelihood. Use it or remove it.")
        if line.by in priors:
            raise ModelError(f"by={line.by} names a parameter. It must name a column.")
        if taken := {f"{name}_free", f"{name}_jeffreys"} & (definition.used | priors.keys()):
            raise ModelError(f"the name {min(taken)} is reserved for the compiled model. Choose another.")
    for name, line in observe.items():
        if line.by or line.family.improper:
            raise ModelError(f"observe {name} needs a proper distribution without by=. Put by= on a parameter's prior.")
    if definition.constraint is None:
        return
    nodes = list(definition.constraint.root.walk())
    if nodes[0].op not in ("compare", "and", "or", "not"):
        raise ModelError("the constraint must be a comparison, such as \"p['B'] > p['A']\".")
    involved = [draws[name] for name in ancestors(definition.constraint.names, priors) & draws.keys()]
    if not involved or any(line.family.improper for line in involved):
        raise ModelError(
            "the constraint must involve parameters, all with proper priors, so that it has a probability."
        )
    if any(n.op == "compare" and "==" in n.detail for n in nodes) and not any(d.family.discrete for d in involved):
        raise ModelError(
            'a constraint with == has probability zero. Make parameters equal with an alias (p2 = "p1"), '
            "with tie=['A', 'B'] beside by=, or with Delta."
        )


def check_comparable(definitions: dict[str, Definition]) -> None:
    """Evidences compare only on the same data, under the same measure and the same improper priors."""
    (first_name, first), *others = definitions.items()

    def improper(definition: Definition) -> set[tuple[Any, ...]]:
        draws = definition.draws.items()
        return {(name, line.family.name, line.by, line.ties) for name, line in draws if line.family.improper}

    for name, other in others:
        pair = f"hypotheses {first_name!r} and {name!r}"
        if differing := first.observe.keys() ^ other.observe.keys():
            raise ModelError(
                f"only one of {pair} observes {listing(sorted(differing))}. All must explain the same data."
            )
        for seen, line in first.observe.items():
            ours, theirs = line.family, other.observe[seen].family
            if ours.discrete != theirs.discrete or ours.support.sums_to_one != theirs.support.sums_to_one:
                raise ModelError(
                    f"{pair} observe {seen} as {ours.name} and as {theirs.name}, whose probabilities and densities "
                    "are in different units. Use discrete distributions for both, or continuous ones."
                )
        if unshared := improper(first) ^ improper(other):
            raise ModelError(
                f"{min(entry[0] for entry in unshared)} has an improper prior that {pair} do not share, so the "
                "Bayes factor is arbitrary. Give it a proper prior, or the same improper one in every hypothesis."
            )


def check_data(definitions: dict[str, Definition], data: Dataset) -> None:
    """Check shapes and values. Data is refused as impossible only if no hypothesis allows it."""
    objections = []
    for hypothesis, definition in definitions.items():
        probe = Probe(data)
        with located(f"hypothesis {hypothesis!r}"):
            if unknown := [name for name in sorted(definition.inputs) if name not in probe.data]:
                raise ModelError(
                    f"{unknown[0]!r} is neither a parameter nor in {probe.data.source or 'the data'}. "
                    + suggest(unknown[0], [*definition.priors, *probe.data.names])
                )
            if clash := definition.priors.keys() & probe.data.constants.keys():
                raise ModelError(f"{min(clash)} is both a parameter and a number in the data. Rename one.")
            probe.define(definition.priors)
            if definition.constraint and probe.evaluate(definition.constraint.root).known:
                raise ModelError("the constraint must involve a parameter that has a prior.")
            found = []
            for site, seen in probe.observations(definition.observe):
                with located(f'observe {site.name} = "{shorten(definition.observe[site.name].text)}"'):
                    probe.check_arguments(site)
                    found.append(probe.objection(site, seen))
            objections.append(next(filter(None, found), None))
    if all(objections):
        raise ModelError(f"{objections[0]} No hypothesis allows that: correct the data or the distribution.")


class Probe(Walk):
    """Follows shapes and known numbers through a hypothesis, with zeros in place of the parameters."""

    def draw(self, site: Site) -> Any:
        self.check_arguments(site)
        if site.family.improper and site.axis and site.axis in self.data:
            counts = np.bincount(self.data.levels(site.axis)[1], minlength=len(site.labels))
            self._require(counts > 0, site.axis, "a level with an improper prior needs at least one row")
        return np.zeros(site.shape)

    def check_arguments(self, site: Site) -> None:
        for name, quantity in site.quantities.items():
            domain = site.family.parameters.get(name)
            if quantity.known:
                inside = domain.holds(quantity.array) if domain else np.isfinite(quantity.array)
                self._require(inside, quantity.axis, f"{name} must be {domain.text if domain else 'finite'}", quantity)
            elif (
                domain and quantity.reach and not domain.lower <= quantity.reach[0] <= quantity.reach[1] <= domain.upper
            ):
                raise ModelError(
                    f"{name} must be {domain.text}, but its prior reaches from {quantity.reach[0]:g} to "
                    f"{quantity.reach[1]:g}. Truncate the prior with lower= and upper=, or apply exp or invlogit."
                )
        if not site.family.discrete:
            self._require(np.less(*site.ends), site.axis, "the bounds leave no room: lower must be below upper")

    def objection(self, site: Site, seen: np.ndarray) -> str | None:
        """Why this variable's data cannot occur for any value of the parameters, if so."""
        support = site.family.support
        if support.whole:
            whole = seen == np.floor(seen)
            self._require(
                whole.all(-1) if site.length else whole, site.axis, f"{site.name} must be whole", Quantity(seen)
            )
        lowest, highest = site.ends
        tests = [(support.holds(seen), f"{site.family.name} needs {support.text}")]
        if not site.length:
            tests.append((seen >= lowest, "it is below the lower bound"))
            tests.append((seen <= highest, f"it is above {'n' if 'n' in site.quantities else 'the upper bound'}"))
        elif "n" in site.quantities and site.quantities["n"].known:
            tests.append((seen.sum(-1) == site.quantities["n"].array, "it does not add up to n"))
        for passed, problem in tests:
            if not np.all(passed):
                row = int(np.argmin(passed))
                place, value = (f"{self.data.place(row)}: ", seen[row]) if site.axis else ("", seen)
                return f"{place}{site.name} is {_show(value)}, but {problem}."
        return None

    def _require(self, passed: Any, axis: str | None, rule: str, quantity: Quantity | None = None) -> None:
        if np.all(passed):
            return
        if not np.ndim(passed):
            raise ModelError(f"{rule}, not {_show(quantity.array)}." if quantity else f"{rule}.")
        index = int(np.argmin(passed))
        place = self.data.place(index) if axis == ROWS else f"level {self.labels(axis)[index]!r}"
        raise ModelError(f"{place}: {rule}, not {_show(quantity.array[index])}." if quantity else f"{place}: {rule}.")


def _show(value: Any) -> str:
    return f"[{listing(map(_show, value))}]" if np.ndim(value) else f"{value:.12g}"
