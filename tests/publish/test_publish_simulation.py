"""Design analysis against exact chances, and a calibration check that can fail."""

from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from scipy import special, stats

import bfbridge as bfb
from bfbridge.analyses import calibration, simulating
from bfbridge.spec import library

simulate = partial(bfb.simulate, progressbar=False, random_seed=1)
HELPING = bfb.load(library()["helping"])


def assert_chances(row, compelling, misleading):
    for name, truth in (("compelling", compelling), ("misleading", misleading)):
        assert abs(row[name] - truth) <= 4 * row[f"{name}_error"] < 0.15


@pytest.mark.parametrize("backend", [None, "pymc", "numpyro"])
def test_a_binomial_design_matches_the_sum_over_outcomes(backend):
    result = simulate(HELPING, {"n": [10, 60]}, threshold=3, backend=backend)
    for n in (10, 60):
        null = stats.binom.pmf(np.arange(n + 1), n, 0.5)
        factor = 1 / (n + 1) / null
        assert_chances(result.table.loc[n, "null"], null[factor <= 1 / 3].sum(), null[factor >= 3].sum())
        assert_chances(result.table.loc[n, "alternative"], np.mean(factor >= 3), np.mean(factor <= 1 / 3))
    assert result.calibrated and result.reliable and result.errors.any() == bool(backend)
    assert "2000 data sets" in result.paragraph()


@pytest.mark.parametrize("backend", ["pymc", "numpyro"])
def test_a_normal_design_matches_the_chi_square(backend):
    hypotheses = {"null": {"mu": "Delta(0)"}, "alternative": {"mu": "Normal(0, 1)"}}
    spec = bfb.Spec({"y": np.zeros(7)}, {"y": "Normal(mu, 1)"}, hypotheses)
    result, n = simulate(spec, [40], threshold=3, backend=backend, datasets=600), 40
    high, low = ((2 * sign * np.log(3) + np.log(1 + n)) * (1 + n) / n for sign in (1, -1))  # limits on z squared
    assert_chances(result.table.loc[n, "null"], stats.chi2.cdf(low, 1), stats.chi2.sf(high, 1))
    assert_chances(
        result.table.loc[n, "alternative"], stats.chi2.sf(high / (1 + n), 1), stats.chi2.cdf(low / (1 + n), 1)
    )
    assert result.calibrated


def test_each_evidence_lies_within_its_error(monkeypatch):
    """With three parameters and 40 observations, hardly any prior draw explains a data set."""

    x = np.random.default_rng(0).normal(size=(40, 3))

    def model(columns):
        numpyro.sample(
            "y", dist.Normal(x[:, :columns] @ numpyro.sample("b", dist.Normal(0, 2).expand([columns])), 1), obs=x[:, 0]
        )

    drawn, scores = [], simulating._scores
    monkeypatch.setattr(
        simulating, "_scores", lambda trials, data, *rest: drawn.extend(data) or scores(trials, data, *rest)
    )
    result = simulate({"two": partial(model, 2), "three": partial(model, 3)}, datasets=150)
    y = np.array([each["y"] for each in drawn])
    truth = [stats.multivariate_normal(cov=np.eye(40) + 4 * x[:, :k] @ x[:, :k].T).logpdf(y) for k in (2, 3)]
    gaps = (result.log_evidences - np.transpose(truth)) / result.errors
    assert np.abs(gaps).max() < 4 and 0.7 < np.sqrt(np.mean(gaps**2)) < 1.2


@pytest.mark.parametrize("planted", [0.0, 0.5, pytest.param(-0.5, marks=pytest.mark.slow)])
def test_a_planted_error_fails_the_calibration_check(planted):
    def logp(value, mu):
        return pm.logp(pm.Normal.dist(mu, 1), value) + planted

    with pm.Model() as null:
        pm.Normal("y", 0, 1, observed=0.0)
    with pm.Model() as alternative:
        mu = pm.Normal("mu", 0, 2)
        pm.CustomDist("seen", mu, logp=logp, random=lambda mu, rng, size: rng.normal(mu, 1, size), observed=0.0)
    result = simulate({"null": null, "alternative": alternative}, prior_probs=[0.4, 0.6])
    assert result.calibrated == result.reliable == (planted == 0)


def test_the_check_has_its_stated_level_and_finds_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (300, 3))
    honest = special.softmax(logits, 1)
    p_values = [calibration.p_value(honest, rng.multinomial(1, honest).argmax(1), rng) for _ in range(30)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.001
    assert calibration.p_value(special.softmax(2 * logits, 1), rng.multinomial(1, honest).argmax(1), rng) <= 0.001


def test_a_summed_variable_is_drawn_from_its_prior_and_not_given_the_data():
    def model(chance):
        numpyro.sample("y", dist.Normal(4 * numpyro.sample("on", dist.Bernoulli(chance)), 1), obs=np.array(4.0))

    result = simulate({"rare": partial(model, 0.1), "common": partial(model, 0.9)}, threshold=3, datasets=600)
    limit = (8 + np.log(13 / 3)) / 4  # where the Bayes factor is 3
    below = [0.9 * stats.norm.cdf(y) + 0.1 * stats.norm.cdf(y - 4) for y in (4 - limit, limit)]
    assert_chances(result.table.loc[1, "rare"], below[0], 1 - below[1])
    assert result.calibrated


@pytest.mark.slow
def test_improper_priors_need_values_to_draw_at():
    priors = {"null": "Delta(0)", "alternative": "Normal(0, 1)"}
    hypotheses = {name: {"delta": prior, "sigma": "Jeffreys()"} for name, prior in priors.items()}
    spec, n = bfb.Spec({"y": [1, 2]}, {"y": "Normal(delta * sigma, sigma)"}, hypotheses), 30
    with pytest.raises(bfb.ModelError, match=r"improper prior of \['sigma'\].*at="):
        simulate(spec, [n])
    result = simulate(spec, [n], at={"sigma": 2.0, "delta": 0.5}, datasets=400, threshold=3)
    t = np.linspace(-10, 12, 22001)
    log_bf = stats.t.logpdf(t, n - 1, scale=np.sqrt(1 + n)) - stats.t.logpdf(t, n - 1)
    mass = np.diff(stats.nct.cdf(t, n - 1, 0.5 * np.sqrt(n)), prepend=0)
    row = result.table.loc[n, "alternative"]
    assert_chances(row, mass[log_bf > np.log(3)].sum(), mass[log_bf < -np.log(3)].sum())
    assert result.calibrated is None


def test_sizes_keep_groups_in_proportion():
    from bfbridge.analyses.simulating import _resized

    for group in (["a"] * 20 + ["b"] * 20, ["a", "b"] * 20):
        spec = bfb.Spec({"y": [0] * 40, "g": group}, {"y": "Bernoulli(p)"}, {"each": {"p": "Beta(1, 1, by=g)"}})
        for size in (10, 20, 100):
            assert abs(_resized(spec, None, size).data.levels("g")[1].sum() - size / 2) <= 1


@pytest.mark.parametrize(
    ("models", "keywords", "message"),
    [
        (HELPING, {"sizes": [10]}, "no rows to repeat"),
        (HELPING, {"sizes": {"m": [10]}}, "'m'"),
        (HELPING, {"sizes": {"n": [2.5]}}, "whole numbers"),
        (HELPING, {"at": {"q": 0.5}}, "'q'"),
        (HELPING, {"datasets": 0}, "datasets"),
        (dict(HELPING), {"sizes": [10]}, "Pass a function"),
    ],
)
def test_refusals(models, keywords, message):
    with pytest.raises(bfb.ModelError, match=message):
        simulate(models, **keywords)
