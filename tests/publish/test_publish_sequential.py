"""Sequential Bayes factors against integrals that are worked out here."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from scipy import special, stats

import bfbridge as bfb
from bfbridge.spec import library

sequential = partial(bfb.sequential, progressbar=False, random_seed=1)
TOSSES = (np.random.default_rng(0).random(80) < 0.75).astype(int)
COIN = bfb.Spec({"y": TOSSES}, {"y": "Bernoulli(p)"}, {"fair": {"p": "Delta(0.5)"}, "biased": {"p": "Beta(1, 1)"}})


def assert_matches(curve, truth):
    assert curve.reliable and curve.error.max() <= 0.01
    assert np.all(np.abs(curve.log_bf10 - truth) <= 4 * curve.error + 1e-9)


@pytest.mark.parametrize("backend", [None, "pymc", "numpyro"])
def test_a_coin_matches_the_beta_integral(backend):
    curve, n, heads = sequential(COIN, backend=backend), np.arange(1, 81), TOSSES.cumsum()
    truth = special.betaln(heads + 1, n - heads + 1) + n * np.log(2)
    assert_matches(curve, truth)
    assert curve.crossing == n[np.abs(truth) > np.log(10)][0]
    assert curve.reweighted.sum() >= 70 if backend else not curve.error.any()
    assert f"first favour 'biased' by a factor of 10 or more at n = {curve.crossing}" in curve.paragraph()


@pytest.mark.slow
def test_stated_errors_cover_real_ones_in_a_regression():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(60, 4))
    y = x @ [0.5, -1, 0.3, 0] + rng.normal(size=60)

    def model():
        numpyro.sample("y", dist.Normal(x @ numpyro.sample("b", dist.Normal().expand([4])), 1), obs=y)

    def evidence(x):
        return stats.multivariate_normal(cov=np.eye(len(x)) + x @ x.T).logpdf(y[: len(x)])

    truth = np.array([evidence(x[:n]) - evidence(x[:n, :3]) for n in range(1, 61)])
    curves = [sequential(model, {"b[3]": 0}, threshold=3, random_seed=seed) for seed in range(4)]
    for curve in curves:
        assert_matches(curve, truth)
    assert np.sqrt(np.mean([((each.log_bf10 - truth) / each.error) ** 2 for each in curves])) < 1.3
    assert "first favour 'b[3] = 0'" in repr(curves[0])


def test_a_mode_that_the_last_observation_removes():
    """Until then the data tell only the size of mu, so the last posterior alone would give half the evidence."""
    signed, y = np.arange(20) == 19, np.random.default_rng(3).normal(2, 0.1, 20)

    def model():
        mu = numpyro.sample("mu", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(jnp.where(signed, mu, jnp.abs(mu)), 0.1), obs=y)

    n = np.arange(1, 21)
    mean, se = y.cumsum() / n, 0.1 / np.sqrt(n)
    truth = stats.norm.logpdf(mean, 0, np.hypot(se, 3)) - stats.norm.logpdf(mean, 2, se) + np.log(2) * (n < 20)
    assert_matches(sequential(model, {"mu": 2}), truth)


def test_the_default_t_test_matches_its_noncentral_t_integral():
    y = np.random.default_rng(4).normal(0.6, 1, 14)
    priors = {"null": "Delta(0)", "alternative": "Normal(0, 1)"}
    hypotheses = {name: {"delta": prior, "sigma": "Jeffreys()"} for name, prior in priors.items()}
    curve = sequential(bfb.Spec({"y": y}, {"y": "Normal(delta * sigma, sigma)"}, hypotheses))
    n = curve.values
    t = np.array([stats.ttest_1samp(y[:size], 0).statistic for size in n])
    assert n[0] == 4
    assert_matches(curve, stats.t.logpdf(t, n - 1, scale=np.sqrt(1 + n)) - stats.t.logpdf(t, n - 1))


def test_chosen_steps_admit_what_they_miss():
    curve = sequential(COIN, steps=[10, 80])
    assert curve.table.index.tolist() == [10, 80] and "may have been missed" in curve.paragraph()
    with pytest.raises(bfb.ModelError, match="from 1 to 80"):
        sequential(COIN, steps=[10, 81])


@pytest.mark.parametrize("backend", [None, "numpyro"])
@pytest.mark.parametrize("name", ["helping", "contingency_total_fixed"])
def test_totals_have_no_order(name, backend):
    with pytest.raises(bfb.ModelError, match="no order of arrival"):
        sequential(bfb.load(library()[name]), backend=backend)


def test_models_must_see_the_data_in_one_order():
    with pm.Model() as shuffled:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=np.sort(TOSSES))
    with pytest.raises(bfb.ModelError, match="order"):
        sequential(shuffled, COIN["fair"])
