"""The Target: all that an estimator may know of a model, as batched functions of NumPy arrays."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from bfbridge.errors import ModelError
from bfbridge.fingerprint import Fingerprint
from bfbridge.target import discrete
from bfbridge.target.compiled import dependencies, float64, to_device
from bfbridge.target.layout import Arguments, Layout, run_at
from bfbridge.target.model import Array, Model, Site, Values

_SECONDS_WORTH_A_COMPILATION = 0.02
_LARGE_BATCH = 2048
_MAX_REJECTION_ELEMENTS = 4_000_000


class Densities(NamedTuple):
    log_prior: np.ndarray
    log_likelihood: np.ndarray
    gradient: np.ndarray


def _with_gradient(function: Callable[..., Any], positions: Array, weights: Array) -> Any:
    def one(position: Array, weight: Array) -> Any:
        densities, pull_back = jax.vjp(function, position)
        return *densities, *pull_back((weight[0], weight[1]))

    return jax.vmap(one)(positions, weights)


@dataclass(frozen=True, eq=False)
class Target:
    """A prior and a likelihood over a flat, unconstrained position. Every array has one row for each particle."""

    layout: Layout
    arguments: Arguments
    reads: Mapping[str, frozenset[str]]  # for each log density term, the other latent variables that it reads
    log_prior_mass: float = 0.0  # of the prior as the model gives it; the densities below have it divided out
    log_prior_mass_error: float = 0.0
    exact_prior_draws: bool = True  # false if the model's forward draws only come close to its prior
    prior_sampler: Callable[[np.random.Generator, int], np.ndarray] | None = None  # replaces the forward draws
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    _numeric: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, pins: Values | None = None, only: Collection[str] | None = None) -> "Target":
        """`pins` fixes variables, or elements of them (the rest NaN), and drops their priors.

        `only` keeps just the named log density terms.
        """
        pins = dict(pins or {})
        example = {site.name: np.zeros(site.shape, int if site.integers else float) for site in model.sites}
        used = dependencies(lambda values: run_at(model, values, model.inputs).log_densities, example)
        free = {s.name: np.isnan(pins[s.name]) if s.name in pins else np.ones(s.free_shape, bool) for s in model.sites}
        free = {name: mask for name, mask in free.items() if mask.any() and (only is None or name in only)}
        reads = {name: frozenset(names & free.keys() - {name}) for name, names in used.items()}
        prior = [name for name, role in model.potentials.items() if role == "prior"]
        likelihood = [seen.name for seen in model.observed] + [name for name in model.potentials if name not in prior]
        prior = [name for name in prior if reads[name]]  # A term on pinned variables alone goes with their priors.
        prior, likelihood = ([name for name in names if only is None or name in only] for names in (prior, likelihood))
        if only is None:
            # A variable that nothing reads integrates to one. It is drawn afterwards, from its prior.
            for site in reversed(model.sites):
                needed = any(site.name in reads[name] for name in (*free, *prior, *likelihood))
                if not needed and site.prior == "normalised" and site.elementwise and model.separable and not site.mend:
                    free.pop(site.name, None)
        arguments = {"inputs": dict(model.inputs), "weights": {}, "pins": pins}
        layout = Layout(model, arguments, free, (*free, *prior), tuple(likelihood))
        return cls(_sum_out(layout, reads), arguments, reads)

    def with_inputs(self, **inputs: Array) -> "Target":
        """The same model on other data or hyperparameters of the same shapes. Nothing is compiled again."""
        merged = dict(self.arguments["inputs"])
        for name, value in inputs.items():
            if name not in merged or np.shape(value) != merged[name].shape:
                shapes = {name: value.shape for name, value in merged.items()}
                raise ModelError(f"'{name}' of shape {np.shape(value)} is not an input. Use one of {shapes}.")
            merged[name] = np.asarray(value, merged[name].dtype)
        return replace(self, arguments={**self.arguments, "inputs": merged})

    def with_weights(self, weights: Values) -> "Target":
        """The same model with pointwise log likelihoods multiplied by weights. Zero leaves an observation out."""
        weights = {name: np.asarray(weight, float) for name, weight in weights.items()}
        arguments, layout = {**self.arguments, "weights": weights}, self.layout
        if jax.tree.map(np.shape, weights) != jax.tree.map(np.shape, layout.example["weights"]):
            layout = replace(layout, example=arguments)
        return replace(self, layout=layout, arguments=arguments)

    @property
    def model(self) -> Model:
        return self.layout.model

    @property
    def dim(self) -> int:
        return self.layout.dim

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {site.name: replace(site, parents=self.reads[site.name]) for site in self.model.sites}

    @property
    def slices(self) -> dict[str, slice]:
        return self.layout.slices

    @cached_property
    def fingerprint(self) -> Fingerprint:
        inputs = self.arguments["inputs"]
        return Fingerprint.of(
            {
                seen.name: inputs[seen.name][np.broadcast_to(seen.mask, inputs[seen.name].shape)]
                for seen in self.model.observed
            },
            discrete={seen.name for seen in self.model.observed if seen.discrete},
            single_precision=any(seen.single_precision for seen in self.model.observed),
        )

    @cached_property
    def device_arguments(self) -> Arguments:
        return to_device(self.arguments)

    def _each_coordinate(self, read: Callable[[Site], Any]) -> np.ndarray:
        sizes = [part.stop - part.start for part in self.slices.values()]
        return np.repeat(np.array([read(self.sites[name]) for name in self.slices]), sizes, axis=0)

    @cached_property
    def stepped(self) -> np.ndarray:
        """The coordinates of discrete variables that are sampled: the density is a staircase along them."""
        return np.flatnonzero(self._each_coordinate(lambda site: site.integers is not None))

    @cached_property
    def safe_range(self) -> np.ndarray:
        return self._each_coordinate(lambda site: site.safe_range).reshape(-1, 2).T

    @property
    def seconds(self) -> float:
        """The rough cost of one particle's densities and gradient, judged from the model's operations."""
        return self.layout.log_densities.seconds * (2 + len(self._numeric.get("coordinates", ())))

    @cached_property
    def differentiable(self) -> bool:
        """Whether JAX can take the gradient. Finite differences stand in where it cannot."""
        if "automatic" not in self._numeric:
            try:
                self.layout.log_densities.prepare(
                    self.device_arguments, np.zeros(self.dim), np.ones(2), wrap=_with_gradient
                )
                self._numeric["automatic"] = np.array(True)
            except (ValueError, NotImplementedError, TypeError):
                self._numeric["automatic"] = np.array(False)
        return bool(self._numeric["automatic"])

    def start_compiling(self) -> None:
        """Let the densities compile in the background, for a caller that has other work to do first."""
        program = self.layout.log_densities
        if self.dim and (not self.differentiable or program.seconds * _LARGE_BATCH > _SECONDS_WORTH_A_COMPILATION):
            program.prepare(self.device_arguments, np.zeros(self.dim))

    def _evaluate(self, positions: np.ndarray, weights: np.ndarray | None) -> Densities:
        """Densities at safe positions, with the gradient of the weighted two if there are weights."""
        program = self.layout.log_densities
        cheap = len(positions) * program.seconds < _SECONDS_WORTH_A_COMPILATION and program.seconds < 1e-4
        if (weights is not None or (cheap and "automatic" in self._numeric)) and self.differentiable:
            weights = np.ones((len(positions), 2)) if weights is None else weights
            prior, likelihood, gradient = program(self.device_arguments, positions, weights, wrap=_with_gradient)
        else:
            (prior, likelihood), gradient = program(self.device_arguments, positions), np.full(positions.shape, np.nan)
        # An infinite density at a point is overflow, never mass. It counts as zero, like an undefined one.
        prior = np.where(prior < np.inf, prior - self.log_prior_mass, -np.inf)
        return Densities(prior, np.where((likelihood < np.inf) & (prior > -np.inf), likelihood, -np.inf), gradient)

    def _differentiate(self, positions: np.ndarray, weights: np.ndarray) -> Densities:
        result = self._evaluate(positions, weights)
        finite = np.isfinite(result.log_likelihood)
        if "coordinates" not in self._numeric and finite.sum() >= 8:
            undefined = np.isnan(result.gradient[finite]).mean(0) > 0.5
            undefined[self.stepped] = len(self.stepped) <= 4
            self._numeric["coordinates"] = np.flatnonzero(undefined)

        def weighted(points: np.ndarray) -> np.ndarray:
            return (np.stack(self._evaluate(points, None)[:2], 1) * weights).sum(1)

        for column in self._numeric.get("coordinates", ()):
            step = np.zeros(positions.shape)
            if column in self.stepped:
                step[:, column] = self._cell_width(column, positions[:, column])
                rise = (weighted(positions + step) - weighted(positions - step)) / 2
            else:
                step[:, column] = 1e-7 * (1 + np.abs(positions[:, column]))
                rise = weighted(positions + step) - (np.stack(result[:2], 1) * weights).sum(1)
            result.gradient[:, column] = rise / step[:, column]
        result.gradient[~np.isfinite(result.gradient)] = 0.0
        return result

    def _cell_width(self, column: int, coordinate: np.ndarray) -> np.ndarray:
        low, high = self._each_coordinate(lambda site: site.integers or (0, 0))[column]
        if np.isinf(low):
            return np.ones(len(coordinate))
        slope = (
            np.exp(coordinate)
            if np.isinf(high)
            else (high + 1 - low) * special.expit(coordinate) * special.expit(-coordinate)
        )
        return np.minimum(1 / slope, 1.0)

    @np.errstate(all="ignore")
    def _extended(self, positions: np.ndarray, weights: np.ndarray | None) -> Densities:
        """Past the safe range a log density is linear, so continue it along its slope at the edge."""
        bounded = np.isfinite(self.safe_range).any()
        safe = np.clip(positions, *self.safe_range) if bounded else positions
        result = self._evaluate(safe, None) if weights is None else self._differentiate(safe, weights)
        if bounded and len(far := np.flatnonzero((safe != positions).any(1) & np.isfinite(result.log_prior))):
            beyond = positions[far] - safe[far]
            prior, likelihood = (
                self._differentiate(safe[far], np.tile(unit, (len(far), 1))).gradient * np.sign(beyond)
                for unit in np.eye(2)
            )
            # Over such distances, a rise that is only rounding would outweigh the whole posterior.
            slopes = -np.abs(prior) - 1e-14, np.where(likelihood < 0.01, np.minimum(likelihood, 0), likelihood)
            for values, slope in zip(result[:2], slopes, strict=True):
                values[far] += (slope * np.abs(beyond)).sum(1)
                values[~(values < np.inf)] = -np.inf
        return result

    def densities(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log prior, Jacobian included, and the log likelihood. Both are -inf where they are undefined."""
        return self._extended(positions, None)[:2]

    def gradients(self, positions: np.ndarray, beta: float = 1.0) -> Densities:
        """The two densities, and the gradient of log prior + beta * log likelihood."""
        return self._extended(positions, np.tile([1.0, beta], (len(positions), 1)))

    def near_limit(self, draws: np.ndarray) -> np.ndarray:
        """Which posterior draws lie just short of where log gamma's rounding cuts the density off."""
        cut = np.add(*self.densities(2 * draws - np.median(draws, axis=0))) == -np.inf
        if cut.any():
            safe = np.clip(draws, *self.safe_range)
            cut &= ~np.isfinite(np.add(*self.layout.log_densities_well_within_limit(self.device_arguments, safe)))
        return cut

    def pointwise(self, positions: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Every log density term by name, element by element, given a draw of any summed variables."""
        noise = rng.random((len(positions), self.layout.noise_size))
        return self.layout.pointwise(self.device_arguments, np.clip(positions, *self.safe_range), noise)

    def _floats(self, values: Values) -> dict[str, np.ndarray]:
        return {name: np.asarray(values[name], float) for name in self.sites}

    def constrained_densities(self, values: Values) -> dict[str, np.ndarray]:
        """Every log density term by name at named values, with no Jacobians."""
        return self.layout.constrained_densities(self.device_arguments, self._floats(values))

    def _pins(self, count: int) -> dict[str, np.ndarray]:
        return {name: np.broadcast_to(pin, (count, *pin.shape)) for name, pin in self.arguments["pins"].items()}

    def constrain(self, positions: np.ndarray, rng: np.random.Generator, derived: bool = True) -> dict[str, np.ndarray]:
        """Named draws of every latent variable and, if asked, of the deterministic ones."""
        count, layout = len(positions), self.layout
        values = layout.values(self.device_arguments, positions, rng.random((count, layout.noise_size)))
        values = {name: values[name] for name in self.sites}
        known = {name: value for name, value in values.items() if name in layout.prior_terms}
        given = self._pins(count) | known
        if unread := tuple(name for name in values if name not in known and np.isnan(given.get(name, np.nan)).any()):
            drawn = self.model.draw(rng, count, self.arguments["inputs"], given, unread)
            values |= drawn or {name: np.full(values[name].shape, np.nan) for name in unread}
        if derived and not values:  # A point hypothesis has no rows to map over.
            with float64():
                points = self.model.derive({}, self.arguments["inputs"])
            return {name: np.broadcast_to(point, (count, *point.shape)) for name, point in points.items()}
        return values | layout.derived(self.device_arguments, self._floats(values)) if derived else values

    def unconstrain(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        """Positions for named draws, NaN where one lies outside the support. Unneeded names may be absent."""
        count = len(next(iter(values.values())))
        full = {
            name: np.asarray(values.get(name, np.zeros((count, *site.shape))), float)
            for name, site in self.sites.items()
        }
        for name, pin in self.arguments["pins"].items():
            full[name] = np.where(np.isnan(pin), full[name], pin)
        for name in self.slices:
            if self.sites[name].integers:
                full[name] = full[name] + rng.random(full[name].shape)
        positions = self.layout.flatten(self.device_arguments, full)
        # A draw that was rounded onto a bound lies at infinity.
        edge = np.where(np.isfinite(self.safe_range), self.safe_range, [[-20.0], [20.0]])
        return np.where(np.isinf(positions), np.where(positions < 0, *edge), positions)

    def draw_prior(self, rng: np.random.Generator, count: int) -> dict[str, np.ndarray] | None:
        """Named draws by the model's own samplers, which know nothing of constraints."""
        names = tuple(name for name in self.sites if name in self.layout.prior_terms)
        return self.model.draw(rng, count, self.arguments["inputs"], self._pins(count), names)

    def sample_prior(self, rng: np.random.Generator, count: int) -> np.ndarray | None:
        """Positions drawn from the prior, or None if there is no way to draw them."""
        if self.prior_sampler:
            return self.prior_sampler(rng, count)
        kept, size = np.empty((0, self.dim)), count
        if not self.dim:
            return np.empty((count, 0))
        while len(kept) < count:
            values = self.draw_prior(rng, size)
            if values is None or size * self.dim > max(_MAX_REJECTION_ELEMENTS, 16 * count * self.dim):
                return None
            positions = self.unconstrain(values, rng)
            if any(np.isnan(value).all() for value in values.values()):  # Its parameters are never valid.
                return None
            positions = positions[np.isfinite(positions).all(1)]
            if len(positions) and not self.exact_prior_draws:
                positions = positions[np.isfinite(self.densities(positions)[0])]
            kept, size = np.concatenate([kept, positions]), 2 * size
        return kept[:count]

    def simulate(self, values: Values, rng: np.random.Generator) -> dict[str, np.ndarray] | None:
        """One data set for each named draw of the latent variables, or None if the likelihood has no sampler."""
        given = {name: values[name] for name in self.sites}
        count = len(next(iter(values.values())))
        return self.model.draw(
            rng, count, self.arguments["inputs"], given, tuple(seen.name for seen in self.model.observed)
        )


def _sum_out(layout: Layout, reads: Mapping[str, frozenset[str]]) -> Layout:
    """Enumerate the bounded discrete variables, leaving the largest to be sampled until the rest fit."""
    sites = [layout.sites[name] for name, free in layout.free.items() if free.all()]
    bounded = [site for site in sites if site.integers and site.integers[1] - site.integers[0] < discrete.MAX_STATES]
    bounded.sort(key=lambda site: np.prod(site.shape))
    while bounded:
        names = {site.name for site in bounded}
        terms = (*layout.prior_terms, *layout.likelihood_terms)
        trial = replace(
            layout,
            free={name: free for name, free in layout.free.items() if name not in names},
            summed=tuple(site for site in sites if site.name in names),
            summed_terms=frozenset(term for term in terms if term in names or reads[term] & names),
        )
        if enumeration := trial.plan_enumeration():
            return replace(trial, enumeration=enumeration)
        bounded = bounded[: len(bounded) // 2]
    return layout
