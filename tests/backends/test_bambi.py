import bambi as bmb
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.stats import multivariate_normal, norm

import bfbridge as bfb
from bfbridge.backends import fits, sources
from bfbridge.target import Target
from tests.checks import assert_close, estimate, factor, noted


@pytest.fixture(scope="module")
def line():
    x = np.random.default_rng(0).normal(8, 1, 30)
    return pd.DataFrame({"x": x, "y": np.random.default_rng(1).normal(5 + 2 * x), "g": list("abc") * 10})


def normal(sigma, mu=0):
    return bmb.Prior("Normal", mu=mu, sigma=sigma)


def test_an_unfitted_model_goes_in_unchanged_and_gives_bambis_intercept(line):
    model = bmb.Model("y ~ x", line, priors={"Intercept": normal(30), "x": normal(3), "sigma": 1.0})
    result, centred = estimate(model), (line.x - line.x.mean()).to_numpy()
    assert_close(result, multivariate_normal.logpdf(line.y, cov=np.eye(30) + 900 + 9 * np.outer(centred, centred)))
    assert not model.built
    assert float(result.posterior["posterior"]["Intercept"].mean()) == pytest.approx(
        np.polyfit(line.x, line.y, 1)[1], abs=0.3
    )
    with pytest.raises(bfb.ModelError, match=r"'Intercept'.*center_predictors=False"):
        factor(model, {"Intercept": 0})


@pytest.mark.filterwarnings("ignore")
def test_a_fit_is_read_with_its_intercept_centred_and_its_offsets_rebuilt(line):
    model = bmb.Model("y ~ x + (1|g)", line)
    fit = model.fit(draws=150, tune=150, chains=1, random_seed=1, progressbar=False, compute_convergence_checks=False)
    source = sources.read(model)
    target = Target.of(source.model)
    likelihood = target.densities(fits.positions(fit, source, target, np.random.default_rng(0)))[1]
    assert likelihood.mean() > -50  # It is in the thousands if the intercept is taken as stored.
    with_fit, without = estimate(model, posterior=fit), estimate(model)
    assert abs(with_fit.log_evidence - without.log_evidence) < 4 * np.hypot(with_fit.error, without.error)


def test_automatic_priors_are_noted(line):
    pinned = factor(bmb.Model("y ~ x", line), {"x": 0})
    assert noted(
        pinned, "'x'", "automatic", f"{2.5 * line.y.std(ddof=0) / line.x.std(ddof=0):.3g}", 'priors={"x": bmb.Prior('
    )
    assert not noted(pinned, "different priors")
    assert noted(factor(bmb.Model("y ~ x", line), bmb.Model("y ~ 1", line)), "'Intercept'", "different priors")
    assert not noted(factor(bmb.Model("y ~ x", line, priors={"x": normal(1)}), {"x": 0}), "automatic")
    with pytest.raises(bfb.ModelError, match="improper"):
        estimate(bmb.Model("y ~ x", line, auto_scale=False))


def test_cumulative_thresholds_are_renormalised():
    frame = pd.DataFrame({"y": pd.Categorical(list("abcabb"), ordered=True), "x": np.zeros(6) + [0, 1] * 3})
    model = bmb.Model("y ~ x", frame, family="cumulative", priors={"x": normal(1)})
    result, rng = estimate(model), np.random.default_rng(0)
    prior = (getattr(model, "parameters", None) or model.components)["threshold"].prior.args
    cuts = rng.normal(prior["mu"], prior["sigma"], (2_000_000, 2))
    cuts = cuts[cuts[:, 0] < cuts[:, 1]]
    eta = rng.normal(size=(len(cuts), 1)) * frame.x.to_numpy()
    below = stats.logistic.cdf(
        np.pad(cuts, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))[:, :, None] - eta[:, None]
    )
    likelihood = np.diff(below, axis=1)[:, frame.y.cat.codes, np.arange(6)].prod(1)
    assert_close(
        result, np.log(likelihood.mean()), precision=4 * likelihood.std() / likelihood.mean() / np.sqrt(len(cuts))
    )
    assert noted(result, "'threshold'", "renormalised")


def test_a_weighted_response_is_a_custom_density(line):
    assert noted(estimate(bmb.Model("weighted(y, w) ~ x", line.assign(w=2.0))), "on trust")


def test_a_pinned_condition_keeps_the_random_slopes():
    """Reaction times of 8 subjects on 6 items. Given the four scales the data are normal, so the truth is a 4-D sum."""
    rng = np.random.default_rng(3)
    subject, item, condition = np.indices((8, 6, 2)).reshape(3, -1)
    slope = 0.06 + rng.normal(0, 0.05, 8)[subject]
    rt = rng.normal(6 + rng.normal(0, 0.15, 8)[subject] + rng.normal(0, 0.1, 6)[item] + slope * (condition - 0.5), 0.12)
    frame = pd.DataFrame(
        {"log_rt": rt, "subject": subject.astype(str), "item": item.astype(str), "condition": condition - 0.5}
    )
    scale = bmb.Prior("LogNormal", mu=-2.3, sigma=0.5)
    priors = {"Intercept": normal(1, 6), "condition": normal(0.1), "group_specific": normal(scale), "sigma": scale}
    model = bmb.Model("log_rt ~ condition + (1 + condition|subject) + (1|item)", frame, priors=priors)

    same_subject, contrast = np.equal.outer(subject, subject), np.outer(frame.condition, frame.condition)
    parts = np.array(
        [same_subject, same_subject * contrast, np.equal.outer(item, item), np.eye(96), contrast, np.ones((96, 96))]
    )
    # In a balanced design these matrices commute, so one basis makes them all diagonal.
    basis = np.linalg.eigh(np.tensordot(rng.random(6), parts, 1))[1]
    spectra, rotated = np.einsum("ia,kij,ja->ka", basis, parts, basis), (rt - 6) @ basis
    logs = np.stack(np.meshgrid(*[np.linspace(-5, 0, 21)] * 3, np.linspace(-2.6, -1.6, 17)), -1).reshape(-1, 4)

    def log_total(effect_variance):
        variances = np.exp(2 * logs) @ spectra[:4] + effect_variance * spectra[4] + spectra[5]
        return np.logaddexp.reduce(
            norm.logpdf(rotated, 0, np.sqrt(variances)).sum(1) + norm.logpdf(logs, -2.3, 0.5).sum(1)
        )

    result = factor(model, {"condition": 0})
    assert_close(result, log_total(0.01) - log_total(0.0), precision=2e-4)
    assert float(result.evidences[1].posterior["posterior"]["condition|subject_sigma"].std()) > 0.01
