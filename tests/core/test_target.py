"""The seam that analyses build on."""

from contextlib import contextmanager

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from scipy import stats
from scipy.stats import norm

import bfbridge as bfb
from benchmarks.problem import Problem
from bfbridge.backends import sources
from bfbridge.estimators.budget import Budget
from bfbridge.target import Target
from bfbridge.target.compiled import Program
from tests.checks import BACKENDS, assert_close, estimate

Y = np.array([0.3, 1.9, 1.2])


def write(backend, y=Y, scale=3.0):
    if backend == "pymc":
        with pm.Model() as model:
            spread = pm.Exponential("spread", 1.5)
            mean = pm.Normal("mean", 0, pm.Data("scale", scale) * spread)
            pm.Deterministic("ratio", mean / spread)
            pm.Normal("y", mean, 0.7, observed=y)
        return model

    def function(scale=scale):
        spread = numpyro.sample("spread", dist.Exponential(1.5))
        mean = numpyro.sample("mean", dist.Normal(0, scale * spread))
        numpyro.deterministic("ratio", mean / spread)
        numpyro.sample("y", dist.Normal(mean, 0.7), obs=y)

    return function


def truth(y, scale):
    spread = np.linspace(0, 20, 20001)
    marginal = norm.pdf(y.mean(), 0, np.hypot(scale * spread, 0.7 / np.sqrt(len(y)))) / norm.pdf(
        0, 0, 0.7 / np.sqrt(len(y))
    )
    return np.log(np.trapezoid(1.5 * np.exp(-1.5 * spread) * marginal, spread)) + norm.logpdf(y, y.mean(), 0.7).sum()


@contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **details):
        seen.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def run(target):
    with np.errstate(all="ignore"):
        return bfb.Auto()(target, np.random.default_rng(0), Budget(0.01))


@pytest.fixture(params=BACKENDS)
def target(request):
    return Target.of(sources.read(write(request.param), variables=["scale"]).model)


def test_new_inputs_change_the_answer_and_compile_nothing(target):
    run(target)
    with compilations() as seen:
        result = run(target.with_inputs(y=Y + 2, scale=0.4))
    assert not seen
    assert abs(result.log_value - truth(Y + 2, 0.4)) < 4 * result.error
    with pytest.raises(bfb.ModelError, match=r"'y' of shape \(2,\)"):
        target.with_inputs(y=Y[:2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_model_of_the_same_structure_compiles_nothing(backend):
    with compilations() as first:
        estimate(write(backend, np.arange(7.0)))
    with compilations() as second:
        result = estimate(write(backend, np.arange(7.0) / 3, scale=0.3))
    assert first
    assert not second
    assert_close(result, truth(np.arange(7.0) / 3, 0.3))


def test_constants_inside_an_inner_function_are_part_of_the_structure():
    def shifted(offset):
        return Program(lambda _, x: jax.jit(lambda x: x + offset)(x), {}, np.zeros(2))({}, np.zeros((1, 2)))

    for offset in (np.array([1.0, 2.0]), np.array([3.0, 4.0]), 5.0, 6.0):
        assert (shifted(offset) == offset).all()


def test_large_batches_sum_correctly():
    """JAX 0.10 gets this wrong unless one fusion is turned off."""
    y, s = np.arange(10.0), np.linspace(0.5, 3, 8192)
    program = Program(lambda _, s: dist.Normal(0.3 * s, s).log_prob(y).sum() - jax.numpy.log(s), {}, s[0], batch=8192)
    assert program({}, s) == pytest.approx(norm.logpdf(y, 0.3 * s[:, None], s[:, None]).sum(1) - np.log(s))


def test_a_weight_of_zero_leaves_an_observation_out(target):
    result = run(target.with_weights({"y": [1, 1, 0]}))
    assert abs(result.log_value - truth(Y[:2], 3.0)) < 4 * result.error


def test_sites_maps_and_densities(target):
    rng = np.random.default_rng(0)
    assert target.sites["mean"].parents == {"spread"}
    assert (target.sites["spread"].support, target.sites["spread"].integers, target.differentiable) == (
        "positive",
        None,
        True,
    )
    positions = target.sample_prior(rng, 3000)
    values = target.constrain(positions, rng)
    assert stats.kstest(values["ratio"], norm(0, 3).cdf).statistic < 0.04
    assert target.unconstrain(values, rng) == pytest.approx(positions)
    terms = target.constrained_densities(values)
    assert terms["spread"] == pytest.approx(stats.expon.logpdf(values["spread"], scale=1 / 1.5))
    assert target.pointwise(positions, rng)["y"] == pytest.approx(norm.logpdf(Y, values["mean"][:, None], 0.7))
    assert target.densities(positions)[0] == pytest.approx(terms["spread"] + terms["mean"] + np.log(values["spread"]))
    noise = target.simulate(values, rng)["y"] - values["mean"][:, None]
    assert stats.kstest(noise.ravel(), norm(0, 0.7).cdf).statistic < 0.03


def test_batches_shrink_as_the_data_grow():
    small, large = (Target.of(sources.read(write("numpyro", np.zeros(rows))).model) for rows in (10, 2_000_000))
    assert small.layout.log_densities.batch == 256
    assert large.layout.log_densities.batch * 2_000_000 * 8 < 200e6


def test_too_many_parameters_are_refused():
    with pytest.raises(bfb.ModelError, match=r"'x'.*limit is 20,000"):
        estimate(
            lambda: numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal().expand([10**6])).sum()), obs=0.0)
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("family", "side"), [("Gamma", -1), ("Beta", 1)])
def test_rounding_never_raises_a_density_past_the_safe_range(backend, family, side):
    def model(v, math):
        tiny = v("tiny", "Exponential", 1.0)
        rate = v("rate", "Gamma", tiny, 1.0) if family == "Gamma" else v("rate", "Beta", 1.0, tiny)
        v("k", "Poisson", rate, obs=0) if family == "Gamma" else v("k", "Binomial", 50, rate, obs=50)

    target = Target.of(sources.read(Problem(model, None).build(backend)).model)
    near, far = np.zeros((2, 60, 2))
    near[:, target.slices["tiny"]] = far[:, target.slices["tiny"]] = -np.arange(60.0)[:, None]
    near[:, target.slices["rate"]], far[:, target.slices["rate"]] = side * 400, side * 1e30
    assert np.isfinite(np.add(*target.densities(near))).all()
    assert (np.add(*target.densities(far)) < np.add(*target.densities(near)) - 1e6).all()
