"""Density and mass ratios from the model, against closed forms and quadrature. Draws are exact where they can be."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from scipy import integrate, special, stats

import bfbridge as bfb
from bfbridge import stacks
from bfbridge.backends import samplers, sources

QUIET = {"progressbar": False, "random_seed": 0}
SHAPE = (4, 1000)
MODELS = Path(__file__).parents[2] / "models"


def agrees(found, truth, tolerance=0.02):
    assert found.reliable and found.bound is None, found
    assert abs(found.log_bf10 - truth) < min(tolerance, 4 * found.error + 1e-4), (found, truth)


def rates(counts, n, a=1.0):
    with pm.Model(coords={"arm": list("ABC"[: len(counts)])}) as model:
        pm.Binomial("k", n, pm.Beta("p", a, a, dims="arm"), observed=counts)
    k = np.array(counts)
    return model, {"p": np.random.default_rng(0).beta(a + k, a + n - k, (*SHAPE, len(k)))}


@pytest.mark.parametrize(("k", "n", "value"), [(15, 20, 0.5), (90, 100, 0.5), (0, 20, 0.0)])
@pytest.mark.parametrize("method", ["auto", "conditional"])
def test_a_rate_in_the_tail_or_on_the_boundary(k, n, value, method):
    model, draws = rates([k], n)
    found = bfb.savage_dickey(draws, "p", value, model=model, method=method, **QUIET)
    agrees(found, -stats.beta.logpdf(value, k + 1, n - k + 1), 0.05)


def test_tied_rates_are_conditioned_and_a_null_model_corrects_that():
    model, draws = rates([3, 6], 10, a=2.0)
    separate = special.betaln(5, 9) + special.betaln(8, 6) - 2 * special.betaln(2, 2)
    found = bfb.savage_dickey(draws, "p[A] - p['B']", model=model, **QUIET)
    agrees(found, separate - special.betaln(12, 14) + special.betaln(3, 3))
    assert "not independent" in found.notes[-1]
    with pm.Model() as shared:
        pm.Binomial("k", 10, pm.Beta("p", 2, 2), observed=[3, 6])
    found = bfb.savage_dickey(draws, "p[A] - p[B]", model=model, null_model=shared, **QUIET)
    agrees(found, separate - special.betaln(11, 13) + special.betaln(2, 2))


def test_a_zero_prior_density_has_a_limit_and_an_infinite_one_may_not():
    model, draws = rates([0], 20, a=2.0)
    agrees(bfb.savage_dickey(draws, "p", model=model, **QUIET), special.betaln(2, 22) - special.betaln(2, 2))
    with pytest.raises(bfb.ModelError, match="does not reach"):
        bfb.savage_dickey(draws, "p", 1.5, model=model, **QUIET)
    model, draws = rates([3, 6], 10, a=0.5)
    with pytest.raises(bfb.ModelError, match="infinite"):
        bfb.savage_dickey(draws, "p[A] - p[B]", model=model, **QUIET)


def test_a_null_with_random_parents_tilts_their_prior():
    def model():
        precision = numpyro.sample("precision", dist.Gamma(2.0, 2.0))
        mu = numpyro.sample("mu", dist.Normal(0, precision**-0.5))
        numpyro.sample("y", dist.Normal(mu, precision**-0.5), obs=np.array([3.0]))

    rng = np.random.default_rng(0)
    precision = rng.gamma(2.5, 1 / (2 + 9 / 4), SHAPE)
    draws = {"precision": precision, "mu": rng.normal(1.5, (2 * precision) ** -0.5)}
    truth = stats.t.logpdf(0, 4) - stats.t.logpdf(0, 5, 1.5, np.sqrt(4.25 / 2.5 / 2))
    agrees(bfb.savage_dickey(draws, "mu", model=model, **QUIET), truth)
    agrees(bfb.savage_dickey(draws, "mu", model=model, method="conditional", **QUIET), truth, 0.15)


def test_scales_of_hierarchies():
    y = np.array([1.0, -2.0, 0.5])
    with pm.Model() as plain:
        tau = pm.HalfNormal("tau", 1)
        pm.Deterministic("scale", 2 * tau)
        pm.Normal("y", pm.Deterministic("theta", tau * pm.Normal("z", shape=3)), 1, observed=y)
    with pm.Model() as centred:
        pm.Normal("y", pm.Normal("theta", 0, pm.HalfNormal("tau", 1), shape=3), 1, observed=y)
    fit = bfb.evidence(plain, **QUIET).posterior
    total = integrate.quad(lambda t: stats.halfnorm.pdf(t) * stats.norm.pdf(y, 0, np.hypot(1, t)).prod(), 0, 12)[0]
    for name in ("tau", "scale"):
        agrees(bfb.savage_dickey(fit, name, model=plain, **QUIET), np.log(total) - stats.norm.logpdf(y).sum())
    with pytest.raises(bfb.ModelError, match="non-centred"):
        bfb.savage_dickey(fit, "tau", model=centred, **QUIET)
    for model, name in ((plain, "theta[0]"), (centred, "theta[0]"), (centred, "theta[0] - theta[1]")):
        with pytest.raises(bfb.ModelError, match="infinite"):
            bfb.savage_dickey(fit, name, model=model, **QUIET)


def test_an_element_of_a_simplex():
    with pm.Model() as model:
        pm.Multinomial("k", 30, pm.Dirichlet("w", np.ones(3)), observed=[5, 20, 5])
    draws = {"w": np.random.default_rng(0).dirichlet([6, 21, 6], SHAPE)}
    truth = stats.beta.logpdf(0.2, 1, 2) - stats.beta.logpdf(0.2, 21, 12)
    agrees(bfb.savage_dickey(draws, "w[1]", 0.2, model=model, **QUIET), truth)


def test_bambi_coefficients_and_its_centred_intercept():
    bmb, pd = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, (50, 2))
    y = 1 + 1.5 * x[:, 0] + rng.normal(size=50)
    priors = {name: bmb.Prior("Normal", mu=0, sigma=5) for name in ("Intercept", "a", "b")} | {"sigma": 1.0}
    model = bmb.Model("y ~ a + b", pd.DataFrame({"y": y, "a": x[:, 0], "b": x[:, 1]}), priors=priors)
    uncentre, design = np.eye(3), np.column_stack([np.ones(50), x])
    uncentre[0, 1:] = -x.mean(0)
    before = 25 * uncentre @ uncentre.T
    after = np.linalg.inv(np.linalg.inv(before) + design.T @ design)
    mean, names = after @ design.T @ y, ["Intercept", "a", "b"]
    draws = dict(zip(names, np.moveaxis(rng.multivariate_normal(mean, after, SHAPE), -1, 0), strict=True))
    fit = stacks.to_arviz({"posterior": draws}, {}, {})
    table = bfb.savage_dickey_table(fit, model=model, **QUIET)
    truth = stats.norm.logpdf(0, 0, np.diag(before) ** 0.5) - stats.norm.logpdf(0, mean, np.diag(after) ** 0.5)
    np.testing.assert_allclose(table.log_bf10[names], truth, atol=0.01)
    both = stats.multivariate_normal.logpdf([0, 0], None, before[::2, ::2])
    both -= stats.multivariate_normal.logpdf([0, 0], mean[::2], after[::2, ::2])
    agrees(bfb.savage_dickey(fit, ["Intercept", "b"], model=model, **QUIET), both)


@pytest.mark.parametrize(
    ("file", "null", "alternative"), [("ordered_rates", "equal", "b_beats_a"), ("t_test_paired", "null", "alternative")]
)
def test_a_spec_with_a_constraint_or_an_improper_nuisance(file, null, alternative):
    spec = bfb.load(MODELS / f"{file}.toml")
    exact = bfb.bayes_factor(spec[alternative], spec[null], **QUIET)
    fit = exact.evidences[0].posterior
    found = bfb.savage_dickey(fit, spec[null].nested_in(spec[alternative]), model=spec[alternative], **QUIET)
    agrees(found, exact.log_bf10)


def test_regions_that_no_draw_reaches():
    model, draws = rates([90], 100)
    posterior = stats.beta(91, 11)
    agrees(bfb.hypothesis(draws, "p > 0.5", against="complement", model=model, **QUIET), -posterior.logcdf(0.5))
    truth = np.log(2) + posterior.logcdf(0.5) - posterior.logpdf(0.5)
    agrees(bfb.hypothesis(draws, "p < 0.5", against=0.5, model=model, **QUIET), truth)


def test_an_order_against_the_data():
    model, draws = rates([16, 10, 3], 20)
    a, b, c = (stats.beta(k + 1, 21 - k) for k in (16, 10, 3))
    mass = integrate.quad(lambda x: a.cdf(x) * b.pdf(x) * c.sf(x), 0, 1, epsabs=0)[0]
    agrees(bfb.hypothesis(draws, "p[A] < p[B] < p[C]", model=model, **QUIET), np.log(6 * mass))


def test_the_conditional_average_says_when_it_has_too_few_terms():
    model, draws = rates([0, 30], 30)
    assert not bfb.savage_dickey(draws, "p[A] - p[B]", model=model, method="conditional", **QUIET).reliable


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pymc", "numpyro"])
def test_the_conditional_average_from_nuts(backend):
    spec = bfb.load(MODELS / "ab_test.toml")
    fit = samplers.nuts(sources.read(spec["different"], backend=backend), np.random.default_rng(0))
    null = spec["equal"].nested_in(spec["different"])
    found = bfb.savage_dickey(fit, null, model=spec["different"], backend=backend, method="conditional", **QUIET)
    agrees(found, bfb.compare(spec, **QUIET).bayes_factor("different", "equal").log_bf10, 0.1)


def test_a_quantity_that_rises_and_falls_is_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b"), observed=0.5)
    draws = dict(zip("ab", np.random.default_rng(0).normal(size=(2, *SHAPE)), strict=True))
    with pytest.raises(bfb.ModelError, match=r"a \* b"):
        bfb.savage_dickey(draws, "a * b", 0.3, model=model, **QUIET)
