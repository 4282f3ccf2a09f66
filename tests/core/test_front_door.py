"""evidence, bayes_factor and compare, as a user calls them."""

import functools
import io
import os
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats
from scipy.stats import norm

import bfbridge as bfb
from benchmarks import hard
from benchmarks.problem import Problem
from bfbridge import stacks
from tests.checks import BACKENDS, assert_close, estimate, factor, noted

Y = np.array([0.3, 1.9, 1.2, 0.7, 2.4])
TRUTH = stats.multivariate_normal.logpdf(Y, cov=np.eye(5) + 4)


def mean_model(y, scale=2.0):
    mean = numpyro.sample("mean", dist.Normal(0, scale))
    numpyro.deterministic("double", 2 * mean)
    numpyro.sample("y", dist.Normal(mean), obs=y)


def mean_in_pymc(y=Y, name="y"):
    with pm.Model() as model:
        pm.Normal(name, pm.Normal("mean", 0, 2), observed=y)
    return model


def binomial(k, n, backend):
    return Problem(lambda v, math: v("k", "Binomial", n, v("p", "Uniform", 0, 1), obs=k), None).build(backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_textbook_values(backend):
    helping = factor(binomial(15, 20, backend), {"p": 0.5})
    assert_close(helping, np.log(3.2206), most=0.001)
    assert helping.probability == pytest.approx(0.7631, abs=1e-4)
    assert_close(factor(binomial(90, 100, backend), {"p": 0.5}), -np.log(101) - stats.binom.logpmf(90, 100, 0.5))
    separate = Problem(
        lambda v, math: v("k", "Binomial", 10, v("p", "Uniform", 0, 1, shape=2), obs=np.array([0, 10])), None
    )
    assert_close(factor(separate.build(backend), binomial(np.array([0, 10]), 10, "pymc")), np.log(32065.1))


def test_every_way_to_pass_a_model():
    with mean_in_pymc():
        assert_close(bfb.evidence(progressbar=False, random_seed=1), TRUTH)
    assert_close(estimate(mean_model, model_args=(Y,)), TRUTH)
    assert_close(estimate(functools.partial(mean_model, scale=2.0), model_kwargs={"y": Y}), TRUTH)
    for wrong, message in [
        (None, "No model"),
        ({"mean": Y}, "posterior="),
        (bfb.load("models/helping.toml"), "compare"),
    ]:
        with pytest.raises(bfb.ModelError, match=message):
            estimate(wrong)


@pytest.mark.parametrize(
    "option", [{"method": "bridge"}, {"backend": "stan"}, {"tol": 0}, {"max_seconds": -1}, {"method": "exact"}]
)
def test_bad_options(option):
    with pytest.raises(bfb.ModelError):
        estimate(mean_in_pymc(), **option)


def test_a_model_with_no_free_variable_is_exact():
    result = estimate(lambda: numpyro.sample("y", dist.Normal(), obs=Y))
    assert (result.method, result.error) == ("exact", 0)
    assert result.log_evidence == pytest.approx(norm.logpdf(Y).sum(), abs=1e-12)


@pytest.fixture(scope="module")
def mcmc():
    fit = MCMC(NUTS(mean_model), num_warmup=100, num_samples=200, progress_bar=False)
    fit.run(jax.random.key(0), Y)
    return fit


def test_every_kind_of_fit(mcmc):
    draws = np.array(mcmc.get_samples()["mean"])
    kept = draws.copy()
    assert_close(estimate(mcmc), TRUTH)
    for fit in (
        mcmc,
        {"mean": draws},
        {"mean": draws.reshape(2, -1)},
        stacks.to_arviz({"posterior": {"mean": draws[None]}}, {}, {}),
    ):
        assert_close(estimate(mean_in_pymc(), posterior=fit), TRUTH)
    assert (draws == kept).all()


def test_draws_of_another_model_or_other_data_are_refused(mcmc):
    with pytest.raises(bfb.ModelError, match="other values of 'y'"):
        estimate(mean_in_pymc(Y + 1), posterior=mcmc)
    for draws, message in [({"mu": Y}, "'mean' is missing"), ({"mean": np.ones((9, 2, 3))}, "'mean' has shape")]:
        with pytest.raises(bfb.ModelError, match=message):
            estimate(mean_in_pymc(), posterior=draws)
    with pytest.raises(bfb.ModelError, match="'p' lie outside"):
        estimate(binomial(3, 10, "pymc"), posterior={"p": Y + 2})


def test_a_single_precision_fit_from_a_file_with_draws_on_a_bound(tmp_path):
    import arviz as az

    y = np.array([0.1, 0.2, 0.7])
    with pm.Model() as model:
        pm.Binomial("k", 10, pm.Beta("p", 1, 0.1), observed=10)
        pm.Normal("y", observed=y)
    p = np.random.default_rng(0).beta(11, 0.1, (2, 200)).astype(np.float32)
    assert (p == 1).mean() > 0.1
    groups = {"posterior": {"p": p, "odds": p / 2}, "observed_data": {"y": y.astype(np.float32), "k": np.array(10)}}
    stacks.to_arviz(groups, {}, {}).to_netcdf(str(tmp_path / "fit.nc"), engine="h5netcdf")
    result = estimate(model, posterior=az.from_netcdf(tmp_path / "fit.nc"))
    assert_close(result, stats.betabinom.logpmf(10, 10, 1, 0.1) + norm.logpdf(y).sum())


@pytest.mark.parametrize("draws", [np.full(100, 40.0), np.linspace(-60, -50, 100), np.array([1.0])])
def test_unconverged_draws_do_not_bias_the_answer(draws):
    assert_close(estimate(mean_in_pymc(), posterior={"mean": draws}), TRUTH)


def test_draws_stuck_in_one_mode_do_not_bias_the_answer():
    problem = Problem(*hard.relabelled())
    stuck = np.random.default_rng(0).normal([-7, -2, 2.5, 8], 0.2, (1000, 4))
    assert_close(estimate(problem.build("numpyro"), posterior={"mu": stuck}), problem.truth)


def test_the_posterior_has_the_models_names_dims_and_coords():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        rate = pm.Beta("rate", 1, 1, dims="site")
        pm.Deterministic("gap", rate[1] - rate[0])
        pm.Binomial("k", 10, rate, observed=[2, 7], dims="site")
    draws = estimate(model).posterior["posterior"]
    assert draws["rate"].dims == ("chain", "draw", "site")
    assert stats.kstest(draws["rate"].sel(site="south").values.ravel(), stats.beta(8, 4).cdf).statistic < 0.04
    assert float(draws["gap"].mean()) == pytest.approx(5 / 12, abs=0.015)


def test_a_seed_fixes_the_result_and_the_model_is_left_alone():
    model = mean_in_pymc()
    generator = model["mean"].owner.inputs[0].get_value(borrow=True)
    state, names = generator.bit_generator.state, list(model.named_vars)
    values = [estimate(model, random_seed=seed).log_evidence for seed in (5, 5, 6)]
    assert values[0] == values[1] != values[2]
    for make in (np.random.default_rng, jax.random.key, jax.random.PRNGKey):
        assert estimate(model, random_seed=make(3)).log_evidence == estimate(model, random_seed=make(3)).log_evidence
    unseeded = estimate(model, random_seed=None)
    assert estimate(model, random_seed=unseeded.random_seed).log_evidence == unseeded.log_evidence
    assert (generator.bit_generator.state, list(model.named_vars)) == (state, names)


@pytest.mark.parametrize("method", ["auto", "smc", "ais", "forward"])
def test_running_out_of_time_gives_an_honest_error(method):
    problem = Problem(*hard.local_level())
    result = estimate(problem.build("numpyro"), method=method, max_seconds=0.01)
    assert not result.reliable
    assert abs(result.log_evidence - problem.truth) <= 4 * result.error
    assert "NOT RELIABLE" in repr(result)


def test_ctrl_c_stops_the_work_once_the_progress_bar_shows_on_stderr(capsys, monkeypatch):
    shown = threading.Event()

    class Terminal(io.StringIO):
        def write(self, text):
            if "evaluations" in text and not shown.is_set():
                shown.set()
                os.kill(os.getpid(), signal.SIGINT)
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Terminal())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits 'ignore'.
    with pytest.raises(KeyboardInterrupt):
        bfb.evidence(mean_in_pymc(), method="smc", tol=1e-9, max_seconds=120)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("bfbridge")]
    assert not capsys.readouterr().out


def test_compare():
    models = {
        "zero": lambda y: numpyro.sample("y", dist.Normal(), obs=y),
        "near": mean_in_pymc(),
        "wide": functools.partial(mean_model, scale=50.0),
    }
    result = bfb.compare(
        models, prior_probs={"wide": 2, "near": 1, "zero": 1}, model_args=(Y,), progressbar=False, random_seed=0
    )
    logs = np.array([TRUTH, stats.multivariate_normal.logpdf(Y, cov=np.eye(5) + 2500), norm.logpdf(Y).sum()])
    weights = np.exp(logs) * [1, 2, 1]
    assert list(result.table.index) == ["near", "wide", "zero"]
    assert result.table["probability"].to_numpy() == pytest.approx(weights / weights.sum(), abs=2e-4)
    assert_close(result.bayes_factor("near", "zero"), logs[0] - logs[2])
    with pytest.raises(bfb.ModelError, match="prior_probs"):
        bfb.compare(models, prior_probs=[0.5, 0.5])


def test_the_same_values_in_any_order_shape_name_or_precision_are_the_same_data():
    for y in (Y[::-1], Y[:, None], Y.astype(np.float32)):
        assert_close(factor(mean_in_pymc(y, "other"), functools.partial(mean_model, Y)), 0.0)


def test_different_data_are_refused_unless_the_user_vouches():
    rows = Problem(lambda v, math: v("y", "Bernoulli", v("p", "Uniform", 0, 1), obs=np.array([1, 1, 0])), None)
    for one, other in [
        (mean_in_pymc(), mean_in_pymc(np.log(Y))),
        (mean_in_pymc(), mean_in_pymc(Y[1:])),
        (binomial(2, 3, "pymc"), rows.build("numpyro")),
    ]:
        with pytest.raises(bfb.ModelError, match="not the same data"):
            factor(one, other)
    with mean_in_pymc(np.log(Y)) as logged:
        pm.Potential("jacobian", pm.math.constant(-np.log(Y)))
    with pm.Model() as direct:
        pm.LogNormal("y", pm.Normal("mean", 0, 2), 1, observed=Y)
    assert_close(factor(logged, direct, potentials={"jacobian": "likelihood"}, same_data=True), 0.0)


def test_masses_against_densities_get_a_note():
    counts = np.array([3, 5])
    assert noted(factor(mean_in_pymc(counts), binomial(counts, 10, "pymc")), "density", "width 1")


def test_closed_forms_and_help_load_no_ppl():
    script = """
import sys, bfbridge.cli
bfbridge.cli.main(["compare", "models/assistants.toml"])
bfbridge.cli._parser().format_help()
assert not {"jax", "pymc", "numpyro", "pytensor", "arviz", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
