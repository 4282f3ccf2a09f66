"""PyMC priors whose mass is not one, or whose sampler is not their density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import special, stats
from scipy.stats import norm

import bfbridge as bfb
from bfbridge.backends import sources
from bfbridge.target import Target
from tests.checks import assert_close, estimate, log_quad, noted

PATH = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
OLD = pm.__version__.startswith("5")


def mass_of(declare):
    """With a likelihood of one that reads every element, the evidence is the prior's mass."""
    with pm.Model() as model:
        value = declare()
        pm.Bernoulli("y", pt.switch(pt.isnan(pt.sum(value)), 0.5, 1.0), observed=1)
    return estimate(model)


def lkj_covariance(n, eta, sd=None):
    return pm.LKJCholeskyCov(
        "x", n=n, eta=eta, sd_dist=pm.Exponential.dist(1.0, shape=n) if sd is None else sd, compute_corr=False
    )


def kernel(value, *parameters):
    return -0.5 * (value / (parameters[0] if parameters else 1.0)) ** 2


PRIORS = {
    "Dirichlet": lambda: pm.Dirichlet("x", np.array([[0.5, 1, 2], [3, 1, 1]])),
    "StickBreakingWeights": lambda: pm.StickBreakingWeights("x", alpha=2.0, K=3),
    "ZeroSumNormal": lambda: pm.ZeroSumNormal("x", pm.Gamma("s", 5, 5), shape=(2, 3), n_zerosum_axes=2),
    "LKJCorr 2": lambda: pm.LKJCorr("x", n=2, eta=2),
    "LKJCorr 3": lambda: pm.LKJCorr("x", n=3, eta=1),
    "LKJCholeskyCov": lambda: lkj_covariance(3, 2.0),
    "VonMises": lambda: pm.VonMises("x", 3.0, 1.0),
    "TruncatedNormal far out": lambda: pm.TruncatedNormal("x", 0, 1, lower=10),
    "TruncatedNormal with a random mean": lambda: pm.TruncatedNormal("x", pm.Normal("m"), 1, lower=0),
    "Truncated Gamma": lambda: pm.Truncated("x", pm.Gamma.dist(2, 1), upper=3),
    "Truncated StudentT with a random shape": lambda: pm.Truncated(
        "x", pm.StudentT.dist(pm.Gamma("nu", 20, 4)), lower=0.5
    ),
    "no transform": lambda: pm.HalfNormal("x", default_transform=None),
    "random bound": lambda: pm.Uniform("x", 0, pm.Gamma("u", 3, 1)),
    "CAR": lambda: pm.CAR("x", np.zeros(3), PATH, alpha=pm.Uniform("a", 0, 0.9), tau=1.0),
    "ICAR": lambda: pm.ICAR("x", PATH, sigma=2.0),
    "Mixture": lambda: pm.NormalMixture("x", [0.3, 0.7], [-3, 2], [0.5, 1]),
    "CustomDist from dist": lambda: pm.CustomDist(
        "x", 1.0, dist=lambda s, size: pt.exp(pm.Normal.dist(0, s, size=size))
    ),
    "normalised logp": lambda: pm.CustomDist(
        "x", pm.Gamma("s", 9, 9), logp=lambda x, s: pm.logp(pm.Normal.dist(0, s), x)
    ),
    "MvStudentT": lambda: pm.MvStudentT("x", nu=4, mu=np.zeros(2), scale=np.array([[1, 0.5], [0.5, 2]])),
    "MatrixNormal": lambda: pm.MatrixNormal("x", np.zeros((2, 2)), rowcov=np.eye(2) + 1, colcov=np.eye(2)),
    "KroneckerNormal": lambda: pm.KroneckerNormal("x", np.zeros(4), covs=[np.eye(2) + 1, np.eye(2)]),
    "Pareto": lambda: pm.Pareto("x", 2.0, 1.5),
    "shifted Wald": lambda: pm.Wald("x", 1.0, 2.0, alpha=1.0),
    "Interpolated": lambda: pm.Interpolated("x", np.linspace(0, 2, 9), np.linspace(1, 3, 9)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_the_prior_has_mass_one(name):
    assert_close(mass_of(PRIORS[name]), 0.0)


@pytest.mark.filterwarnings("ignore")
def test_wishart():
    def declare():
        return pm.Wishart("x", nu=4, V=np.eye(2))

    if OLD:
        with pytest.raises(bfb.ModelError, match=r"'x'.*LKJCholeskyCov"):
            mass_of(declare)
    else:
        assert_close(mass_of(declare), 0.0)
    assert_close(mass_of(lambda: pm.WishartBartlett("x", np.eye(2), 4)), 0.0)


def test_the_note_gives_the_size_of_a_mend():
    assert noted(mass_of(PRIORS["CAR"]), "'x'", f"{-np.log(11.137):.3g}")
    assert noted(mass_of(PRIORS["LKJCorr 2"]), "'x'", "LKJ", f"{-np.log(16 / 9):.4g}") == OLD


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: pm.Flat("x"), "'x' has an improper prior.*shared_improper"),
        (lambda: pm.HalfFlat("x"), "'x' has an improper prior"),
        (lambda: pm.Censored("x", pm.Normal.dist(), -1, 1), "'x'.*point masses"),
        (lambda: pm.HurdleGamma("x", 0.6, 2, 1), "'x'.*point masses"),
        (lambda: lkj_covariance(2, 2.0, pm.Normal.dist(shape=2)), "sd_dist of 'x'.*positive"),
        (lambda: pm.ICAR("x", PATH, sigma=pm.HalfNormal("s")), "'x'.*random sigma"),
        (lambda: pm.CustomDist("x", pm.Gamma("s", 9, 9), logp=kernel), "custom density of 'x'.*'s'"),
        (lambda: pm.CustomDist("x", logp=lambda x: -0.4 * pt.log1p(x**2)), "'x'.*improper"),
        (lambda: pm.Normal("x", 0, pm.Data("s", -1.0)), "'x'.*never valid"),
        (lambda: pm.Multinomial("x", 5, [0.5, 0.5]), "'x'.*Binomials"),
    ],
)
def test_refusals(declare, message):
    with pytest.raises(bfb.ModelError, match=message):
        mass_of(declare)


def observing(declare, y=0.5):
    with pm.Model() as model:
        pm.Normal("y", declare(), 1.0, observed=y)
    return model


@pytest.mark.parametrize(
    ("declare", "low", "high", "mean"),
    [
        (lambda: pm.Normal("x", 1, 1, transform=transforms.log, initval=1.0), 0, np.inf, 1),
        (lambda: pm.Normal("x", 0, 1, transform=transforms.Interval(-1, 1)), -1, 1, 0),
        (lambda: pm.CustomDist("x", logp=kernel), -np.inf, np.inf, 0),
    ],
)
@pytest.mark.parametrize("method", ["auto", "smc"])
def test_a_narrowed_or_unnormalised_prior_is_renormalised(declare, low, high, mean, method):
    result = estimate(observing(declare), method=method)
    mass = norm.cdf(high, mean) - norm.cdf(low, mean)
    assert_close(result, log_quad(lambda x: norm.pdf(x, mean) * norm.pdf(0.5, x) / mass, low, high))
    assert noted(result, "'x'", "renormalised", "nats")


@pytest.mark.parametrize("method", ["auto", "smc"])
@pytest.mark.parametrize("means", [(0.0, 0.0), (1.0, -1.0)])
def test_ordered(means, method):
    y = np.array([-0.3, 0.8])
    model = observing(lambda: pm.Normal("x", np.array(means), 1, transform=transforms.ordered, initval=[-1, 1]), y)
    # The evidence without the order, times the order's posterior probability over its prior one.
    shift = norm.logcdf(np.diff((y + means) / 2)[0]) - norm.logcdf(np.diff(means)[0] / np.sqrt(2))
    assert_close(estimate(model, method=method), norm.logpdf(y, means, np.sqrt(2)).sum() + shift)


def test_ordered_with_a_random_mean_alters_its_prior():
    def declare():
        x = pm.Normal("x", pt.stack([0, pm.Normal("m", 1, 1)]), 1, transform=transforms.ordered, initval=[-1, 1])
        return x[1] - x[0]

    result, gap = estimate(observing(declare)), norm(1, np.sqrt(3))
    assert_close(result, log_quad(lambda d: gap.pdf(d) * norm.pdf(0.5, d) / gap.sf(0), 0))
    assert noted(result, "alters the prior of 'm'")


@pytest.mark.parametrize("check_bounds", [True, False])
def test_a_prior_with_sometimes_invalid_parameters_is_renormalised(check_bounds):
    with pm.Model(check_bounds=check_bounds) as model:
        pm.Normal("y", pm.Normal("x", 0, pm.Normal("s", 1, 1)), 1, observed=0.5)
    assert_close(
        estimate(model), log_quad(lambda s: norm.pdf(s, 1) * norm.pdf(0.5, 0, np.hypot(1, s)) / norm.cdf(1), 0)
    )


def test_crossing_bounds():
    model = observing(lambda: pm.Uniform("x", 0, pm.Normal("u", 1, 1)))
    truth = log_quad(lambda u: norm.pdf(u, 1) / norm.cdf(1) * (norm.cdf(u - 0.5) - norm.cdf(-0.5)) / u, 0)
    assert_close(estimate(model), truth)


@pytest.mark.parametrize("method", ["auto", "smc", bfb.PyMCSMC(draws=500, chains=8)])
def test_initial_values_and_observed_parents_do_not_reach_the_prior_draws(method):
    with pm.Model() as model:
        first = pm.Normal("first", 0, 1, observed=5.0)
        pm.Normal("y", pm.Normal("x", first, 1, initval=4.0), 1, observed=4.0)
    result = estimate(model, method=method, tol=0.05)
    assert_close(result, norm.logpdf(5) + norm.logpdf(4, 5, np.sqrt(2)), most=0.05)
    assert model.rvs_to_initial_values[model["x"]] == 4.0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [pm.GaussianRandomWalk, lambda name, **rest: pm.AR(name, [1.0], **rest)])
def test_the_default_start_of_a_time_series_is_flagged(family):
    y = np.array([0.2, 1.0, 0.4])
    result = estimate(observing(lambda: family("x", sigma=1.0, shape=3), y))
    covariance = 1e4 + np.minimum.outer(np.arange(3), np.arange(3)) + np.eye(3)
    assert_close(result, stats.multivariate_normal.logpdf(y, cov=covariance))
    assert noted(result, "'x'", "init_dist")


@pytest.mark.parametrize(
    ("declare", "truth"),
    [
        (lambda: pm.Gamma("x", 4, 4), stats.gamma(4, scale=0.25)),
        (lambda: pm.Exponential("x", 3, shape=2), stats.expon(scale=1 / 3)),
        (lambda: pm.InverseGamma("x", 3, 2), stats.invgamma(3, scale=2)),
        (lambda: pm.Normal("x", pm.Normal("m", 0, 3), tau=1 / 16, shape=3), norm(0, 5)),
        (lambda: pm.Cauchy("x", pm.Cauchy("m", 1, 1), 2, shape=3), stats.cauchy(1, 3)),
        (lambda: pm.HalfCauchy("x", 2), stats.halfcauchy(0, 2)),
        (lambda: pm.Weibull("x", 2, 3), stats.weibull_min(2, scale=3)),
        (lambda: pm.Truncated("x", pm.Laplace.dist(0, 2), lower=0), stats.expon(scale=2)),
    ],
)
def test_prior_draws_follow_the_prior(declare, truth):
    target, rng = Target.of(sources.read(observing(lambda: declare().sum())).model), np.random.default_rng(0)
    draws = target.constrain(target.sample_prior(rng, 1500), rng)["x"]
    assert stats.kstest(draws.reshape(1500, -1)[:, -1], truth.cdf).statistic < 0.055


def test_a_sampler_that_is_not_its_density_is_not_used():
    def declare():
        return pm.CustomDist(
            "x", logp=lambda x: pm.logp(pm.Normal.dist(), x), random=lambda rng, size: rng.normal(1, 2, size)
        )

    assert_close(estimate(observing(declare), method="forward"), norm.logpdf(0.5, 0, np.sqrt(2)))


def test_nested_names():
    with pm.Model("a") as model, pm.Model("b"):
        pm.Poisson("y", pm.Exponential("x", 1.0), observed=2)
    result = estimate(model)
    assert_close(result, np.log(1 / 8))
    assert "a::b::x" in result.posterior["posterior"]


def test_a_tiny_dirichlet_with_empty_cells():
    alpha, counts = np.full(4, 0.002), np.array([0, 7, 0, 0])
    with pm.Model() as model:
        pm.Multinomial("y", 7, pm.Dirichlet("p", alpha), observed=counts)
    truth = special.betaln(0.002 + 7, 0.006) - special.betaln(0.002, 0.006)
    assert_close(estimate(model), truth)
