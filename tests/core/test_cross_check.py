"""Every method on every backend, and the alarm when one is wrong."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import bfbridge as bfb
from benchmarks.problem import Problem
from bfbridge import cli
from bfbridge.analyses.agreement import DISAGREES, Row, judge
from tests.checks import BACKENDS, assert_close, estimate, factor


def coin(k, n):
    return bfb.load("models/helping.toml").with_values(k=k, n=n)


def assert_all_within_errors(table, log_bf10):
    ran = table[(table.verdict == "agrees") & table.log_evidence.notna()]
    assert (ran.gap.abs() <= 4).all(), ran
    assert ran[ran.model.str.contains("/")].exact.to_numpy() == pytest.approx(log_bf10, abs=5e-4)
    return set(zip(ran.backend, ran.method, strict=True))


@pytest.mark.parametrize(
    ("spec", "bf10"),
    [
        (coin(15, 20), 3.2206),
        pytest.param(coin(20, 36), 0.2541, marks=pytest.mark.slow),
        pytest.param(coin(9, 10), 1 / 0.1074, marks=pytest.mark.slow),
        pytest.param(bfb.load("models/assistants.toml"), 32065.1, marks=pytest.mark.slow),
    ],
)
def test_every_method_that_applies_gives_the_exact_value(spec, bf10):
    result = bfb.cross_check(spec, random_seed=1, progressbar=False)
    assert result.agrees and result.reliable
    expected = {(backend, method) for backend in BACKENDS for method in ("auto", "smc", "ais", "nested", "forward")}
    if bf10 < 100:
        expected |= {(backend, method) for backend in BACKENDS for method in ("supermodel", "savage-dickey")}
    assert assert_all_within_errors(result.table, np.log(bf10)) >= expected | {("pymc", "pymc-smc")}
    assert "needs a PyMC model" in repr(result)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", ["auto", "smc", "ais", "forward", pytest.param("nested", marks=pytest.mark.slow)])
def test_a_poisson_count_is_negative_binomial(backend, method):
    spec = bfb.Spec(
        data={"y": 6},
        observe={"y": "Poisson(rate)"},
        hypotheses={"null": {"rate": "Delta(2)"}, "free": {"rate": "Gamma(3, 0.5)"}},
    )
    assert_close(
        estimate(spec["free"], backend=backend, method=method, tol=0.03), stats.nbinom.logpmf(6, 3, 1 / 3), most=0.03
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["assistants", "contingency_rows_fixed", "ordered_rates"])
def test_closed_forms_through_a_backend(backend, name):
    null, *_, alternative = bfb.load(f"models/{name}.toml").values()
    assert_close(
        factor(alternative, null, backend=backend), alternative.exact().log_evidence - null.exact().log_evidence
    )


@pytest.mark.parametrize(
    ("name", "values", "backend", "bf10"),
    [
        ("t_test_paired", {}, "pymc", 17.2588803),
        ("t_test_paired", {}, "numpyro", 17.2588803),
        ("t_test_one_sample", {}, "numpyro", 0.616861354),
        ("t_test_one_sided", {}, "pymc", 34.416936),
        ("t_test_two_sample", {}, "numpyro", 1.26592515),
        ("regression", {}, "pymc", 19.9907592),
        ("contingency_rows_fixed", {"group": ["a", "b", "c"], "counts": [[12, 5], [7, 9], [3, 14]]}, None, 17.0709803),
        ("contingency_total_fixed", {"counts": [12, 5, 3, 14]}, None, 69.538645),
    ],
)
def test_library_specs_give_the_numbers_of_r(name, values, backend, bf10):
    """The values are from R's BayesFactor 0.9.12-4.8."""
    null, alternative = bfb.load(f"models/{name}.toml").with_values(**values).values()
    assert_close(factor(alternative, null, backend=backend), np.log(bf10))


@pytest.mark.parametrize("backend", [None, *BACKENDS])
def test_a_shared_flat_prior_with_tied_levels(backend):
    level = {"level": "Flat(by=g, tie=['a', 'b'])"}
    spec = bfb.Spec(
        {"y": [1.0, 4.0, 9.0], "g": ["a", "b", "c"], "x": [0, 1, 0]},
        {"y": "Normal(level + step * x, 1)"},
        {"null": level | {"step": 0}, "free": level | {"step": "Normal(0, 2)"}},
    )
    truth = stats.norm.logpdf(3, 0, 6**0.5) - stats.norm.logpdf(3, 0, 2**0.5)
    assert_close(factor(spec["free"], spec["null"], backend=backend), truth)


def test_data_from_invalid_parameters_match_nothing():
    """Half of this prior gives a negative rate, at which JAX would draw a count of zero."""
    model = Problem(lambda v, math: v("y", "Poisson", v("rate", "Uniform", -1, 1), obs=0), None).build("numpyro")
    assert_close(estimate(model, method=bfb.Forward(match=True)), np.log(-np.expm1(-1) / 2))


def test_the_supermodel_by_gibbs_sampling_and_where_it_has_no_estimate():
    y = np.array([0.3, 1.1, -0.2, 0.9, 1.4])
    model = Problem(lambda v, math: v("y", "Normal", v("mean", "Normal", 0, 1), 1.0, obs=y), None).build("numpyro")
    truth = stats.multivariate_normal.logpdf(y, cov=np.eye(5) + 1) - stats.norm.logpdf(y).sum()
    assert_close(factor(model, {"mean": 0}, method="supermodel", tol=0.03), truth, most=0.03)
    with pytest.raises(bfb.NotApplicable, match="never visited 'null'"):
        bfb.compare(coin(100, 100), method="supermodel", progressbar=False)


def test_a_faulty_port_is_traced_to_its_variable():
    def written(backend, rate):
        def model(v, math):
            v("y", "Normal", v("mean", "Normal", 0, 1), v("spread", "Exponential", rate), obs=np.array([0.3, 1.1]))

        return Problem(model, None).build(backend)

    faithful, faulty = (
        bfb.cross_check(
            [written("pymc", 2.0), written("numpyro", rate)], methods=["auto"], progressbar=False, random_seed=0
        )
        for rate in (2.0, 0.5)
    )
    assert faithful.agrees and faithful.reliable
    assert not faulty.agrees
    remark = faulty.table.set_index("method").loc["densities", "remark"]
    assert "log prior of 'spread'" in remark
    assert "'mean'" not in remark and "'y'" not in remark


def test_the_command_fails_on_a_planted_fault(monkeypatch, capsys):
    command = ["check", "models/helping.toml", "--backend", "numpyro", "--method", "smc", "--seed", "1"]
    assert cli.main(command) == 0
    honest = bfb.SMC.__call__

    def biased(*arguments):
        found = honest(*arguments)
        return replace(found, log_value=found.log_value + 0.3)

    monkeypatch.setattr(bfb.SMC, "__call__", biased)
    assert cli.main(command) == cli.DISAGREEMENT
    assert "DISAGREES" in capsys.readouterr().out


@pytest.mark.parametrize("exact", [0.0, np.nan])
def test_healthy_tables_raise_a_false_alarm_less_than_once_in_a_hundred(exact):
    """Rows as the estimators make them: the mean of a few skewed replicates, with an error from their spread."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(600):
        rows = []
        for count, spread in [(16, 0.001), (16, 0.1), (16, 0.2), (8, 0.1)] * 3:
            replicates = rng.lognormal(-(spread**2) / 2, spread, count)
            error = 1.09 * replicates.std(ddof=1) / replicates.mean() / np.sqrt(count)
            rows.append(Row("model", "", "", np.log(replicates.mean()), error, exact, replicates=count))
        alarms += any(row.verdict == DISAGREES for row in judge(rows))
    assert alarms < 6


@pytest.mark.parametrize(("methods", "confirmed"), [(["smc"], True), ([], False)])
def test_a_ratio_on_one_backend_is_confirmed_by_its_two_models(methods, confirmed):
    models = {name: each.to_numpyro() for name, each in coin(15, 20).items()}
    assert bfb.cross_check(models, methods, random_seed=1, progressbar=False).reliable == confirmed


@pytest.mark.slow
def test_real_tables_raise_a_false_alarm_less_than_once_in_a_hundred():
    options = {"methods": ["smc", "ais", "nested", "forward", "supermodel"], "backend": "numpyro", "progressbar": False}
    assert sum(not bfb.cross_check(coin(15, 20), random_seed=seed, **options).agrees for seed in range(300)) < 3


def test_compare_on_the_command_line(capsys, tmp_path):
    for extra in ([], ["--backend", "pymc"], ["--backend", "numpyro"]):
        assert cli.main(["compare", "models/helping.toml", "--json", *extra]) == 0
        best = json.loads(capsys.readouterr().out)["models"]["alternative"]
        assert (best["probability"], best["log_evidence"], best["reliable"]) == pytest.approx(
            (0.7631, -np.log(21), True), abs=2e-4
        )
        assert (best["error"] > 0) == bool(extra)
    assert (
        cli.main(["compare", "models/helping.toml", "--method", "forward", "--tol", "1e-9", "--quiet"])
        == cli.UNRELIABLE
    )
    assert cli.main(["compare", str(tmp_path / "absent.toml")]) == cli.BAD_INPUT
    assert "absent.toml" in capsys.readouterr().err


def test_new_writes_a_spec_and_never_over_a_file(tmp_path, capsys):
    path = tmp_path / "mine.toml"
    assert cli.main(["new", "helping", "-o", str(path)]) == 0
    path.write_text(path.read_text().replace("k = 15", "k = 25"))
    assert cli.main(["new", "helping", "-o", str(path)]) == cli.main(["compare", str(path)]) == cli.BAD_INPUT
    assert "25" in capsys.readouterr().err
