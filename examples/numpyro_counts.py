"""Adds a Bayes factor to two existing NumPyro models: are these counts overdispersed?"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import bfbridge as bfb

counts = np.array([2, 0, 9, 4, 1, 0, 14, 3, 6, 1, 0, 7])


def poisson(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("mean", dist.Gamma(2, 0.5))), obs=y)


def overdispersed(y):
    mean = numpyro.sample("mean", dist.Gamma(2, 0.5))
    numpyro.sample("y", dist.NegativeBinomial2(mean, numpyro.sample("size", dist.LogNormal(1, 1))), obs=y)


mcmc = MCMC(NUTS(overdispersed), num_warmup=300, num_samples=500, progress_bar=False)
mcmc.run(jax.random.key(0), counts)

# A fitted MCMC brings its own model, data and draws.
result = bfb.bayes_factor(mcmc, poisson, model_args=(counts,), random_seed=1)
print(result)
