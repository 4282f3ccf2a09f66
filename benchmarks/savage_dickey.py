"""Savage-Dickey ratios from 4,000 NUTS draws against exact values, beside `az.bayes_factor` on the same draws.

Run `python -m benchmarks.savage_dickey [SEEDS]`. It prints a Markdown table of errors in log BF10.
"""

import sys
import warnings

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import integrate, stats

import bfbridge as bfb
from benchmarks.common import SLEEP
from bfbridge import stacks


def rate(k, n, value):
    def model():
        numpyro.sample("k", dist.Binomial(n, numpyro.sample("x", dist.Beta(1, 1))), obs=np.array(k))

    return model, value, -stats.beta.logpdf(value, k + 1, n - k + 1)


def t_test(y):
    def model():
        delta, sigma = numpyro.sample("x", dist.Cauchy(0, 2**-0.5)), numpyro.sample("sigma", dist.HalfCauchy(5))
        numpyro.sample("y", dist.Normal(delta * sigma, sigma), obs=y)

    delta, sigma = np.linspace(-8, 8, 1601), np.exp(np.linspace(-3, 6, 901))[:, None]
    likelihood = np.exp(sum(stats.norm.logpdf(each, delta * sigma, sigma) for each in y))
    given = integrate.trapezoid(likelihood * stats.halfcauchy.pdf(sigma, 0, 5) * sigma, np.log(sigma), axis=0)
    return model, 0.0, np.log(integrate.trapezoid(given * stats.cauchy.pdf(delta, 0, 2**-0.5), delta) / given[800])


def regression():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 3)) + 0.5 * rng.normal(size=(100, 1))
    covariance, y = np.linalg.inv(np.eye(3) + design.T @ design), design @ [0, 0.3, -0.5] + rng.normal(size=100)
    weights, sd = covariance[0] @ design.T, covariance[0, 0] ** 0.5
    y = y + design[:, 0] * (10 * sd - weights @ y) / (weights @ design[:, 0])

    def model():
        x, rest = numpyro.sample("x", dist.Normal()), numpyro.sample("rest", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(x * design[:, 0] + design[:, 1:] @ rest, 1), obs=y)

    return model, 0.0, stats.norm.logpdf(0) - stats.norm.logpdf(0, 10 * sd, sd)


def arviz_log_bf10(fit, value):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            found = az.bayes_factor(fit, "x", value)
        except ValueError:
            return np.nan
    return np.log(found["BF10"] if isinstance(found, dict) else found["x"].sel(bf_type="BF10").item())


def summary(results, truth):
    bounds = [each.log_bf10 for each in results if each.bound]
    misses, errors = np.reshape([(each.log_bf10 - truth, each.error) for each in results if not each.bound], (-1, 2)).T
    parts = [f"{len(bounds)} bounds, {sum(each <= truth for each in bounds)} true"] * bool(bounds)
    if len(misses):
        parts.append(f"{np.sqrt(np.mean(misses**2)):.2g} ({np.max(np.abs(misses) / errors):.1f})")
    return "; ".join(parts)


def main(seeds=10):
    numpyro.enable_x64()
    cases = {
        "15 of 20, against 0.5": rate(15, 20, 0.5),
        "60 of 100": rate(60, 100, 0.5),
        "65 of 100": rate(65, 100, 0.5),
        "90 of 100": rate(90, 100, 0.5),
        "0 of 20, against 0": rate(0, 20, 0.0),
        "Sleep data, Cauchy prior": t_test(SLEEP),
        "The same, less 1.3 hours": t_test(SLEEP - 1.3),
        "A coefficient 10 sd from 0": regression(),
    }
    print("| Case | Exact log BF10 | With the model | Draws alone | `az.bayes_factor` |\n|---|---|---|---|---|")
    for title, (model, value, truth) in cases.items():
        options = {"num_warmup": 500, "num_samples": 1000, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(NUTS(model), num_chains=4 * seeds, **options)  # Each seed takes four chains of its own.
        mcmc.run(jax.random.key(0))
        posterior = {name: np.asarray(each) for name, each in mcmc.get_samples(group_by_chain=True).items()}
        prior = np.reshape(Predictive(model, num_samples=4000 * seeds)(jax.random.key(1))["x"], (seeds, 1, -1))
        with_model, alone, theirs = [], [], []
        for seed in range(seeds):
            chains = {name: each[4 * seed : 4 * seed + 4] for name, each in posterior.items()}
            fit = stacks.to_arviz({"posterior": chains, "prior": {"x": np.asarray(prior[seed])}}, {}, {})
            with_model.append(bfb.savage_dickey(fit, "x", value, model=model, random_seed=seed, progressbar=False))
            alone.append(bfb.savage_dickey(fit, "x", value))
            theirs.append(arviz_log_bf10(fit, value) - truth)
        cells = title, f"{truth:.3f}", summary(with_model, truth), summary(alone, truth)
        print("|", " | ".join([*cells, f"{np.sqrt(np.mean(np.square(theirs))):.2g}"]), "|", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
