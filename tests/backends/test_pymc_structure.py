"""How a PyMC model's data, potentials and graph reach JAX."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import ops
from scipy import special, stats
from scipy.stats import norm

import bfbridge as bfb
from tests.checks import assert_close, estimate, factor, log_quad, noted

as_op = getattr(ops, "wrap_py", None) or ops.as_op


@pytest.mark.filterwarnings("ignore")
def test_missing_values_leave_the_evidence_of_the_rest():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), 1, observed=np.array([0.5, np.nan, 1.5]))
        pm.Poisson("k", pm.Exponential("rate", 1.0), observed=np.array([2, np.nan]))
    result = estimate(model)
    assert_close(result, stats.multivariate_normal.logpdf([0.5, 1.5], cov=np.eye(2) + 1) + np.log(1 / 8))
    assert result.fingerprint.count == 3
    assert float(result.posterior["posterior"]["k_unobserved"].mean()) == pytest.approx(1.5, abs=0.15)


@pytest.mark.filterwarnings("ignore")
def test_missing_values_in_a_multivariate_row():
    noise = np.array([[1, 0.6], [0.6, 1]])
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("x") * np.ones(2), noise, observed=np.array([[0.5, 1.0], [np.nan, 2.0]]))
    covariance = (np.kron(np.eye(2), noise) + 1)[np.ix_([0, 1, 3], [0, 1, 3])]
    assert_close(estimate(model), stats.multivariate_normal.logpdf([0.5, 1, 2], cov=covariance))
    with pytest.raises(bfb.NotApplicable, match="method='auto'"):
        estimate(model, method="smc")


def test_changed_data_is_read_again():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0, pm.Data("scale", 1.0)), 1, observed=pm.Data("values", [1.0]))
    before = estimate(model)
    pm.set_data({"values": [3.0], "scale": 2.0}, model=model)
    assert_close(before, norm.logpdf(1, 0, np.sqrt(2)))
    assert_close(estimate(model), norm.logpdf(3, 0, np.sqrt(5)))
    with pytest.raises(bfb.ModelError, match="other values of 'y'"):
        estimate(model, posterior=before.posterior)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x: pm.Normal("y", x, observed=[1.0, 2.0], total_size=20), "'y' has total_size"),
        (lambda x: pm.Normal("y", x, observed=pm.Minibatch(np.arange(9.0), batch_size=2)), "'y'.*Minibatch"),
        (
            lambda x: pm.Simulator("y", lambda rng, x, size: rng.normal(x, size=size), x, observed=np.ones(2)),
            "'y' is a Simulator",
        ),
        (lambda x: pm.Normal("y", x), "no observed data.*'y'"),
        (lambda x: pm.Normal("y", x, observed=pm.Data("values", [1.0]), shape=3), "'y'.*several times"),
    ],
)
def test_refusals(declare, message):
    with pm.Model() as model:
        declare(pm.Normal("x"))
    with pytest.raises(bfb.ModelError, match=message):
        estimate(model)


@pytest.mark.parametrize(
    ("declare", "likelihood", "low", "high"),
    [
        (lambda x: pm.Bernoulli("y", x, observed=1), lambda x: x, 0, 1),
        (lambda x: pm.Poisson("y", x, observed=0), lambda x: np.exp(-x), 0, np.inf),
        (lambda x: pm.Normal("y", 0, x, observed=1.0), lambda x: norm.pdf(1, 0, x), 0, np.inf),
        (lambda x: pm.Categorical("y", pt.stack([x, 1 - x]), observed=0), lambda x: x, 0, 1),
        (lambda x: pm.Bernoulli("y", pm.math.invprobit(60 * x), observed=1), lambda x: norm.cdf(60 * x), -1, 9),
    ],
)
def test_invalid_parameters_give_the_data_no_probability(declare, likelihood, low, high):
    with pm.Model() as model:
        declare(pm.Normal("x"))
    assert_close(estimate(model), log_quad(lambda x: norm.pdf(x) * likelihood(x), low, high))


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_plain_numbers_are_not_folded_in_single_precision(precision):
    y = np.random.default_rng(0).gamma(1000, 0.5, 10_000).astype(precision)
    with pytensor.config.change_flags(floatX=precision), pm.Model() as model:
        pm.Gamma("y", 1000, pm.Gamma("rate", 2, 1), observed=y)
    y, shape = y.astype(float), 2 + 1000 * len(y)
    truth = (999 * np.log(y) - special.gammaln(1000)).sum() + special.gammaln(shape) - shape * np.log(1 + y.sum())
    assert_close(estimate(model), truth, precision=1e-4)


@pytest.mark.parametrize("limit", [1.0, 37.6])
def test_censored_data_far_in_the_tail(limit):
    with pm.Model() as model:
        pm.Censored("y", pm.Normal.dist(pm.Normal("x", 0, 0.01), 1), None, limit, observed=limit)
    assert_close(estimate(model), norm.logsf(limit, 0, np.hypot(1, 0.01)))


def test_a_python_likelihood_takes_the_slow_path():
    y = np.array([0.3, 1.1, 2.0])

    @as_op([pt.dvector], [pt.dscalar])
    def log_likelihood(line):
        return np.asarray(-0.5 * (np.square(y - line[0] - line[1] * np.arange(3)) + np.log(2 * np.pi)).sum())

    with pm.Model() as model:
        pm.Potential("fit", log_likelihood(pm.Normal("line", shape=2)))
    result = estimate(model, potentials={"fit": "likelihood"})
    assert_close(result, stats.multivariate_normal.logpdf(y, cov=np.eye(3) + 1 + np.outer(np.arange(3), np.arange(3))))
    assert noted(result, "log_likelihood", "slow")


def test_an_op_that_jax_lacks_runs_in_python():
    with pm.Model() as model:
        pm.Normal("y", pm.icdf(pm.Gamma.dist(2, 1), pm.Uniform("u")), 1, observed=1.5)
    assert_close(estimate(model), log_quad(lambda x: stats.gamma.pdf(x, 2) * norm.pdf(1.5, x), 0))


def test_a_custom_likelihood_gets_a_note():
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("x"), logp=lambda y, x: pm.logp(pm.Normal.dist(x), y), observed=1.0)
    result = estimate(model)
    assert_close(result, norm.logpdf(1, 0, np.sqrt(2)))
    assert noted(result, "'y'", "on trust")


def test_do_is_a_null_and_observe_is_other_data():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), 1, observed=1.0)
    assert_close(factor(model, pm.do(model, {"x": 0.0})), norm.logpdf(1, 0, np.sqrt(2)) - norm.logpdf(1))
    with pytest.raises(bfb.ModelError, match="not the same data"):
        factor(model, pm.observe(model, {"x": 0.0}))


def test_counts_are_fingerprinted_as_pymc_stores_them():
    with pm.Model() as counts:
        pm.Poisson("y", 2.0, observed=np.array([1.7]))
    with pm.Model() as reals:
        pm.Normal("y", 2.0, observed=np.array([1.7]))
    with pytest.raises(bfb.ModelError, match="not the same data"):
        factor(counts, reals)


@pytest.mark.filterwarnings("ignore")
def test_a_marginalised_model_whose_prior_hides_its_likelihood():
    extras = pytest.importorskip("pymc_extras")
    with pm.Model() as model:
        side = pm.Bernoulli("side", 0.3)
        pm.Normal("y", pm.Normal("x", 2.0 * side, 1), 1, observed=1.5)
        pm.Normal("z", side, 1, observed=0.2)
    truth = np.log(
        sum(p * norm.pdf(1.5, 2 * side, np.sqrt(2)) * norm.pdf(0.2, side) for side, p in enumerate([0.7, 0.3]))
    )
    assert_close(estimate(extras.marginalize(model, ["side"])), truth)


def test_the_callers_jax_settings_survive():
    script = """
import os, jax, pymc as pm, bfbridge as bfb
flags = os.environ.get("XLA_FLAGS")
with pm.Model():
    pm.Normal("y", pm.Normal("x"), observed=1.0)
    bfb.evidence(progressbar=False).posterior
assert jax.numpy.ones(1).dtype == "float32" and os.environ.get("XLA_FLAGS") == flags and jax.device_count("cpu") == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
