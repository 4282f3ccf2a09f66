"""Reads a posterior, and a prior that is given as draws or as distributions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bfbridge import stacks
from bfbridge.analyses.nesting.quantities import Labels, Quantity
from bfbridge.backends import fits
from bfbridge.backends.sources import is_instance
from bfbridge.errors import ModelError
from bfbridge.target import Model, Values
from bfbridge.target.compiled import float64

_FEWEST_DRAWS = 200
_PRIOR_DRAWS = 200_000
_WORST_R_HAT = 1.05


def _dataset(fit: Any) -> Any:
    if not hasattr(fit, "groups"):
        return fit if hasattr(fit, "data_vars") else None
    found = stacks.group(fit, "posterior")
    return getattr(fit, "dataset", None) if found is None else found


def labels_of(fit: Any, examples: Values, model: Model | None = None) -> Labels:
    """The labels of each variable's axes: the model's, or else the draws', or else positions."""
    dataset, found = _dataset(fit), {}
    for name, example in examples.items():
        offers = [[model.coords.get(dim, ()) for dim in model.dims.get(name, ())]] if model else []
        if dataset is not None and name in dataset.data_vars:
            offers.append([dataset[dim].values.tolist() for dim in dataset[name].dims if dim not in ("chain", "draw")])
        fitting = (offer for offer in offers if tuple(map(len, offer)) == example.shape)
        found[name] = next(fitting, [range(size) for size in example.shape])
    return found


def mixing_problems(draws: np.ndarray) -> list[str]:
    """For an array of shape (chain, draw, size)."""
    worst = max(stacks.r_hat(draws[..., column]) for column in range(draws.shape[-1]))
    return [f"The chains disagree (R-hat = {worst:.2f}). Sample for longer, or pass model=."] * (worst > _WORST_R_HAT)


class Distribution:
    """A SciPy, PyMC or NumPyro distribution."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._pymc = is_instance(given, "pytensor.tensor", "TensorVariable")
        if not (self._pymc or any(hasattr(given, name) for name in ("logpdf", "logpmf", "log_prob"))):
            raise ModelError(
                f"A {type(given).__name__} is not a prior. Pass draws, or a distribution such as "
                "scipy.stats.cauchy(0, 0.707), pm.Cauchy.dist(0, 0.707) or numpyro.distributions.Cauchy(0, 0.707)."
            )
        if self._pymc:
            from bfbridge.backends.pytensor_graphs import is_random

            op = given.owner and given.owner.op
            if hasattr(op, "dist_params") and is_random(list(op.dist_params(given.owner))):
                raise ModelError(
                    f"The prior '{given}' has random parameters, so it is not the marginal one. Pass model=."
                )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """For points of shape (count, size), the joint density of each row."""
        given = self._given
        if self._pymc:
            import pymc as pm

            from bfbridge.backends.pytensor_graphs import PYTHON

            found = pm.logp(given, points).eval(mode=PYTHON)
        elif hasattr(given, "log_prob"):
            import numpyro

            with float64(), numpyro.validation_enabled(False):
                inside = np.asarray(given.support(points))
                found = np.where(
                    inside,
                    given.log_prob(
                        np.where(inside.reshape(len(points), -1), points, given.support.feasible_like(points))
                    ),
                    -np.inf,
                )
        else:
            found = (given.logpdf if hasattr(given, "logpdf") else given.logpmf)(points)
        return np.reshape(found, (len(points), -1)).sum(1)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """One chain of draws of a variable. A distribution of one number stands for each element, independently."""
        own = np.shape(self._draw(rng, 2))[1:]
        if own not in ((), shape):
            raise ModelError(f"A prior of shape {own} does not fit a variable of shape {shape}. Give it that shape.")
        count = _PRIOR_DRAWS // max(int(np.prod(shape)) // 10, 1)
        return self._draw(rng, count * (1 if own else int(np.prod(shape)))).reshape(1, count, *shape)

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        given = self._given
        if self._pymc:
            import pymc as pm
            from pymc.distributions.shape_utils import change_dist_size

            from bfbridge.backends.pytensor_graphs import PYTHON

            return pm.draw(change_dist_size(given, count, expand=True), random_seed=rng, mode=PYTHON)
        if hasattr(given, "log_prob"):
            with float64():
                return np.asarray(given.sample(jax.random.key(rng.integers(2**31)), (count,)))
        return given.rvs(size=count, random_state=rng) if hasattr(given, "rvs") else given.sample(count, rng=rng)


class Draws:
    """A posterior and a prior, with no model behind them."""

    def __init__(self, fit: Any, prior: Any, texts: Sequence[str], rng: np.random.Generator) -> None:
        self._posterior, self.rng = fits.chains(fit), rng
        if not self._posterior or min(value.ndim for value in self._posterior.values()) < 2:
            raise ModelError("The draws are empty. Pass arrays with one row for each draw.")
        self.labels = labels_of(fit, {name: np.empty(value.shape[2:]) for name, value in self._posterior.items()})
        self.quantities = [Quantity.parse(text, self.labels) for text in texts]
        self._from_bambi = getattr(_dataset(fit), "attrs", {}).get("modeling_interface") == "bambi"
        if prior is None and not (hasattr(fit, "groups") and stacks.group(fit, "prior") is not None):
            raise ModelError(
                "The draws have no 'prior' group. Pass model=, which is the most accurate, or prior= as a "
                "distribution, or add the result of pm.sample_prior_predictive()."
            )
        self.prior: Any = fits.chains(fit, group="prior") if prior is None else self._read_prior(prior)

    @staticmethod
    def _read_prior(prior: Any) -> Any:
        def read(each: Any) -> Any:
            is_draws = isinstance(each, np.ndarray | jax.Array | list)
            return np.asarray(each)[None] if is_draws else Distribution(each)

        if hasattr(prior, "groups") or hasattr(prior, "data_vars"):
            return fits.chains(prior, group="prior")
        return {name: read(each) for name, each in prior.items()} if isinstance(prior, Mapping) else read(prior)

    @staticmethod
    def _checked(draws: np.ndarray, quantities: Sequence[Quantity], group: str) -> np.ndarray:
        subject = ", ".join(each.text for each in quantities)
        if draws[..., 0].size < _FEWEST_DRAWS or np.isnan(draws).any():
            raise ModelError(
                f"The {group} draws of '{subject}' are too few, or hold NaN. Pass at least {_FEWEST_DRAWS} valid ones."
            )
        return draws

    def posterior_draws(self, quantities: Sequence[Quantity]) -> np.ndarray:
        """Of shape (chain, draw, size)."""
        names = {name for each in quantities for name in each.variables.values()}
        if self._from_bambi and (intercepts := sorted(name for name in names if name.endswith("Intercept"))):
            raise ModelError(
                f"Bambi states the prior of '{intercepts[0]}' at the predictors' means, but reports its posterior at "
                "zero, so the two cannot be compared. Pass model=."
            )
        return self._checked(
            np.concatenate([each.over(self._posterior) for each in quantities], -1), quantities, "posterior"
        )

    def exact_prior(self, quantities: Sequence[Quantity]) -> list[Distribution] | None:
        """One distribution for all of the quantities, or one for each, if they were given."""
        if not isinstance(self.prior, Mapping):
            return [self.prior] if isinstance(self.prior, Distribution) else None
        found = [self.prior.get(each.text) for each in quantities]
        return found if all(isinstance(each, Distribution) for each in found) else None  # type: ignore[return-value]

    def prior_draws(self, quantities: Sequence[Quantity], count: int = 0) -> np.ndarray:
        """Of shape (chain, draw, size): as many as there are."""
        names = list(dict.fromkeys(name for each in quantities for name in each.variables.values()))
        given = self.prior
        if not isinstance(given, Mapping):
            if not quantities[0].is_condition:  # It is the prior of the tested quantities themselves.
                size = sum(each.size for each in quantities)
                drawn = given.draw(self.rng, (size,)) if isinstance(given, Distribution) else given.reshape(1, -1, size)
                return self._checked(drawn, quantities, "prior")
            if len(names) > 1:
                raise ModelError(f"One prior cannot describe all of {names}. Pass a dict, with one for each.")
            given = {names[0]: given}
        values = {}
        for name in names:
            shape, each = self._posterior[name].shape[2:], given.get(name)
            values[name] = each.draw(self.rng, shape) if isinstance(each, Distribution) else each
            if each is None or values[name].shape[2:] != shape:
                raise ModelError(f"The prior has no '{name}' of shape {shape}. Add it to prior=, or pass model=.")
        shortest = min(value.shape[1] for value in values.values())
        values = {name: value[:, :shortest] for name, value in values.items()}
        return self._checked(np.concatenate([each.over(values) for each in quantities], -1), quantities, "prior")
