"""Sensitivity curves against integrals that are worked out here."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pymc as pm
import pytest
from scipy import integrate, special, stats

import bfbridge as bfb
from bfbridge import fitting
from bfbridge.spec import library

sensitivity = partial(bfb.sensitivity, progressbar=False, random_seed=1)
Y = np.random.default_rng(0).normal(0.5, 1, 30)
SE = 1 / np.sqrt(len(Y))
SCALES = {"scale": [0.05, 5]}


def normal_truth(scale):
    return stats.norm.logpdf(Y.mean(), 0, np.hypot(SE, scale)) - stats.norm.logpdf(Y.mean(), 0, SE)


def pymc_model(scale=1.0):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, pm.Data("scale", scale)), 1, observed=Y)
    return model


def numpyro_model(y, scale=1.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, scale)), 1), obs=y)


def assert_matches(curve, truth):
    assert curve.reliable and curve.error.max() <= 0.01
    assert np.all(np.abs(curve.log_bf10 - truth) <= 4 * curve.error + 1e-9)


@pytest.mark.parametrize("backend", [None, "pymc", "numpyro"])
def test_a_spec_matches_the_beta_integral(backend):
    curve = sensitivity(bfb.load(library()["helping"]), backend=backend)
    c = curve.values
    assert_matches(curve, special.betaln(15 + c, 5 + c) - special.betaln(c, c) + 20 * np.log(2))
    assert curve.error.any() == bool(backend)
    # The exact Bayes factor is 3 at 0.81 and at 6.8.
    assert curve.stated == 1 and curve.stands == (c[c > 0.815].min(), c[c < 6.8].max())
    assert "'alternative' by a factor of 3 or more" in curve.paragraph()


@pytest.mark.parametrize("make", [pymc_model, lambda: partial(numpyro_model, Y)], ids=["pymc", "numpyro"])
def test_thirty_points_need_few_estimates(make, monkeypatch):
    calls, estimate = [], fitting.estimate
    monkeypatch.setattr(fitting, "estimate", lambda *arguments: calls.append(1) or estimate(*arguments))
    curve = sensitivity(make(), {"mu": 0}, vary=SCALES)
    assert_matches(curve, normal_truth(curve.values))
    assert len(curve.table) == 31 and len(calls) <= 6


def test_stated_errors_cover_real_ones():
    model = partial(numpyro_model, Y)
    curves = [sensitivity(model, {"mu": 0}, vary=SCALES, random_seed=seed) for seed in range(12)]
    gaps = np.array([(each.log_bf10 - normal_truth(each.values)) / each.error for each in curves])
    assert np.abs(gaps).max() < 4 and np.sqrt(np.mean(gaps**2)) < 1.3


def test_a_builder_and_another_method():
    vary = {"width": [0.5, 0.7, 1, 2]}
    curve = sensitivity(build=pymc_model, null={"mu": 0}, vary=vary)
    assert_matches(curve, normal_truth(curve.values))
    assert curve.reweighted.any() and curve.stands is None
    curve = sensitivity(build=lambda width: (partial(numpyro_model, Y, width), {"mu": 0}), vary=vary, method="forward")
    assert_matches(curve, normal_truth(curve.values))
    assert not curve.reweighted.any()


def test_a_builder_that_changes_one_model_in_place_is_refused():
    model = pymc_model()
    with pytest.raises(bfb.ModelError, match="same alternative"):
        sensitivity(build=lambda scale: model.set_data("scale", scale) or model, null={"mu": 0}, vary=SCALES)


def test_a_hyperparameter_that_both_models_have_changes_in_both():
    def model(y, centre, scale=1.0):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(centre, scale)), 1), obs=y)

    curve = sensitivity(partial(model, Y, 1.0), partial(model, Y, -0.5), vary={"scale": [0.2, 3]})
    one, zero = (stats.norm.logpdf(Y.mean(), centre, np.hypot(SE, curve.values)) for centre in (1, -0.5))
    assert_matches(curve, one - zero)


def test_a_number_in_a_specs_likelihood():
    hypotheses = {"null": {"mu": "Delta(0)"}, "alternative": {"mu": "Normal(0, 1)"}}
    spec = bfb.Spec({"y": Y, "noise": 1.0}, {"y": "Normal(mu, noise)"}, hypotheses)
    curve = sensitivity(spec, vary={"noise": [0.8, 1, 1.5]}, backend="numpyro")
    se = curve.values * SE
    assert_matches(curve, stats.norm.logpdf(Y.mean(), 0, np.hypot(se, 1)) - stats.norm.logpdf(Y.mean(), 0, se))


def test_a_constrained_prior_is_renormalised_where_its_support_bulges():
    """The support is the same narrow one at both ends, and wider between them."""

    def model(y, turn=0.0):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        numpyro.factor("cut", jnp.where(mu > 0.5 - 4 * turn * (1 - turn), 0.0, -jnp.inf))
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)

    curve = sensitivity(partial(model, Y), {"mu": 0}, vary={"turn": [0, 0.2, 0.5, 1]}, potentials={"cut": "prior"})
    lower, variance = 0.5 - 4 * curve.values * (1 - curve.values), 1 / (len(Y) + 1)
    kept = stats.norm.logsf(lower, Y.sum() * variance, np.sqrt(variance)) - stats.norm.logsf(lower)
    assert_matches(curve, normal_truth(1) + kept)


def test_a_prior_that_moves_far_is_estimated_again():
    def model(y, centre=0.0):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(centre, 0.05)), 1), obs=y)

    curve = sensitivity(partial(model, Y), {"mu": 0}, vary={"centre": [-1, -0.5, 0, 0.5, 1]})
    assert_matches(
        curve, stats.norm.logpdf(Y.mean(), curve.values, np.hypot(SE, 0.05)) - stats.norm.logpdf(Y.mean(), 0, SE)
    )
    assert not curve.reweighted.any()


@pytest.mark.parametrize("narrowest", [1e-3, 1e-5])
def test_a_spike_that_the_wide_prior_lacks(narrowest):
    def model(y, scale=1.0):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Cauchy(0, scale)), 1), obs=y)

    def truth(scale):
        def ratio(angle):
            return np.exp(5 * scale * np.tan(angle) - (scale * np.tan(angle)) ** 2 / 2) / np.pi

        return np.log(integrate.quad(ratio, -np.pi / 2, np.pi / 2, points=np.arctan(np.arange(1, 12) / scale))[0])

    curve = sensitivity(partial(model, np.array(5.0)), {"mu": 0}, vary={"scale": [narrowest, 1]})
    assert_matches(curve, [truth(scale) for scale in curve.values])


def test_a_hierarchy():
    y = np.random.default_rng(1).normal(0, 1.3, 25)

    def model(y, scale=1.0):
        tau = numpyro.sample("tau", dist.HalfNormal(scale))
        numpyro.sample("y", dist.Normal(tau * numpyro.sample("z", dist.Normal().expand([len(y)])), 1), obs=y)

    def truth(scale):
        def ratio(tau):
            return np.exp(np.sum(stats.norm.logpdf(y, 0, np.hypot(tau, 1)) - stats.norm.logpdf(y)))

        return np.log(integrate.quad(lambda tau: ratio(tau) * stats.halfnorm.pdf(tau, scale=scale), 0, 8)[0])

    curve = sensitivity(partial(model, y), {"tau": 0}, vary={"scale": [0.2, 3]})
    assert_matches(curve, [truth(scale) for scale in curve.values])
    assert curve.reweighted.sum() >= 20


def test_a_bambi_term_and_its_model_is_left_alone():
    import bambi as bmb

    x = np.linspace(-1, 2, len(Y))
    priors = {"x": bmb.Prior("Normal", mu=0, sigma=0.5), "sigma": 1}
    model = bmb.Model("y ~ 0 + x", pd.DataFrame({"x": x, "y": Y}), priors=priors)
    before = str(model)
    curve = sensitivity(model, {"x": 0}, vary={"x": [0.1, 3]})
    slope, se = x @ Y / (x @ x), (x @ x) ** -0.5
    assert_matches(curve, stats.norm.logpdf(slope, 0, np.hypot(se, curve.values)) - stats.norm.logpdf(slope, 0, se))
    assert curve.stated == 0.5 and str(model) == before


def test_a_bambi_group_term():
    import bambi as bmb

    def model(scale):
        prior = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=scale))
        return bmb.Model(
            "y ~ 0 + (1|g)", pd.DataFrame({"g": list("abc") * 10, "y": Y}), priors={"1|g": prior, "sigma": 1}
        )

    def truth(scale):
        def ratio(tau):
            means, se = Y.reshape(10, 3).mean(0), 10**-0.5
            return np.exp(np.sum(stats.norm.logpdf(means, 0, np.hypot(tau, se)) - stats.norm.logpdf(means, 0, se)))

        return np.log(integrate.quad(lambda tau: ratio(tau) * stats.halfnorm.pdf(tau, scale=scale), 0, 15)[0])

    curve = sensitivity(model(1.0), {"1|g": 0}, vary={"1|g": [0.2, 0.5, 2]})
    assert_matches(curve, [truth(scale) for scale in curve.values])


def bounded_count():
    with pm.Model() as model:
        pm.Normal("y", pm.DiscreteUniform("mu", 0, pm.Data("top", 5)), 1, observed=Y)
    return model


def branching(y, scale=1.0):
    numpyro_model(y, scale if scale > 1 else 1.0)


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (pymc_model, {"vary": {"width": [1, 2]}}, "'width' is not a pm.Data"),
        (pymc_model, {"vary": {"scale": [1]}}, "two finite numbers"),
        (pymc_model, {}, "Name one hyperparameter"),
        (pymc_model, {"vary": SCALES, "method": "pymc-smc"}, "cannot follow"),
        (pymc_model, {"vary": SCALES, "threshold": 0.1}, "above 1"),
        (pymc_model, {"vary": {"scale": [-1, 2]}}, "scale = -1"),
        (lambda: pymc_model(np.array(1)), {"vary": SCALES}, "holds an integer"),
        (bounded_count, {"vary": {"top": [3, 6, 9]}}, "range .* of 'mu'"),
        (lambda: partial(branching, Y), {"vary": SCALES}, "build="),
    ],
)
def test_refusals(make, keywords, message):
    with pytest.raises(bfb.ModelError, match=message):
        sensitivity(make(), {"mu": 0}, **keywords)
