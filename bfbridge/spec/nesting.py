"""Recognise a null that is the alternative with parameters pinned or tied.

A density ratio gives the Bayes factor only if the null's prior is the alternative's prior conditioned on the
restrictions. Tying two Beta(2, 2) rates, for example, leaves Beta(3, 3). Anything else is not called nested.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from bfbridge.spec.data import Dataset
from bfbridge.spec.definition import Definition
from bfbridge.spec.linear import Linear, NoClosedForm, Tracer
from bfbridge.spec.numeric import AtPoint, log_density, sample
from bfbridge.spec.statements import Draw, Statement, ancestors
from bfbridge.spec.walk import Site


def restrictions(null: Definition, alternative: Definition, data: Dataset) -> dict[str, float] | None:
    try:
        return _restrictions(null, alternative, data) or None
    except NoClosedForm:
        return None


def _restrictions(small: Definition, large: Definition, data: Dataset) -> dict[str, float] | None:
    if any(_key(v) != _key(large.observe[k]) for k, v in small.observe.items()):
        return None
    changed = {k for k, line in large.priors.items() if k in large.needed and _key(line) != _key(small.priors.get(k))}
    if not changed <= small.priors.keys() or not all(isinstance(large.priors[name], Draw) for name in changed):
        return None
    # A parameter that others are tied to is restricted too, though its own line may be unchanged.
    involved = ancestors(changed, small.priors) & small.priors.keys()
    if not involved <= large.priors.keys():
        return None
    narrow, wide = Tracer(data), Tracer(data)
    narrow.define(small.priors, only=involved)
    wide.define(large.priors, only=ancestors(involved, large.priors))
    if not all(site.known and not site.length and not site.family.discrete for site, _ in narrow.sites + wide.sites):
        return None

    # Each free element of the alternative is, under the null, a number or one of the null's free elements.
    pinned: dict[int, float] = {}
    tied: dict[int, list[int]] = defaultdict(list)
    titles: dict[int, str] = {}
    images: dict[int, tuple[float, int, float]] = {}
    for name, value in wide.values.items():
        if not isinstance(large.priors[name], Draw):
            continue
        if name not in involved or narrow.values[name].axis not in (None, value.axis) or narrow.values[name].length:
            return None
        shape, labels = value.array.offset.shape, wide.labels(value.axis)
        sources = zip(*Linear.of(narrow.values[name].array).single(shape), strict=True)
        for level, (element, source) in enumerate(zip(value.array.single(shape)[1], sources, strict=True)):
            titles.setdefault(element, f"{name}[{labels[level]!r}]" if labels else name)
            if images.setdefault(element, source) != source:
                return None
    for element, (offset, source_element, weight) in images.items():
        if weight == 0:
            pinned[element] = float(offset)
        elif (offset, weight) == (0, 1):
            tied[source_element].append(element)
        else:
            return None

    narrow_priors, wide_priors = _elements(narrow), _elements(wide)
    if any(log_density(wide_priors[element], np.float64(value)) == -np.inf for element, value in pinned.items()):
        return None
    point = dict(pinned)
    rng = np.random.default_rng(0)
    for source_element, elements in tied.items():
        prior, factors = narrow_priors[source_element], [wide_priors[element] for element in elements]
        if not _proportional(prior, factors, rng):
            return None
        point |= dict.fromkeys(elements, float(sample(prior, rng)))
    if not _constraint_allows(small, large, wide, point):
        return None
    ties = {f"{titles[first]} - {titles[other]}": 0.0 for first, *others in tied.values() for other in others}
    return {titles[element]: value for element, value in pinned.items()} | ties


def _key(line: Statement | None) -> Any:
    """Equal for lines that say the same, however they are spelt."""
    if isinstance(line, Draw):
        parts = {name: expression.root for name, expression in {**line.args, **line.bounds}.items()}
        return line.family.name, parts, line.by, line.ties
    return line and line.root


def _elements(tracer: Tracer) -> list[Site]:
    """The prior of each element on its own."""

    def pick(site: Site, level: int) -> Site:
        quantities = {
            k: replace(q, array=q.array[level], axis=None) if q.axis else q for k, q in site.quantities.items()
        }
        return replace(site, quantities=quantities, axis=None, batch=())

    return [pick(site, level) for site, index in tracer.sites for level in range(index.size)]


def _proportional(prior: Site, factors: list[Site], rng: np.random.Generator) -> bool:
    """Whether the prior's density is a multiple of the product of the factors'."""
    if any(site.family.improper for site in (prior, *factors)):
        return False
    ends = max(site.ends[0] for site in factors), min(site.ends[1] for site in factors)
    probes = sample(replace(prior, batch=(6,)), rng)
    gaps = [log_density(prior, x) - sum(log_density(site, x) for site in factors) for x in probes]
    return ends == prior.ends and bool(np.isfinite(gaps).all() and np.ptp(gaps) < 1e-8)


def _constraint_allows(small: Definition, large: Definition, wide: Tracer, point: dict[int, float]) -> bool:
    """Whether the constraints are alike and about other parameters, or the null lies on the alternative's edge."""
    if large.constraint is None:
        return small.constraint is None
    involved = ancestors(large.constraint.names, large.priors) & large.priors.keys()
    if not involved & wide.values.keys():
        return _key(small.constraint) == _key(large.constraint)
    if small.constraint is not None or not involved <= wide.values.keys():
        return False
    values = np.array([point[element] for element in range(wide.size)])
    at_null = AtPoint(wide.data, {site.name: values[index] for site, index in wide.sites})
    at_null.define(large.priors, only=involved)
    root = large.constraint.root
    sides = [at_null.evaluate(side).array for side in root.args] if root.op == "compare" else []
    return bool(sides) and all(np.all(side == sides[0]) for side in sides)
