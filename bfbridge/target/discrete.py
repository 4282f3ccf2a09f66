"""Sums out discrete variables where the model's structure allows.

The structure is found by experiment, so it needs no plates or annotations: change some discrete elements, and
see which log density terms move.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bfbridge.target.model import Array

MAX_STATES = 1024
_PROBES = 8


@dataclass(frozen=True)
class Enumeration:
    """Joint assignments of the discrete elements, and how the terms computed under them combine.

    Elements form groups that are either independent or, in a chain, each tied to the one before.
    """

    states: np.ndarray  # (assignments, elements)
    allowed: np.ndarray  # (assignments, groups): false where a group has run out of states
    group_of_element: np.ndarray
    group_of_term: np.ndarray | None = None  # None if there is one group
    chain: bool = False

    def table(self, terms: Array) -> Array:
        """The (assignments, groups) log potentials, from (assignments, terms) log densities."""
        terms = jnp.where(jnp.isnan(terms), -jnp.inf, terms)
        if self.group_of_term is None:
            return terms.sum(1, keepdims=True)
        totals = jax.ops.segment_sum(terms.T, self.group_of_term, self.allowed.shape[1]).T
        return jnp.where(self.allowed, totals, -jnp.inf)

    def log_sum(self, table: Array) -> Array:
        if self.chain:
            return jax.nn.logsumexp(self._filter(table)[1][-1])
        return jax.nn.logsumexp(table, axis=0).sum()

    def draw(self, table: Array, uniforms: Array) -> Array:
        """One joint draw of the elements, from one uniform number for each group."""
        states = jnp.asarray(self.states)
        if not self.chain:
            return states[jax.vmap(_pick)(table.T, uniforms)[self.group_of_element], np.arange(states.shape[1])]
        pairs, filtered = self._filter(table)

        def back(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            belief, pair, uniform = step
            state = _pick(belief + pair[:, later], uniform)
            return state, state

        last = _pick(filtered[-1], uniforms[-1])
        earlier = jax.lax.scan(back, last, (filtered[:-1], pairs[1:], uniforms[:-1]), reverse=True)[1]
        return jnp.append(earlier, last) + self.states[0]

    def _filter(self, table: Array) -> tuple[Array, Array]:
        """The (element, previous state, state) potentials of a chain, and its forward messages."""
        width = math.isqrt(len(self.states))
        by_parity = table.T.reshape(-1, width, width)  # (element, state of the even ones, state of the odd ones)
        even = (np.arange(len(by_parity)) % 2 == 0)[:, None, None]
        # A finite floor keeps the gradient defined where a state is unreachable.
        pairs = jnp.maximum(jnp.where(even, by_parity.swapaxes(1, 2), by_parity), -1e100)

        def forward(belief: Array, pair: Array) -> tuple[Array, Array]:
            belief = jax.nn.logsumexp(belief[:, None] + pair, axis=0)
            return belief, belief

        return pairs, jnp.concatenate([pairs[:1, 0], jax.lax.scan(forward, pairs[0, 0], pairs[1:])[1]])


def _pick(log_weights: Array, uniform: Array) -> Array:
    return jnp.minimum((jnp.cumsum(jax.nn.softmax(log_weights)) < uniform).sum(), len(log_weights) - 1)


def _by_groups(low: Array, width: Array, group: Array, group_of_term: Array | None) -> Enumeration | None:
    log_sizes = np.bincount(group, np.log(width))
    if log_sizes.max() > np.log(MAX_STATES + 0.5):
        return None
    sizes, stride = np.ones(len(log_sizes), int), np.ones(len(width), int)
    for element, owner in enumerate(group):
        stride[element] = sizes[owner]
        sizes[owner] *= width[element]
    index = np.arange(sizes.max())[:, None]
    return Enumeration(low + index // stride % width, index < sizes, group, group_of_term)


def _links(terms: Callable[[Array, int], Array], low: Array, width: Array, site: Array) -> tuple[Array, Array, int]:
    """Pairs of (term, element that it reads), and the number of terms.

    Elements are changed in sets that spell their index in binary, so the cost is logarithmic in their number. A
    term that reads several elements of one set is taken to read the whole set.
    """
    rng, found = np.random.default_rng(0), []
    colour = 2 * site + np.arange(len(site)) % 2  # Neighbours in a chain get different colours.
    for members in (np.flatnonzero(colour == each) for each in np.unique(colour)):
        bits = max(1, (len(members) - 1).bit_length())
        spelled = (np.arange(len(members)) >> np.arange(bits)[:, None] & 1).astype(bool)
        changed = np.zeros((2 * bits + 1, len(site)), bool)
        changed[1:, members] = np.concatenate([spelled, ~spelled])
        moved: Array = False
        for probe in range(_PROBES):
            base, shift = rng.integers(width), rng.integers(1, np.maximum(width, 2))
            values = terms(low + (base + shift * changed) % width, probe)
            moved = moved | ~np.isclose(values[1:], values[0], rtol=1e-12, atol=1e-12, equal_nan=True)
        ones, zeros = moved[:bits], moved[bits:]
        owner = 2 ** np.arange(bits) @ ones
        single = (ones ^ zeros).all(0) & (owner < len(members))
        found.append(np.stack([np.flatnonzero(single), members[owner[single]]]))
        if len(several := np.flatnonzero(moved.any(0) & ~single)):
            found.append(np.stack([several, np.full(len(several), members[0])]))
            found.append(np.stack([np.full(len(members), several[0]), members]))
    term, element = np.concatenate(found, axis=1)
    return term, element, moved.shape[1]


def plan(terms: Callable[[Array, int], Array], low: Array, width: Array, site: Array) -> Enumeration | None:
    """How to sum over elements with the given ranges and sites, or None if that takes too many states.

    `terms(states, probe)` gives the log density terms for each row of states, at the numbered continuous point.
    """
    count = len(low)
    joint = _by_groups(low, width, np.zeros(count, int), None)
    if joint and (count == 1 or len(joint.states) <= 16):
        return joint
    term, element, term_count = _links(terms, low, width, site)
    first, last = np.full(term_count, count), np.zeros(term_count, int)
    np.minimum.at(first, term, element)
    np.maximum.at(last, term, element)
    graph = sparse.coo_array((np.ones(len(term)), (element, last[term])), shape=(count, count))
    group = sparse.csgraph.connected_components(graph, directed=False)[1]
    found = _by_groups(low, width, group, group[last])
    if found is None and (last - first).max() <= 1 and np.ptp(width) == 0 and width[0] ** 2 <= MAX_STATES:
        both = np.indices((width[0], width[0])).reshape(2, -1).T
        states = low + both[:, np.arange(count) % 2]
        found = Enumeration(states, np.ones(states.shape, bool), np.arange(count), last, chain=True)
    return found if found and _predicts(found, terms, low, width) else joint


def _predicts(found: Enumeration, terms: Callable[[Array, int], Array], low: Array, width: Array) -> bool:
    """Whether the terms under random assignments, at new points, are the ones that the enumeration implies."""
    rng, groups = np.random.default_rng(1), found.allowed.shape[1]
    for probe in range(_PROBES, 2 * _PROBES):
        state = low + rng.integers(width)
        differs = found.states != state
        if found.chain:
            differs[:, 1:] |= differs[:, :-1].copy()
        misses = np.stack([np.bincount(found.group_of_element, row, groups) for row in differs])
        values = terms(np.vstack([found.states, state]), probe)
        implied = values[misses.argmin(0)[found.group_of_term], np.arange(values.shape[1])]
        if not np.allclose(implied, values[-1], rtol=1e-9, atol=1e-9, equal_nan=True):
            return False
    return True
