"""Each backend's own samplers, which share no code with bfbridge's."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bfbridge import stacks
from bfbridge.backends.sources import Source
from bfbridge.errors import NotApplicable
from bfbridge.target import Target
from bfbridge.target.compiled import float64


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def nuts(source: Source, rng: np.random.Generator, draws: int = 1000, chains: int = 4) -> Any:
    """ArviZ draws from the model's own library."""
    seed = int(rng.integers(2**31))
    if source.model.backend == "pymc":
        import pymc as pm

        with _quiet():
            options = {"cores": 1, "progressbar": False, "compute_convergence_checks": False, "nuts_sampler": "pymc"}
            return pm.sample(draws, tune=500, chains=chains, model=source.native, random_seed=seed, **options)
    import jax
    from numpyro.infer import MCMC, NUTS

    if discrete := [site.name for site in source.model.sites if site.integers]:
        raise NotApplicable(f"NUTS cannot sample the discrete '{discrete[0]}'. Use evidence(), which can.")

    def chain(key: Any) -> Any:
        mcmc = MCMC(NUTS(source.native), num_warmup=500, num_samples=draws, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    with float64(), _quiet():
        run = jax.jit(chain)  # As one program, it compiles in a third of the time.
        drawn = [jax.device_get(run(key)) for key in jax.random.split(jax.random.key(seed), chains)]
    values = {name: np.stack([each[name] for each in drawn]) for name in drawn[0]}
    return stacks.to_arviz({"posterior": values}, source.model.coords, source.model.dims)


def pymc_smc(
    source: Source, target: Target, rng: np.random.Generator, draws: int, chains: int
) -> tuple[np.ndarray, Any]:
    """Each chain's log evidence from `pm.sample_smc`, and its draws.

    PyMC would start from initial values, and treat a prior potential as likelihood. So it gets true prior draws, and
    models on which its density is not the mended one are turned away.
    """
    if source.model.backend != "pymc":
        raise NotApplicable("'pymc-smc' needs a PyMC model, or a spec with backend='pymc'.")
    import pymc as pm

    prior_potentials = [name for name in target.layout.prior_terms if name not in target.sites]
    awkward = prior_potentials + [
        name
        for name, site in target.sites.items()
        if site.prior != "normalised" or site.integers or site.transform == "circular"
    ]
    if awkward or not target.exact_prior_draws or not source.model.separable:
        raise NotApplicable(
            f"'pymc-smc' would be wrong on the prior of '{(awkward or list(target.sites))[0]}', which is "
            "restricted, custom, circular or discrete. Use method='smc'."
        )
    if any(np.isnan(pin).any() for pin in target.arguments["pins"].values()):
        raise NotApplicable("'pymc-smc' cannot pin part of a variable. Use method='smc'.")
    with _quiet():
        original = _without_initvals(source.native)
        model = pm.do(original, dict(target.arguments["pins"])) if target.arguments["pins"] else original
        drawn = _value_draws(model, target, rng, chains * draws)
        starts = [{name: each[chain::chains] for name, each in drawn.items()} for chain in range(chains)]
        seed = int(rng.integers(2**31))
        fit = pm.sample_smc(
            draws,
            model=model,
            start=starts,
            chains=chains,
            cores=1,
            random_seed=seed,
            progressbar=False,
            compute_convergence_checks=False,
        )
    return stacks.smc_log_evidences(fit, chains), fit


def _without_initvals(model: Any) -> Any:
    """A clone. PyMC will not clone a model that has initial values, so they are hidden from it."""
    shallow = object.__new__(type(model))
    vars(shallow).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.rvs_to_initial_values))
    return shallow.copy()


def _value_draws(model: Any, target: Target, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Prior draws in PyMC's own unconstrained coordinates."""
    import pytensor
    import pytensor.tensor as pt
    from pytensor.graph.replace import clone_replace, vectorize_graph

    from bfbridge.backends.pytensor_graphs import PYTHON

    positions = target.sample_prior(rng, count)
    if positions is None or (np.abs(positions) >= np.abs(target.safe_range).min(0)).mean() > 0.001:
        raise NotApplicable(
            "'pymc-smc' cannot start from this prior, which has no sampler or is too diffuse. Use method='smc'."
        )
    values = target.constrain(positions, rng, derived=False)
    slots = {rv: rv.type() for rv in model.free_RVs}
    mapped = [
        slots[rv] if (way := model.rvs_to_transforms[rv]) is None else way.forward(slots[rv], *rv.owner.inputs)
        for rv in slots
    ]
    data = {rv: rv.type.filter_variable(model.rvs_to_values[rv]) for rv in model.observed_RVs}
    batches = {slot: pt.TensorType(slot.dtype, (None, *slot.type.shape))() for slot in slots.values()}
    batched = vectorize_graph(clone_replace(mapped, slots | data), batches)
    forward = pytensor.function(list(batches.values()), batched, mode=PYTHON, allow_input_downcast=True)
    columns = forward(*(values[rv.name] for rv in slots))
    return {model.rvs_to_values[rv].name: column for rv, column in zip(slots, columns, strict=True)}
