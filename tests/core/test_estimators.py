"""Estimates against independent truth, and stated errors against real ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import bfbridge as bfb
from benchmarks import hard
from benchmarks.problem import PROBLEMS, Problem
from bfbridge import stacks
from bfbridge.estimators.layers import Affine, Marginal, Transport
from bfbridge.estimators.structure import Structure
from tests.checks import assert_close, estimate

quick = settings(derandomize=True, deadline=None, max_examples=12)


def rate_problem(k=7, n=12, a=2.0, b=3.0):
    def model(v, math):
        v("k", "Binomial", n, v("p", "Beta", a, b), obs=k)

    return Problem(model, lambda: stats.betabinom.logpmf(k, n, a, b))


@pytest.mark.parametrize("name", hard.HARD)
def test_hard_posteriors(name):
    problem = PROBLEMS[name]()
    assert_close(estimate(problem.build("numpyro")), problem.truth, most=0.01)


@pytest.mark.slow
def test_three_thousand_groups():
    problem = PROBLEMS["groups3000"]()
    assert_close(estimate(problem.build("numpyro")), problem.truth)


@pytest.mark.slow
def test_thousands_of_modes_are_right_or_flagged():
    def model(v, math):
        v("y", "Normal", math.abs(v("x", "Normal", 0, 3, shape=12)), 0.1, obs=np.full(12, 3.0))

    result = estimate(Problem(model, None).build("numpyro"))
    truth = 12 * (stats.norm.logpdf(3, 0, np.hypot(3, 0.1)) + np.log(2))
    assert not result.reliable or abs(result.log_evidence - truth) < 4 * result.error


@quick
@given(st.integers(1, 10**6), st.floats(0, 1), st.floats(0.2, 40), st.floats(0.2, 40))
def test_any_beta_binomial(n, share, a, b):
    problem = rate_problem(round(n * share), n, a, b)
    assert_close(estimate(problem.build("numpyro")), problem.truth)


@quick
@given(st.integers(0, 1000), st.floats(-4, 4), st.floats(-3, 3))
def test_any_scaling_of_a_regression(seed, log_prior_scale, log_noise):
    rng, scale, noise = np.random.default_rng(seed), 10**log_prior_scale, 10**log_noise
    x = (rng.normal(size=(4, 4)) + 3 * rng.normal(size=(4, 1))) * 10 ** rng.uniform(-1, 1, 4)
    y = rng.normal(x @ rng.normal(0, scale, 4), noise)
    model = Problem(
        lambda v, math: v("y", "Normal", math.dot(x, v("b", "Normal", 0, scale, shape=4)), noise, obs=y), None
    )
    assert_close(
        estimate(model.build("numpyro")),
        stats.multivariate_normal.logpdf(y, cov=scale**2 * x @ x.T + noise**2 * np.eye(4)),
    )


@pytest.mark.parametrize(
    ("method", "tol", "make"),
    [
        ("auto", 0.01, lambda: Problem(*hard.deep_funnel(8))),
        ("auto", 0.01, PROBLEMS["rare_shares"]),
        ("smc", 0.05, rate_problem),
        ("ais", 0.05, rate_problem),
        ("nested", 0.05, rate_problem),
        ("forward", 0.05, rate_problem),
        (bfb.Forward(match=True), 0.05, rate_problem),
    ],
)
def test_stated_errors_cover_real_ones(method, tol, make):
    problem = make()
    model = problem.build("numpyro")
    results = [estimate(model, method=method, tol=tol, random_seed=seed) for seed in range(20)]
    assert all(result.reliable for result in results)
    misses, errors = np.array([(result.log_evidence - problem.truth, result.error) for result in results]).T
    assert np.mean(np.abs(misses) <= 2 * errors) >= 0.8
    assert errors.mean() <= 3 * np.sqrt(np.mean(misses**2))
    assert abs(misses.mean()) <= 4 * errors.mean() / np.sqrt(20)


@pytest.mark.parametrize("scale", [1e-3, 1e-5])
def test_a_mode_far_out_in_a_narrow_priors_tail(scale):
    model = Problem(lambda v, math: v("y", "Normal", v("x", "Cauchy", 0, scale), 1.0, obs=5.0), None)
    assert_close(estimate(model.build("numpyro")), np.log(special.voigt_profile(5, 1, scale)))


def test_nested_sampling_handles_plateaus_and_impossible_regions():
    def model(v, math):
        x = v("x", "Uniform", 0, 1)
        v("y", "Bernoulli", math.where(x < 0.3, 0.0, math.where(x < 0.9, 0.1, 0.8)), obs=1)

    assert_close(estimate(Problem(model, None).build("numpyro"), method="nested", tol=0.03), np.log(0.14), most=0.03)


def test_forward_flags_too_few_useful_draws():
    result = estimate(PROBLEMS["needle"]().build("numpyro"), method="forward")
    assert not result.reliable
    assert "useful" in result.problems[0]


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_reads_a_known_tail(shape):
    log_weights = shape * np.random.default_rng(0).exponential(size=200_000)
    assert stacks.pareto_k(log_weights) == pytest.approx(shape, abs=0.15)
    assert stacks.pareto_k(np.zeros(1000)) == 0


@pytest.mark.parametrize("form", ["flat", "axes", "rotated", "paired"])
def test_layers_have_exact_inverses_determinants_and_pull_backs(form):
    """A wrong determinant would bias every estimate, and no diagnostic would see it."""
    rng = np.random.default_rng(0)
    # Each form gets a density of its kind. On another its table runs wild, and finite differences lose their digits.
    loads = np.outer([1, 0.3, 0.1], np.ones(3)) if form in ("axes", "rotated") else np.eye(3)

    def evaluate(x):
        """Three variables that set the log variances of three more."""
        scale = np.exp(x[:, :3] @ loads / 2)
        ratio = x[:, 3:] / scale
        density = -0.5 * (x[:, :3] ** 2 + ratio**2 + x[:, :3] @ loads).sum(1)
        return density, np.hstack([(ratio**2 - 1) @ loads.T / 2 - x[:, :3], -ratio / scale])

    x = rng.standard_normal((600, 6))
    x[:, 3:] *= np.exp(x[:, :3] @ loads / 2)
    score = evaluate(x)[1]
    found = Structure(evaluate, [slice(0, 3), slice(3, 6)], x, score, rng)
    layer = {
        "flat": lambda: Transport((Affine.fit(x, score), Marginal.fit(x**3 + x + np.exp(x / 3), None))),
        "axes": lambda: found.conditional(rotated=False),
        "rotated": lambda: found.conditional(rotated=True),
        "paired": lambda: found.paired(np.arange(3, 6), np.arange(3)),
    }[form]()
    z, steps, direction = rng.standard_normal((1, 6)), 1e-6 * np.eye(6), rng.standard_normal((1, 6))
    out, log_det, pull = layer.forward(z)
    (ahead, ahead_det, _), (behind, behind_det, _) = layer.forward(z + steps), layer.forward(z - steps)
    jacobian = (ahead - behind) / 2e-6
    assert layer.inverse(out)[0] == pytest.approx(z)
    assert layer.inverse(out)[1] == pytest.approx(log_det)
    assert np.linalg.slogdet(jacobian)[1] == pytest.approx(log_det[0], abs=1e-6)
    assert pull(direction)[0] == pytest.approx(jacobian @ direction[0] + (ahead_det - behind_det) / 2e-6, abs=1e-5)
