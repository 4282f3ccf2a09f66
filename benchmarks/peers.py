"""What an analyst would use instead, at its default settings. Each takes a problem and returns `run(seed)`."""

import logging
import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import potential_energy
from scipy import optimize, special, stats

from bfbridge import stacks


def nuts(model):
    """Four chains of 1,000 unconstrained draws, as one program that is compiled once."""
    mcmc = MCMC(
        NUTS(model),
        num_warmup=1000,
        num_samples=1000,
        num_chains=4,
        chain_method="vectorized",
        postprocess_fn=lambda z: z,
        progress_bar=False,
    )

    @jax.jit
    def draw(seed):
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples(group_by_chain=True)

    return draw


def bridge(problem):
    """NUTS, then Meng and Wong's optimal bridge to a normal fitted to the first half of each chain."""
    model = problem.to_numpyro()
    draw, compiled = nuts(model), {}

    def run(seed):
        draws = jax.device_get(draw(seed))
        if not compiled:
            unravel = ravel_pytree({name: value[0, 0] for name, value in draws.items()})[1]
            compiled["density"] = jax.jit(jax.vmap(lambda x: -potential_energy(model, (), {}, unravel(x))))
        flat = np.concatenate([draws[name].reshape(4, 1000, -1) for name in sorted(draws)], axis=2)
        early, late = flat[:, :500].reshape(2000, -1), flat[:, 500:].reshape(2000, -1)
        normal = stats.multivariate_normal(early.mean(0), np.cov(early.T), seed=seed)
        ratios = [
            np.nan_to_num(compiled["density"](x), nan=-np.inf) - normal.logpdf(x)
            for x in (late, normal.rvs(2000).reshape(2000, -1))
        ]
        centre = np.median(ratios[0])
        return optimize.brentq(
            lambda z: special.expit(ratios[1] - z).sum() - special.expit(z - ratios[0]).sum(),
            centre - 1e3,
            centre + 1e3,
        )

    return run


def pymc_smc(problem):
    import pymc as pm

    logging.getLogger("pymc").setLevel(logging.ERROR)
    multiprocessing.set_start_method(None, force=True)  # Inherited from this spawned process, it would slow PyMC.
    model = problem.to_pymc()

    def run(seed):
        fit = pm.sample_smc(
            model=model, chains=2, cores=2, random_seed=seed, progressbar=False, compute_convergence_checks=False
        )
        return special.logsumexp(stacks.smc_log_evidences(fit, 2), b=0.5)

    return run


def _on_the_cube(problem):
    """The log likelihood as a function of prior quantiles, and their number."""
    sizes = []

    def log_likelihood(cube):
        terms, sizes[:] = [], []

        def sample(name, fn, obs=None):
            if obs is not None:
                return terms.append(fn.log_prob(obs).sum())
            quantiles = cube[sum(sizes) :][: np.prod(fn.shape(), dtype=int)]
            sizes.append(len(quantiles))
            return (fn.base_dist if isinstance(fn, numpyro.distributions.ExpandedDistribution) else fn).icdf(
                quantiles.reshape(fn.shape())
            )

        problem.to_numpyro(sample)()
        return jnp.maximum(jnp.nan_to_num(sum(terms), nan=-np.inf), -1e300)

    jax.eval_shape(log_likelihood, np.zeros(1000))
    return log_likelihood, sum(sizes)


def dynesty(problem):
    from dynesty import NestedSampler

    function, dim = _on_the_cube(problem)
    compiled = jax.jit(function)

    def run(seed):
        sampler = NestedSampler(lambda cube: float(compiled(cube)), np.array, dim, rstate=np.random.default_rng(seed))
        sampler.run_nested(print_progress=False)
        return sampler.results.logz[-1]

    return run
