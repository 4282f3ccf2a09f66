"""Families that tend to a simpler one as a parameter grows, under priors whose tails reach that far."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from benchmarks.problem import on_grid
from bfbridge.backends.numpyro_distributions import log_density
from bfbridge.target.compiled import float64
from tests.checks import BACKENDS, assert_close, estimate

rng = np.random.default_rng(0)
COUNTS, VALUES, HITS = rng.poisson(4, 40), rng.normal(size=50), rng.binomial(20, 0.3, 20)


def log_rising(start, count):
    return sum((np.log(start + step) for step in range(count)), 0 * start)


def negative_binomial(count, mean, size):
    ways = log_rising(size, count) - special.gammaln(count + 1)
    return ways + count * np.log(mean / (size + mean)) - size * np.log1p(mean / size)


def beta_binomial(hits, n, a, b):
    return np.log(special.comb(n, hits)) + log_rising(a, hits) + log_rising(b, n - hits) - log_rising(a + b, n)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(-3, 40), st.floats(0.01, 0.99), st.integers(0, 30))
def test_counts_have_their_density_at_any_concentration(log_size, share, count):
    size = 10.0**log_size
    with float64():
        spread = log_density(dist.NegativeBinomial2(20 * share, size), np.array(count))
        hits = log_density(dist.BetaBinomial(share * size, (1 - share) * size, 30), np.array(count))
    assert float(spread) == pytest.approx(negative_binomial(count, 20 * share, size), abs=1e-8)
    assert float(hits) == pytest.approx(beta_binomial(count, 30, share * size, (1 - share) * size), abs=1e-8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_inflated_counts_that_are_nearly_poisson(backend):
    with pm.Model() as model:
        pm.ZeroInflatedNegativeBinomial("y", psi=0.9, mu=4.0, alpha=pm.HalfNormal("spread") ** -2, observed=COUNTS)

    def function():
        size = numpyro.sample("spread", dist.HalfNormal()) ** -2
        numpyro.sample("y", dist.ZeroInflatedNegativeBinomial2(4.0, size, gate=0.1), obs=COUNTS)

    def log_f(t):
        each = (0.1 * (count == 0) + 0.9 * np.exp(negative_binomial(count, 4, np.exp(-2 * t))) for count in COUNTS)
        return sum(map(np.log, each)) + stats.halfnorm.logpdf(np.exp(t)) + t

    assert_close(estimate(model if backend == "pymc" else function), on_grid(log_f, (-20, 2), points=401))


def pooled_rates(backend, tail, summed):
    with pm.Model() as model:
        size = pm.Pareto("size", tail, 1.0)
        if summed:
            pm.BetaBinomial("k", alpha=0.3 * size, beta=0.7 * size, n=20, observed=HITS)
        else:
            pm.Binomial("k", 20, pm.Beta("p", 0.3 * size, 0.7 * size, shape=20), observed=HITS)

    def function():
        size = numpyro.sample("size", dist.Pareto(1.0, tail))
        if summed:
            numpyro.sample("k", dist.BetaBinomial(0.3 * size, 0.7 * size, 20), obs=HITS)
        else:
            p = numpyro.sample("p", dist.Beta(0.3 * size, 0.7 * size).expand([20]))
            numpyro.sample("k", dist.Binomial(20, p), obs=HITS)

    return model if backend == "pymc" else function


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("summed", [True, False])
def test_rates_that_barely_differ(backend, summed):
    def log_f(u):
        size = 1 + np.exp(u)
        return sum(beta_binomial(k, 20, 0.3 * size, 0.7 * size) for k in HITS) + stats.pareto.logpdf(size, 0.5) + u

    assert_close(estimate(pooled_rates(backend, 0.5, summed)), on_grid(log_f, (-12, 50), points=401))


@pytest.mark.parametrize(("backend", "summed", "method"), [("pymc", True, "smc"), ("numpyro", False, "auto")])
def test_a_posterior_that_reaches_the_limit_is_flagged(backend, summed, method):
    result = estimate(pooled_rates(backend, 0.03, summed), method=method, tol=0.1)
    assert not result.reliable
    assert "'size'" in result.problems[0] and "lighter tail" in result.problems[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_errors_that_are_nearly_normal(backend):
    with pm.Model() as model:
        pm.StudentT("y", nu=1 / pm.Uniform("inverse"), observed=VALUES)

    def function():
        numpyro.sample("y", dist.StudentT(1 / numpyro.sample("inverse", dist.Uniform())), obs=VALUES)

    truth = on_grid(
        lambda u: stats.t.logpdf(VALUES[:, None], 1 / special.expit(u)).sum(0) + stats.logistic.logpdf(u), (-22, 8)
    )
    for seed in range(3):
        assert_close(estimate(model if backend == "pymc" else function, random_seed=seed), truth)
