"""What holds alike on both backends: discrete variables, diffuse priors, potentials, pins and improper priors."""

import itertools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from scipy import special, stats
from scipy.stats import multivariate_normal, norm

import bfbridge as bfb
from benchmarks.problem import Problem, on_grid
from tests.checks import BACKENDS, assert_close, estimate, factor, log_quad, noted

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])  # Cushny and Peebles, by way of Student


def build(model, backend):
    return Problem(model, None).build(backend)


def potential(backend, name, value):
    (pm.Potential if backend == "pymc" else numpyro.factor)(name, value)


def test_a_changepoint_is_summed_out(backend):
    y = np.array([4, 5, 3, 6, 4, 1, 0, 2, 1, 0, 1, 1])

    def model(v, math):
        switch, rate = v("switch", "DiscreteUniform", 1, 11), v("rate", "Gamma", 1, 1, shape=2)
        v("y", "Poisson", math.where(np.arange(12) < switch, rate[0], rate[1]), obs=y)

    each = np.array(
        [
            sum(special.gammaln(1 + part.sum()) - (1 + part.sum()) * np.log(1 + len(part)) for part in np.split(y, [s]))
            for s in range(1, 12)
        ]
    )
    result = estimate(build(model, backend))
    assert_close(result, special.logsumexp(each, b=1 / 11) - special.gammaln(y + 1).sum())
    assert noted(result, "'switch'", "summed out")
    assert float((result.posterior["posterior"]["switch"] == 5).mean()) == pytest.approx(
        special.softmax(each)[4], abs=0.04
    )


@pytest.mark.parametrize("rows_per_label", [1, 3])
def test_labels_outside_any_plate_are_summed_out(backend, rows_per_label):
    y = np.random.default_rng(0).normal(np.repeat([0.0, 3.0], 60))
    owner = np.arange(120) // rows_per_label

    def model(v, math):
        label = v("label", "Bernoulli", v("share", "Uniform", 0, 1), shape=120 // rows_per_label)
        v("y", "Normal", v("gap", "Normal", 2, 2) * label[owner], 1.0, obs=y)

    def log_f(share, gap):
        off, on = (norm.logpdf(y.reshape(-1, rows_per_label), mean[..., None, None]).sum(-1) for mean in (0 * gap, gap))
        return np.logaddexp(np.log1p(-share)[..., None] + off, np.log(share)[..., None] + on).sum(-1) + norm.logpdf(
            gap, 2, 2
        )

    result = estimate(build(model, backend))
    assert_close(result, on_grid(log_f, (0.01, 0.99), (1.5, 4.5), points=81))
    assert noted(result, "'label'", "summed out")


@pytest.mark.parametrize("count", [4, pytest.param(12, marks=pytest.mark.slow)])
def test_inclusion_indicators(backend, count):
    """Four are summed out, and twelve are too many."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(25, count))
    y = rng.normal(0.8 * x[:, 0] - 0.4 * x[:, 1])

    def model(v, math):
        v(
            "y",
            "Normal",
            math.dot(x, v("used", "Bernoulli", 0.5, shape=count) * v("b", "Normal", 0, 1, shape=count)),
            1.0,
            obs=y,
        )

    each = [
        multivariate_normal.logpdf(y, cov=np.eye(25) + (x * used) @ x.T)
        for used in itertools.product([0, 1], repeat=count)
    ]
    assert_close(estimate(build(model, backend)), special.logsumexp(each, b=0.5**count))


def test_an_unbounded_count_is_sampled(backend):
    y, total = np.array([7, 9, 6, 8]), np.arange(200)

    def model(v, math):
        v("y", "Binomial", v("total", "Poisson", 20.0), v("p", "Beta", 1, 1), obs=y)

    each = (
        stats.poisson.logpmf(total, 20)
        + np.log(special.comb(total[:, None], y) + 1e-300).sum(1)
        + special.betaln(31, np.maximum(4 * total - 29, 1))
    )
    result = estimate(build(model, backend))
    assert_close(result, special.logsumexp(each))
    assert float(result.posterior["posterior"]["total"].mean()) == pytest.approx(special.softmax(each) @ total, abs=0.4)


def test_occupancy_whose_impossible_states_break_the_gradient(backend):
    y = np.array([0, 0, 3, 0, 2, 1, 0, 0, 4, 0] * 3)

    def model(v, math):
        v("y", "Poisson", v("present", "Bernoulli", 0.6, shape=30) * v("rate", "Gamma", 2, 1), obs=y)

    truth = log_quad(
        lambda rate: stats.gamma.pdf(rate, 2) * np.prod(0.4 * (y == 0) + 0.6 * stats.poisson.pmf(y, rate)), 0, 12
    )
    assert_close(estimate(build(model, backend)), truth)


def test_a_chain_of_states_is_summed_out(backend):
    y = np.array([0.1, -0.4, 2.2, 1.7, 2.5, 0.3, -0.2, 1.9, 2.1, 0.0, 0.4, 2.8, 1.5, 0.2])

    def model(v, math):
        states = [v("state0", "Bernoulli", 0.5)]
        for t in range(1, 14):
            states.append(v(f"state{t}", "Bernoulli", 0.2 + 0.5 * states[-1]))
        v("y", "Normal", v("gap", "Normal", 2, 1) * math.stack(states), 0.7, obs=y)

    def likelihood(gap):
        belief = np.array([0.5, 0.5]) * norm.pdf(y[0], [0, gap], 0.7)
        for value in y[1:]:
            belief = belief @ np.array([[0.8, 0.2], [0.3, 0.7]]) * norm.pdf(value, [0, gap], 0.7)
        return belief.sum()

    result = estimate(build(model, backend))
    assert_close(result, log_quad(lambda gap: norm.pdf(gap, 2) * likelihood(gap), -3, 6))
    draws = result.posterior["posterior"]
    assert float(draws["state11"].mean()) > 0.95 > 0.1 > float(draws["state1"].mean())


@pytest.mark.parametrize("k", [0, 3, 10])
def test_a_very_diffuse_beta(backend, k):
    result = estimate(build(lambda v, math: v("k", "Binomial", 10, v("p", "Beta", 0.01, 0.01), obs=k), backend))
    assert_close(result, stats.betabinom.logpmf(k, 10, 0.01, 0.01))
    assert noted(result, "'p'", "diffuse")


@pytest.mark.parametrize("k", [0, 4])
def test_a_very_diffuse_gamma(backend, k):
    result = estimate(build(lambda v, math: v("k", "Poisson", v("rate", "Gamma", 0.001, 0.001), obs=k), backend))
    assert_close(result, stats.nbinom.logpmf(k, 0.001, 0.001 / 1.001))


def test_a_very_diffuse_variance(backend):
    def model(v, math):
        v("y", "Normal", 0, math.sqrt(v("variance", "InverseGamma", 0.001, 0.001)), obs=SLEEP)

    assert_close(estimate(build(model, backend)), stats.multivariate_t.logpdf(SLEEP, shape=np.eye(10), df=0.002))


def test_parameters_that_turn_invalid_far_from_zero(backend):
    def model(v, math):
        v("y", "Normal", v("x", "Normal", 0, 110 - v("m", "Normal", 100, 10)), 1.0, obs=0.5)

    truth = log_quad(lambda s: norm.pdf(s, 10, 10) * norm.pdf(0.5, 0, np.hypot(1, s)) / norm.cdf(1), 0, 90)
    assert_close(estimate(build(model, backend)), truth)


def test_an_invalid_likelihood_is_noted(backend):
    result = estimate(build(lambda v, math: v("y", "Poisson", v("rate", "Normal", 0, 1), obs=0), backend))
    assert noted(result, "invalid parameters", "nats")


def test_a_diffuse_precision_above_a_latent_is_not_renormalised(backend):
    y = np.array([3.0, -4.0, 5.5])

    def model(v, math):
        v("y", "Normal", v("x", "Normal", 0, v("precision", "Gamma", 0.001, 0.001) ** -0.5, shape=3), 1.0, obs=y)

    def log_f(t):
        return stats.loggamma.logpdf(t, 0.001, np.log(1000)) + norm.logpdf(
            y, 0, np.hypot(1, np.exp(-t / 2))[:, None]
        ).sum(1)

    assert_close(estimate(build(model, backend)), on_grid(log_f, (-30, 12), points=2001))


def test_a_potential_must_be_declared_if_its_role_matters(backend):
    def model(v, math):
        x = v("x", "Normal", 0, 1)
        potential(backend, "positive", math.where(x > 0, 0.0, -np.inf))
        v("y", "Normal", x, 1.0, obs=1.0)

    restricted = log_quad(lambda x: norm.pdf(x) * norm.pdf(1, x), 0)
    with pytest.raises(bfb.ModelError, match=r"'positive'.*potentials="):
        estimate(build(model, backend))
    assert_close(estimate(build(model, backend), potentials={"positive": "likelihood"}), restricted)
    for method in ("auto", "ais"):
        assert_close(
            estimate(build(model, backend), potentials={"positive": "prior"}, method=method), restricted + np.log(2)
        )


def test_a_potential_whose_role_changes_nothing_needs_none(backend):
    def model(v, math):
        x = v("x", "Normal", 0, 1)
        potential(backend, "shift", 0.5 * x - 0.125)
        v("y", "Normal", x, 1.0, obs=1.0)

    assert_close(estimate(build(model, backend)), norm.logpdf(1, 0.5, np.sqrt(2)))


def t_test(backend, effect, power=1):
    def model(v, math):
        if backend == "pymc":
            sigma = pm.HalfFlat("sigma")
        else:
            sigma = numpyro.sample("sigma", dist.ImproperUniform(dist.constraints.positive, (), ()))
        potential(backend, "jeffreys", -power * math.log(sigma))
        v("y", "Normal", sigma * v("delta", "Cauchy", 0, 0.5**0.5) if effect else 0.0, sigma, obs=SLEEP)

    return build(model, backend)


def test_a_shared_improper_prior_cancels(backend):
    options = {"shared_improper": ["sigma"], "potentials": {"jeffreys": "prior"}}
    for null in (t_test("numpyro", False), {"delta": 0}):
        result = factor(t_test(backend, True), null, **options)
        assert_close(result, np.log(17.2589))
        assert np.isnan([each.log_evidence for each in result.evidences]).all()
    with pytest.raises(bfb.ModelError, match="'sigma' has an improper prior"):
        factor(t_test(backend, True), t_test(backend, False), potentials={"jeffreys": "prior"})
    with pytest.raises(bfb.ModelError, match=r"'sigma'.*differs"):
        factor(t_test(backend, True), t_test(backend, False, power=2), **options)
    with pytest.raises(bfb.ModelError, match=r"'sigma'.*does not cancel"):
        factor(t_test(backend, True), {"sigma": 1.0}, **options)


def test_pins(backend):
    x = np.random.default_rng(2).normal(size=(8, 3))
    y = x @ [1.0, 0.0, -1.0]
    model = build(lambda v, math: v("y", "Normal", math.dot(x, v("b", "Normal", 0, 2, shape=3)), 1.0, obs=y), backend)

    def truth(columns):
        return multivariate_normal.logpdf(y, cov=np.eye(8) + 4 * x[:, columns] @ x[:, columns].T)

    assert_close(factor(model, {"b[1]": 0}), truth([0, 1, 2]) - truth([0, 2]))
    assert_close(factor(estimate(model), {"b": 0}), truth([0, 1, 2]) - norm.logpdf(y).sum())
    for null, message in [({"c": 0}, r"'c'.*\['b'\]"), ({"b[7]": 0}, r"shape \(3,\)"), ({"b": np.inf}, "finite")]:
        with pytest.raises(bfb.ModelError, match=message):
            factor(model, null)


def test_a_scale_pinned_at_zero(backend):
    y = np.array([1.0, -2.0, 0.5])

    def centred(v, math):
        v("y", "Normal", v("x", "Normal", 0, v("tau", "HalfNormal", 1), shape=3), 1.0, obs=y)

    def non_centred(v, math):
        v("y", "Normal", v("tau", "HalfNormal", 1) * v("z", "Normal", 0, 1, shape=3), 1.0, obs=y)

    truth = log_quad(lambda tau: 2 * norm.pdf(tau) * norm.pdf(y, 0, np.hypot(1, tau)).prod(), 0) - norm.logpdf(y).sum()
    assert_close(factor(build(non_centred, backend), {"tau": 0}), truth)
    with pytest.raises(bfb.ModelError, match=r"'x'.*non-centred"):
        factor(build(centred, backend), {"tau": 0})
