"""NumPyro's distributions and handlers, where they would mislead an estimate of the evidence."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import reparam
from scipy import special, stats
from scipy.stats import multivariate_normal, norm

import bfbridge as bfb
from tests.checks import assert_close, estimate, factor, log_quad, noted

PATH = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
ONE_DATUM = norm.logpdf(1, 0, np.sqrt(2))  # of y = 1, with x ~ Normal(0, 1) and y ~ Normal(x, 1)


def with_flat_likelihood(declare):
    def model():
        sample("y", dist.Bernoulli(jnp.where(jnp.isnan(jnp.sum(declare())), 0.5, 1.0)), obs=1)

    return model


def latent(make):
    return lambda: sample("x", make())


def under(handler, make=dist.Normal):
    def declare():
        with handler():
            return sample("x", make())

    return declare


class Kernel(dist.Distribution):
    support = constraints.real

    def log_prob(self, value):
        return -0.5 * value**2


PRIORS = {
    "Dirichlet": latent(lambda: dist.Dirichlet(np.array([0.5, 1, 2]))),
    "LKJ": latent(lambda: dist.LKJ(3, 2.0)),
    "LKJCholesky": latent(lambda: dist.LKJCholesky(3, 1.0)),
    "Wishart": latent(lambda: dist.Wishart(4.0, np.eye(2))),
    "WishartCholesky": latent(lambda: dist.WishartCholesky(4.0, np.eye(2))),
    "ZeroSumNormal": latent(lambda: dist.ZeroSumNormal(1.0, (3,))),
    "VonMises": latent(lambda: dist.VonMises(3.0, 1.0)),
    "CAR": latent(lambda: dist.CAR(np.zeros(3), 0.5, 1.0, PATH)),
    "GaussianRandomWalk": latent(lambda: dist.GaussianRandomWalk(1.0, 3)),
    "Folded": latent(lambda: dist.FoldedDistribution(dist.Normal(1.0))),
    "MixtureGeneral": latent(
        lambda: dist.MixtureGeneral(dist.Categorical(np.array([0.3, 0.7])), [dist.Normal(-3.0), dist.Laplace(2.0)])
    ),
    "Ordered": latent(lambda: dist.TransformedDistribution(dist.Normal().expand([3]), transforms.OrderedTransform())),
    "SimplexToOrdered": latent(
        lambda: dist.TransformedDistribution(dist.Dirichlet(np.ones(3)), transforms.SimplexToOrderedTransform())
    ),
    "TruncatedNormal": latent(lambda: dist.TruncatedNormal(low=2.0)),
    "truncated StudentT": latent(lambda: dist.TruncatedDistribution(dist.StudentT(4.0), low=0.0)),
    "bounded ImproperUniform": latent(lambda: dist.ImproperUniform(constraints.interval(-1.0, 4.0), (), (2,))),
    "random bound": lambda: sample("x", dist.Uniform(0, sample("u", dist.Gamma(3.0)))),
    "custom": latent(Kernel),
    "LocScaleReparam": under(
        lambda: handlers.reparam(config={"x": reparam.LocScaleReparam()}), lambda: dist.Normal(2.0, 3.0)
    ),
    "TransformReparam": under(
        lambda: handlers.reparam(config={"x": reparam.TransformReparam()}),
        lambda: dist.TransformedDistribution(dist.Normal(), transforms.ExpTransform()),
    ),
    "ProjectedNormalReparam": under(
        lambda: handlers.reparam(config={"x": reparam.ProjectedNormalReparam()}),
        lambda: dist.ProjectedNormal(np.ones(2)),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_the_prior_has_mass_one(name):
    result = estimate(with_flat_likelihood(PRIORS[name]))
    assert_close(result, 0.0)
    assert not noted(result, "numpyro.param")


def scored_by_obs():
    x = sample("x", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    return sample("x_prior", dist.Normal(), obs=x)


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        return sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (latent(lambda: dist.ImproperUniform(constraints.positive, (), ())), "'x' has an improper prior"),
        (latent(lambda: dist.ProjectedNormal(np.ones(2))), "'x'.*ProjectedNormalReparam"),
        (
            under(lambda: handlers.reparam(config={"x": reparam.CircularReparam()}), lambda: dist.VonMises(0.0, 1.0)),
            "'x_unwrapped'.*VonMises",
        ),
        (scored_by_obs, "'x_prior' depends on a latent"),
        (latent(lambda: dist.Normal().mask(False)), "'x' is masked"),
        (under(lambda: handlers.mask(mask=False)), "'x' is masked"),
        (under(lambda: handlers.scale(scale=2.0)), "'x' is under handlers.scale"),
        (subsampled, "'rows' subsamples"),
        (latent(lambda: dist.TruncatedNormal(low=38.0)), "'x'.*infinite"),
        (lambda: sample("z", dist.Normal(), obs=np.array([1.0, np.nan])), "'z' contain NaN.*obs_mask"),
        (lambda: sample("z", dist.Normal(np.zeros((3, 1))), obs=np.zeros(3)), "'z'.*several times"),
    ],
)
def test_refusals(declare, message):
    with pytest.raises(bfb.ModelError, match=message):
        estimate(with_flat_likelihood(declare))


def simple(y=None):
    sample("y", dist.Normal(sample("x", dist.Normal())), obs=y)


def test_forgotten_data():
    with pytest.raises(bfb.ModelError, match=r"no observed data.*'y'.*obs="):
        estimate(simple)
    with pytest.raises(bfb.ModelError, match="model_args"):
        estimate(lambda y: simple(y))


def test_handlers_that_fix_values():
    assert_close(estimate(handlers.condition(simple, {"y": 1.0})), ONE_DATUM)
    for handler in (handlers.substitute, handlers.do):
        assert_close(estimate(handler(lambda: simple(1.0), {"x": 0.0})), norm.logpdf(1))
    with pytest.raises(bfb.ModelError, match="not the same data"):
        factor(lambda: simple(1.0), handlers.condition(lambda: simple(1.0), {"x": 0.0}))


@pytest.mark.parametrize("way", ["mask", "handler", "obs_mask"])
def test_masked_data_leave_the_evidence_of_the_rest(way):
    y = np.array([1.0, np.nan, np.nan])

    def model():
        fn, seen = dist.Normal(sample("x", dist.Normal())).expand([3]), ~np.isnan(y)
        with handlers.mask(mask=seen if way == "handler" else True):
            sample("y", fn.mask(seen) if way == "mask" else fn, obs=y, obs_mask=seen if way == "obs_mask" else None)

    assert_close(estimate(model), ONE_DATUM)
    assert_close(factor(model, lambda: simple(1.0)), 0.0)


def test_scaled_data_must_be_declared():
    def model():
        x = sample("x", dist.Normal())
        with handlers.scale(scale=2.0):
            sample("y", dist.Normal(x), obs=1.0)

    with pytest.raises(bfb.ModelError, match=r"'y' is under handlers\.scale"):
        estimate(model)
    assert_close(estimate(model, potentials={"y": "likelihood"}), multivariate_normal.logpdf([1, 1], cov=np.eye(2) + 1))


def test_a_param_is_held_and_noted():
    result = estimate(lambda: sample("y", dist.Normal(numpyro.param("mean", 0.5)), obs=1.0))
    assert_close(result, norm.logpdf(1, 0.5))
    assert noted(result, "'mean'", "conditional")


@pytest.mark.parametrize("method", ["auto", "smc"])
def test_scan(method):
    y = np.array([0.4, 1.2, 0.9, 2.0])

    def model():
        def step(level, value):
            level = sample("level", dist.Normal(level, 1.0))
            sample("y", dist.Normal(level, 0.5), obs=value)
            return level, sample("rate", dist.Exponential(1.0))

        sample("k", dist.Poisson(scan(step, 0.0, y)[1].sum()), obs=0)

    steps = np.arange(1, 5)
    truth = multivariate_normal.logpdf(y, cov=np.minimum.outer(steps, steps) + 0.25 * np.eye(4)) - 4 * np.log(2)
    result = estimate(model, method=method, tol=0.03)
    assert_close(result, truth, most=0.03)
    assert result.posterior["posterior"]["level"].shape == (4, 1000, 4)


def test_a_latent_with_an_observed_parent():
    def model():
        sample("y", dist.Normal(sample("x", dist.Normal(sample("first", dist.Normal(), obs=5.0)))), obs=4.0)

    assert_close(estimate(model, method="forward"), norm.logpdf(5) + ONE_DATUM)


@pytest.mark.parametrize("validation", [True, False])
@pytest.mark.parametrize(
    ("make", "y", "likelihood", "low", "high"),
    [
        (lambda x: dist.Uniform(0, x), np.array([0.5, 1.0]), lambda x: x**-2, 1, np.inf),
        (lambda x: dist.Poisson(x), 0, lambda x: np.exp(-x), 0, np.inf),
        (lambda x: dist.Bernoulli(x), 1, lambda x: x, 0, 1),
        (lambda x: dist.Normal(0, x), 1.0, lambda x: norm.pdf(1, 0, x), 0, np.inf),
    ],
)
def test_supports_and_parameters_are_checked(make, y, likelihood, low, high, validation):
    with numpyro.validation_enabled(validation):
        result = estimate(lambda: sample("y", make(sample("x", dist.Normal())), obs=y))
        assert dist.Normal()._validate_args == validation
    assert_close(result, log_quad(lambda x: norm.pdf(x) * likelihood(x), low, high))


def test_impossible_data():
    assert estimate(lambda: sample("y", dist.Exponential(1.0), obs=-1.0)).log_evidence == -np.inf
    assert estimate(lambda: sample("y", dist.Binomial(5, 1.0), obs=4)).log_evidence == -np.inf
    hopeless = estimate(lambda: sample("y", dist.Uniform(0, sample("u", dist.Uniform())), obs=5.0))
    assert hopeless.log_evidence == -np.inf
    assert not hopeless.reliable


def test_single_precision_data_and_caller():
    y = np.random.default_rng(0).poisson(1000, 10_000)
    exposure = jnp.full(len(y), 1000.0)
    assert exposure.dtype == np.float32
    result = estimate(
        lambda counts: sample("y", dist.Poisson(exposure * sample("rate", dist.Exponential())), obs=counts),
        model_args=(jnp.asarray(y),),
    )
    shape = 1 + y.sum()
    truth = (
        (y * np.log(1000) - special.gammaln(y + 1)).sum() + special.gammaln(shape) - shape * np.log(1 + 1000 * len(y))
    )
    assert_close(result, truth)
    assert not jax.config.jax_enable_x64


def test_single_precision_parameters_from_outside_the_model():
    counts, total = jnp.asarray([400_000, 600_300]), jnp.asarray(1_000_300)
    concentration = jnp.asarray([1e5, 2e5])
    result = estimate(
        lambda: sample("y", dist.Multinomial(total, sample("p", dist.Dirichlet(concentration))), obs=counts)
    )
    assert_close(result, stats.betabinom.logpmf(400_000, 1_000_300, 1e5, 2e5))
