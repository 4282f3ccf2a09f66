"""Many models and many data sets: averaging, groups and executors."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bfbridge as bfb
from bfbridge.analyses import jobs
from bfbridge.analyses.comparison import combine

QUIET = {"progressbar": False, "random_seed": 1}
# The columns are orthogonal, so each slope's Bayes factor is the same in every model.
X, Z = np.tile([1.0, -1], 10), np.tile([1.0, 1, -1, -1], 5)
Y = 0.5 * X + np.random.default_rng(0).normal(size=20)
PRIORS = ("Delta(0)", "Normal(0, 1)")
MODELS = {f"m{i}{j}": {"b": PRIORS[i], "c": PRIORS[j]} for i in (0, 1) for j in (0, 1)}
REGRESSION = bfb.Spec({"y": Y, "x": X, "z": Z}, {"y": "Normal(b * x + c * z, 1)"}, MODELS)
COINS = """[data]
file = "coins.csv"
[observe]
k = "Binomial(n, p)"
[hypotheses.fair]
p = "Delta(0.5)"
[hypotheses.biased]
p = "Beta(1, 1)"
"""


def slope_log_bf(column):
    return stats.norm.logpdf(column @ Y / 20, 0, np.sqrt(1.05)) - stats.norm.logpdf(column @ Y / 20, 0, np.sqrt(0.05))


@pytest.fixture
def coins(tmp_path):
    (tmp_path / "coins.csv").write_text("coin,k,n\na,9,10\nb,4,10\nb,6,10\nc,0,3\n")
    (tmp_path / "coins.toml").write_text(COINS)
    return tmp_path / "coins.toml"


@pytest.mark.parametrize("backend", [None, "numpyro"])
def test_inclusion_bayes_factors(backend):
    result = bfb.inclusion(bfb.compare(REGRESSION, np.outer([1, 3], [1, 1]).ravel(), backend=backend, **QUIET))
    for term, column in (("b", X), ("c", Z)):
        assert abs(result.table.log_bf10[term] - slope_log_bf(column)) <= 4 * result.table.error[term] + 1e-9
    assert result.table.prior_probability.to_dict() == {"b": 0.75, "c": 0.5}
    assert "inclusion Bayes factors" in result.paragraph()
    with pytest.raises(bfb.ModelError, match="some, but not all"):
        bfb.inclusion(result.comparison, {"b": ["m10", "typo"]})


def test_an_inclusion_error_is_the_spread_that_the_models_errors_cause():
    rng, exact = np.random.default_rng(0), bfb.compare(REGRESSION).evidences

    def noisy():
        shaken = {k: replace(v, log_evidence=rng.normal(v.log_evidence, 0.05), error=0.05) for k, v in exact.items()}
        return bfb.inclusion(combine(shaken)).factors["b"]

    factors = [noisy() for _ in range(1000)]
    assert np.std([each.log_bf10 for each in factors]) == pytest.approx(factors[0].error, rel=0.1)


def test_averaged_draws_are_the_spike_and_slab():
    averaged = bfb.average(bfb.compare(REGRESSION, **QUIET), random_seed=1)
    b, chance = averaged["posterior"]["b"].values, special.expit(slope_log_bf(X))
    assert abs(np.mean(b != 0) - chance) < 4 * np.sqrt(0.25 / b.size)
    assert abs(b[b != 0].mean() - X @ Y / 21) < 4 * np.sqrt(1 / 21 / np.sum(b != 0))
    assert np.array_equal(b != 0, np.isin(averaged["sample_stats"]["model"], ["m10", "m11"]))


def test_averaging_keeps_labels_and_fills_what_is_absent():
    with pm.Model() as null:
        pm.Normal("y", 0, 1, observed=Y)
    with pm.Model(coords={"term": ["x", "z"]}) as full:
        pm.Normal("y", np.c_[X, Z] @ pm.Normal("slope", 0, 1, dims="term"), 1, observed=Y)
    comparison = bfb.compare({"null": null, "full": full}, **QUIET)
    with pytest.raises(bfb.ModelError, match="absent="):
        bfb.average(comparison)
    slope = bfb.average(comparison, absent={"slope": 0}, random_seed=1)["posterior"]["slope"].sel(term="x")
    chance = special.expit(slope_log_bf(X) + slope_log_bf(Z))
    assert abs(slope.mean() - chance * X @ Y / 21) < 4 * slope.std() / np.sqrt(slope.size)


def test_groups_on_the_command_line_load_no_jax(coins):
    script = (
        "import sys; from bfbridge.cli import main; code = main(sys.argv[1:]); sys.exit(code or 'jax' in sys.modules)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script, "compare", coins, "--by", "coin", "--json"], capture_output=True
    )
    assert run.returncode == 0, run.stderr
    found = {label: each["bayes_factor"]["log_bf10"] for label, each in json.loads(run.stdout)["groups"].items()}
    counts = {"a": (9, 1), "b": (10, 10), "c": (0, 3)}
    assert found == pytest.approx(
        {c: special.betaln(h + 1, t + 1) + (h + t) * np.log(2) for c, (h, t) in counts.items()}
    )


def test_a_failed_group_loses_no_other():
    hypotheses = {"null": {"b": PRIORS[0]}, "slope": {"b": PRIORS[1]}}
    data = {"y": [1, 2, 3, 4], "x": [1, 2, 5, 5], "site": list("aabb"), "z": "x / std(x)"}
    result = bfb.compare_groups(bfb.Spec(data, {"y": "Normal(b * z, 1)"}, hypotheses), "site", **QUIET)
    assert list(result.failures) == ["b"] and not result.reliable and "site 'b'" in result.paragraph()
    assert sorted(result.table.index) == [("a", "null"), ("a", "slope")]


def test_a_dead_worker_loses_no_finished_job():
    def job(item):
        return os._exit(1) if item == 3 else 1 / item

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        first, failed, third, lost = jobs.run(job, [1, 0, 2, 3], pool, progressbar=False)
    assert (first, third) == (1, 0.5) and "ZeroDivisionError" in failed.reason and "BrokenProcessPool" in lost.reason


def test_forking_after_jax_is_refused():
    import jax  # noqa: F401

    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        pytest.raises(bfb.ModelError, match="spawn"),
    ):
        jobs.run(abs, [1], pool, progressbar=False)


def assert_same_with(executor, coins):
    def models(size):
        with pm.Model() as null:
            pm.Normal("y", 0, 1, observed=np.zeros(size))
        with pm.Model() as alternative:
            pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=np.zeros(size))
        return {"null": null, "alternative": alternative}

    simulate = partial(bfb.simulate, models, [10], datasets=160, **QUIET)
    groups = partial(bfb.compare_groups, bfb.load(coins), "coin", backend="numpyro", **QUIET)
    assert simulate(executor=executor).datasets.equals(simulate().datasets)
    assert groups(executor=executor).table.equals(groups().table)


def test_threads_change_no_result(coins):
    with ThreadPoolExecutor(3) as pool:
        assert_same_with(pool, coins)


@pytest.mark.slow
def test_a_dask_cluster_changes_no_result(coins):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        assert_same_with(client.get_executor(), coins)
